/* The sampling kernels that are compiled with double vectors. */
#pragma once

#include "kernels/move.h"

/* Squares of floats can overflow. */
moments ISA(moments_from)(const float *x, size_t n, float floor, double origin) {
    vec sum[ABREAST], squares[ABREAST];
    EACH(j, ABREAST)
        sum[j] = squares[j] = vzero();
    size_t i = 0;
    for (; i + ABREAST * LANES <= n; i += ABREAST * LANES) {
        EACH(j, ABREAST) {
            vec logit = vload_as(PS_F32, (const char *)(x + i + j * LANES));
            vec d = vzero_where(vless(logit, vsplat(floor)), vsub(logit, vsplat(origin)));
            sum[j] = vadd(sum[j], d);
            squares[j] = vfma(d, d, squares[j]);
        }
    }
    moments total = {0, 0};
    EACH(j, ABREAST) {
        total.sum += vsum_across(sum[j]);
        total.squares += vsum_across(squares[j]);
    }
    for (; i < n; i++) {
        double d = x[i] < floor ? 0 : x[i] - origin;
        total = (moments){total.sum + d, total.squares + d * d};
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
