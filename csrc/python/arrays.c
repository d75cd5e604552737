/* The one reader of arrays. It takes ndarrays and DLPack tensors where they lie, and asks Python to
 * convert anything else. */
#include "python/arrays.h"

#include "python/abi.h"

#define TYPE(dtype) (1u << (dtype))
#define ANY_FLOAT (TYPE(PS_F32) | TYPE(PS_F64) | TYPE(PS_F16) | TYPE(PS_BF16))

static const struct {
    unsigned types;
    const char *converter;
} kinds[] = {
    [FLOATS] = {ANY_FLOAT, "floats"},
    [INTEGERS] = {TYPE(PS_I32) | TYPE(PS_I64), "integers"},
    [BOOLEANS] = {TYPE(PS_BOOL), "booleans"},
    [BOOLEANS_OR_FLOATS] = {TYPE(PS_BOOL) | ANY_FLOAT, "booleans_or_floats"},
    [BOOLEANS_OR_BITS] = {TYPE(PS_BOOL) | TYPE(PS_I32), "booleans"},
};

/* ml_dtypes' type gets its number at run time, so it is known by its name. */
static bool is_bfloat16(const numpy_dtype *dtype) {
    PyObject *text = PyObject_GetAttrString(dtype->scalar_type, "__name__");
    bool is_it = text && PyUnicode_CompareWithASCIIString(text, "bfloat16") == 0;
    Py_XDECREF(text);
    PyErr_Clear();
    return is_it;
}

static ps_dtype type_in_numpy(const numpy_dtype *dtype) {
    static const ps_dtype by_number[NUMPY_BUILT_IN_TYPES] = {
        [NUMPY_BOOL] = PS_BOOL,     [NUMPY_INT] = PS_I32,
        [NUMPY_LONG_LONG] = PS_I64, [NUMPY_LONG] = sizeof(long) == 4 ? PS_I32 : PS_I64,
        [NUMPY_FLOAT] = PS_F32,     [NUMPY_DOUBLE] = PS_F64,
        [NUMPY_HALF] = PS_F16};
    if (dtype->byte_order == '>') /* Every supported CPU is little-endian. */
        return PS_ABSENT;
    if ((unsigned)dtype->type_number < NUMPY_BUILT_IN_TYPES)
        return by_number[dtype->type_number];
    return is_bfloat16(dtype) ? PS_BF16 : PS_ABSENT;
}

static ps_dtype type_in_dlpack(const dl_tensor *t) {
    static const struct {
        uint8_t code, bits;
    } codes[] = {[PS_F32] = {DL_FLOAT, 32},   [PS_F64] = {DL_FLOAT, 64}, [PS_F16] = {DL_FLOAT, 16},
                 [PS_BF16] = {DL_BFLOAT, 16}, [PS_BOOL] = {DL_BOOL, 8},  [PS_I32] = {DL_INT, 32},
                 [PS_I64] = {DL_INT, 64}};
    for (ps_dtype dtype = PS_F32; dtype <= PS_I64; dtype++)
        if (t->code == codes[dtype].code && t->bits == codes[dtype].bits && t->lanes == 1)
            return dtype;
    return PS_ABSENT;
}

static bool view_ndarray(call *c, const numpy_array *a, ps_array *array) {
    ps_dtype dtype = type_in_numpy(a->dtype);
    if (!dtype)
        return false;
    intptr_t *sizes = take_words(c, 2 * (size_t)a->ndim), *strides = sizes + a->ndim;
    for (int axis = 0; axis < a->ndim; axis++) {
        sizes[axis] = a->shape[axis];
        strides[axis] = a->strides[axis];
    }
    if (dtype == PS_BF16 && !c->input_count)
        c->bfloat16 = hold(c, Py_NewRef((PyObject *)a->dtype));
    *array = (ps_array){a->data, dtype, a->ndim, sizes, strides};
    return true;
}

