/* Reads Python's arguments. In C, finding an array's data, shape, strides and type costs
 * nanoseconds; every way to get them in Python costs microseconds. */
#ifndef PS_PYTHON_ARGUMENTS_H
#define PS_PYTHON_ARGUMENTS_H

#include <Python.h>

#include "python/bindings.h"
#include "runtime/layout.h"

/* The starts of NumPy's objects, which its ABI fixes: PyArray_DATA and its kin inline them. */
typedef struct {
    PyObject_HEAD PyTypeObject *scalar_type;
    char kind, code, byte_order;
} numpy_dtype;

typedef struct {
    PyObject_HEAD char *data;
    int ndim;
    const intptr_t *shape, *strides;
    PyObject *base;
    numpy_dtype *dtype;
    int flags;
} numpy_array;

enum { NUMPY_MAX_AXES = 64, MOST_ARRAYS = 16 };

/* Once the GIL is released, another thread may replace an array's shape, so this holds copies. */
typedef struct {
    PyObject *tuple;
    Py_ssize_t taken;
    size_t axes_used;
    intptr_t axes[2 * NUMPY_MAX_AXES * MOST_ARRAYS];
    element_bits scalars[2 * MOST_ARRAYS];
} arguments;

static inline void open_arguments(arguments *a, uintptr_t tuple) {
    a->tuple = (PyObject *)tuple;
    a->taken = 0;
    a->axes_used = 0;
}

/* PS_ABSENT for a type that NumPy doesn't know or C doesn't read. */
static inline ps_dtype type_of(const numpy_dtype *dtype) {
    switch (dtype->code) {
    case 'f':
        return PS_F32;
    case 'd':
        return PS_F64;
    case 'g':
        return sizeof(long double) == 8 ? PS_F64 : PS_ABSENT;
    case 'e':
        return PS_F16;
    case '?':
        return PS_BOOL;
    case 'i':
        return PS_I32;
    case 'l':
        return sizeof(long) == 4 ? PS_I32 : PS_I64;
    case 'q':
        return PS_I64;
    default:
        return PS_ABSENT;
    }
}

static inline ps_array view_of(arguments *a, const numpy_array *array) {
    intptr_t *shape = a->axes + a->axes_used, *strides = shape + array->ndim;
    a->axes_used += 2 * (size_t)array->ndim;
    for (int axis = 0; axis < array->ndim; axis++) {
        shape[axis] = array->shape[axis];
        strides[axis] = array->strides[axis];
    }
    /* The one other type that the Python layer lets through is bfloat16. */
    ps_dtype dtype = type_of(array->dtype);
    return (ps_array){array->data, dtype ? dtype : PS_BF16, array->ndim, shape, strides};
}

static inline PyObject *next_object(arguments *a) { return PyTuple_GetItem(a->tuple, a->taken++); }
static inline int64_t next_integer(arguments *a) { return PyLong_AsLongLong(next_object(a)); }
static inline double next_real(arguments *a) { return PyFloat_AsDouble(next_object(a)); }
static inline void *next_address(arguments *a) { return PyLong_AsVoidPtr(next_object(a)); }

/* An ndarray, None, or an int or float, which counts as an array with no axes. */
static inline ps_array next_array(arguments *a) {
    element_bits *scalar = &a->scalars[a->taken];
    PyObject *object = next_object(a);
    if (object == Py_None)
        return (ps_array){0};
    if (PyLong_CheckExact(object)) {
        scalar->i64 = PyLong_AsLongLong(object);
        return (ps_array){scalar, PS_I64, 0, NULL, NULL};
    }
    if (PyFloat_CheckExact(object)) {
        scalar->f64 = PyFloat_AsDouble(object);
        return (ps_array){scalar, PS_F64, 0, NULL, NULL};
    }
    return view_of(a, (const numpy_array *)object);
}

#define RETURN_WITHOUT_GIL(call)                                                                   \
    do {                                                                                           \
        PyThreadState *thread = PyEval_SaveThread();                                               \
        int result = (call);                                                                       \
        PyEval_RestoreThread(thread);                                                              \
        return result;                                                                             \
    } while (0)

#endif
