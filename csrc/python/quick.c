/* The softmax family on plain ndarrays, from the checks to the result in one call: on a small
 * array, doing those in Python takes several times as long as the work.
 *
 * Each function takes a list of the caller's arguments as they came. If all are in their simplest
 * form, it puts the result at the list's start and returns true. Else it returns false, and the
 * Python layer converts the arguments or says what is wrong with them. */
#include "python/arguments.h"

enum { FORTRAN_ORDER = 0x2, CONTIGUOUS = 0x3, WRITEABLE = 0x400 };
enum { NUMPY_LONG = 7, NUMPY_LONG_LONG = 9, NUMPY_FLOAT = 11, NUMPY_DOUBLE = 12, NUMPY_HALF = 23 };
/* Less work than this is over sooner than another thread could take the GIL. */
enum { LEAST_WITHOUT_GIL = 2048 };

static struct {
    PyTypeObject *array_type;
    PyObject *(*dtype_from_number)(int);
    PyObject *(*unwrap_scalar)(PyObject *);
    PyObject *(*new_array)(PyTypeObject *, PyObject *, int, const intptr_t *, const intptr_t *,
                           void *, int, PyObject *);
} numpy;

/* The places are those of PyArray_Type, _DescrFromType, _Return and _NewFromDescr. */
void py_use_numpy(uintptr_t capsule) {
    void **table = PyCapsule_GetPointer((PyObject *)capsule, NULL);
    numpy.array_type = table[2];
    memcpy(&numpy.dtype_from_number, &table[45], sizeof *table);
    memcpy(&numpy.unwrap_scalar, &table[76], sizeof *table);
    memcpy(&numpy.new_array, &table[94], sizeof *table);
}

static bool take_array(arguments *a, PyObject *object, ps_dtype first, ps_dtype last,
                       ps_array *to) {
    if (Py_TYPE(object) != numpy.array_type)
        return false;
    const numpy_array *array = (const numpy_array *)object;
    ps_dtype dtype = type_of(array->dtype);
    char order = array->dtype->byte_order;
    *to = view_of(a, array);
    return dtype >= first && dtype <= last && (order == '=' || order == '|');
}

static bool take_integer(PyObject *object, int64_t low, int64_t end, int64_t *to) {
    int overflow = 1;
    if (PyLong_CheckExact(object))
        *to = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow && *to >= low && *to < end;
}

static bool take_axes(PyObject *object, int ndim, uint64_t *axes) {
    int64_t axis;
    if (object == Py_None)
        *axes = UINT64_MAX >> (64 - ndim);
    else if (take_integer(object, -ndim, ndim, &axis))
        *axes = (uint64_t)1 << (axis < 0 ? -1 - axis : ndim - 1 - axis);
    else
        return false;
    return true;
}

static bool take_temperature(PyObject *object, double *to) {
    int64_t whole;
    if (PyFloat_CheckExact(object))
        *to = PyFloat_AsDouble(object);
    else
        *to = take_integer(object, 1, INT32_MAX, &whole) ? (double)whole : 0;
    return *to > 0 && *to < INFINITY;
}

static bool take_where(arguments *a, PyObject *object, const ps_array *x, ps_array *where) {
    *where = (ps_array){0};
    if (object == Py_None)
        return true;
    bool fits = take_array(a, object, PS_BOOL, PS_BOOL, where) && where->ndim <= x->ndim;
    for (int axis = -where->ndim; fits && axis < 0; axis++)
        fits = axis_size(where, axis) == 1 || axis_size(where, axis) == axis_size(x, axis);
    return fits;
}

/* The first arguments of every function here: x, temperature, where. */
typedef struct {
    arguments copies;
    PyObject *list;
    ps_array x, where;
    double temperature;
    int result_order;
} call;

static PyObject *item(const call *c, int index) { return PyList_GetItem(c->list, index); }

static bool open_call(call *c, uintptr_t list) {
    open_arguments(&c->copies, 0);
    c->list = (PyObject *)list;
    c->result_order = 0;
    return take_array(&c->copies, item(c, 0), PS_F32, PS_F16, &c->x) && c->x.ndim > 0 &&
           take_temperature(item(c, 1), &c->temperature) &&
           take_where(&c->copies, item(c, 2), &c->x, &c->where);
}

static bool has_shape(const ps_array *a, int ndim, const intptr_t *shape) {
    bool same = a->ndim == ndim;
    for (int axis = 0; same && axis < ndim; axis++)
        same = a->shape[axis] == shape[axis];
    return same;
}

typedef struct {
    uintptr_t first, end;
} extent;

static extent extent_of(const ps_array *a) {
    extent e = {(uintptr_t)a->data, (uintptr_t)a->data + (uintptr_t)dtype_size(a->dtype)};
    for (int axis = 0; axis < a->ndim; axis++)
        *(a->strides[axis] < 0 ? &e.first : &e.end) +=
            (uintptr_t)(a->shape[axis] - 1) * (uintptr_t)a->strides[axis];
    return e;
}

static bool lie_apart(const ps_array *a, const ps_array *b) {
    extent first = extent_of(a), second = extent_of(b);
    return first.end <= second.first || second.end <= first.first;
}

/* These two give a new reference, or NULL to decline. */
static PyObject *new_result(call *c, ps_dtype dtype, int ndim, const intptr_t *shape,
                            ps_array *to) {
    static const int numbers[] = {[PS_F32] = NUMPY_FLOAT,
                                  [PS_F64] = NUMPY_DOUBLE,
                                  [PS_F16] = NUMPY_HALF,
                                  [PS_I64] = sizeof(long) == 8 ? NUMPY_LONG : NUMPY_LONG_LONG};
    PyObject *array = numpy.new_array(numpy.array_type, numpy.dtype_from_number(numbers[dtype]),
                                      ndim, shape, NULL, NULL, c->result_order, NULL);
    if (array)
        *to = view_of(&c->copies, (const numpy_array *)array);
    else
        PyErr_Clear();
    return array;
}