static bool view_dlpack(call *c, const dl_tensor *t, ps_array *array) {
    ps_dtype dtype = type_in_dlpack(t);
    if (!dtype || t->ndim > MAX_AXES || (t->device_type != DL_CPU && t->device_type != DL_PINNED))
        return false;
    intptr_t *sizes = take_words(c, 2 * (size_t)t->ndim), *strides = sizes + t->ndim, count = 1;
    for (int axis = t->ndim - 1; axis >= 0; count *= sizes[axis--]) {
        sizes[axis] = (intptr_t)t->shape[axis];
        strides[axis] = (t->strides ? (intptr_t)t->strides[axis] : count) * dtype_size(dtype);
    }
    /* A tensor without memory is empty, or only stands for numbers that are elsewhere. */
    *array = (ps_array){t->data ? t->data + t->byte_offset : (char *)sizes, dtype, t->ndim, sizes,
                        strides};
    return t->data || count == 0;
}

static bool is_false(PyObject *new_reference) {
    Py_XDECREF(new_reference);
    return new_reference == Py_False;
}

static PyObject *call_method(PyObject *object, PyObject *method) {
    return object && !PyErr_Occurred() ? PyObject_CallMethodObjArgs(object, method, NULL) : NULL;
}

static uintptr_t as_address(PyObject *new_reference) {
    uintptr_t address = new_reference ? (uintptr_t)PyLong_AsVoidPtr(new_reference) : 0;
    Py_XDECREF(new_reference);
    return address;
}

/* A tensor may only stand for numbers that are elsewhere, or its storage may have shrunk. PyTorch
 * describes it all the same. */
static bool lies_in_its_storage(PyObject *tensor, const ps_array *a) {
    PyObject *storage = call_method(tensor, name.untyped_storage);
    uintptr_t start = as_address(call_method(storage, name.data_ptr));
    uintptr_t bytes = as_address(call_method(storage, name.nbytes));
    Py_XDECREF(storage);
    extent e = extent_of(a);
    return !PyErr_Occurred() &&
           (!count_of(shape_of(a)) || (start && start <= e.first && e.end <= start + bytes));
}

static bool is_torchs_own(PyObject *type) {
    static _Atomic(PyObject *) known;
    if (!known) {
        PyObject *torch = PyImport_GetModule(name.torch);
        known = torch ? PyObject_GetAttr(torch, name.Tensor) : NULL;
        Py_XDECREF(torch);
    }
    return type == known;
}

/* The quick way to a PyTorch tensor. Its DLPack description shows neither its gradient nor a
 * negation that is still to be done. A subclass, which may mean anything, is left to Python. */
static bool view_tensor(call *c, PyObject *object, ps_array *array) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject *capsule = PyObject_GetAttr(type, name.__dlpack_c_exchange_api__);
    const dl_exchange *api = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    dl_tensor tensor;
    bool viewed = api && api->major == 1 && api->describe && is_torchs_own(type) &&
                  is_false(PyObject_GetAttr(object, name.requires_grad)) &&
                  is_false(call_method(object, name.is_neg)) &&
                  api->describe(object, &tensor) == 0 && view_dlpack(c, &tensor, array) &&
                  lies_in_its_storage(object, array);
    PyErr_Clear();
    return viewed;
}

bool view_array(call *c, PyObject *object, ps_array *array, bool *writeable) {
    *writeable = false;
    if (c->failed)
        return false;
    if (Py_TYPE(object) == numpy.array_type) {
        *writeable = ((const numpy_array *)object)->flags & NUMPY_WRITEABLE;
        return view_ndarray(c, (const numpy_array *)object, array);
    }
    *writeable = true;
    return view_tensor(c, object, array);
}

/* It keeps its tensor for as long as it is held, since it is never marked as used. Only a capsule
 * from our own converters is read: they have seen that the tensor owns its memory. */
