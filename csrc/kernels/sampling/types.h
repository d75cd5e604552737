/* What the sampling kernels and their drivers hand to each other. */
#pragma once

#include "kernels/softmax/types.h"

/* Parallel arrays. Null ids stand for first_id, first_id + 1, ...; weights may be null too. */
typedef struct {
    float *logits, *weights;
    int32_t *ids;
    size_t first_id;
} token_arrays;

/* A token's uniform number in a Gumbel draw, times 2^32: a counter-based hash of a step's key and
 * the id. Seeded texts depend on it. The rounds are Wellons's triple32. */
static inline uint32_t gumbel_uniform(uint64_t key, uint32_t id) {
    uint32_t x = id + (uint32_t)key;
    x = (x ^ x >> 17) * 0xed5ad4bbu;
    x = (x ^ x >> 11 ^ (uint32_t)(key >> 32)) * 0xac4c1b51u;
    x = (x ^ x >> 15) * 0x31848babu;
    return x ^ x >> 14;
}

typedef struct {
    double above, equal;
} mass_split;

typedef struct {
    double sum, squares;
} moments;

/* How many logits reach some floor, the least of those, and the greatest of the others. */
typedef struct {
    size_t count;
    float least, next;
} logit_split;

/* Top-k, top-p and min-p for each of some short rows. */
typedef struct {
    double count[SHORT_BATCH], mass[SHORT_BATCH];
    double drop[SHORT_BATCH]; /* from the best logit to the least that stays; 0 or below */
    bool by_rank, by_drop;    /* whether the first two cut any row, and whether the last does */
} lane_cuts;

/* Outputs of these kernels need room for MAX_LANES elements more than they hold. */
typedef struct {
    /* The maximum of each BUCKET elements. Returns the overall one, or any NaN. */
    float (*bucket_maxima)(const float *x, size_t n, float *bucket_max);
    /* Sets x to -inf where its bit is clear. */
    void (*ban)(float *x, size_t n, const uint32_t *bits);
    /* Sums numbers in [0, 1] with almost no rounding. */
    double (*sum)(const float *weights, size_t n);
    /* Copies the tokens whose key is at least the threshold, in place if need be; counts them. */
    size_t (*keep)(const float *keys, size_t n, float threshold, const token_arrays *from,
                   const token_arrays *to);
    /* The first index that holds the value, or n. */
    size_t (*find_equal)(const float *x, size_t n, float value);
    /* For these two, null weights are all 1. */
    mass_split (*split_mass)(const float *keys, const float *weights, size_t n, float pivot);
    size_t (*keep_side)(const float *keys, const float *weights, size_t n, float pivot, bool above,
                        float *kept_keys, float *kept_weights);
    /* The next four take rows whose columns lie LANE_PITCH apart. As narrow_logits does, this
     * subtracts each row's maximum. */
    void (*narrow_lanes)(const double *x, size_t rows, size_t n, float *to);
    /* exp((x - max) / the row's temperature), as exp_sum finds it. */
    void (*short_weights)(const float *x, size_t rows, size_t n, const double *temperatures,
                          float *weights);
    /* Zeroes the weights of the tokens that are cut. If `exact` is given, they are ranked by that.
     * `work` is 4 n cache lines. */
    void (*cut_lanes)(const float *x, const double *exact, size_t rows, size_t n,
                      const lane_cuts *cuts, float *weights, void *work);
    /* Sums each row in order. With `u`, also counts the tokens before the last whose running sum is
     * at most u times the total. */
    void (*draw_lanes)(const float *weights, size_t rows, size_t n, const double *u, double *totals,
                       double *places);
    /* The weights of one plain short row, in whole vectors, and in place if need be. */
    void (*short_row_weights)(const float *x, size_t n, const temperature *t, float *weights);
    logit_split (*split_logits)(const float *x, size_t n, float floor);
    /* For each token of `from`, weight * bound less a lower bound on its gumbel_uniform. */
    void (*race_margins)(const token_arrays *from, size_t n, uint64_t key, float bound,
                         float *margins);
    /* Of x - origin, over the x that reach the floor. */
    moments (*moments_from)(const float *x, size_t n, float floor, double origin);
    /* (x - origin) * unit. What is finite stays so, and what is below the origin stays below 0. */
    void (*narrow_logits)(const double *x, size_t n, double origin, double unit, float *to);
} sampling_kernels;
