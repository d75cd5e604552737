/* Sorts logits without a branch on them. One counting pass over equal ranges of value leaves each
 * near its place, which comparing it with its neighbours then finds. */
#ifndef PS_KERNELS_SORT_H
#define PS_KERNELS_SORT_H

#include "kernels/softmax.h"

/* Masks this low would stretch the ranges, so they share the last. */
#define LOWEST_SPREAD -1e4f

static void find_ranges(const real *x, size_t n, size_t ranges, int32_t *range_of) {
    real max = (real)row_max(x, n);
    vec depth = vzero();
    for (size_t i = 0; i < n; i += LANES) {
        vec own = vload_up_to(x + i, n - i, vminus_inf());
        depth = vmax(depth, vkeep_where(vless(vsplat(LOWEST_SPREAD), own), vsub(vsplat(max), own)));
    }
    real last = (real)(ranges - 1), scale = last / vmax_across(depth);
    /* Compilers vectorise this. Infinities give NaN, and then all share the last range. */
    for (size_t i = 0; i < n; i++) {
        real place = (max - x[i]) * scale;
        range_of[i] = (int32_t)(place < last ? place : last);
    }
}

TEMPLATE vec count_if(vmask m, vec count) { return vselect(m, vadd(count, vsplat(1)), count); }

/* How far each logit of a vector must move, if none is out of order with one further away. */
TEMPLATE vec find_moves(const real *x, size_t before, size_t after) {
    vec own = vload(x), back = vzero(), on = vzero();
    for (size_t distance = 1; distance <= before; distance++)
        back = count_if(vless(vload(x - distance), own), back);
    for (size_t distance = 1; distance <= after; distance++)
        on = count_if(vless(own, vload(x + distance)), on);
    return vsub(on, back);
}

static bool sort_best(token_list list, size_t n, size_t k, const sort_workspace *w) {
    enum { MOST_IN_RANGE = 128 };
    assert(k > 0 && k <= n);
    size_t ranges = min_size(n, SORT_RANGES);
    int32_t *range_of = w->range_of;
    size_t *starts = w->starts, kept = 0, fullest = 0;
    real *x = list.logits, *near = w->spare.logits;
    int64_t *near_ids = w->spare.ids;
    find_ranges(x, n, ranges, range_of);
    memset(starts, 0, ranges * sizeof *starts);
    for (size_t i = 0; i < n; i++)
        starts[range_of[i]]++;
    size_t range = 0;
    for (; kept < k; range++) {
        size_t count = starts[range];
        fullest = max_size(fullest, count);
        starts[range] = kept;
        kept += count;
    }
    if (fullest > MOST_IN_RANGE)
        return false;

    /* The later ranges may overwrite each other. */
    for (; range < ranges; range++)
        starts[range] = kept;
    for (size_t i = 0; i < n; i++) {
        size_t place = starts[range_of[i]]++;
        near[place] = x[i];
        near_ids[place] = list.ids[i];
    }
    vstore(near - LANES, vsplat(INFINITY));
    vstore(near + kept, vminus_inf());
    real *moves = (real *)w->moves;
    for (size_t i = 0; i < kept; i += LANES)
        vstore(moves + i, find_moves(near + i, min_size(fullest - 1, i + LANES - 1),
                                     min_size(fullest - 1, kept - 1 - i)));
    for (size_t i = 0; i < kept; i++) {
        size_t place = i + (size_t)(ptrdiff_t)moves[i];
        x[place] = near[i];
        list.ids[place] = near_ids[i];
    }
    return true;
}

#endif
