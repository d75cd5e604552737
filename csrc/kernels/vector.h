/* Helpers that follow from the operations of any simd header. */
#ifndef PS_KERNELS_VECTOR_H
#define PS_KERNELS_VECTOR_H

#include "kernels/table.h"

#ifndef LANES
#error "Include one header of simd/ first."
#endif

#ifdef PS_DOUBLE
#define REAL_DTYPE PS_F64
#else
#define REAL_DTYPE PS_F32
#endif

/* A loop of constant length, which is unrolled. */
#define EACH(j, count) UNROLL for (int j = 0; j < (count); j++)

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

TEMPLATE void exact_add(exact_sum *sum, vec term) {
    vec high = vadd(sum->high, term);
    sum->low = vadd(sum->low, vsub(term, vsub(high, sum->high)));
    sum->high = high;
}

TEMPLATE double exact_total(exact_sum sum) {
    return vsum_across(exact_high(sum)) + vsum_across(sum.low);
}

#endif
