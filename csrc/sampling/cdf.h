/* Draws by searching a CDF. */
#pragma once

#include "runtime/base.h"

/* The first place in [first, last) whose cumulative share of the total is above u; or `last`. */
TEMPLATE size_t search(const double *cumulative, double total, size_t first, size_t last,
                       double u) {
    for (size_t n = last - first; n > 0; n /= 2)
        first += (0 - (size_t)(cumulative[first + n / 2] / total <= u)) & (n - n / 2);
    return first;
}

/* How many of `n` rising sums are at most the target. Comparing them all is quicker than a search
 * for a few, since no comparison waits for another. */
TEMPLATE size_t count_up_to(const double *sums, size_t n, double target) {
    size_t count = 0;
    if (n > 16)
        return search(sums, 1, 0, n, target);
    for (size_t i = 0; i < n; i++)
        count += sums[i] <= target;
    return count;
}

/* Many draws repay a guide table (Chen and Asau): where each of `size` equal cells of [0, 1) begins
 * in the CDF. `size` is a power of two, so u * size is exact; 0 means no table. */
size_t guide_size(size_t n, size_t draws);
/* `last` is the last place that has any weight. The guide has room for size + 1. */
void draw_many(const double *cdf, size_t last, uint32_t *guide, size_t size, const double *u,
               size_t draws, int64_t *places, bool shares_draws);
/* Whether the rows should go in turn, and the threads share each one's draws instead. */
bool should_share_draws(size_t rows, size_t n, size_t draws);
