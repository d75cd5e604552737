/* Arrays on their way out of C. */
#pragma once

#include "python/arrays.h"

typedef struct {
    PyObject *object;
    ps_array array;
} result;

static inline ps_dtype at_least_float32(ps_dtype dtype) {
    return dtype == PS_F64 ? PS_F64 : PS_F32;
}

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
