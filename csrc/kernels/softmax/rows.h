/* The steps of a softmax on plain rows. */
#pragma once

#include "kernels/exp.h"

/* Turns x into d = (x - max) / temperature. */
typedef struct {
    vec minus_max, shrink, high, low;
} shifter;

TEMPLATE shifter make_shifter(vec max, const temperature *t) {
    /* A row of -inf keeps d = -inf by not being shifted. */
    vec shift = vzero_where(vequal(max, vminus_inf()), max), shrink = vsplat(t->shrink);
#ifdef PS_DOUBLE
    vec high = vsplat(t->value * t->shrink);
#else
    vec high = vsplat(t->high);
#endif
    return (shifter){vsub(vzero(), vmul(shift, shrink)), shrink, high, vsplat(t->low)};
}

/* With a temperature for each lane. A lane at 1 gets exactly x - max, also without an FMA.
 * Compilers vectorise the loop. */
TEMPLATE shifter make_lane_shifter(vec max, const double *temperatures) {
    real shrinks[LANES], highs[LANES], lows[LANES];
    UNROLL_BY(1)
    for (int i = 0; i < LANES; i++) {
        temperature t = make_temperature(temperatures[i]);
        shrinks[i] = t.shrink;
        highs[i] = sizeof(real) == 8 ? (real)(t.value * t.shrink) : t.value == 1 ? 1 : t.high;
        lows[i] = t.value == 1 ? 0x1p-60f : t.low;
    }
    vec shift = vzero_where(vequal(max, vminus_inf()), max), shrink = vload(shrinks);
    return (shifter){vsub(vzero(), vmul(shift, shrink)), shrink, vload(highs), vload(lows)};
}

/* Whether d is just x - max: the temperature is 1, and the row has no +inf. */
TEMPLATE bool is_simple(const temperature *t, double max) {
    return t->value == 1 && max < INFINITY;
}

/* `simple` promises that is_simple holds. */
TEMPLATE vec shifted(const shifter *s, vec x, bool simple) {
    if (simple)
        return vadd(x, s->minus_max);
    vec difference = vfma(x, s->shrink, s->minus_max);
#ifdef PS_DOUBLE
    vec d = vdiv(difference, s->high);
#else
    vec d = vfma(difference, s->high, vmul(difference, s->low));
#endif
    return vzero_where(vequal(x, vsplat(INFINITY)), d); /* +inf is the maximum: d = 0, not NaN */
}

static void hide(void *values, const void *biases, size_t n) {
    real *x = values;
    const real *bias = biases;
    for (size_t i = 0; i < n; i += LANES)
        vstore(x + i, vselect(vless(vload(bias + i), vzero()), vminus_inf(), vload(x + i)));
}

/* Four accumulators hide the latency of max. */
static double row_max(const void *values, size_t n) {
    const real *x = values;
    vec max[4] = FOUR_OF(vminus_inf());
    size_t i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES)
        for (int j = 0; j < 4; j++)
            max[j] = vmax(max[j], vload(x + i + j * LANES));
    for (; i < n; i += LANES)
        max[0] = vmax(max[0], vload_up_to(x + i, n - i, vminus_inf()));
    return vmax_across(vmax(vmax(max[0], max[1]), vmax(max[2], max[3])));
}

/* d * exp(d), which is 0 and not NaN at d = -inf. */
TEMPLATE vec entropy_term(vec d, vec e) { return vzero_where(vequal(e, vzero()), vmul(d, e)); }

TEMPLATE vec max_of_four(const real *x) {
    return vmax(vmax(vload(x), vload(x + LANES)), vmax(vload(x + 2 * LANES), vload(x + 3 * LANES)));
}

/* Scaled elements that stream out in step with a loop. `to` is aligned, by at most two vectors. */
typedef struct {
    const real *from;
    real *to;
    size_t n;
    vec factor;
} streamed_row;

TEMPLATE void stream_out(const streamed_row *out, size_t first, size_t count) {
    for (size_t i = 0; i < count; i += LANES)
        vstream(out->to + first + i, vmul(vload(out->from + first + i), out->factor));
}

