/* Reads a mask as repeats of equal elements, so that ranges which it hides cost nothing more, and
 * those which it leaves alone cost what they would without it. */
#pragma once

#include "attention/panel.h"

/* Masks this low are usually meant to hide. */
#define LARGE_NEGATIVE -1e4

/* Scores are floats. A float64 mask beyond this is squeezed into what is left of their range, so
 * that it stays finite and keeps its order. */
#define SQUEEZED 0x1p120

static inline bool is_squeezed(double bias) {
    return (fabs(bias) > SQUEEZED) & (fabs(bias) < INFINITY);
}

static inline float mask_value(const row_view *mask, size_t key) {
    double bias = real_at(mask, key);
    if (mask->dtype == PS_F64 && is_squeezed(bias))
        bias = copysign(SQUEEZED * (1 + log2(fabs(bias) / SQUEEZED) / 8), bias);
    return (float)bias;
}

static inline row_view mask_row(const panel *p, size_t row) {
    return (row_view){matrix_row(&p->mask, row), p->mask.dtype, p->mask.column_stride,
                      p->window_keys.end};
}

/* If a panel's part of each column is in one piece, whole columns are quick to compare. */
bool can_read_by_columns(const attention_job *job, const sequence_plan *plan);
void prepare_mask(panel *p);
/* Whether the mask hides a key from the query at its own position, and from the last one. */
bool is_likely_padding(const panel *p, size_t key);
/* Where the repeats of `value` from `key` on end. */
size_t end_of_repeats(const panel *p, const row_view *mask, double value, size_t key, size_t end);
/* The first key from `first` on whose mask is above `floor`, or `end`. */
size_t first_above(const panel *p, size_t row, double floor, size_t first, size_t end);
/* The keys with a large negative mask around one, within the panel's window. */
key_gap gap_around(panel *p, size_t row, size_t key);
/* Puts keys [first, end) of a tile's mask in the bias buffer, laid out like a block's scores. */
void load_bias(const panel *p, size_t first_row, size_t origin, size_t first, size_t end);

/* finite_mask.c: whether keys [first, end) surely get a weight of exactly 0 under this bias. */
bool provably_weightless(panel *p, double bias, size_t first, size_t end);
