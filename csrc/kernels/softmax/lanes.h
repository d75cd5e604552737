/* The softmax of many rows that lie one to a lane, so that nothing crosses lanes. Each row's terms
 * are summed as short_row or medium_rows would, which gives it the same bits. */
#pragma once

#include "kernels/softmax/short.h"

/* Up to LANES neighbouring rows. */
typedef struct {
    const char *x;
    char *to;
    size_t rows;
} row_vector;

typedef struct {
    const row_vector *vectors;
    ptrdiff_t x_step, to_step; /* from one element of a row to the next */
    size_t n;
    real *kept; /* x, and then exp(d) for a softmax or d for its log */
    size_t pitch;
    bool buffered; /* x is kept where it lies */
    const double *temperatures;
} lane_group;

/* `whole` promises that every vector is full. */
TEMPLATE void load_group(bool whole, int count, const lane_group *g, vec max[]) {
    row_vector v[INTERLEAVED];
    EACH(j, count) {
        v[j] = g->vectors[j];
        max[j] = vminus_inf();
    }
    for (size_t i = 0; i < g->n; i++) {
        EACH(j, count) {
            const char *from = v[j].x + (ptrdiff_t)i * g->x_step;
            vec x = whole || v[j].rows == LANES ? vload(from) : vload_first(from, v[j].rows);
            max[j] = vmax(max[j], x);
            if (!g->buffered)
                vstore(g->kept + i * g->pitch + j * LANES, x);
        }
    }
}

TEMPLATE void store_group(bool whole, bool log, int count, const lane_group *g, const vec by[]) {
    row_vector v[INTERLEAVED];
    EACH(j, count)
        v[j] = g->vectors[j];
    for (size_t i = 0; i < g->n; i++) {
        EACH(j, count) {
            vec kept = vload(g->kept + i * g->pitch + j * LANES);
            vstore_up_to(v[j].to + (ptrdiff_t)i * g->to_step,
                         log ? vsub(kept, by[j]) : vmul(kept, by[j]), whole ? LANES : v[j].rows);
        }
    }
}

/* Along an outer axis, a group is many short runs far apart, which the CPU does not foresee. */
TEMPLATE void fetch_later_group(int count, const lane_group *g, size_t i) {
    uintptr_t x = (uintptr_t)g->vectors->x + i * (uintptr_t)g->x_step;
    uintptr_t to = (uintptr_t)g->vectors->to + i * (uintptr_t)g->to_step;
    for (size_t byte = 0; byte < count * sizeof(vec); byte += CACHE_LINE) {
        PREFETCH_TO_L2(x + LANES_AHEAD_BYTES + byte);
        PREFETCH_TO_L2(to + LANES_AHEAD_BYTES + byte);
    }
}

/* Sums every step-th term from `first` on. If `paired`, they are first added in twos, as
 * medium_rows adds them. */
TEMPLATE void sum_terms(ps_softmax_op op, bool simple, int count, const lane_group *g,
                        const shifter s[], size_t first, size_t step, bool paired,
                        lane_sums *sums) {
    exact_sum sum[INTERLEAVED], single[INTERLEAVED];
    vec side_sum[INTERLEAVED];
    EACH(j, count) {
        sum[j] = single[j] = exact_zero();
        side_sum[j] = vzero();
    }
    for (size_t i = first; i < g->n; i += step) {
        vec d[INTERLEAVED], e[INTERLEAVED];
        real *kept = g->kept + i * g->pitch;
        if (!g->buffered)
            fetch_later_group(count, g, i);
        EACH(j, count)
            e[j] = d[j] = shifted(&s[j], vload(kept + j * LANES), simple);
        if (op == PS_LOG_SOFTMAX)
            EACH(j, count)
                vstore(kept + j * LANES, d[j]);
        vexp_each(count, e);
        if (is_softmax(op))
            EACH(j, count)
                vstore(kept + j * LANES, e[j]);
        if (op == PS_SOFTMAX_AND_LSE && paired)
            EACH(j, count)
                exact_add(&single[j], e[j]);
        if (op == PS_ENTROPY)
            EACH(j, count)
                side_sum[j] = vadd(side_sum[j], entropy_term(d[j], e[j]));
        if (is_softmax(op) && paired && !(i & LANES) && i + LANES < g->n)
            continue; /* Term i + LANES will fetch this one. */
        if (is_softmax(op) && paired && i & LANES) {
            const real *partner = g->kept + (i - LANES) * g->pitch;
            EACH(j, count)
                e[j] = vadd(vload(partner + j * LANES), e[j]);
        }
        EACH(j, count)
            exact_add(&sum[j], e[j]);
    }
    EACH(j, count) {
        sums->high[j] = exact_high(sum[j]);
        sums->low[j] = sum[j].low;
        sums->side_sum[j] =
            op == PS_SOFTMAX_AND_LSE && paired ? loss_of(sum[j], single[j]) : side_sum[j];
    }
}