/* Partial lines are streamed too: an ordinary store would have to wait for its line. */
TEMPLATE void stream_singly(const streamed_row *out, size_t first, size_t end) {
    real factor = vmax_across(out->factor);
    for (size_t i = first; i < end; i++)
        vstream_one(out->to + i, out->from[i] * factor);
}

TEMPLATE streamed_row start_streaming(const real *from, real *to, size_t n, vec factor) {
    size_t head =
        min_size((0 - (uintptr_t)to) % min_size(CACHE_LINE, 2 * sizeof(vec)) / sizeof(real), n);
    stream_singly(&(streamed_row){from, to, n, factor}, 0, head);
    return (streamed_row){from + head, to + head, n - head, factor};
}

TEMPLATE void finish_streaming(const streamed_row *out, size_t done) {
    size_t vectors_end = out->n / LANES * LANES;
    stream_out(out, done, vectors_end - done);
    stream_singly(out, vectors_end, out->n);
}

TEMPLATE exp_sums exp_sum_as(exp_mode mode, bool simple, const real *x, size_t n, double max,
                             const temperature *t, real *to, const void *ahead, double *next_max,
                             const streamed_row *out) {
    bool stores = mode == EXP_ENTROPY ? to != NULL : mode != EXP_SUM;
    shifter s = make_shifter(vsplat((real)max), t);
    bool pairs = mode == EXP_STORE || mode == EXP_STORE_AND_LOSS;
    exact_sum sum = exact_zero(), single = exact_zero();
    vec side_sum = vzero(), next = vminus_inf();
    size_t i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES) {
        for (size_t byte = 0; byte < 4 * sizeof(vec); byte += CACHE_LINE) {
            if (out || next_max)
                PREFETCH_TO_L2((uintptr_t)ahead + i * sizeof(real) + byte);
            else
                PREFETCH((uintptr_t)ahead + i * sizeof(real) + byte);
            if (mode == EXP_SUM && to)
                PREFETCH_TO_L2((uintptr_t)(to + i) + byte);
        }
        vec d[4], e[4];
        EACH(j, 4)
            e[j] = d[j] = shifted(&s, vload(x + i + j * LANES), simple);
        vexp_each(4, e);
        if (mode != EXP_STORE)
            exact_add_four(pairs ? &single : &sum, e);
        /* Streaming lags a step behind. Otherwise loads would wait for stores that lie at the same
         * offset in another page. */
        if (out && i)
            stream_out(out, i - 4 * LANES, 4 * LANES);
        if (stores)
            for (int j = 0; j < 4; j++)
                vstore(to + i + j * LANES, e[j]);
        if (next_max)
            next = vmax(next, max_of_four(x + n + i));
        if (pairs)
            exact_add(&sum, vadd(vadd(e[0], e[1]), vadd(e[2], e[3])));
        if (mode == EXP_ENTROPY)
            side_sum =
                vadd(side_sum, vadd(vadd(entropy_term(d[0], e[0]), entropy_term(d[1], e[1])),
                                    vadd(entropy_term(d[2], e[2]), entropy_term(d[3], e[3]))));
    }
    if (next_max)
        *next_max = vmax_across(i < n ? vmax(next, vsplat((real)row_max(x + n + i, n - i))) : next);
    for (; i < n; i += LANES) {
        vec d = shifted(&s, vload_up_to(x + i, n - i, vminus_inf()), simple), e = vexp(d);
        exact_add(&sum, e);
        exact_add(&single, e);
        if (stores)
            vstore_up_to(to + i, e, n - i);
        if (mode == EXP_ENTROPY)
            side_sum = vadd(side_sum, entropy_term(d, e));
    }
    side_sum = mode == EXP_STORE_AND_LOSS ? loss_of(sum, single) : side_sum;
    return (exp_sums){max, vsum_across(exact_high(sum)), vsum_across(sum.low),
                      mode == EXP_ENTROPY || mode == EXP_STORE_AND_LOSS ? vsum_across(side_sum)
                                                                        : 0};
}

