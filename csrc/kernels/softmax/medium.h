/* The softmax of rows that are a few vectors long. Lanes run along a row, but the steps across
 * lanes, which would cost as much as the rest, are taken for LANES rows at once. */
#ifndef PS_KERNELS_SOFTMAX_MEDIUM_H
#define PS_KERNELS_SOFTMAX_MEDIUM_H

#include "kernels/softmax/short.h"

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
    assert(n >= 4 * LANES);
    vec max = max_of_four(x + n - 4 * LANES);
    for (size_t i = 0; i + 4 * LANES < n; i += 4 * LANES)
        max = vmax(max, max_of_four(x + i));
    return max;
}

/* A row's sums so far. A softmax's own adds its terms in pairs, but a log must not lose a tiny term
 * beside the maximum's 1. */
typedef struct {
    exact_sum paired, single;
    vec moment;
} lane_totals;

/* Takes one or two vectors of a row, the last of which has `last` elements. A softmax stores them.
 * Four at a time were no faster, since the next row overlaps with this one anyway.
 */
TEMPLATE void exp_step(ps_softmax_op op, bool simple, int vectors, size_t last, const real *x,
                       const shifter *s, real *to, lane_totals *sums) {
    vec d[2], e[2];
    EACH(j, vectors)
        e[j] = d[j] = shifted(
            s, vload_up_to(x + j * LANES, j + 1 < vectors ? LANES : last, vminus_inf()), simple);
    vexp_each(vectors, e);
    EACH(j, vectors) {
        if (is_softmax(op))
            vstore_up_to(to + j * LANES, e[j], j + 1 < vectors ? LANES : last);
        if (op == PS_ENTROPY)
            sums->moment = vadd(sums->moment, moment_term(d[j], e[j]));
        if (op != PS_SOFTMAX)
            exact_add(&sums->single, e[j]);
        if (j % 2 || j + 1 == vectors)
            exact_add(&sums->paired, j % 2 ? vadd(e[j - 1], e[j]) : e[j]);
    }
}

TEMPLATE exact_sum sum_by_lane(ps_softmax_op op, bool simple, const real *x, size_t n,
                               const shifter *s, real *to, vec *moment) {
    lane_totals sums = {exact_zero(), exact_zero(), vzero()};
    for (; n >= 2 * LANES; n -= 2 * LANES, x += 2 * LANES, to += 2 * LANES) {
        for (size_t byte = 0; byte < 2 * sizeof(vec); byte += CACHE_LINE) {
            PREFETCH_TO_L2((uintptr_t)x + MEDIUM_AHEAD_BYTES + byte);
            PREFETCH_TO_L2((uintptr_t)to + MEDIUM_AHEAD_BYTES + byte);
        }
        exp_step(op, simple, 2, LANES, x, s, to, &sums);
    }
    EACH(j, 2)
        if (ceil_div(n, LANES) == (size_t)j + 1)
            exp_step(op, simple, j + 1, n - (size_t)j * LANES, x, s, to, &sums);
    *moment = op == PS_SOFTMAX_AND_LSE ? loss_of(sums.paired, sums.single) : sums.moment;
    return is_softmax(op) ? sums.paired : sums.single;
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
    if (op == PS_ENTROPY || op == PS_SOFTMAX_AND_LSE)
        vstore(moment, reduce_each(lane_moments, false));

    real inverse[LANES];
    vstore(inverse, inverse_of_sum(vload(high), vload(low)));
    for (size_t row = 0; row < rows && is_softmax(op); row++)
        scale_from((real *)matrix_row(&to, row), 0, lengths[row], vsplat(inverse[row]));
    if (op != PS_SOFTMAX)
        finish_vector(op, MEDIUM_ROW, vload(max), vload(high), vload(low), vload(moment), results);
    for (size_t row = 0; row < rows && op == PS_LOG_SOFTMAX; row++)
        log_probs(matrix_row(&x, row), lengths[row], max[row], t, results[LOG_SUMS + row],
                  matrix_row(&to, row));
}

static void medium_rows(ps_softmax_op op, const matrix *x, size_t rows, const size_t *lengths,
                        const temperature *t, const matrix *to, void *results) {
    assert(rows <= SHORT_BATCH && is_c_array(x, 0, REAL_DTYPE) && is_c_array(to, 0, REAL_DTYPE));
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
