/* Shared by the functions that give ids for a batch of rows. */
#pragma once

#include "kernels/table.h"

/* Reads rows into columns that lie LANE_PITCH apart, so that each row is in a lane of its own. */
static inline void read_lanes(const real_kernels *real, const batch_shape *batch, const ps_array *a,
                              size_t first, size_t rows, void *to) {
    ptrdiff_t offsets[SHORT_BATCH];
    matrix m = {batch_item(batch, first, a, 1), a->dtype, axis_stride(a, -2), axis_stride(a, -1),
                batch->ndim > 1 ? offsets : NULL};
    for (size_t row = 0; m.row_offsets && row < rows; row++)
        offsets[row] = batch_item(batch, first + row, a, 1) - m.data;
    real->read_transposed(&m, rows, axis_size(a, -1), to, LANE_PITCH);
}

/* The same for logits, with -inf where they are not allowed. `biases` is scratch of their size. */
static inline void read_allowed_lanes(const real_kernels *real, const batch_shape *batch,
                                      const ps_array *logits, const ps_array *allowed, size_t first,
                                      size_t rows, void *to, void *biases) {
    read_lanes(real, batch, logits, first, rows, to);
    size_t n = axis_size(logits, -1);
    if (allowed->dtype == PS_BOOL) {
        read_lanes(real, batch, allowed, first, rows, biases);
        real->hide(to, biases, n * LANE_PITCH);
    }
    for (size_t row = 0; allowed->dtype == PS_I32 && row < rows; row++) {
        row_view words = batch_row(batch, first + row, allowed);
        for (size_t word = 0; 32 * word < n; word++) {
            uint32_t banned =
                word < words.length ? ~(uint32_t)integer_at(&words, word) : UINT32_MAX;
            for (size_t i; banned && (i = 32 * word + lowest_bit(banned)) < n; banned &= banned - 1)
                write_real(real->dtype,
                           (char *)to + (i * LANE_PITCH + row) * (size_t)dtype_size(real->dtype),
                           -INFINITY);
        }
    }
}

static inline double sampling_nanoseconds(size_t rows, size_t vocabulary) {
    return (double)rows * (200 + 0.25 * (double)vocabulary);
}

/* The status of the first row that failed. Each row has `per_row` of the ids. */
static inline ps_status first_failure(const int64_t *ids, size_t count, size_t per_row) {
    for (size_t i = 0; i < count; i += per_row)
        if (ids[i] < 0)
            return (ps_status)ids[i];
    return PS_OK;
}
