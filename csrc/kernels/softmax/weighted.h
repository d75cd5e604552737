/* Sums of b * exp(x), and their logs. Terms may cancel, so these kernels exist only in double. */
#pragma once

#include "kernels/log.h"

/* An exponential or a sum below this may have lost digits to underflow. */
#define NEAR_UNDERFLOW 0x1p-900
/* A sum below this share of its largest term has lost too many digits to cancellation. */
#define LEAST_UNCANCELLED 0x1p-12

/* The fields of weighted_sums, for one vector. */
typedef struct {
    vec high, low, largest;
} term_sums;

TEMPLATE vec load_factors(const real *b, size_t count) { return vload_up_to(b, count, vzero()); }

/* A factor of 0 hides its exponent, whatever that is. */
TEMPLATE vec load_exponents(const real *x, const real *b, size_t count) {
    return vselect(vequal(load_factors(b, count), vzero()), vminus_inf(),
                   vload_up_to(x, count, vzero()));
}

/* x - max, which is 0 and not NaN at an infinite maximum. */
TEMPLATE vec below_max(vec x, vec max) { return vzero_where(vequal(x, max), vsub(x, max)); }

/* Adds b * e, where e is exp(x - max). */
TEMPLATE void add_term(term_sums *sums, vec x, vec max, vec b, vec e) {
    b = vzero_where(vequal(x, vminus_inf()), b);
    vec term = vmul(b, e);
    sums->high = vadd(sums->high, vkeep_where(vequal(x, max), term));
    sums->low = vadd(sums->low, vzero_where(vequal(x, max), term));
    sums->largest = vmax(sums->largest, vmul(vabs(b), vmax(e, vsplat(NEAR_UNDERFLOW))));
}

/* Adds `count` vectors of terms, which lie `step` apart and have `lanes` terms each. */
TEMPLATE void add_terms(int count, term_sums *sums, const real *x, ptrdiff_t x_step, const real *b,
                        ptrdiff_t b_step, size_t lanes, vec max) {
    vec exponents[INTERLEAVED], e[INTERLEAVED];
    EACH(j, count) {
        exponents[j] = load_exponents(x + j * x_step, b + j * b_step, lanes);
        e[j] = below_max(exponents[j], max);
    }
    vexp_each(count, e);
    EACH(j, count)
        add_term(sums, exponents[j], max, load_factors(b + j * b_step, lanes), e[j]);
}

TEMPLATE void weigh_vector_of_rows(const matrix *xs, const matrix *bs, size_t row, size_t lanes,
                                   ptrdiff_t n, weighted_sums *to) {
    const real *x = (const real *)xs->data + row, *b = (const real *)bs->data + row;
    ptrdiff_t size = sizeof(real), x_step = xs->column_stride / size,
              b_step = bs->column_stride / size, i;
    vec max = vminus_inf();
    for (i = 0; i < n; i++)
        max = vmax(max, load_exponents(x + i * x_step, b + i * b_step, lanes));
    term_sums sums = {vzero(), vzero(), vzero()};
    for (i = 0; i + INTERLEAVED <= n; i += INTERLEAVED)
        add_terms(INTERLEAVED, &sums, x + i * x_step, x_step, b + i * b_step, b_step, lanes, max);
    for (; i < n; i++)
        add_terms(1, &sums, x + i * x_step, 0, b + i * b_step, 0, lanes, max);
    vstore(to->max + row, max);
    vstore(to->high + row, sums.high);
    vstore(to->low + row, sums.low);
    vstore(to->largest + row, sums.largest);
}

static void weigh_in_lanes(const matrix *x, const matrix *b, size_t rows, size_t n,
                           weighted_sums *to) {
    assert(rows <= SHORT_BATCH && n <= SHORT_ROW);
    size_t row = 0;
    for (; row + LANES <= rows; row += LANES)
        weigh_vector_of_rows(x, b, row, LANES, (ptrdiff_t)n, to);
    if (row < rows)
        weigh_vector_of_rows(x, b, row, rows - row, (ptrdiff_t)n, to);
}