static exp_sums exp_sum(exp_mode mode, const void *x, size_t n, double max, const temperature *t,
                        void *to, const void *ahead, double *next_max) {
    assert(to || mode == EXP_SUM || mode == EXP_ENTROPY);
    assert(sizeof(real) == 8 || t->value >= LEAST_FLOAT_TEMPERATURE || isnan(t->value));
    bool simple = is_simple(t, max);
#define EXP_SUM_AS(mode)                                                                           \
    (simple ? exp_sum_as(mode, true, x, n, max, t, to, ahead, next_max, NULL)                      \
            : exp_sum_as(mode, false, x, n, max, t, to, ahead, next_max, NULL))
    return mode == EXP_STORE            ? EXP_SUM_AS(EXP_STORE)
           : mode == EXP_STORE_AND_LOSS ? EXP_SUM_AS(EXP_STORE_AND_LOSS)
           : mode == EXP_STORE_EXACT    ? EXP_SUM_AS(EXP_STORE_EXACT)
           : mode == EXP_SUM            ? EXP_SUM_AS(EXP_SUM)
                                        : EXP_SUM_AS(EXP_ENTROPY);
}

static exp_sums exp_sum_streaming(const void *x, size_t n, double max, const temperature *t,
                                  void *to, const deferred_write *earlier) {
    assert((uintptr_t)earlier->to % sizeof(real) == 0 && earlier->from != to);
    enum { STEP = 4 * LANES };
    streamed_row out =
        start_streaming(earlier->from, earlier->to, n, vsplat((real)earlier->factor));
    const void *ahead = (const void *)((uintptr_t)x + STREAM_AHEAD * sizeof(real));
    exp_sums sums = is_simple(t, max)
                        ? exp_sum_as(EXP_STORE, true, x, n, max, t, to, ahead, NULL, &out)
                        : exp_sum_as(EXP_STORE, false, x, n, max, t, to, ahead, NULL, &out);
    finish_streaming(&out, n < STEP ? 0 : n / STEP * STEP - STEP);
    return sums;
}

static void fence(void) { vstream_fence(); }

TEMPLATE void scale_from(real *x, size_t i, size_t n, vec factor) {
    for (; i + 4 * LANES <= n; i += 4 * LANES)
        for (int j = 0; j < 4; j++)
            vstore(x + i + j * LANES, vmul(vload(x + i + j * LANES), factor));
    for (; i < n; i += LANES)
        vstore_up_to(x + i, vmul(vload_up_to(x + i, n - i, factor), factor), n - i);
}

static void scale(void *x, size_t n, double factor) {
    vec by = vsplat((real)factor);
    size_t head =
        n < LEAST_ALIGNED_VECTORS * LANES ? 0 : (0 - (uintptr_t)x) % sizeof(vec) / sizeof(real);
    if (head)
        vstore_first(x, vmul(vload(x), by), head);
    scale_from(x, head, n, by);
}

TEMPLATE void log_probs_as(bool simple, const real *x, size_t n, const shifter *s, vec log_sum,
                           real *to) {
    size_t i = 0;
    for (; i + LANES <= n; i += LANES)
        vstore(to + i, vsub(shifted(s, vload(x + i), simple), log_sum));
    if (i < n)
        vstore_first(to + i, vsub(shifted(s, vload_first(x + i, n - i), simple), log_sum), n - i);
}

static void log_probs(const void *x, size_t n, double max, const temperature *t, double log_sum,
                      void *to) {
    shifter s = make_shifter(vsplat((real)max), t);
    if (is_simple(t, max))
        log_probs_as(true, x, n, &s, vsplat((real)log_sum), to);
    else
        log_probs_as(false, x, n, &s, vsplat((real)log_sum), to);
}

static void divide(void *values, size_t n, double divisor) {
    real *x = values;
    vec by = vsplat((real)divisor);
    for (size_t i = 0; i < n; i += LANES)
        vstore_up_to(x + i, vdiv(vload_up_to(x + i, n - i, by), by), n - i);
}

static size_t find_above(const void *values, size_t n, double threshold) {
    const real *x = values;
    size_t i = 0;
    while (i + LANES <= n && !vany(vless(vsplat((real)threshold), vload(x + i))))
        i += LANES;
    while (i < n && !(x[i] > threshold))
        i++;
    return i;
}
