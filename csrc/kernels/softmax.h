/* The steps of a softmax on plain rows. */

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

/* `simple` promises a temperature of 1 and no +inf. */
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
    vec max[4] = {vminus_inf(), vminus_inf(), vminus_inf(), vminus_inf()};
    size_t i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES)
        for (int j = 0; j < 4; j++)
            max[j] = vmax(max[j], vload(x + i + j * LANES));
    for (; i < n; i += LANES)
        max[0] = vmax(max[0], vload_up_to(x + i, n - i, vminus_inf()));
    return vmax_across(vmax(vmax(max[0], max[1]), vmax(max[2], max[3])));
}

/* d * exp(d), which is 0 and not NaN at d = -inf. */
TEMPLATE vec moment_term(vec d, vec e) { return vzero_where(vequal(e, vzero()), vmul(d, e)); }

TEMPLATE exp_sums exp_sum_as(exp_mode mode, bool simple, const real *x, size_t n, double max,
                             const temperature *t, real *to, const void *ahead) {
    bool stores = mode == EXP_MOMENT ? to != NULL : mode != EXP_SUM;
    shifter s = make_shifter(vsplat((real)max), t);
    exact_sum sum = exact_zero();
    vec moment = vzero();
    size_t i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES) {
        for (size_t byte = 0; byte < 4 * sizeof(vec); byte += CACHE_LINE)
            PREFETCH((uintptr_t)ahead + i * sizeof(real) + byte);
        vec d[4], e[4];
        UNROLL
        for (int j = 0; j < 4; j++) {
            d[j] = shifted(&s, vload(x + i + j * LANES), simple);
            e[j] = vexp(d[j]);
            if (mode != EXP_STORE)
                exact_add(&sum, e[j]);
        }
        if (stores)
            for (int j = 0; j < 4; j++)
                vstore(to + i + j * LANES, e[j]);
        if (mode == EXP_STORE)
            exact_add(&sum, vadd(vadd(e[0], e[1]), vadd(e[2], e[3])));
        if (mode == EXP_MOMENT)
            moment = vadd(moment, vadd(vadd(moment_term(d[0], e[0]), moment_term(d[1], e[1])),
                                       vadd(moment_term(d[2], e[2]), moment_term(d[3], e[3]))));
    }
    for (; i < n; i += LANES) {
        vec d = shifted(&s, vload_up_to(x + i, n - i, vminus_inf()), simple), e = vexp(d);
        exact_add(&sum, e);
        if (stores)
            vstore_up_to(to + i, e, n - i);
        if (mode == EXP_MOMENT)
            moment = vadd(moment, moment_term(d, e));
    }
    return (exp_sums){max, vsum_across(exact_high(sum)), vsum_across(sum.low),
                      mode == EXP_MOMENT ? vsum_across(moment) : 0};
}

static exp_sums exp_sum(exp_mode mode, const void *x, size_t n, double max, const temperature *t,
                        void *to, const void *ahead) {
    bool simple = t->value == 1 && max < INFINITY;
#define EXP_SUM_AS(mode)                                                                           \
    (simple ? exp_sum_as(mode, true, x, n, max, t, to, ahead)                                      \
            : exp_sum_as(mode, false, x, n, max, t, to, ahead))
    return mode == EXP_STORE         ? EXP_SUM_AS(EXP_STORE)
           : mode == EXP_STORE_EXACT ? EXP_SUM_AS(EXP_STORE_EXACT)
           : mode == EXP_SUM         ? EXP_SUM_AS(EXP_SUM)
                                     : EXP_SUM_AS(EXP_MOMENT);
}

static void scale(void *values, size_t n, double factor) {
    real *x = values;
    vec by = vsplat((real)factor);
    size_t i = 0;
    for (; i + 2 * LANES <= n; i += 2 * LANES) {
        vstore(x + i, vmul(vload(x + i), by));
        vstore(x + i + LANES, vmul(vload(x + i + LANES), by));
    }
    for (; i < n; i += LANES)
        vstore_up_to(x + i, vmul(vload_up_to(x + i, n - i, by), by), n - i);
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
    if (t->value == 1 && max < INFINITY)
        log_probs_as(true, x, n, &s, vsplat((real)log_sum), to);
    else
        log_probs_as(false, x, n, &s, vsplat((real)log_sum), to);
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

/* LANES short rows at once, element i of each at x[i * pitch]. Nothing crosses lanes. */
TEMPLATE void lane_rows(ps_softmax_op op, bool simple, real *x, size_t pitch, size_t rows, size_t n,
                        vec max, const temperature *t, exp_sums *sums) {
    shifter s = make_shifter(max, t);
    exact_sum sum = exact_zero();
    vec moment = vzero();
    for (size_t i = 0; i < n; i++) {
        vec d = shifted(&s, vload(x + i * pitch), simple), e = vexp(d);
        exact_add(&sum, e);
        if (op == PS_ENTROPY)
            moment = vadd(moment, moment_term(d, e));
        else if (op != PS_LOGSUMEXP)
            vstore(x + i * pitch, op == PS_SOFTMAX ? e : d);
    }
    if (op == PS_SOFTMAX) {
        vec total = vadd(exact_high(sum), sum.low);
        vec inverse = vzero_where(vequal(total, vzero()), vdiv(vsplat(1), total));
        for (size_t i = 0; i < n; i++)
            vstore(x + i * pitch, vmul(vload(x + i * pitch), inverse));
        return;
    }
    real maxima[LANES], high[LANES], low[LANES], moments[LANES], log_sums[LANES] = {0};
    vstore(maxima, max);
    vstore(high, exact_high(sum));
    vstore(low, sum.low);
    vstore(moments, moment);
    for (size_t row = 0; row < rows; row++) {
        sums[row] = (exp_sums){maxima[row], high[row], low[row], moments[row]};
        if (op == PS_LOG_SOFTMAX)
            log_sums[row] = (real)log_of_sum(&sums[row]);
    }
    for (size_t i = 0; i < n && op == PS_LOG_SOFTMAX; i++)
        vstore(x + i * pitch, vsub(vload(x + i * pitch), vload(log_sums)));
}

static void short_rows(ps_softmax_op op, void *columns, size_t pitch, size_t rows, size_t n,
                       const temperature *t, exp_sums *sums) {
    for (size_t row = 0; row < rows; row += LANES) {
        real *x = (real *)columns + row;
        size_t count = min_size(rows - row, LANES);
        vec max = vminus_inf();
        for (size_t i = 0; i < n; i++)
            max = vmax(max, vload(x + i * pitch));
        if (t->value == 1 && !vany(vequal(max, vsplat(INFINITY))))
            lane_rows(op, true, x, pitch, count, n, max, t, sums + row);
        else
            lane_rows(op, false, x, pitch, count, n, max, t, sums + row);
    }
}
