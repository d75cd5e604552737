/* The softmax family. */
#include "python/bindings.h"

static uint64_t axis_bit(call *c, PyObject *value, int ndim) {
    int64_t axis = read_integer_from(c, value, name.axis);
    if (axis >= -ndim && axis < ndim)
        return (uint64_t)1 << (axis < 0 ? -1 - axis : ndim - 1 - axis);
    convert(c, "refuse_axis", value, HOLD(c, PyLong_FromLong(ndim)));
    return 0;
}

/* One bit for each axis of a row. The lowest is the last axis. */
static uint64_t read_axes(call *c, int ndim) {
    PyObject *given = argument(c, name.axis);
    if (given == Py_None)
        return UINT64_MAX >> (64 - ndim);
    if (!PyTuple_Check(given) && !PyList_Check(given) && !PyRange_Check(given))
        return axis_bit(c, given, ndim);
    uint64_t axes = 0;
    PyObject *entries = HOLD(c, PySequence_Tuple(given));
    for (Py_ssize_t i = 0; !c->failed && i < PyTuple_Size(entries); i++) {
        uint64_t bit = axis_bit(c, PyTuple_GetItem(entries, i), ndim);
        if (axes & bit)
            refuse(c, "axis names an axis twice: %S", given);
        axes |= bit;
    }
    return axes;
}

static bool is_one_axis(uint64_t axes) { return axes && !(axes & (axes - 1)); }
static bool in_row(const ps_array *x, uint64_t axes, int axis) {
    return axes >> (x->ndim - 1 - axis) & 1;
}

static ps_array read_where(call *c, const ps_array *x) {
    ps_array where = read_optional(c, name.where, BOOLEANS);
    check_broadcasts(c, &where, name.where, shape_of(x), "the shape of the scores");
    return where;
}

static ps_array read_segments(call *c, const ps_array *x, uint64_t axes) {
    ps_array lengths = read_optional(c, name.lengths, INTEGERS);
    if (lengths.dtype && !(x->ndim && is_one_axis(axes)))
        refuse(c, "lengths cuts one axis, but axis is %S and x has shape %R",
               argument(c, name.axis), shown(c, shape_of(x)));
    for (int axis = 0; lengths.dtype && axis < x->ndim; axis++)
        if (in_row(x, axes, axis))
            check_parts(c, &lengths, "lengths", (size_t)x->shape[axis], "the axis's size");
    return lengths;
}

/* A row's axes go, or keep one entry for each segment, or with keepdims one. */
static shape reduced_shape(call *c, const ps_array *x, const ps_softmax_options *options,
                           bool keepdims) {
    bool keeps = keepdims || options->lengths.dtype;
    intptr_t *sizes = take_words(c, (size_t)x->ndim);
    int ndim = 0;
    for (int axis = 0; axis < x->ndim; axis++) {
        if (!in_row(x, options->axes, axis))
            sizes[ndim++] = x->shape[axis];
        else if (keeps)
            sizes[ndim++] = (intptr_t)axis_size(&options->lengths, -1);
    }
    return (shape){ndim, sizes};
}

/* Python checks an array's values, and makes a number of one that has a single element. */
static void read_temperature(call *c, const ps_array *x, ps_softmax_options *options) {
    PyObject *given = argument(c, name.temperature);
    options->temperature = PyFloat_CheckExact(given) ? PyFloat_AsDouble(given) : NAN;
    if (options->temperature > 0 && options->temperature < INFINITY)
        return;
    given = convert(c, "temperatures", given, name.temperature);
    if (PyFloat_CheckExact(given)) {
        options->temperature = PyFloat_AsDouble(given);
        return;
    }
    ps_array each = read_array_from(c, given, name.temperature, FLOATS);
    shape rows = reduced_shape(c, x, options, false);
    check_broadcasts(c, &each, name.temperature, rows, "the rows' shape");
    if (!c->failed)
        options->temperatures = broadcast_to(c, &each, rows);
}

