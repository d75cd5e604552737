/* The sampling kernels that are compiled with double vectors. */
#pragma once

#include "kernels/move.h"

/* Squares of floats can overflow. */
moments ISA(moments_from)(const float *x, size_t n, float floor, double origin) {
    vec sum[INTERLEAVED], squares[INTERLEAVED];
    EACH(j, INTERLEAVED)
        sum[j] = squares[j] = vzero();
    size_t i = 0;
    for (; i + INTERLEAVED * LANES <= n; i += INTERLEAVED * LANES) {
        EACH(j, INTERLEAVED) {
            vec logit = vload_as(PS_F32, (const char *)(x + i + j * LANES));
            vec d = vzero_where(vless(logit, vsplat(floor)), vsub(logit, vsplat(origin)));
            sum[j] = vadd(sum[j], d);
            squares[j] = vfma(d, d, squares[j]);
        }
    }
    moments total = {0, 0};
    EACH(j, INTERLEAVED) {
        total.sum += vsum_across(sum[j]);
        total.squares += vsum_across(squares[j]);
    }
    for (; i < n; i++) {
        double d = x[i] < floor ? 0 : x[i] - origin;
        total = (moments){total.sum + d, total.squares + d * d};
    }
    return total;
}

/* (x - origin) * shrink * stretch, within the range of floats. */
TEMPLATE vec narrowed(vec x, vec origin, double shrink, double stretch) {
    vec d = vmul(vsub(vmul(x, vsplat(shrink)), vmul(origin, vsplat(shrink))), vsplat(stretch));
    d = vmax(vmin(d, vselect(vless(x, origin), vsplat(-0x1p-149), vsplat(FLT_MAX))),
             vsplat(-FLT_MAX));
    return vselect(vless(vabs(x), vsplat(INFINITY)), d, x);
}

void ISA(narrow_logits)(const double *x, size_t n, double origin, double unit, float *to) {
    /* Shrinking comes first and stretching last, so that neither overflows. */
    double shrink = unit < 1 ? unit : 1, stretch = unit < 1 ? 1 : unit;
    for (size_t i = 0; i < n; i += LANES)
        vstore_as(PS_F32, (char *)(to + i),
                  narrowed(vload_up_to(x + i, n - i, vzero()), vsplat(origin), shrink, stretch));
}

/* Lanes past the last row must hold numbers too, up to a whole vector of floats. */
void ISA(narrow_lanes)(const double *x, size_t rows, size_t n, float *to) {
    for (size_t row = 0; row < round_up(rows, MAX_LANES); row += LANES) {
        vec max = vminus_inf();
        for (size_t i = row; row < rows && i < n * LANE_PITCH; i += LANE_PITCH)
            max = vmax(vload(x + i), max);
        max = vkeep_where(vless(vabs(max), vsplat(INFINITY)), max);
        for (size_t i = row; i < n * LANE_PITCH; i += LANE_PITCH)
            vstore_as(PS_F32, (char *)(to + i),
                      row < rows ? narrowed(vload(x + i), max, 1, 1) : vzero());
    }
}

void ISA(draw_lanes)(const float *weights, size_t rows, size_t n, const double *u, double *totals,
                     double *places) {
    enum { VECTORS = 2 };
    for (size_t row = 0; row < rows; row += VECTORS * LANES) {
        vec total[VECTORS] = {vzero(), vzero()}, sum[VECTORS] = {vzero(), vzero()},
            place[VECTORS] = {vzero(), vzero()};
        for (size_t i = row; i < n * LANE_PITCH; i += LANE_PITCH)
            EACH(j, VECTORS)
                total[j] =
                    vadd(total[j], vload_as(PS_F32, (const char *)(weights + i + j * LANES)));
        for (size_t i = row; u && i < (n - 1) * LANE_PITCH; i += LANE_PITCH) {
            EACH(j, VECTORS) {
                sum[j] = vadd(sum[j], vload_as(PS_F32, (const char *)(weights + i + j * LANES)));
                vec target = vmul(vload(u + row + j * LANES), total[j]);
                place[j] = vadd(place[j], vkeep_where(vat_least(target, sum[j]), vsplat(1)));
            }
        }
        EACH(j, VECTORS) {
            vstore(totals + row + j * LANES, total[j]);
            vstore(places + row + j * LANES, place[j]);
        }
    }
}

/* Top-k and top-p, for a vector of rows. A token's rank, and the weight ahead of it, come from
 * comparing it with every other. Of two that tie, the earlier is ahead. Doubles sum floats all but
 * exactly. A NaN is behind no token, so it stays and spoils its row. */
TEMPLATE void cut_by_rank(const vec *logits, size_t n, vec count, vec mass, vec *weights,
                          vec *ahead, vec *ranks) {
    vec total = vzero();
    for (size_t i = 0; i < n; i++)
        ahead[i] = ranks[i] = vzero();
    for (size_t i = 0; i < n; i++) {
        vec own_rank = ranks[i], own_ahead = ahead[i];
        for (size_t later = i + 1; later < n; later++) {
            vmask wins = vat_least(logits[i], logits[later]),
                  loses = vless(logits[i], logits[later]);
            ranks[later] = vadd(ranks[later], vkeep_where(wins, vsplat(1)));
            ahead[later] = vadd(ahead[later], vkeep_where(wins, weights[i]));
            own_rank = vadd(own_rank, vkeep_where(loses, vsplat(1)));
            own_ahead = vadd(own_ahead, vkeep_where(loses, weights[later]));
        }
        ahead[i] = own_ahead;
        weights[i] = vzero_where(vat_least(own_rank, count), weights[i]);
        total = vadd(total, weights[i]);
    }
    vec target =
        vselect(vless(mass, vsplat(1)), vmax(vmul(mass, total), vsplat(DBL_MIN)), vsplat(INFINITY));
    for (size_t i = 0; i < n; i++)
        weights[i] = vzero_where(vat_least(ahead[i], target), weights[i]);
}

void ISA(cut_lanes)(const float *x, const double *exact, size_t rows, size_t n,
                    const lane_cuts *cuts, float *weights, void *work) {
    vec *logits = work, *kept = logits + n;
    for (size_t row = 0; row < rows; row += LANES) {
        vec max = vminus_inf();
        for (size_t i = 0, at = row; i < n; i++, at += LANE_PITCH) {
            vec logit = vload_as(PS_F32, (const char *)(x + at));
            max = vmax(logit, max);
            logits[i] = exact ? vload(exact + at) : logit;
            kept[i] = vload_as(PS_F32, (const char *)(weights + at));
        }
        if (cuts->by_rank)
            cut_by_rank(logits, n, vload(cuts->count + row), vload(cuts->mass + row), kept,
                        kept + n, kept + 2 * n);
        vec least = vadd(max, vload(cuts->drop + row));
        for (size_t i = 0, at = row; i < n; i++, at += LANE_PITCH) {
            vmask is_cut = vless(vload_as(PS_F32, (const char *)(x + at)), least);
            vstore_as(PS_F32, (char *)(weights + at), vzero_where(is_cut, kept[i]));
        }
    }
}
