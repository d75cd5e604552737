/* For int8, a rotation spreads a head's few large dimensions over all: signs from a fixed table,
 * then a Hadamard transform on blocks of 128, 64, 32 or 16. Up to 15 dimensions are left as they
 * are. Stored caches depend on it. */
#pragma once

#include "kernels/vector.h"

static const uint16_t rotation_signs[SCALE_GROUP / WORDS_PER_LINE] = {
    0x6a09, 0xe667, 0xbb67, 0xae85, 0x3c6e, 0xf372, 0xa54f, 0xf53a};

/* The bits say which lanes are negative. */
TEMPLATE vec with_signs(float size, uint32_t bits) {
    return vselect(vclear_bits(bits), vsplat(size), vsplat(-size));
}

TEMPLATE vec butterfly(vec a, int distance, uint32_t upper_lanes) {
    return distance < LANES ? vfma(a, with_signs(1, upper_lanes), vswap_lanes(a, distance)) : a;
}

TEMPLATE vec flip_signs(vec a, int n, int first) {
    return vmul(a,
                with_signs(1 / sqrtf((float)n), (uint32_t)rotation_signs[first / WORDS_PER_LINE] >>
                                                    first % WORDS_PER_LINE));
}

/* With a constant n, the block stays in registers as far as they go. */
TEMPLATE void rotate_block(bool back, int n, float *x) {
    vec a[SCALE_GROUP / LANES];
    EACH(i, n / LANES) {
        a[i] = back ? vload(x + i * LANES) : flip_signs(vload(x + i * LANES), n, i * LANES);
        a[i] = butterfly(butterfly(a[i], 1, 0xaaaa), 2, 0xcccc);
        a[i] = butterfly(butterfly(a[i], 4, 0xf0f0), 8, 0xff00);
    }
    EACH(stage, 5) {
        EACH(low, n / LANES) {
            int high = low | 1 << stage;
            if (high != low && high < n / LANES) {
                vec sum = vadd(a[low], a[high]);
                a[high] = vsub(a[low], a[high]);
                a[low] = sum;
            }
        }
    }
    EACH(i, n / LANES)
        vstore(x + i * LANES, back ? flip_signs(a[i], n, i * LANES) : a[i]);
}

TEMPLATE void rotate_blocks(bool back, float *x, size_t dim) {
    for (; dim >= SCALE_GROUP; dim -= SCALE_GROUP, x += SCALE_GROUP)
        rotate_block(back, SCALE_GROUP, x);
    if (dim & 64)
        rotate_block(back, 64, x);
    if (dim & 32)
        rotate_block(back, 32, x + (dim & 64));
    if (dim & 16)
        rotate_block(back, 16, x + (dim & 96));
}

static NOINLINE void rotate(float *x, size_t dim) { rotate_blocks(false, x, dim); }
static NOINLINE void unrotate(float *x, size_t dim) { rotate_blocks(true, x, dim); }