static void weigh_chunk(const double *x, const double *b, size_t n, weighted_sums *to, size_t row) {
    vec max = vsplat(to->max[row]);
    for (size_t i = 0; i < n; i += LANES)
        max = vmax(max, load_exponents(x + i, b + i, n - i));
    double top = vmax_across(max);
    max = vsplat(top);

    /* A new maximum shrinks what earlier chunks have summed. */
    if (top > to->max[row] && to->max[row] > -INFINITY) {
        double shrink = exp(to->max[row] - top);
        to->low[row] = (to->high[row] + to->low[row]) * shrink;
        to->high[row] = 0;
        to->largest[row] *= fmax(shrink, NEAR_UNDERFLOW);
    }
    to->max[row] = top;

    term_sums sums = {vzero(), vzero(), vsplat(to->largest[row])};
    if (n <= SHORT_ROW) {
        /* Every lane adds all the terms in order, which gives the bits of weigh_in_lanes. */
        real e[SHORT_ROW];
        for (size_t i = 0; i < n; i += LANES)
            vstore(e + i, vexp(below_max(load_exponents(x + i, b + i, n - i), max)));
        for (size_t i = 0; i < n; i++)
            add_term(&sums, vsplat(x[i]), max, vsplat(b[i]), vsplat(e[i]));
        to->high[row] += vmax_across(sums.high);
        to->low[row] += vmax_across(sums.low);
    } else {
        size_t i = 0;
        for (; i + INTERLEAVED * LANES <= n; i += INTERLEAVED * LANES)
            add_terms(INTERLEAVED, &sums, x + i, LANES, b + i, LANES, LANES, max);
        for (; i < n; i += LANES)
            add_terms(1, &sums, x + i, 0, b + i, 0, n - i, max);
        to->high[row] += vsum_across(sums.high);
        to->low[row] += vsum_across(sums.low);
    }
    to->largest[row] = vmax_across(sums.largest);
}

/* The whole number n for which x / 2^n lies within a factor of root 2 from 1. */
TEMPLATE vec nearest_exponent(vec x) {
    uint64_t bits[LANES];
    vstore(bits, vmul(x, vsplat(1.4142135623730951)));
    for (int i = 0; i < LANES; i++) /* The exponent field becomes the lowest bits of 2^52. */
        bits[i] = bits[i] >> 52 | 0x4330000000000000u;
    return vsub(vload(bits), vsplat(0x1p52 + 1023));
}

static void weighted_logs(const weighted_sums *sums, size_t rows, double *logs, double *signs) {
    for (size_t row = 0; row < rows; row += LANES) {
        vec max = vload(sums->max + row), high = vload(sums->high + row);
        vec low = vload(sums->low + row), sum = vadd(high, low), size = vabs(sum);
        vec sign = vselect(vless(sum, vzero()), vsplat(-1), vsplat(1));

        /* Dividing by a signed power of two brings the sum near 1, and loses nothing. */
        vec n = nearest_exponent(size), log_rest;
        vec unit = vmul(sign, vshift_to_exponent(vsub(vsplat(EXP_ROUNDER), n)));
        high = vmul(high, unit);
        low = vmul(low, unit);
        vlog_of_sums(1, 1, &high, &low, &log_rest);
        vec result = vadd(max, vfma(n, vsplat(LN2_HIGH), vfma(n, vsplat(LN2_LOW), log_rest)));

        vec least =
            vfma(vload(sums->largest + row), vsplat(LEAST_UNCANCELLED), vsplat(NEAR_UNDERFLOW));
        result = vselect(vless(least, size), result, vsplat(NAN));
        result = vselect(vless(size, vsplat(1 / NEAR_UNDERFLOW)), result, vsplat(NAN));

        /* A row with no term has a sum of 0, unless its maximum overlooked a NaN. */
        vmask empty = vequal(vadd(max, size), vminus_inf());
        vstore(logs + row, vselect(empty, max, result));
        vstore(signs + row, vzero_where(empty, sign));
    }
}
