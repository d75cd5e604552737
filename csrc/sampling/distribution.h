/* What the stages leave: tokens in id order, and their weights. */
#pragma once

#include "kernels/table.h"

typedef struct {
    size_t count;
    const int32_t *ids; /* null if a token's place is its id */
    float *weights;     /* from 0 to 1 */
    double *cumulative; /* up to the end of each chunk */
} distribution;

static inline size_t count_chunks(size_t count) { return ceil_div(count, WEIGHT_CHUNK); }

static inline size_t length_of_chunk(size_t count, size_t chunk) {
    return min_size(count - chunk * WEIGHT_CHUNK, WEIGHT_CHUNK);
}

static inline double distribution_total(const distribution *d) {
    return d->cumulative[count_chunks(d->count) - 1];
}

static inline int64_t id_at(const distribution *d, size_t place) {
    return d->ids ? d->ids[place] : (int64_t)place;
}

static inline double log_probability_at(const distribution *d, size_t place) {
    return fmin(log(d->weights[place] / distribution_total(d)), 0);
}

/* Fills `cumulative` from the weights. */
void distribution_sum(const distribution *d, const sampling_kernels *kernels);
/* The place of the first token whose cumulative probability is above u. */
size_t distribution_draw(const distribution *d, double u);
/* Keeps the tokens of at least this probability, or else the likeliest. Their ids go to `ids`. */
void distribution_keep(distribution *d, const kernel_table *table, double probability,
                       int32_t *ids);
/* Fills a CDF over the places, on which a search gives what distribution_draw does. Returns the
 * last place that has any weight. */
size_t distribution_cdf(const distribution *d, const real_kernels *f64, double *cdf);
/* Adds share * probability to each token's place in an array over the vocabulary. */
void distribution_add(const distribution *d, double share, float *probs);
void distribution_write(const distribution *d, row_view probs); /* adjacent floats or doubles */
