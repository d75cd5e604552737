/* The most arithmetic that a core can do: as many independent chains as a register tile has. */
#ifndef PS_KERNELS_ATTENTION_PEAK_H
#define PS_KERNELS_ATTENTION_PEAK_H

#include "kernels/vector.h"

static double peak_flops(int64_t steps) {
    enum { CHAINS = PREFILL_VECTORS * PREFILL_ROWS };
    volatile float opaque = 0.5f; /* keeps the compiler from working the result out */
    vec half = vsplat(opaque), chains[CHAINS];
    UNROLL
    for (int i = 0; i < CHAINS; i++)
        chains[i] = vsplat(opaque);
    for (int64_t step = 0; step < steps; step++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++)
            chains[i] = vfma(chains[i], half, half);
    }
    UNROLL
    for (int i = 0; i < CHAINS; i++)
        opaque = (float)vsum_across(chains[i]);
    return 2.0 * LANES * CHAINS * (double)steps;
}

#endif
