/* Arrays on their way into C. */
#pragma once

#include "python/shapes.h"

/* What an argument may hold. Each kind has a function in `converters`. */
typedef enum { FLOATS, INTEGERS, BOOLEANS, BOOLEANS_OR_FLOATS, BOOLEANS_OR_BITS } array_kind;

/* False unless it is an ndarray or a tensor that C reads as it is. The second also takes a DLPack
 * capsule. */
bool view_array(call *c, PyObject *object, ps_array *array, bool *writeable);
bool view_converted(call *c, PyObject *object, ps_array *array, bool *writeable);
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

static inline int64_t integer_in(const ps_array *a, size_t flat_index) {
    batch_shape all = batch_of(a, 0);
    return read_integer(a->dtype, batch_item(&all, flat_index, a, 0));
}
