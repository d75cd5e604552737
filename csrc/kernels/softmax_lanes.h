/* The softmax of many rows that lie one to a lane, so that nothing crosses lanes. Each row's terms
 * are summed as short_row or medium_rows would, which gives it the same bits. */
#ifndef PS_KERNELS_SOFTMAX_LANES_H
#define PS_KERNELS_SOFTMAX_LANES_H

#include "kernels/softmax_short.h"

/* ABREAST whole vectors of rows, or one vector that may be partly filled. */
typedef struct {
    const char *x;
    char *to;
    ptrdiff_t x_step, to_step; /* from one element of a row to the next */
    size_t rows, n;
    real *kept; /* exp(d) for a softmax, and d for its log */
} lane_group;

TEMPLATE vec load_lanes(int count, const lane_group *g, size_t i, int j) {
    const char *from = g->x + (ptrdiff_t)i * g->x_step + j * sizeof(vec);
    return count == 1 ? vload_up_to(from, g->rows, vzero()) : vload(from);
}

/* Along an outer axis, a group is many short runs far apart, which the CPU does not foresee. */
TEMPLATE void fetch_later_group(ps_softmax_op op, int count, const lane_group *g, size_t i) {
    enum { AHEAD_BYTES = 512 };
    for (size_t byte = AHEAD_BYTES; byte < AHEAD_BYTES + count * sizeof(vec); byte += CACHE_LINE) {
        PREFETCH_TO_L2((uintptr_t)g->x + i * (uintptr_t)g->x_step + byte);
        if (op == PS_SOFTMAX || op == PS_LOG_SOFTMAX)
            PREFETCH_TO_L2((uintptr_t)g->to + i * (uintptr_t)g->to_step + byte);
    }
}

/* Sums every step-th term from `first` on. Those before `paired` go in twos. */
TEMPLATE void sum_terms(ps_softmax_op op, bool simple, int count, const lane_group *g,
                        const shifter s[], size_t first, size_t step, size_t paired,
                        lane_sums *sums) {
    exact_sum sum[ABREAST];
    vec moment[ABREAST];
    EACH(j, count) {
        sum[j] = exact_zero();
        moment[j] = vzero();
    }
    for (size_t i = first; i < g->n; i += step) {
        vec d[ABREAST], e[ABREAST];
        real *kept = g->kept + i * count * LANES;
        fetch_later_group(op, count, g, i);
        EACH(j, count) e[j] = d[j] = shifted(&s[j], load_lanes(count, g, i, j), simple);
        if (op == PS_LOG_SOFTMAX)
            EACH(j, count) vstore(kept + j * LANES, d[j]);
        vexp_each(count, e);
        if (op == PS_SOFTMAX)
            EACH(j, count) vstore(kept + j * LANES, e[j]);
        if (op == PS_ENTROPY)
            EACH(j, count) moment[j] = vadd(moment[j], moment_term(d[j], e[j]));
        if (op == PS_SOFTMAX && i < paired) {
            if (!(i & LANES))
                continue;
            EACH(j, count) e[j] = vadd(vload(kept + (j - count * LANES) * LANES), e[j]);
        }
        EACH(j, count) exact_add(&sum[j], e[j]);
    }
    EACH(j, count) {
        sums->high[j] = exact_high(sum[j]);
        sums->low[j] = sum[j].low;
        sums->moment[j] = moment[j];
    }
}

TEMPLATE void add_sums(int count, lane_sums *to, const lane_sums *more) {
    EACH(j, count) {
        to->high[j] = vadd(to->high[j], more->high[j]);
        to->low[j] = vadd(to->low[j], more->low[j]);
        to->moment[j] = vadd(to->moment[j], more->moment[j]);
    }
}

TEMPLATE void softmax_of_group(ps_softmax_op op, int count, lane_group g, const temperature *t,
                               real *results) {
    vec max[ABREAST];
    EACH(j, count) max[j] = vminus_inf();
    for (size_t i = 0; i < g.n; i++)
        EACH(j, count) max[j] = vmax(max[j], load_lanes(count, &g, i, j));
    shifter s[ABREAST];
    bool simple = t->value == 1;
    EACH(j, count) {
        s[j] = make_shifter(max[j], t);
        simple &= !vany(vequal(max[j], vsplat(INFINITY)));
    }

    /* A medium row has a sum for each lane that would run along it. */
    lane_sums sums[LANES];
    size_t parts = g.n > SHORT_ROW ? LANES : 1;
    size_t paired = g.n > SHORT_ROW ? g.n - g.n % (2 * LANES) : 0;
    for (size_t part = 0; part < parts; part++) {
        if (simple && op == PS_SOFTMAX)
            sum_terms(PS_SOFTMAX, true, count, &g, s, part, parts, paired, &sums[part]);
        else
            sum_terms(op, simple, count, &g, s, part, parts, paired, &sums[part]);
    }
    for (size_t half = parts / 2; half; half /= 2)
        for (size_t part = 0; part < half; part++)
            add_sums(count, &sums[part], &sums[part + half]);

    vec by[ABREAST];
    EACH(j, count) sums->max[j] = max[j];
    if (op == PS_SOFTMAX) {
        EACH(j, count) by[j] = inverse_of_sum(sums->high[j], sums->low[j]);
    } else {
        store_results(op, count, sums, results);
        EACH(j, count) by[j] = vload(results + LOG_SUMS + j * LANES);
    }
    for (size_t i = 0; (op == PS_SOFTMAX || op == PS_LOG_SOFTMAX) && i < g.n; i++) {
        EACH(j, count) {
            vec kept = vload(g.kept + (i * count + j) * LANES);
            vstore_up_to(g.to + (ptrdiff_t)i * g.to_step + j * sizeof(vec),
                         op == PS_SOFTMAX ? vmul(kept, by[j]) : vsub(kept, by[j]),
                         count == 1 ? g.rows : LANES);
        }
    }
}

static void rows_in_lanes(ps_softmax_op op, const matrix *x, size_t rows, size_t n,
                          const temperature *t, const matrix *to, void *kept, void *results) {
    assert(n <= MEDIUM_ROW && rows <= SHORT_BATCH && x->dtype == REAL_DTYPE);
    assert(x->row_stride == sizeof(real) && to->row_stride == sizeof(real));
    for (size_t row = 0; row < rows;) {
        lane_group g = {matrix_row(x, row),
                        matrix_row(to, row),
                        x->column_stride,
                        to->column_stride,
                        rows - row,
                        n,
                        kept};
        if (g.rows >= ABREAST * LANES)
            softmax_of_group(op, ABREAST, g, t, (real *)results + row);
        else
            softmax_of_group(op, 1, g, t, (real *)results + row);
        row += g.rows >= ABREAST * LANES ? ABREAST * LANES : LANES;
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

#endif
