/* Arrays on their way into C and out of it. */
#ifndef PS_PYTHON_ARRAYS_H
#define PS_PYTHON_ARRAYS_H

#include "python/call.h"

/* What an argument may hold. Each kind has a function in `converters`. */
typedef enum { FLOATS, INTEGERS, BOOLEANS, BOOLEANS_OR_FLOATS, BOOLEANS_OR_BITS } array_kind;

/* arrays.c */
/* False unless it is an ndarray, a tensor or a DLPack capsule that C reads as it is. */
bool view_array(call *c, PyObject *object, ps_array *array, bool *writeable);
/* Any array-like. */
ps_array read_array_from(call *c, PyObject *value, PyObject *keyword, array_kind kind);
ps_array read_array(call *c, PyObject *keyword, array_kind kind);
/* Absent if it is None. */
ps_array read_optional(call *c, PyObject *keyword, array_kind kind);
/* Floats whose last axis is the vocabulary. */
ps_array read_rows(call *c, PyObject *keyword);
/* The lengths of consecutive parts must add up to `total`, which is `whole` in words. */
void check_parts(call *c, const ps_array *lengths, const char *keyword, size_t total,
                 const char *whole);
/* A view with strides of 0 along the axes that grow. */
ps_array broadcast_to(call *c, const ps_array *a, shape s);
bool is_contiguous(const ps_array *a, bool fortran);

static inline int64_t integer_in(const ps_array *a, size_t flat_index) {
    batch_shape all = batch_of(a, 0);
    return read_integer(a->dtype, batch_item(&all, flat_index, a, 0));
}

/* results.c */
typedef struct {
    PyObject *object;
    ps_array array;
} result;

#define NO_RESULT ((result){Py_None, {0}})

/* NumPy has no bfloat16 of its own, so that gives float32 unless the first input brought one. */
result new_result(call *c, ps_dtype dtype, shape s, bool fortran);
/* The call's `out`, or else a new result. Call it after all inputs have been read. The work may be
 * in place on `x`, which may be null. */
result open_output(call *c, ps_dtype dtype, shape s, bool fortran, const ps_array *x);
/* Call once the work is done. */
PyObject *close_output(call *c, const result *r);
/* A new result with no axes becomes a NumPy scalar, or a Python one. */
PyObject *as_scalar(call *c, PyObject *array);
PyObject *as_python_scalar(call *c, const result *r);
/* Both as a tuple, or the first alone if the second is None. */
PyObject *with_extra(call *c, PyObject *first, PyObject *second);

#endif
