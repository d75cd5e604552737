/* The softmax of short rows. Their terms are summed one by one, in order. */
#pragma once

#include "kernels/log.h"
#include "kernels/softmax/rows.h"

/* Calls a template with the operation as a constant. */
#define FOR_OP(kernel, op, ...)                                                                    \
    (op == PS_SOFTMAX           ? kernel(PS_SOFTMAX, __VA_ARGS__)                                  \
     : op == PS_SOFTMAX_AND_LSE ? kernel(PS_SOFTMAX_AND_LSE, __VA_ARGS__)                          \
     : op == PS_LOG_SOFTMAX     ? kernel(PS_LOG_SOFTMAX, __VA_ARGS__)                              \
     : op == PS_LOGSUMEXP       ? kernel(PS_LOGSUMEXP, __VA_ARGS__)                                \
                                : kernel(PS_ENTROPY, __VA_ARGS__))

/* 0 for a row of -inf. */
TEMPLATE vec inverse_of_sum(vec high, vec low) {
    vec total = vadd(high, low);
    return vzero_where(vequal(total, vzero()), vdiv(vsplat(1), total));
}

/* The sums of some vectors of rows. */
typedef struct {
    vec max[INTERLEAVED], high[INTERLEAVED], low[INTERLEAVED], side_sum[INTERLEAVED];
} lane_sums;

/* Stores MAXIMA, LOG_SUMS and REDUCED for the rows of vector j. */
TEMPLATE void store_results(ps_softmax_op op, const lane_sums *s, int j, vec log_sum,
                            real *results) {
    vstore(results + MAXIMA, s->max[j]);
    vstore(results + LOG_SUMS, log_sum);
    vstore(results + REDUCED,
           op == PS_ENTROPY
               ? vsub(log_sum, vmul(s->side_sum[j], inverse_of_sum(s->high[j], s->low[j])))
               : vadd(s->max[j], log_sum));
}

TEMPLATE void finish_vector(ps_softmax_op op, size_t terms, vec max, vec high, vec low,
                            vec side_sum, real *results) {
    vec log_sum;
    low = op == PS_SOFTMAX_AND_LSE ? vadd(low, side_sum) : low;
    vlog_of_sums(1, terms, &high, &low, &log_sum);
    store_results(op, &(lane_sums){{max}, {high}, {low}, {side_sum}}, 0, log_sum, results);
}

TEMPLATE void short_row_as(ps_softmax_op op, const void *values, size_t n, const temperature *t,
                           void *to, void *results, size_t row) {
    assert(n <= SHORT_ROW);
    const real *x = values;
    real e[SHORT_ROW], d_times_e[SHORT_ROW], side_sum = 0;
    vec maxima = vload_up_to(x, n, vminus_inf());
    for (size_t i = LANES; i < n; i += LANES)
        maxima = vmax(maxima, vload_up_to(x + i, n - i, vminus_inf()));
    real max = vmax_across(maxima);
    shifter s = make_shifter(vsplat(max), t);
    for (size_t i = 0; i < n; i += LANES) {
        vec d = shifted(&s, vload_up_to(x + i, n - i, vminus_inf()), is_simple(t, max));
        vec exp_d = vexp(d);
        vstore(e + i, exp_d);
        if (op == PS_ENTROPY)
            vstore(d_times_e + i, entropy_term(d, exp_d));
    }
    exact_sum sum = exact_zero();
    for (size_t i = 0; i < n; i++) {
        exact_add(&sum, vsplat(e[i]));
        if (op == PS_ENTROPY)
            side_sum += d_times_e[i];
    }
    if (is_softmax(op)) {
        vec inverse = inverse_of_sum(exact_high(sum), sum.low);
        for (size_t i = 0; i < n; i += LANES)
            vstore_up_to((real *)to + i, vmul(vload(e + i), inverse), n - i);
    }
    if (op == PS_SOFTMAX)
        return;
    real *own = (real *)results + row;
    assert(row + LANES <= SHORT_BATCH);
    finish_vector(op, n, vsplat(max), exact_high(sum), sum.low, vsplat(side_sum), own);
    if (op == PS_LOG_SOFTMAX)
        log_probs(x, n, max, t, own[LOG_SUMS], to);
}

static void short_row(ps_softmax_op op, const void *x, size_t n, const temperature *t, void *to,
                      void *results, size_t row) {
    FOR_OP(short_row_as, op, x, n, t, to, results, row);
}
