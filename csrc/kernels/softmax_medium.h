/* The softmax of rows that are a few vectors long. Lanes run along a row, but the steps across
 * lanes, which would cost as much as the rest, are taken for LANES rows at once. */
#ifndef PS_KERNELS_SOFTMAX_MEDIUM_H
#define PS_KERNELS_SOFTMAX_MEDIUM_H

#include "kernels/softmax_short.h"

/* Lane i of the result is the maximum, or the sum, of rows[i]. */
TEMPLATE vec reduce_each(vec rows[LANES], bool max) {
    vtranspose(rows);
    UNROLL
    for (int half = LANES / 2; half; half /= 2) {
        UNROLL
        for (int i = 0; i < half; i++)
            rows[i] = max ? vmax(rows[i], rows[i + half]) : vadd(rows[i], rows[i + half]);
    }
    return rows[0];
}

TEMPLATE vec max_by_lane(const real *x, size_t n) {
    assert(n >= LANES);
    vec max = vload(x + n - LANES);
    for (size_t i = 0; i + LANES < n; i += LANES)
        max = vmax(max, vload(x + i));
    return max;
}

/* exp(d) of up to `count` elements, which a softmax stores. */
TEMPLATE vec exp_step(ps_softmax_op op, bool simple, const real *x, size_t count, const shifter *s,
                      real *to, vec *moment) {
    vec d = shifted(s, vload_up_to(x, count, vminus_inf()), simple), e = vexp(d);
    if (op == PS_SOFTMAX)
        vstore_up_to(to, e, count);
    if (op == PS_ENTROPY)
        *moment = vadd(*moment, moment_term(d, e));
    return e;
}

TEMPLATE exact_sum sum_by_lane(ps_softmax_op op, bool simple, const real *x, size_t n,
                               const shifter *s, real *to, vec *moment) {
    exact_sum sum = exact_zero();
    *moment = vzero();
    size_t i = 0;
    for (; i + 2 * LANES <= n; i += 2 * LANES) {
        for (size_t byte = 0; byte < 2 * sizeof(vec); byte += CACHE_LINE) {
            PREFETCH_TO_L2((uintptr_t)(x + i) + MEDIUM_AHEAD_BYTES + byte);
            PREFETCH_TO_L2((uintptr_t)(to + i) + MEDIUM_AHEAD_BYTES + byte);
        }
        vec first = exp_step(op, simple, x + i, LANES, s, to + i, moment);
        vec second = exp_step(op, simple, x + i + LANES, LANES, s, to + i + LANES, moment);
        if (op != PS_SOFTMAX) /* A log must not lose a tiny term beside the maximum's 1. */
            exact_add(&sum, first);
        exact_add(&sum, op == PS_SOFTMAX ? vadd(first, second) : second);
    }
    for (; i < n; i += LANES)
        exact_add(&sum, exp_step(op, simple, x + i, n - i, s, to + i, moment));
    return sum;
}

TEMPLATE void medium_band(ps_softmax_op op, matrix x, size_t rows, const size_t *lengths,
                          const temperature *t, matrix to, real *results) {
    vec highs[LANES], lows[LANES], lane_moments[LANES];
    real max[LANES], high[LANES], low[LANES], moment[LANES] = {0};
    for (size_t row = 0; row < LANES; row++)
        highs[row] =
            row < rows ? max_by_lane((const real *)matrix_row(&x, row), lengths[row]) : vzero();
    vstore(max, reduce_each(highs, true));

    for (size_t row = 0; row < rows; row++) {
        const real *from = (const real *)matrix_row(&x, row);
        real *into = (real *)matrix_row(&to, row);
        shifter s = make_shifter(vsplat(max[row]), t);
        exact_sum sum =
            is_simple(t, max[row])
                ? sum_by_lane(op, true, from, lengths[row], &s, into, &lane_moments[row])
                : sum_by_lane(op, false, from, lengths[row], &s, into, &lane_moments[row]);
        highs[row] = exact_high(sum);
        lows[row] = sum.low;
    }
    for (size_t row = rows; row < LANES; row++)
        highs[row] = lows[row] = lane_moments[row] = vzero();
    /* The high parts add up exactly while the sum is near 1, which is where its log needs that. */
    vstore(high, reduce_each(highs, false));
    vstore(low, reduce_each(lows, false));
    if (op == PS_ENTROPY)
        vstore(moment, reduce_each(lane_moments, false));

    real inverse[LANES];
    vstore(inverse, inverse_of_sum(vload(high), vload(low)));
    for (size_t row = 0; row < rows && op == PS_SOFTMAX; row++)
        scale_from((real *)matrix_row(&to, row), 0, lengths[row], vsplat(inverse[row]));
    if (op != PS_SOFTMAX)
        finish_vector(op, MEDIUM_ROW, vload(max), vload(high), vload(low), vload(moment), results);
    for (size_t row = 0; row < rows && op == PS_LOG_SOFTMAX; row++)
        log_probs(matrix_row(&x, row), lengths[row], max[row], t, results[LOG_SUMS + row],
                  matrix_row(&to, row));
}

static void medium_rows(ps_softmax_op op, const matrix *x, size_t rows, const size_t *lengths,
                        const temperature *t, const matrix *to, void *results) {
    assert(rows <= SHORT_BATCH && is_plain(x, 0, REAL_DTYPE) && is_plain(to, 0, REAL_DTYPE));
    for (size_t row = 0; row < rows; row += LANES) {
        matrix from = submatrix(x, row, 0), into = submatrix(to, row, 0);
        if (op == PS_SOFTMAX)
            medium_band(PS_SOFTMAX, from, min_size(rows - row, LANES), lengths + row, t, into,
                        (real *)results + row);
        else
            medium_band(op, from, min_size(rows - row, LANES), lengths + row, t, into,
                        (real *)results + row);
    }
}

#endif
