/* Selection by count or by mass, in expected linear time: a quickselect with vector passes. */
#pragma once

#include "kernels/table.h"

/* Each buffer has room for the keys, and MAX_LANES more. */
typedef struct {
    const sampling_kernels *kernels;
    float *keys, *weights;
} selector;

typedef struct {
    float pivot;
    double tie_mass, needed; /* of the keys equal to the pivot, and how much of that to take */
} cutoff;

/* The key at which the weights, taken by falling key, add up to the target. Null weights are all 1,
 * and `mass` is their sum. */
cutoff find_cutoff(const selector *s, const float *keys, const float *weights, size_t n,
                   double mass, double target);
