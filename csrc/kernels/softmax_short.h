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

/* A softmax's results for each lane's row: MAXIMA, LOG_SUMS and REDUCED. */
typedef struct {
    vec max, log_sum, reduced;
} lane_results;

TEMPLATE lane_results results_of(ps_softmax_op op, vec max, vec high, vec low, vec moment) {
    vec log_sum = vlog_of_sum(high, low);
    return (lane_results){max, log_sum,
                          op == PS_ENTROPY ? vsub(log_sum, vmul(moment, inverse_of_sum(high, low)))
                                           : vadd(max, log_sum)};
}

TEMPLATE void store_results(real *results, lane_results r) {
    vstore(results + MAXIMA, r.max);
    vstore(results + LOG_SUMS, r.log_sum);
    vstore(results + REDUCED, r.reduced);
}

/* Many rows lie one to a lane, element i at x[i * pitch], so nothing crosses lanes. */
typedef struct {
    real max[SHORT_BATCH], high[SHORT_BATCH], low[SHORT_BATCH], moment[SHORT_BATCH];
} lane_sums;

/* Leaves exp(d) in place of x for a softmax, and d for its log. */
TEMPLATE void sum_lanes(ps_softmax_op op, bool simple, real *x, size_t pitch, size_t n, size_t row,
                        const temperature *t, lane_sums *sums) {
    shifter s = make_shifter(vload(sums->max + row), t);
    exact_sum sum = exact_zero();
    vec moment = vzero();
    for (x += row; n--; x += pitch) {
        vec d = shifted(&s, vload(x), simple), e = vexp(d);
        exact_add(&sum, e);
        if (op == PS_ENTROPY)
            moment = vadd(moment, moment_term(d, e));
        vstore(x, op == PS_SOFTMAX ? e : d);
    }
    vstore(sums->high + row, exact_high(sum));
    vstore(sums->low + row, sum.low);
    vstore(sums->moment + row, moment);
}

/* Each step runs over all the rows before the next, so that the CPU can overlap their latencies. */
static void short_rows(ps_softmax_op op, void *columns, size_t pitch, size_t rows, size_t n,
                       const temperature *t, void *results) {
    assert(n <= SHORT_ROW && rows <= SHORT_BATCH && pitch >= round_up(rows, LANES));
    real *x = columns;
    lane_sums sums;
    bool simple = t->value == 1;
    for (size_t row = 0; row < rows; row += LANES) {
        vec max = vminus_inf();
        for (size_t i = 0; i < n; i++)
            max = vmax(max, vload(x + i * pitch + row));
        vstore(sums.max + row, max);
        simple &= !vany(vequal(max, vsplat(INFINITY)));
    }
    for (size_t row = 0; row < rows; row += LANES) {
        if (simple && op == PS_SOFTMAX)
            sum_lanes(PS_SOFTMAX, true, x, pitch, n, row, t, &sums);
        else if (simple && op != PS_ENTROPY)
            sum_lanes(PS_LOG_SOFTMAX, true, x, pitch, n, row, t, &sums);
        else
            sum_lanes(op, false, x, pitch, n, row, t, &sums);
    }
    if (op == PS_SOFTMAX) {
        for (size_t row = 0; row < rows; row += LANES) {
            vec inverse = inverse_of_sum(vload(sums.high + row), vload(sums.low + row));
            for (size_t i = 0; i < n; i++)
                vstore(x + i * pitch + row, vmul(vload(x + i * pitch + row), inverse));
        }
        return;
    }
    for (size_t row = 0; row < rows; row += LANES) {
        lane_results r = results_of(op, vload(sums.max + row), vload(sums.high + row),
                                    vload(sums.low + row), vload(sums.moment + row));
        store_results((real *)results + row, r);
        for (size_t i = 0; op == PS_LOG_SOFTMAX && i < n; i++)
            vstore(x + i * pitch + row, vsub(vload(x + i * pitch + row), r.log_sum));
    }
}

static void short_argmax(const void *columns, size_t pitch, size_t rows, size_t n, void *maxima,
                         void *places) {
    assert(pitch >= round_up(rows, LANES));
    for (size_t row = 0; row < rows; row += LANES) {
        vec max = vminus_inf(), place = vzero(), index = vzero(), poison = vzero();
        for (size_t i = 0; i < n; i++, index = vadd(index, vsplat(1))) {
            vec x = vload((const real *)columns + i * pitch + row);
            place = vselect(vless(max, x), index, place);
            poison = vselect(vequal(x, x), poison, x);
            max = vmax(x, max);
        }
        vstore((real *)maxima + row, vadd(max, poison));
        vstore((real *)places + row, place);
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
    store_results(own, results_of(op, vsplat((real)max), exact_high(sum), sum.low, vsplat(moment)));
    if (op == PS_LOG_SOFTMAX)
        log_probs(x, n, max, t, own[LOG_SUMS], to);
}

#endif
