/* Fresh random numbers from given ones, by Steele, Lea and Flood's SplitMix64. */
#pragma once

#include "runtime/base.h"

#define GOLDEN_GAMMA 0x9e3779b97f4a7c15u

static inline uint64_t mixed(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* The step-th uniform number of the stream that the uniform number u seeds. */
static inline double scrambled(double u, uint64_t step) {
    uint64_t seed = (uint64_t)(int64_t)((u > 0 ? u < 1 ? u : 1 : 0) * 0x1p53);
    return (double)(int64_t)(mixed(seed + step * GOLDEN_GAMMA) >> 11) * 0x1p-53;
}
