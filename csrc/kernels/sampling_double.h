/* The sampling kernels that are compiled with double vectors. */
#ifndef PS_KERNELS_SAMPLING_DOUBLE_H
#define PS_KERNELS_SAMPLING_DOUBLE_H

#include "kernels/move.h"

/* Squares of floats can overflow. */
moments ISA(finite_moments)(const float *x, size_t n, double origin) {
    vec count = vzero(), sum = vzero(), squares = vzero();
    size_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        vec d = vsub(vload_as(PS_F32, (const char *)(x + i)), vsplat(origin));
        vmask banned = vequal(d, vminus_inf());
        d = vzero_where(banned, d);
        count = vadd(count, vzero_where(banned, vsplat(1)));
        sum = vadd(sum, d);
        squares = vadd(squares, vmul(d, d));
    }
    moments total = {vsum_across(count), vsum_across(sum), vsum_across(squares)};
    for (; i < n; i++) {
        double d = x[i] - origin;
        if (d > -INFINITY)
            total = (moments){total.count + 1, total.sum + d, total.squares + d * d};
    }
    return total;
}

void ISA(narrow_logits)(const double *x, size_t n, double origin, double unit, float *to) {
    /* Shrinking comes first and stretching last, so that neither overflows. */
    double shrink = unit < 1 ? unit : 1, stretch = unit < 1 ? 1 : unit;
    for (size_t i = 0; i < n; i++) {
        double d = (x[i] * shrink - origin * shrink) * stretch;
        d = d < -FLT_MAX ? -FLT_MAX : d > FLT_MAX ? FLT_MAX : d;
        d = ((x[i] < origin) & (d > -0x1p-149)) ? -0x1p-149 : d;
        to[i] = (float)(fabs(x[i]) < INFINITY ? d : x[i]);
    }
}

#endif
