/* Reads and writes one element of any type at any alignment. */
#pragma once

#include "runtime/base.h"

static inline ptrdiff_t dtype_size(ps_dtype dtype) {
    static const ptrdiff_t sizes[] = {[PS_F32] = 4,  [PS_F64] = 8, [PS_F16] = 2, [PS_BF16] = 2,
                                      [PS_BOOL] = 1, [PS_I32] = 4, [PS_I64] = 8};
    return sizes[dtype];
}

typedef union {
    float f32;
    double f64;
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    int32_t i32;
    int64_t i64;
} element_bits;

static inline float float_of_bits(uint32_t bits) { return (element_bits){.u32 = bits}.f32; }
static inline uint32_t bits_of_float(float x) { return (element_bits){.f32 = x}.u32; }

static inline float float_of_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude < 0x0400) /* subnormal */
        return float_of_bits(sign | bits_of_float((float)magnitude * 0x1p-24f));
    uint32_t rebias = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
    return float_of_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

/* Drops the low bits, rounding to nearest and ties to even. */
static inline uint32_t round_off(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline uint16_t f16_of_float(float x) {
    uint32_t sign = bits_of_float(x) >> 16 & 0x8000;
    x = fabsf(x);
    if (!(x < 65520.0f))
        return (uint16_t)(sign | (isnan(x) ? 0x7e00 : 0x7c00));
    if (x < 0x1p-14f) /* Floats near 0.5 are spaced as subnormal halves are. */
        return (uint16_t)(sign | (bits_of_float(x + 0.5f) - bits_of_float(0.5f)));
    return (uint16_t)(sign | round_off(bits_of_float(x) - ((127u - 15) << 23), 13));
}

static inline uint16_t bf16_of_float(float x) {
    return (uint16_t)(isnan(x) ? 0x7fc0 : round_off(bits_of_float(x), 16));
}

/* A boolean reads as the bias that it stands for: 0 if true, -inf if false. */
TEMPLATE double read_real(ps_dtype dtype, const char *from) {
    element_bits bits;
    switch (dtype) {
    case PS_F64:
        memcpy(&bits.f64, from, 8);
        return bits.f64;
    case PS_F16:
        memcpy(&bits.u16, from, 2);
        return float_of_f16(bits.u16);
    case PS_BF16:
        memcpy(&bits.u16, from, 2);
        return float_of_bits((uint32_t)bits.u16 << 16);
    case PS_BOOL:
        return *from ? 0.0f : -INFINITY;
    default:
        memcpy(&bits.f32, from, 4);
        return bits.f32;
    }
}

TEMPLATE void write_real(ps_dtype dtype, char *to, double value) {
    float single = (float)value;
    if (dtype == PS_F64) {
        memcpy(to, &value, 8);
    } else if (dtype == PS_F32) {
        memcpy(to, &single, 4);
    } else {
        uint16_t half = dtype == PS_F16 ? f16_of_float(single) : bf16_of_float(single);
        memcpy(to, &half, 2);
    }
}

static inline int64_t read_integer(ps_dtype dtype, const char *from) {
    element_bits bits;
    if (dtype == PS_I32) {
        memcpy(&bits.i32, from, 4);
        return bits.i32;
    }
    memcpy(&bits.i64, from, 8);
    return bits.i64;
}
