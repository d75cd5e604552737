/* The vector exponential. derive_exp.py derives the coefficients. */
#pragma once

#include "kernels/vector.h"

#ifdef PS_DOUBLE
static const real exp_coefficients[] = {1.0,
                                        0.5000000000000012,
                                        0.16666666666666216,
                                        0.04166666666651771,
                                        0.008333333333549865,
                                        0.0013888888946387429,
                                        0.00019841269436552048,
                                        2.4801490597546503e-05,
                                        2.755762682195095e-06,
                                        2.7631048897379173e-07,
                                        2.49914201682442e-08};
#define EXP_FLOOR -709.0
#define EXP_ROUNDER (0x1.8p52 + 1023)
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33
#else
static const real exp_coefficients[] = {0.9999997f, 0.4999915f, 0.16667637f, 0.041897975f,
                                        0.008290307f};
static const real rough_coefficients[] = {1.000196f, 0.50413126f, 0.16517946f};
#define EXP_FLOOR -88.0f
#define EXP_ROUNDER (0x1.8p23f + 127)
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f
#endif

TEMPLATE void vexp_by(int degree, const real *coefficients, int count, vec x[]) {
    vec rounded[INTERLEAVED], n[INTERLEAVED], r[INTERLEAVED], exp_r[INTERLEAVED];
    EACH(j, count) {
#ifndef HAS_LDEXP
        /* At the floor the exponent field of 2^n is zero, and so is the result. */
        x[j] = vmax(vsplat(EXP_FLOOR), x[j]);
#endif
        /* Adding the rounder leaves n = round(x / ln 2), plus the exponent bias, in the lowest
         * bits. */
        rounded[j] = vfma(x[j], vsplat((real)1.4426950408889634), vsplat(EXP_ROUNDER));
        n[j] = vsub(rounded[j], vsplat(EXP_ROUNDER));
    }
    /* r = x - n ln 2. LN2_HIGH is short enough for its product with n to be exact. */
    EACH(j, count) {
#if FUSED_FMA && !defined(PS_DOUBLE)
        r[j] = vfma(n[j], vsplat(-(LN2_HIGH + LN2_LOW)), x[j]);
#else
        r[j] = vfma(n[j], vsplat(-LN2_LOW), vfma(n[j], vsplat(-LN2_HIGH), x[j]));
#endif
    }
    EACH(j, count)
        exp_r[j] = vsplat(coefficients[degree - 1]);
    UNROLL
    for (int i = degree - 2; i >= 0; i--)
        EACH(j, count)
            exp_r[j] = vhold(vfma(exp_r[j], r[j], vsplat(coefficients[i])));
    EACH(j, count)
        exp_r[j] = vhold(vfma(exp_r[j], r[j], vsplat(1)));
#ifdef HAS_LDEXP
    EACH(j, count)
        x[j] = vldexp(exp_r[j], n[j]);
#else
    EACH(j, count)
        x[j] = vmul(exp_r[j], vshift_to_exponent(rounded[j]));
#endif
}

/* exp(x) for x <= 0. It is exactly 1 at 0, 0 below 0.7 of the least normal number, NaN for NaN.
 * The relative error is under (4 + |x| / 16) * 2^-24 in float, and 4 * 2^-53 in double. */
TEMPLATE void vexp_each(int count, vec x[]) {
    vexp_by(sizeof exp_coefficients / sizeof(real), exp_coefficients, count, x);
}

#ifndef PS_DOUBLE
/* The same within 1.1e-4, which is plenty beside 8-bit numbers. */
TEMPLATE void vexp_roughly(int count, vec x[]) {
    vexp_by(sizeof rough_coefficients / sizeof(real), rough_coefficients, count, x);
}
#endif

TEMPLATE vec vexp(vec x) {
    vexp_each(1, &x);
    return x;
}
