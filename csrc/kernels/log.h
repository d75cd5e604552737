/* The vector logarithm of a softmax's sum. */
#ifndef PS_KERNELS_LOG_H
#define PS_KERNELS_LOG_H

#include "kernels/exp.h"

/* log(high + low) for a sum from 1 to 360, within 4 units of the last place also near 1. It is 0
 * for a sum of 0, as log_of_sum is. */
TEMPLATE vec vlog_of_sum(vec high, vec low) {
    static const int halvings[] = {4, 2, 1, 1};
    const real root_half = (real)0.7071067811865476;
    vec sum = vadd(high, low), m = sum, n = vzero();
    UNROLL
    for (int i = 0; i < 4; i++) {
        real power = (real)(1 << halvings[i]);
        vmask large = vat_least(m, vsplat(power * root_half));
        m = vselect(large, vmul(m, vsplat(1 / power)), m);
        n = vadd(n, vkeep_where(large, vsplat((real)halvings[i])));
    }
    /* log(1 + f) = 2 atanh(z), and |z| < 0.172. */
    vec f = vselect(vequal(n, vzero()), vadd(vsub(high, vsplat(1)), low), vsub(m, vsplat(1)));
    vec z = vdiv(f, vadd(f, vsplat(2))), square = vmul(z, z);
    enum { TERMS = sizeof(real) == 4 ? 4 : 10 };
    vec series = vsplat((real)2 / (2 * TERMS + 1));
    UNROLL
    for (int i = TERMS - 1; i > 0; i--)
        series = vfma(series, square, vsplat((real)2 / (real)(2 * i + 1)));
    /* 2z = f - fz, which leaves most of the result to an exact f. */
    vec log_m = vfma(z, vfma(series, square, vsub(vzero(), f)), f);
    return vzero_where(vequal(sum, vzero()), vfma(n, vsplat((real)0.6931471805599453), log_m));
}

#endif
