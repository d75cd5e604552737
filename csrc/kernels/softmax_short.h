/* The softmax of short rows. Their terms are summed one by one, in order. */
#ifndef PS_KERNELS_SOFTMAX_SHORT_H
#define PS_KERNELS_SOFTMAX_SHORT_H

#include "kernels/log.h"
#include "kernels/softmax.h"

/* 0 for a row of -inf. */
TEMPLATE vec inverse_of_sum(vec high, vec low) {
    vec total = vadd(high, low);
    return vzero_where(vequal(total, vzero()), vdiv(vsplat(1), total));
}

/* The sums of some vectors of rows. */
typedef struct {
    vec max[ABREAST], high[ABREAST], low[ABREAST], moment[ABREAST];
} lane_sums;

/* MAXIMA, LOG_SUMS and REDUCED. */
TEMPLATE void store_results(ps_softmax_op op, int count, const lane_sums *s, real *results) {
    vec logs[ABREAST];
    vlog_of_sums(count, s->high, s->low, logs);
    EACH(j, count) {
        real *own = results + j * LANES;
        vstore(own + MAXIMA, s->max[j]);
        vstore(own + LOG_SUMS, logs[j]);
        vstore(own + REDUCED,
               op == PS_ENTROPY
                   ? vsub(logs[j], vmul(s->moment[j], inverse_of_sum(s->high[j], s->low[j])))
                   : vadd(s->max[j], logs[j]));
    }
}

static void short_row(ps_softmax_op op, const void *values, size_t n, const temperature *t,
                      void *to, void *results, size_t row) {
    assert(n <= SHORT_ROW);
    const real *x = values;
    real e[SHORT_ROW], d_times_e[SHORT_ROW], moment = 0;
    double max = row_max(x, n);
    shifter s = make_shifter(vsplat((real)max), t);
    for (size_t i = 0; i < n; i += LANES) {
        vec d = shifted(&s, vload_up_to(x + i, n - i, vminus_inf()), false), exp_d = vexp(d);
        vstore(e + i, exp_d);
        vstore(d_times_e + i, moment_term(d, exp_d));
    }
    exact_sum sum = exact_zero();
    for (size_t i = 0; i < n; i++) {
        exact_add(&sum, vsplat(e[i]));
        moment += d_times_e[i];
    }
    if (op == PS_SOFTMAX) {
        vec inverse = inverse_of_sum(exact_high(sum), sum.low);
        for (size_t i = 0; i < n; i += LANES)
            vstore_up_to((real *)to + i, vmul(vload(e + i), inverse), n - i);
        return;
    }
    real *own = (real *)results + row;
    assert(row + LANES <= SHORT_BATCH);
    store_results(op, 1,
                  &(lane_sums){{vsplat((real)max)}, {exact_high(sum)}, {sum.low}, {vsplat(moment)}},
                  own);
    if (op == PS_LOG_SOFTMAX)
        log_probs(x, n, max, t, own[LOG_SUMS], to);
}

#endif