/* Returns the result's type, which is `usual` unless the caller names one. */
static ps_dtype read_options(call *c, const ps_array *x, ps_dtype usual,
                             ps_softmax_options *options) {
    options->where = read_where(c, x);
    options->lengths = read_segments(c, x, options->axes);
    read_temperature(c, x, options);
    if (!is_given(c, name.dtype))
        return usual;
    options->in_double = convert(c, "is_float64", argument(c, name.dtype), name.dtype) == Py_True;
    return options->in_double ? PS_F64 : PS_F32;
}

static PyObject *run(call *c, ps_softmax_op op, ps_array x, ps_array second, ps_dtype dtype) {
    ps_softmax_options options = {.second = second};
    options.axes = read_axes(c, x.ndim ? x.ndim : 1);
    dtype = read_options(c, &x, dtype, &options);
    bool keepdims = read_flag(c, name.keepdims);
    bool reduces = op >= PS_LOGSUMEXP;
    shape s = reduces ? reduced_shape(c, &x, &options, keepdims) : shape_of(&x);

    /* Along one axis, an array in Fortran order keeps that order, as in NumPy. */
    bool fortran = x.ndim > 1 && !is_contiguous(&x, false) && is_contiguous(&x, true) &&
                   is_one_axis(options.axes);
    result out = open_output(c, dtype, s, fortran, reduces ? NULL : &x), extra = NO_RESULT;
    if (read_flag(c, name.return_sign)) {
        static double one = 1;
        extra = new_result(c, dtype, s, false);
        options.second = second.dtype ? second : (ps_array){.data = &one, .dtype = PS_F64};
    }
    if (read_flag(c, name.return_lse)) {
        extra = new_result(c, dtype, reduced_shape(c, &x, &options, keepdims), false);
        op = op == PS_SOFTMAX ? PS_SOFTMAX_AND_LSE : op;
    }
    if (RUN_ON(c, count_of(shape_of(&x)), ps_softmax(op, x, &options, out.array, extra.array)))
        fail(c, PyExc_RuntimeError, "lengths changed during the call");
    return with_extra(c, close_output(c, &out), as_scalar(c, extra.object));
}

PyObject *py_softmax(call *c) {
    ps_array x = read_array(c, name.x, FLOATS);
    return run(c, PS_SOFTMAX, x, (ps_array){0}, x.dtype);
}

PyObject *py_log_softmax(call *c) {
    ps_array x = read_array(c, name.x, FLOATS);
    return run(c, PS_LOG_SOFTMAX, x, (ps_array){0}, x.dtype);
}

PyObject *py_entropy(call *c) {
    ps_array x = read_array(c, name.logits, FLOATS);
    return run(c, PS_ENTROPY, x, (ps_array){0}, at_least_float32(x.dtype));
}

/* x, as it broadcasts with a second array. */
static ps_array widened_by(call *c, ps_array x, const ps_array *second, PyObject *keyword) {
    shape both;
    if (broadcast(c, shape_of(&x), shape_of(second), &both))
        return broadcast_to(c, &x, both);
    refuse(c, "%U has shape %R, and does not broadcast with %R", keyword,
           shown(c, shape_of(second)), shown(c, shape_of(&x)));
    return x;
}

PyObject *py_kl_divergence(call *c) {
    ps_array x = read_array(c, name.logits, FLOATS), other = read_array(c, name.other, FLOATS);
    ps_dtype dtype = other.dtype == PS_F64 ? PS_F64 : at_least_float32(x.dtype);
    return run(c, PS_KL_DIVERGENCE, widened_by(c, x, &other, name.other), other, dtype);
}