bool view_converted(call *c, PyObject *object, ps_array *array, bool *writeable) {
    *writeable = false;
    if (!c->failed && PyCapsule_IsValid(object, "dltensor"))
        return view_dlpack(c, PyCapsule_GetPointer(object, "dltensor"), array);
    if (c->failed || !PyCapsule_IsValid(object, "dltensor_versioned"))
        return view_array(c, object, array, writeable);
    const dl_versioned *versioned = PyCapsule_GetPointer(object, "dltensor_versioned");
    *writeable = !(versioned->flags & DL_READ_ONLY);
    return versioned->major == 1 && view_dlpack(c, &versioned->tensor, array);
}

/* A Python number is an array with no axes. */
static bool view_number(call *c, PyObject *object, PyObject *keyword, ps_array *array) {
    element_bits number;
    if (PyLong_CheckExact(object))
        number.i64 = read_integer_from(c, object, keyword);
    else if (PyFloat_CheckExact(object))
        number.f64 = PyFloat_AsDouble(object);
    else
        return false;
    void *copy = memcpy(take_words(c, sizeof number / sizeof(intptr_t)), &number, sizeof number);
    *array = (ps_array){copy, PyLong_CheckExact(object) ? PS_I64 : PS_F64, 0, NULL, NULL};
    return true;
}

static bool view_after(call *c, const char *converter, PyObject *value, PyObject *keyword,
                       array_kind kind, ps_array *array) {
    bool writeable;
    PyObject *converted = convert(c, converter, value, keyword);
    return converted != Py_None && view_converted(c, converted, array, &writeable) &&
           kinds[kind].types & TYPE(array->dtype);
}

ps_array read_array_from(call *c, PyObject *value, PyObject *keyword, array_kind kind) {
    ps_array array;
    bool writeable;
    bool viewed =
        view_number(c, value, keyword, &array) || view_array(c, value, &array, &writeable);
    if (!(viewed && kinds[kind].types & TYPE(array.dtype)) &&
        !view_after(c, "exported", value, keyword, kind, &array) &&
        !view_after(c, kinds[kind].converter, value, keyword, kind, &array))
        fail(c, PyExc_TypeError, "%U can't be read as an array", keyword);
    if (c->failed)
        return (ps_array){0};
    c->inputs[c->input_count++] = (named_array){keyword, array};
    return array;
}

ps_array read_array(call *c, PyObject *keyword, array_kind kind) {
    return read_array_from(c, argument(c, keyword), keyword, kind);
}

ps_array read_optional(call *c, PyObject *keyword, array_kind kind) {
    return is_given(c, keyword) ? read_array(c, keyword, kind) : (ps_array){0};
}

ps_array read_rows(call *c, PyObject *keyword) {
    ps_array rows = read_array(c, keyword, FLOATS);
    if (!rows.ndim)
        refuse(c, "%U must have shape (..., V), but is a scalar", keyword);
    return rows;
}

void check_parts(call *c, const ps_array *lengths, const char *keyword, size_t total,
                 const char *whole) {
    if (lengths->ndim != 1)
        refuse(c, "%s must have one entry for each part, but has shape %R", keyword,
               shown(c, shape_of(lengths)));
    row_view row = only_row(lengths);
    size_t left = total, i = 0;
    for (; !c->failed && i < row.length && (uint64_t)integer_at(&row, i) <= left; i++)
        left -= (size_t)integer_at(&row, i);
    if (c->failed || (i == row.length && left == 0))
        return;
    PyObject *listed = HOLD(c, PyList_New((Py_ssize_t)row.length));
    for (i = 0; !c->failed && i < row.length; i++) {
        PyObject *length = PyLong_FromLongLong(integer_at(&row, i));
        c->failed = !length || PyList_SetItem(listed, (Py_ssize_t)i, length) != 0;
    }
    refuse(c, "%s must be 0 or more and add up to %s, %zu, but %S", keyword, whole, total,
           convert(c, "with_sum", listed, Py_None));
}

ps_array broadcast_to(call *c, const ps_array *a, shape s) {
    intptr_t *strides = take_words(c, (size_t)s.ndim);
    for (int axis = 0; axis < s.ndim; axis++)
        strides[axis] = axis_stride(a, axis - s.ndim);
    return (ps_array){a->data, a->dtype, s.ndim, s.sizes, strides};
}