static PyObject *given_result(call *c, PyObject *out, ps_dtype dtype, int ndim,
                              const intptr_t *shape, ps_array *to) {
    if (!take_array(&c->copies, out, dtype, dtype, to) || !has_shape(to, ndim, shape))
        return NULL;
    int flags = ((const numpy_array *)out)->flags;
    bool safe = flags & CONTIGUOUS && flags & WRITEABLE &&
                ((out == item(c, 0) && has_shape(&c->x, ndim, shape)) || lie_apart(to, &c->x)) &&
                (!c->where.dtype || lie_apart(to, &c->where));
    return safe ? Py_NewRef(out) : NULL;
}

static PyThreadState *begin_work(const call *c) {
    return batch_of(&c->x, 0).count < LEAST_WITHOUT_GIL ? NULL : PyEval_SaveThread();
}

static bool end_work(const call *c, PyThreadState *thread, int status, PyObject *result,
                     bool unwrap) {
    if (thread)
        PyEval_RestoreThread(thread);
    if (status != PS_OK)
        Py_CLEAR(result);
    else if (unwrap && !(result = numpy.unwrap_scalar(result)))
        PyErr_Clear();
    return result && PyList_SetItem(c->list, 0, result) == 0;
}

static ps_dtype at_least_float(ps_dtype dtype) { return dtype == PS_F64 ? PS_F64 : PS_F32; }

/* x, temperature, where, axis, out, op, keepdims */
int py_quick_softmax(uintptr_t list) {
    call c;
    uint64_t axes;
    if (!open_call(&c, list) || !take_axes(item(&c, 3), c.x.ndim, &axes))
        return false;
    PyObject *given = item(&c, 4);
    int op = (int)PyLong_AsLong(item(&c, 5)), ndim = 0;
    bool reduces = op == PS_LOGSUMEXP || op == PS_ENTROPY,
         keeps = !reduces || item(&c, 6) == Py_True;
    if (!keeps && item(&c, 6) != Py_False)
        return false;
    intptr_t shape[NUMPY_MAX_AXES];
    for (int axis = 0; axis < c.x.ndim; axis++) {
        bool summed = reduces && axes >> (c.x.ndim - 1 - axis) & 1;
        if (keeps || !summed)
            shape[ndim++] = summed ? 1 : c.x.shape[axis];
    }
    if (item(&c, 3) != Py_None &&
        (((const numpy_array *)item(&c, 0))->flags & CONTIGUOUS) == FORTRAN_ORDER)
        c.result_order = FORTRAN_ORDER;
    ps_dtype dtype = op == PS_ENTROPY ? at_least_float(c.x.dtype) : c.x.dtype;
    ps_array out;
    PyObject *result = given == Py_None ? new_result(&c, dtype, ndim, shape, &out)
                                        : given_result(&c, given, dtype, ndim, shape, &out);
    if (!result)
        return false;
    PyThreadState *thread = begin_work(&c);
    ps_softmax_options options = {.axes = axes, .temperature = c.temperature, .where = c.where};
    int status = ps_softmax(op, c.x, &options, out, (ps_array){0});
    return end_work(&c, thread, status, result, ndim == 0 && given == Py_None);
}

static bool are_ids(const ps_array *targets, size_t vocabulary) {
    batch_shape batch = batch_of(targets, 0);
    for (size_t i = 0; i < batch.count; i++)
        if ((uint64_t)read_integer(targets->dtype, batch_item(&batch, i, targets, 0)) >= vocabulary)
            return false;
    return true;
}

/* logits, temperature, where, targets */
int py_quick_token_logprobs(uintptr_t list) {
    call c;
    int64_t target;
    ps_array targets = {&target, PS_I64, 0, NULL, NULL}, out;
    if (!open_call(&c, list) ||
        !(take_integer(item(&c, 3), 0, INT64_MAX, &target) ||
          take_array(&c.copies, item(&c, 3), PS_I32, PS_I64, &targets)) ||
        !has_shape(&targets, c.x.ndim - 1, c.x.shape) || !are_ids(&targets, axis_size(&c.x, -1)))
        return false;
    PyObject *result = new_result(&c, at_least_float(c.x.dtype), targets.ndim, c.x.shape, &out);
    if (!result)
        return false;
    PyThreadState *thread = begin_work(&c);
    int status = ps_token_logprobs(c.x, targets, c.temperature, c.where, out);
    return end_work(&c, thread, status, result, true);
}

/* logits, temperature, where, k. The ids go second in the list. */
int py_quick_top_logprobs(uintptr_t list) {
    call c;
    int64_t k;
    if (!open_call(&c, list) || !take_integer(item(&c, 3), 0, (int64_t)axis_size(&c.x, -1) + 1, &k))
        return false;
    intptr_t shape[NUMPY_MAX_AXES];
    memcpy(shape, c.x.shape, (size_t)c.x.ndim * sizeof *shape);
    shape[c.x.ndim - 1] = (intptr_t)k;
    ps_array out, ids;
    PyObject *id_array = new_result(&c, PS_I64, c.x.ndim, shape, &ids), *result;
    if (!id_array || PyList_SetItem(c.list, 1, id_array) ||
        !(result = new_result(&c, at_least_float(c.x.dtype), c.x.ndim, shape, &out)))
        return false;
    PyThreadState *thread = begin_work(&c);
    int status = ps_top_logprobs(c.x, c.temperature, c.where, out, ids);
    return end_work(&c, thread, status, result, false);
}