PyObject *py_logsumexp(call *c) {
    ps_array x = read_array(c, name.x, FLOATS), b = read_optional(c, name.b, FLOATS);
    if (!b.dtype)
        return run(c, PS_LOGSUMEXP, x, b, x.dtype);
    /* As in NumPy, a Python number takes the other's type. */
    PyObject *given = argument(c, name.b);
    bool keeps_type = b.dtype == x.dtype || PyLong_CheckExact(given) || PyFloat_CheckExact(given);
    ps_dtype wider = b.dtype == PS_F64 ? PS_F64 : at_least_float32(x.dtype);
    return run(c, PS_LOGSUMEXP, widened_by(c, x, &b, name.b), b, keeps_type ? x.dtype : wider);
}

/* A copy in which ignored targets are -1, as it broadcasts with the rows. */
static ps_array read_targets(call *c, const ps_array *logits) {
    ps_array given = read_array(c, name.targets, INTEGERS);
    shape batch = all_but_last(shape_of(logits), 1);
    if (!broadcast(c, batch, shape_of(&given), &batch) || batch.ndim == MAX_AXES)
        refuse(c,
               "targets has shape %R, which does not broadcast with the rows of logits of shape %R",
               shown(c, shape_of(&given)), shown(c, shape_of(logits)));
    PyObject *ignore_index = argument(c, name.ignore_index);
    bool ignores = ignore_index != Py_None;
    int64_t ignored = ignores ? read_integer_from(c, ignore_index, name.ignore_index) : 0;

    ps_array copy = new_result(c, PS_I64, shape_of(&given), false).array;
    int64_t *ids = copy.data, vocabulary = (int64_t)axis_size(logits, -1);
    for (size_t i = 0, count = count_of(shape_of(&given)); i < count && !c->failed; i++) {
        ids[i] = integer_in(&given, i);
        if (ignores && ids[i] == ignored)
            ids[i] = -1;
        else if (ids[i] < 0 || ids[i] >= vocabulary)
            refuse(c, "targets holds %lld; ids must be from 0 to %lld, or ignore_index",
                   (long long)ids[i], (long long)vocabulary - 1);
    }
    return c->failed ? copy : broadcast_to(c, &copy, batch);
}

PyObject *py_token_logprobs(call *c) {
    ps_array x = read_rows(c, name.logits), targets = read_targets(c, &x);
    if (targets.ndim >= x.ndim && !c->failed) { /* The logits get leading axes of size 1. */
        intptr_t *sizes = take_words(c, (size_t)targets.ndim + 1);
        for (int axis = 0; axis <= targets.ndim; axis++)
            sizes[axis] = (intptr_t)axis_size(&x, axis - targets.ndim - 1);
        x = broadcast_to(c, &x, (shape){targets.ndim + 1, sizes});
    }
    ps_softmax_options options = {.axes = 1};
    ps_dtype dtype = read_options(c, &x, at_least_float32(x.dtype), &options);
    result out = new_result(c, dtype, shape_of(&targets), false);
    RUN_ON(c, max_size(count_of(shape_of(&x)), count_of(shape_of(&targets))),
           ps_token_logprobs(x, targets, &options, out.array));
    return as_scalar(c, out.object);
}

PyObject *py_top_logprobs(call *c) {
    ps_array x = read_rows(c, name.logits);
    ps_softmax_options options = {.axes = 1};
    ps_dtype dtype = read_options(c, &x, at_least_float32(x.dtype), &options);
    size_t k = (size_t)read_count_from(c, argument(c, name.k), name.k);
    if (k > axis_size(&x, -1))
        refuse(c, "k must be at most the vocabulary size, %zu, not %S", axis_size(&x, -1),
               argument(c, name.k));
    shape s = joined(c, all_but_last(shape_of(&x), 1), SHAPE(k));
    result out = new_result(c, dtype, s, false);
    result ids = new_result(c, PS_I64, s, false);
    RUN_ON(c, count_of(shape_of(&x)), ps_top_logprobs(x, &options, out.array, ids.array));
    return with_extra(c, out.object, ids.object);
}
