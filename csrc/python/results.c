/* Where results go: a new ndarray, or the caller's `out`. If C can't safely write to that, it
 * writes to a stand-in, which is then copied. */
#include "python/results.h"

#include "python/abi.h"

static const struct {
    int number;
    const char *name;
} types[] = {[PS_F32] = {NUMPY_FLOAT, "float32"},
             [PS_F64] = {NUMPY_DOUBLE, "float64"},
             [PS_F16] = {NUMPY_HALF, "float16"},
             [PS_BF16] = {NUMPY_UINT16, "bfloat16"},
             [PS_BOOL] = {NUMPY_BOOL, "bool"},
             [PS_I32] = {NUMPY_INT, "int32"},
             [PS_I64] = {sizeof(long) == 8 ? NUMPY_LONG : NUMPY_LONG_LONG, "int64"}};

/* Nobody else can reshape a new array, so its shape and strides need no copy. */
static result as_result(const call *c, PyObject *object, ps_dtype dtype) {
    const numpy_array *a = (const numpy_array *)object;
    return c->failed ? NO_RESULT
                     : (result){object, {a->data, dtype, a->ndim, a->shape, a->strides}};
}

result new_result(call *c, ps_dtype dtype, shape s, bool fortran) {
    if (c->failed)
        return NO_RESULT;
    dtype = dtype == PS_BF16 && !c->bfloat16 ? PS_F32 : dtype;
    PyObject *type =
        dtype == PS_BF16 ? Py_NewRef(c->bfloat16) : numpy.dtype_from_number(types[dtype].number);
    PyObject *array = numpy.new_array(numpy.array_type, type, s.ndim, s.sizes, NULL, NULL,
                                      fortran ? NUMPY_FORTRAN_ORDER : 0, NULL);
    return as_result(c, hold(c, array), dtype);
}

/* An ndarray over the same memory, in which bfloat16 shows as uint16. */
static PyObject *as_ndarray(call *c, const ps_array *a) {
    return HOLD(c,
                numpy.new_array(numpy.array_type, numpy.dtype_from_number(types[a->dtype].number),
                                a->ndim, a->shape, a->strides, a->data, NUMPY_WRITEABLE, NULL));
}

static bool same_elements(const ps_array *a, const ps_array *b) {
    bool same = a->data == b->data && dtype_size(a->dtype) == dtype_size(b->dtype) &&
                same_shape(shape_of(a), shape_of(b));
    for (int axis = -a->ndim; same && axis < 0; axis++)
        same = axis_stride(a, axis) == axis_stride(b, axis);
    return same;
}

/* `x` is the first input. */
static bool may_overwrite_input(const call *c, const ps_array *out, const ps_array *x) {
    extent written = extent_of(out);
    for (int i = x && same_elements(x, out) ? 1 : 0; i < c->input_count; i++) {
        extent read = extent_of(&c->inputs[i].array);
        if (read.first < written.end && written.first < read.end)
            return true;
    }
    return false;
}

/* Whether each axis steps over all that the finer ones span. Then no two elements overlap. */
static bool axes_nest(const ps_array *a) {
    for (int axis = 0; axis < a->ndim; axis++) {
        long long step = llabs(a->strides[axis]), span = dtype_size(a->dtype);
        for (int finer = 0; finer < a->ndim; finer++)
            if (finer != axis && llabs(a->strides[finer]) <= step)
                span += llabs(a->strides[finer]) * (a->shape[finer] - 1);
        if (a->shape[axis] > 1 && step < span)
            return false;
    }
    return true;
}

static void check_output(call *c, const ps_array *out, bool writeable, ps_dtype dtype, shape s) {
    bool may_widen = dtype_size(dtype) == 2;
    if (out->dtype != dtype && !(may_widen && out->dtype == PS_F32))
        fail(c, PyExc_TypeError, "out has type %s; it must be %s%s", types[out->dtype].name,
             types[dtype].name, may_widen ? " or float32" : "");
    if (!same_shape(shape_of(out), s))
        refuse(c, "out has shape %R; it must have shape %R", shown(c, shape_of(out)), shown(c, s));
    if (!writeable)
        refuse(c, "out is read-only; it must be writeable");
    if (!c->failed && count_of(s) && !axes_nest(out))
        convert(c, "check_elements_apart", as_ndarray(c, out), name.out);
}

result open_output(call *c, ps_dtype dtype, shape s, bool fortran, const ps_array *x) {
    result r = {argument(c, name.out), {0}};
    if (r.object == Py_None)
        return new_result(c, dtype, s, fortran);

    bool writeable;
    PyObject *swapped = NULL;
    if (!view_array(c, r.object, &r.array, &writeable)) {
        PyObject *memory = convert(c, "own_memory", r.object, name.out);
        if (!view_converted(c, memory, &r.array, &writeable)) /* Its bytes may be swapped. */
            memory = convert(c, "in_native_order", swapped = memory, name.out);
        if (swapped && !view_array(c, memory, &r.array, &writeable))
            fail(c, PyExc_TypeError, "out has type %S; it must be %s",
                 convert(c, "type_name", swapped, name.out), types[dtype].name);
    }
    if (c->failed)
        return NO_RESULT;
    check_output(c, &r.array, writeable, dtype, s);

    if (swapped || may_overwrite_input(c, &r.array, x)) {
        PyObject *native = as_ndarray(c, &r.array);
        c->out = swapped ? swapped : native;
        c->stand_in = HOLD(c, PyObject_CallMethod(native, "copy", NULL));
        r.array = as_result(c, c->stand_in, r.array.dtype).array;
    }
    return r;
}

PyObject *close_output(call *c, const result *r) {
    if (c->stand_in && !c->failed)
        c->failed = PyObject_SetItem(c->out, Py_Ellipsis, c->stand_in) != 0;
    if (is_given(c, name.out) && Py_TYPE(r->object) != numpy.array_type)
        convert(c, "mark_written", r->object, name.out);
    return is_given(c, name.out) ? r->object : as_scalar(c, r->object);
}

PyObject *as_scalar(call *c, PyObject *array) {
    if (array == Py_None || ((const numpy_array *)array)->ndim)
        return array;
    return HOLD(c, numpy.unwrap_scalar(Py_NewRef(array)));
}

PyObject *as_python_scalar(call *c, const result *r) {
    const ps_array *a = &r->array;
    if (!a->dtype || a->ndim)
        return r->object;
    return HOLD(c, a->dtype == PS_I64 ? PyLong_FromLongLong(read_integer(a->dtype, a->data))
                                      : PyFloat_FromDouble(read_real(a->dtype, a->data)));
}

PyObject *with_extra(call *c, PyObject *first, PyObject *second) {
    return second == Py_None ? first : HOLD(c, PyTuple_Pack(2, first, second));
}
