/* Draws by Gumbel noise, which depends only on u and a token's id. */
#pragma once

#include "sampling/candidates.h"

/* The place with the largest log(weight) + noise. */
size_t distribution_race(const distribution *d, const kernel_table *table, double u);

typedef struct {
    double score, noise;
    int64_t id;
} finisher;

/* The first `count` to finish are draws without replacement, in order. They come from the logits,
 * since weights underflow. `heap` has room for that many. False if there are too few candidates. */
bool draw_distinct(candidates *c, double u, size_t count, finisher *heap, int64_t *ids);
