/* Helpers that follow from the operations of any simd header. */
#pragma once

#include "kernels/table.h"

#ifndef LANES
#error "Include one header of simd/ first."
#endif

#ifdef PS_DOUBLE
#define REAL_DTYPE PS_F64
#else
#define REAL_DTYPE PS_F32
#endif

#define FOUR_OF(a) {a, a, a, a}

TEMPLATE vec vzero(void) { return vsplat(0); }
TEMPLATE vec vminus_inf(void) { return vsplat(-INFINITY); }
TEMPLATE vec vkeep_where(vmask m, vec a) { return vselect(m, a, vzero()); }

TEMPLATE vec vlane_numbers(void) {
    static const real numbers[MAX_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vload(numbers);
}

/* Loads up to `count` elements, and no more than a vector. The other lanes hold `fill`. */
TEMPLATE vec vload_up_to(const void *from, size_t count, vec fill) {
    if (count >= LANES)
        return vload(from);
    return vselect(vless(vlane_numbers(), vsplat((real)count)), vload_first(from, count), fill);
}

TEMPLATE void vstore_up_to(void *to, vec a, size_t count) {
    if (count >= LANES)
        vstore(to, a);
    else
        vstore_first(to, a, count);
}

/* A running sum of terms in [0, 4] that loses next to nothing (Dekker's Fast2Sum). `high` starts
 * at 4, so it is never less than a term, and then `low` gets exactly what each addition drops. */
typedef struct {
    vec high, low;
} exact_sum;

TEMPLATE exact_sum exact_zero(void) { return (exact_sum){vsplat(4), vzero()}; }
TEMPLATE vec exact_high(exact_sum sum) { return vsub(sum.high, vsplat(4)); }

/* Adds to the high part, and returns what that dropped. */
TEMPLATE vec add_to_high(exact_sum *sum, vec term) {
    vec before = sum->high;
    sum->high = vadd(before, term);
    return vsub(term, vsub(sum->high, before));
}

TEMPLATE void exact_add(exact_sum *sum, vec term) {
    sum->low = vadd(sum->low, add_to_high(sum, term));
}

/* The low part is rounded once and not four times, which counts over thousands of tiny terms. */
TEMPLATE void exact_add_four(exact_sum *sum, const vec terms[4]) {
    vec dropped[4];
    EACH(j, 4)
        dropped[j] = add_to_high(sum, terms[j]);
    sum->low = vadd(sum->low, vadd(vadd(dropped[0], dropped[1]), vadd(dropped[2], dropped[3])));
}

/* By how much a sum of terms that were first added in pairs falls short of one of single terms. */
TEMPLATE vec loss_of(exact_sum paired, exact_sum single) {
    return vadd(vsub(single.high, paired.high), vsub(single.low, paired.low));
}

TEMPLATE double exact_total(exact_sum sum) {
    return vsum_across(exact_high(sum)) + vsum_across(sum.low);
}
