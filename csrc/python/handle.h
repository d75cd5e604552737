/* Turns a handle, as pysoftmax/_arrays.py makes it, into a ps_array. Include after Python.h.
 *
 * A handle is the address of an ndarray with a ps_dtype in its three low bits, which may be left
 * out for float32. Reading the object here costs nanoseconds; every way to get the same four fields
 * in Python costs microseconds. */
#include "pysoftmax.h"

/* The start of NumPy's PyArrayObject, which its ABI fixes: PyArray_DATA and its kin inline it. */
typedef struct {
    PyObject_HEAD char *data;
    int ndim;
    const intptr_t *shape, *strides;
} ndarray_head;

static ps_array from_handle(uintptr_t handle) {
    const ndarray_head *head = (const ndarray_head *)(handle & ~(uintptr_t)7);
    ps_array array = {0};
    ps_dtype dtype = handle & 7 ? handle & 7 : PS_F32;
    if (head)
        array = (ps_array){head->data, dtype, head->ndim, head->shape, head->strides};
    return array;
}