TEMPLATE void add_sums(int count, lane_sums *to, const lane_sums *more) {
    EACH(j, count) {
        to->high[j] = vadd(to->high[j], more->high[j]);
        to->low[j] = vadd(to->low[j], more->low[j]);
        to->side_sum[j] = vadd(to->side_sum[j], more->side_sum[j]);
    }
}

TEMPLATE void softmax_of_group(ps_softmax_op op, int count, lane_group g, const temperature *t,
                               real *results, size_t first_row) {
    if (g.buffered)
        g.kept = (real *)g.vectors->x;
    vec max[INTERLEAVED];
    bool whole = count > 1;
    EACH(j, count)
        whole &= g.vectors[j].rows == LANES;
    if (whole)
        load_group(true, count, &g, max);
    else
        load_group(false, count, &g, max);
    shifter s[INTERLEAVED];
    bool simple = t->value == 1 && !g.temperatures;
    EACH(j, count) {
        s[j] = g.temperatures ? make_lane_shifter(max[j], g.temperatures + first_row + j * LANES)
                              : make_shifter(max[j], t);
        simple &= !vany(vequal(max[j], vsplat(INFINITY)));
    }

    /* medium_rows would sum every LANES-th term in a lane of its own, and then add the lanes by
     * halves. Doing the same here gives the same bits. */
    lane_sums sums[LANES];
    size_t parts = g.n > SHORT_ROW ? LANES : 1;
    bool paired = g.n > SHORT_ROW;
    for (size_t part = 0; part < parts; part++) {
        if (simple && op == PS_SOFTMAX)
            sum_terms(PS_SOFTMAX, true, count, &g, s, part, parts, paired, &sums[part]);
        else
            sum_terms(op, simple, count, &g, s, part, parts, paired, &sums[part]);
    }
    for (size_t half = parts / 2; half; half /= 2)
        for (size_t part = 0; part < half; part++)
            add_sums(count, &sums[part], &sums[part + half]);

    vec by[INTERLEAVED];
    EACH(j, count)
        sums->max[j] = max[j];
    vec log_sums[INTERLEAVED], lows[INTERLEAVED];
    if (op != PS_SOFTMAX) {
        EACH(j, count)
            lows[j] =
                op == PS_SOFTMAX_AND_LSE ? vadd(sums->low[j], sums->side_sum[j]) : sums->low[j];
        vlog_of_sums(count, g.n, sums->high, lows, log_sums);
        EACH(j, count) {
            by[j] = log_sums[j];
            if (results)
                store_results(op, sums, j, log_sums[j], results + first_row + j * LANES);
        }
    }
    if (is_softmax(op))
        EACH(j, count)
            by[j] = inverse_of_sum(sums->high[j], sums->low[j]);
    else if (op != PS_LOG_SOFTMAX)
        return;
    if (whole)
        store_group(true, op == PS_LOG_SOFTMAX, count, &g, by);
    else
        store_group(false, op == PS_LOG_SOFTMAX, count, &g, by);
}

static void rows_in_lanes(ps_softmax_op op, const lane_rows *r, const temperature *t, void *kept,
                          void *results) {
    assert(r->length <= LONGEST_IN_LANES);
    assert(!results || (r->runs == 1 && r->rows <= SHORT_BATCH));
    row_vector vectors[INTERLEAVED];
    lane_group g = {vectors,
                    r->x.element_stride,
                    r->to.element_stride,
                    r->length,
                    kept,
                    kept ? INTERLEAVED * LANES : (size_t)r->x.element_stride / sizeof(real),
                    !kept,
                    r->temperatures};
    assert(kept || r->runs == 1);
    size_t waiting = 0, done = 0;
    for (ptrdiff_t run = 0; run < (ptrdiff_t)r->runs; run++) {
        for (size_t row = 0; row < r->rows; row += LANES) {
            vectors[waiting++] =
                (row_vector){r->x.data + run * r->x.run_stride + row * sizeof(real),
                             r->to.data + run * r->to.run_stride + row * sizeof(real),
                             min_size(r->rows - row, LANES)};
            if (waiting == INTERLEAVED) {
                softmax_of_group(op, INTERLEAVED, g, t, results, done);
                done += INTERLEAVED * LANES;
                waiting = 0;
            }
        }
    }
    for (; waiting--; g.vectors++, done += LANES)
        softmax_of_group(op, 1, g, t, results, done);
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
