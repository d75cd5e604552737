#include "sampling/select.h"

typedef struct {
    float key, weight;
} sample;

/* Estimates from a sample the key below which `tail` of the mass lies. Small weights, unlike large
 * ones, are well represented in a sample, which is why it counts from below. */
static float choose_pivot(const float *keys, const float *weights, size_t n, double tail,
                          uint64_t *random) {
    sample sorted[PIVOT_SAMPLES];
    size_t count = min_size(n, PIVOT_SAMPLES);
    for (size_t i = 0; i < count; i++) {
        *random = *random * 6364136223846793005u + 1442695040888963407u; /* Knuth's LCG */
        size_t place = n > PIVOT_SAMPLES ? (size_t)((*random >> 32) * n >> 32) : i, j = i;
        for (; j > 0 && sorted[j - 1].key > keys[place]; j--)
            sorted[j] = sorted[j - 1];
        sorted[j] = (sample){keys[place], weights ? weights[place] : 1};
    }
    size_t rank = 0;
    tail *= (double)count / (double)n;
    while (rank + 1 < count && (tail -= sorted[rank].weight) >= 0)
        rank++;
    /* Erring toward the middle leaves the cutoff on the smaller side. */
    if (n > 4 * PIVOT_SAMPLES)
        rank = rank < PIVOT_SAMPLES / 2 ? rank + 1 : rank - 1;
    return sorted[rank].key;
}

cutoff find_cutoff(const selector *s, const float *keys, const float *weights, size_t n,
                   double mass, double target) {
    for (uint64_t random = n;;) {
        float pivot = choose_pivot(keys, weights, n, mass - target, &random);
        mass_split split = s->kernels->split_mass(keys, weights, n, pivot);
        cutoff here = {pivot, split.equal, target - split.above};
        bool above = here.needed <= 0;
        if (!above && here.needed <= split.equal)
            return here;
        n = s->kernels->keep_side(keys, weights, n, pivot, above, s->keys, s->weights);
        if (n == 0) /* Rounding put the target a hair beyond the whole mass. */
            return here;
        keys = s->keys;
        weights = weights ? s->weights : NULL;
        mass = above ? split.above : mass - split.above - split.equal;
        target = above ? target : here.needed - split.equal;
    }
}
