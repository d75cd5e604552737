/* The most arithmetic that a core can do: as many independent chains as a register tile has. */
#pragma once

#include "kernels/vector.h"

static double peak_flops(int64_t steps) {
    enum { CHAINS = PREFILL_VECTORS * PREFILL_ROWS };
    volatile float opaque = 0.5f; /* keeps the compiler from working the result out */
    vec half = vsplat(opaque), chains[CHAINS];
    EACH(i, CHAINS)
        chains[i] = vsplat(opaque);
    for (int64_t step = 0; step < steps; step++) {
        EACH(i, CHAINS)
            chains[i] = vfma(chains[i], half, half);
    }
    EACH(i, CHAINS)
        opaque = (float)vsum_across(chains[i]);
    return 2.0 * LANES * CHAINS * (double)steps;
}
