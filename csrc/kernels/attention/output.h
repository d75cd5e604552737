/* Merges accumulators, and normalises them. */
#pragma once

#include "kernels/attention/prefill.h"
#include "kernels/move.h"

TEMPLATE void merge_vector(float *to, vec keep, const float *from, vec add) {
    vstore(to, vfma(vload(to), keep, vmul(vload(from), add)));
}

static void merge_rows(float *to, const float *keep, const float *from, const float *add,
                       size_t dim, size_t rows, size_t pitch) {
    for (size_t row = 0; row < rows; row++, to += pitch, from += pitch) {
        vec own_keep = vsplat(keep[row]), own_add = vsplat(add[row]);
        for (size_t i = 0; i < dim; i += LANES)
            merge_vector(to + i, own_keep, from + i, own_add);
    }
}

static void merge_lanes(float *to, const float *keep, const float *from, const float *add,
                        size_t dim) {
    for (size_t i = 0; i < dim; i++, to += PREFILL_BLOCK, from += PREFILL_BLOCK)
        for (size_t lane = 0; lane < PREFILL_BLOCK; lane += LANES)
            merge_vector(to + lane, vload(keep + lane), from + lane, vload(add + lane));
}

/* Adding 0 drops the sign of a zero, which depends on how many empty segments were merged. */
TEMPLATE vec normalised(const float *sums, vec factor) {
    return vfma(vload(sums), factor, vzero());
}

/* Each row's whole vectors go straight out, and the rest is left in `from`. */
TEMPLATE void write_scaled_as(ps_dtype dtype, matrix m, size_t rows, size_t whole, size_t dim,
                              float *from, size_t pitch, const float *factors) {
    for (size_t row = 0; row < rows; row++, from += pitch) {
        char *to = matrix_row(&m, row);
        vec factor = vsplat(factors[row]);
        size_t i = 0;
        for (; i < whole; i += LANES)
            vstore_as(dtype, to + i * (size_t)dtype_size(dtype), normalised(from + i, factor));
        for (; i < dim; i += LANES)
            vstore(from + i, normalised(from + i, factor));
    }
}

static void write_scaled(const matrix *to, size_t rows, size_t dim, float *from, size_t pitch,
                         const float *factors) {
    size_t whole = to->column_stride == dtype_size(to->dtype) ? dim / LANES * LANES : 0;
    WITH_DTYPE(to->dtype, write_scaled_as, *to, rows, whole, dim, from, pitch, factors);
    matrix rest = submatrix(to, 0, whole);
    if (whole < dim)
        write_rows(&rest, rows, dim - whole, from + whole, pitch);
}

static void scale_lanes(float *accumulator, size_t dim, const float *factors) {
    for (size_t i = 0; i < dim; i++, accumulator += PREFILL_BLOCK)
        for (size_t lane = 0; lane < PREFILL_BLOCK; lane += LANES)
            vstore(accumulator + lane, normalised(accumulator + lane, vload(factors + lane)));
}
