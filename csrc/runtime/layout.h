/* Finds things in strided, broadcast arrays. Axes count from the end: -1 is the last. */
#pragma once

#include "runtime/element.h"

/* A two-dimensional window on an array. Row r starts at row_offsets[r] if those are given. */
typedef struct {
    char *data;
    ps_dtype dtype;
    ptrdiff_t row_stride, column_stride;
    const ptrdiff_t *row_offsets;
} matrix;

static inline char *matrix_row(const matrix *m, size_t row) {
    return m->data + (m->row_offsets ? m->row_offsets[row] : (ptrdiff_t)row * m->row_stride);
}

/* The part from one row and column on. */
static inline matrix submatrix(const matrix *m, size_t row, size_t column) {
    matrix part = *m;
    part.data += (ptrdiff_t)column * m->column_stride;
    if (m->row_offsets)
        part.row_offsets += row;
    else
        part.data += (ptrdiff_t)row * m->row_stride;
    return part;
}

static inline size_t axis_size(const ps_array *a, int axis) {
    return a->ndim + axis < 0 ? 1 : (size_t)a->shape[a->ndim + axis];
}

/* 0 for an axis that broadcasts. */
static inline ptrdiff_t axis_stride(const ps_array *a, int axis) {
    return axis_size(a, axis) == 1 ? 0 : a->strides[a->ndim + axis];
}

static inline bool is_contiguous(const ps_array *a, bool fortran) {
    ptrdiff_t step = dtype_size(a->dtype);
    for (int i = 0; i < a->ndim; i++) {
        int axis = fortran ? i : a->ndim - 1 - i;
        if (a->shape[axis] > 1 && a->strides[axis] != step)
            return false;
        step *= a->shape[axis];
    }
    return true;
}

/* The addresses that an array with some elements spans. */
typedef struct {
    uintptr_t first, end;
} extent;

static inline extent extent_of(const ps_array *a) {
    extent e = {(uintptr_t)a->data, (uintptr_t)a->data + (uintptr_t)dtype_size(a->dtype)};
    for (int axis = 0; axis < a->ndim; axis++)
        *(a->strides[axis] < 0 ? &e.first : &e.end) +=
            (uintptr_t)(a->shape[axis] - 1) * (uintptr_t)a->strides[axis];
    return e;
}

/* The leading axes of an array. */
typedef struct {
    int ndim;
    const intptr_t *shape;
    size_t count;
} batch_shape;

static inline batch_shape batch_of(const ps_array *a, int item_axes) {
    batch_shape batch = {a->ndim > item_axes ? a->ndim - item_axes : 0, a->shape, 1};
    for (int axis = 0; axis < batch.ndim; axis++)
        batch.count *= (size_t)a->shape[axis];
    return batch;
}

/* The start of a batch's index-th item, in an array whose last item_axes axes form an item. */
static inline char *batch_item(const batch_shape *batch, size_t index, const ps_array *a,
                               int item_axes) {
    char *item = a->data;
    if (batch->ndim == 1) /* the usual case, which needs no division */
        return index && a->dtype ? item + (ptrdiff_t)index * axis_stride(a, -1 - item_axes) : item;
    for (int back = 1; index && back <= batch->ndim && back + item_axes <= a->ndim; back++) {
        size_t size = (size_t)batch->shape[batch->ndim - back];
        item += (ptrdiff_t)(index % size) * axis_stride(a, -back - item_axes);
        index /= size;
    }
    return item;
}

/* One row along the last axis. */
typedef struct {
    char *data;
    ps_dtype dtype;
    ptrdiff_t stride;
    size_t length;
} row_view;

static inline row_view batch_row(const batch_shape *batch, size_t index, const ps_array *a) {
    return (row_view){batch_item(batch, index, a, 1), a->dtype, axis_stride(a, -1),
                      axis_size(a, -1)};
}

static inline row_view only_row(const ps_array *a) { return batch_row(&(batch_shape){0}, 0, a); }

static inline double real_at(const row_view *row, size_t i) {
    return read_real(row->dtype, row->data + (ptrdiff_t)i * row->stride);
}

static inline int64_t integer_at(const row_view *row, size_t i) {
    return read_integer(row->dtype, row->data + (ptrdiff_t)i * row->stride);
}

/* An element of any numeric type. */
static inline double number_in(ps_dtype dtype, const char *from) {
    return dtype >= PS_I32 ? (double)read_integer(dtype, from) : read_real(dtype, from);
}

/* A matrix of one row: the elements from first on. */
static inline matrix row_from(const row_view *row, size_t first) {
    return (matrix){row->data + (ptrdiff_t)first * row->stride, row->dtype, 0, row->stride, NULL};
}

/* Whether a row is a plain C array of the wanted type, which kernels use without a copy. */
static inline bool is_c_array(const matrix *m, size_t row, ps_dtype wanted) {
    return m->dtype == wanted && m->column_stride == dtype_size(wanted) &&
           ((uintptr_t)matrix_row(m, row) & (uintptr_t)(dtype_size(wanted) - 1)) == 0;
}
