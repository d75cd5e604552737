/* Sorts logits without a branch on them. One counting pass over equal ranges of value leaves each
 * near its place, which comparing it with its neighbours then finds. */
#pragma once

#include "kernels/softmax/rows.h"

/* Logits this low are usually masked. They would stretch the ranges, so they all share the last. */
#define MASKED_LOGIT -1e4f

static void find_ranges(const real *x, size_t n, size_t ranges, int32_t *range_of) {
    real max = (real)row_max(x, n);
    vec depth = vzero();
    for (size_t i = 0; i < n; i += LANES) {
        vec own = vload_up_to(x + i, n - i, vminus_inf());
        depth = vmax(depth, vkeep_where(vless(vsplat(MASKED_LOGIT), own), vsub(vsplat(max), own)));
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

/* Compares each logit with all the others. */
static void sort_few(token_list list, size_t n) {
    real *x = list.logits, logits[FEW_TOKENS], greater[FEW_TOKENS];
    int64_t ids[FEW_TOKENS];
    uint8_t ties[FEW_TOKENS] = {0};
    for (size_t i = 0; i < n; i += LANES) {
        vec own = vload(x + i), even = vzero(), odd = vzero();
        for (size_t other = 0; other + 1 < n; other += 2) {
            even = count_if(vless(own, vsplat(x[other])), even);
            odd = count_if(vless(own, vsplat(x[other + 1])), odd);
        }
        if (n % 2)
            even = count_if(vless(own, vsplat(x[n - 1])), even);
        vstore(greater + i, vadd(even, odd));
        vstore(logits + i, own);
    }
    memcpy(ids, list.ids, n * sizeof *ids);
    for (size_t i = 0; i < n; i++) {
        /* A logit comes after all the greater ones, and after the equal ones already placed. */
        size_t rank = (size_t)(int)greater[i];
        size_t place = rank + ties[rank]++;
        x[place] = logits[i];
        list.ids[place] = ids[i];
    }
}

static bool sort_best(token_list list, size_t n, size_t k, const sort_workspace *w) {
    assert(k > 0 && k <= n);
    if (n <= FEW_TOKENS) {
        sort_few(list, n);
        return true;
    }
    size_t ranges = min_size(n, SORT_RANGES);
    int32_t *range_of = w->range_of;
    size_t *starts = w->starts, kept = 0, fullest = 0;
    real *x = list.logits, *rough = w->spare.logits;
    int64_t *rough_ids = w->spare.ids;

    /* Count the logits in each range, and take ranges from the top until they hold k. */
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

    /* Copy the tokens of those ranges, range by range, which puts them roughly in order. */
    size_t *chosen = w->chosen;
    for (size_t i = 0, count = 0; count < kept; i++) {
        chosen[count] = i;
        count += (size_t)range_of[i] < range;
    }
    for (const size_t *i = chosen; i < chosen + kept; i++) {
        size_t place = starts[range_of[*i]]++;
        rough[place] = x[*i];
        rough_ids[place] = list.ids[*i];
    }

    /* Compare each with its neighbours, as far as a range can reach, and move it to its place. */
    vstore(rough - LANES, vsplat(INFINITY));
    vstore(rough + kept, vminus_inf());
    real *moves = (real *)w->moves;
    for (size_t i = 0; i < kept; i += LANES)
        vstore(moves + i, find_moves(rough + i, min_size(fullest - 1, i + LANES - 1),
                                     min_size(fullest - 1, kept - 1 - i)));
    for (size_t i = 0; i < kept; i++) {
        size_t place = i + (size_t)(ptrdiff_t)moves[i];
        x[place] = rough[i];
        list.ids[place] = rough_ids[i];
    }
    return true;
}
