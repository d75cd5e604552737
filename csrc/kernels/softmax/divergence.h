/* The sums of a KL divergence. It is a small difference of large numbers, so they are in double. */
#pragma once

#include "kernels/log.h"
#include "kernels/softmax/rows.h"

typedef struct {
    shifter of_x, of_y;
    vec x_sum, y_sum, gap;
} divergence_lanes;

TEMPLATE divergence_lanes start_divergence(vec x_max, vec y_max, const temperature *t) {
    return (divergence_lanes){make_shifter(x_max, t), make_shifter(y_max, t), vzero(), vzero(),
                              vzero()};
}

/* Adds two vectors of each row, which are x[0], y[0], x[1] and y[1] in turn. */
TEMPLATE void add_divergence(bool simple, divergence_lanes *s, const vec logits[4]) {
    vec d[4], e[4];
    EACH(j, 4)
        e[j] = d[j] = shifted(j % 2 ? &s->of_y : &s->of_x, logits[j], simple);
    vexp_each(4, e);
    EACH(pair, 2) {
        int x = 2 * pair, y = x + 1;
        /* A token that only y bans makes the gap infinite, even if its weight underflowed. */
        vec term = vmul(vmax(e[x], vsplat(DBL_MIN)), vsub(d[x], d[y]));
        vmask counts = vless(vsplat(EXP_FLOOR), d[x]);
        s->gap =
            vadd(s->gap, vselect(counts, term, vkeep_where(vequal(term, vsplat(INFINITY)), term)));
        s->x_sum = vadd(s->x_sum, e[x]);
        s->y_sum = vadd(s->y_sum, e[y]);
    }
}

TEMPLATE void add_chunk(bool simple, divergence_lanes *s, const real *x, const real *y, size_t n) {
    size_t i = 0;
    for (; i + 2 * LANES <= n; i += 2 * LANES)
        add_divergence(
            simple, s,
            (vec[]){vload(x + i), vload(y + i), vload(x + i + LANES), vload(y + i + LANES)});
    for (const vec none = vminus_inf(); i < n; i += LANES)
        add_divergence(
            simple, s,
            (vec[]){vload_up_to(x + i, n - i, none), vload_up_to(y + i, n - i, none), none, none});
}

static divergence_sums diverge_chunk(const double *x, const double *y, size_t n,
                                     const temperature *t) {
    double x_max = row_max(x, n), y_max = row_max(y, n);
    divergence_lanes s = start_divergence(vsplat(x_max), vsplat(y_max), t);
    if (is_simple(t, x_max) && is_simple(t, y_max))
        add_chunk(true, &s, x, y, n);
    else
        add_chunk(false, &s, x, y, n);
    return (divergence_sums){x_max, y_max, vsum_across(s.x_sum), vsum_across(s.y_sum),
                             vsum_across(s.gap)};
}

TEMPLATE vec column_of(const matrix *m, size_t rows, size_t column, size_t n) {
    return column < n ? vload_up_to(m->data + (ptrdiff_t)column * m->column_stride, rows, vzero())
                      : vminus_inf();
}

TEMPLATE void add_columns(bool simple, divergence_lanes *s, const matrix *x, const matrix *y,
                          size_t rows, size_t n) {
    for (size_t i = 0; i < n; i += 2)
        add_divergence(simple, s,
                       (vec[]){column_of(x, rows, i, n), column_of(y, rows, i, n),
                               column_of(x, rows, i + 1, n), column_of(y, rows, i + 1, n)});
}

/* gap / x_sum + log(y_sum / x_sum). A row of -inf in x leaves the gap at 0. */
TEMPLATE vec divergence_of(const divergence_lanes *s, size_t n) {
    vmask falls = vless(s->y_sum, s->x_sum);
    vec ratio = vdiv(vmax(s->x_sum, s->y_sum), vmin(s->x_sum, s->y_sum)), none = vzero(), log_ratio;
    vlog_of_sums(1, n, &ratio, &none, &log_ratio);
    vec sum = vadd(vdiv(s->gap, s->x_sum), vselect(falls, vsub(none, log_ratio), log_ratio));
    sum = vselect(vequal(s->gap, vsplat(INFINITY)), s->gap, vmax(none, sum));
    sum = vselect(vequal(s->x_sum, none), s->gap, sum);
    vec both = vadd(s->x_sum, s->y_sum);
    return vselect(vequal(both, both), sum, both);
}

static void diverge_in_lanes(const matrix *all_x, const matrix *all_y, size_t all_rows, size_t n,
                             const temperature *t, double *divergences) {
    for (size_t first = 0; first < all_rows; first += LANES) {
        matrix x = submatrix(all_x, first, 0), y = submatrix(all_y, first, 0);
        size_t rows = min_size(all_rows - first, LANES);
        vec x_max = vminus_inf(), y_max = vminus_inf();
        for (size_t i = 0; i < n; i++) {
            x_max = vmax(x_max, column_of(&x, rows, i, n));
            y_max = vmax(y_max, column_of(&y, rows, i, n));
        }
        divergence_lanes s = start_divergence(x_max, y_max, t);
        if (t->value == 1 && rows == LANES && !vany(vequal(vmax(x_max, y_max), vsplat(INFINITY))))
            add_columns(true, &s, &x, &y, LANES, n);
        else
            add_columns(false, &s, &x, &y, rows, n);
        vstore_up_to(divergences + first, divergence_of(&s, n), rows);
    }
}
