/* NumPy's rules for shapes, and errors that show them. */
#pragma once

#include "python/call.h"

typedef struct {
    int ndim;
    const intptr_t *sizes;
} shape;

static inline shape shape_of(const ps_array *a) { return (shape){a->ndim, a->shape}; }
static inline shape all_but_last(shape s, int axes) {
    return (shape){s.ndim > axes ? s.ndim - axes : 0, s.sizes};
}
static inline size_t count_of(shape s) {
    return batch_of(&(ps_array){.ndim = s.ndim, .shape = s.sizes}, 0).count;
}
static inline shape last_axes(shape s, int axes) {
    return s.ndim > axes ? (shape){axes, s.sizes + s.ndim - axes} : s;
}

/* A shape from its sizes, which lasts until the end of the block. */
#define SHAPE(...)                                                                                 \
    ((shape){(int)(sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t)),                              \
             (const intptr_t *)(size_t[]){__VA_ARGS__}})
#define SCALAR ((shape){0, NULL})

bool same_shape(shape a, shape b);
shape joined(call *c, shape first, shape second);
/* False if the two don't broadcast. */
bool broadcast(call *c, shape a, shape b, shape *both);
/* `meaning` says in words what `to` is. An absent array passes. */
void check_broadcasts(call *c, const ps_array *a, PyObject *keyword, shape to, const char *meaning);
/* Held tuples, for messages. */
PyObject *shown(call *c, shape s);
PyObject *shown_index(call *c, shape s, size_t flat_index);
/* A ValueError that ends with the shape of every array read so far. */
void fail_shapes(call *c, const char *format, ...);
