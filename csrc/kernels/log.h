/* The vector logarithm of a softmax's sum. */
#pragma once

#include "kernels/exp.h"

/* log(high + low) for a sum from 1 up to `terms`, which is at most 46,000, within 4 units of the
 * last place also near 1. It is 0 for a sum of 0, as log_of_sum is. */
TEMPLATE void vlog_of_sums(int count, size_t terms, const vec high[], const vec low[], vec logs[]) {
    static const int halvings[] = {8, 4, 2, 1};
    const real root_half = (real)0.7071067811865476;
    vec sum[INTERLEAVED], m[INTERLEAVED], n[INTERLEAVED], f[INTERLEAVED], z[INTERLEAVED],
        square[INTERLEAVED];
    EACH(j, count) {
        m[j] = sum[j] = vadd(high[j], low[j]);
        n[j] = vzero();
    }
    EACH(i, 4) {
        real power = (real)(1 << halvings[i]);
        if (10 * terms < (size_t)7 << halvings[i]) /* No sum reaches 0.7 of the power. */
            continue;
        EACH(j, count) {
            vmask large = vat_least(m[j], vsplat(power * root_half));
            m[j] = vselect(large, vmul(m[j], vsplat(1 / power)), m[j]);
            n[j] = vselect(large, vadd(n[j], vsplat((real)halvings[i])), n[j]);
        }
    }
    /* log(1 + f) = 2 atanh(z), and |z| < 0.172. */
    enum { TERMS = sizeof(real) == 4 ? 4 : 10 };
    vec series[INTERLEAVED];
    EACH(j, count) {
        f[j] = vselect(vequal(n[j], vzero()), vadd(vsub(high[j], vsplat(1)), low[j]),
                       vsub(m[j], vsplat(1)));
        z[j] = vdiv(f[j], vadd(f[j], vsplat(2)));
        square[j] = vmul(z[j], z[j]);
        series[j] = vsplat((real)2 / (2 * TERMS + 1));
    }
    UNROLL
    for (int i = TERMS - 1; i > 0; i--) {
        vec coefficient = vsplat((real)2 / (real)(2 * i + 1));
        EACH(j, count)
            series[j] = vhold(vfma(series[j], square[j], coefficient));
    }
    /* 2z = f - fz, which leaves most of the result to an exact f. */
    EACH(j, count) {
        vec log_m = vfma(z[j], vfma(series[j], square[j], vsub(vzero(), f[j])), f[j]);
        logs[j] = vzero_where(vequal(sum[j], vzero()),
                              vfma(n[j], vsplat((real)0.6931471805599453), log_m));
    }
}
