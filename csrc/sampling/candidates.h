/* The candidate set: the tokens that are still in the running, in id order.
 *
 * It starts as the caller's own row and is copied only when it must be. What stages ask about it is
 * computed on demand and remembered. Nothing is ever sorted. */
#pragma once

#include "runtime/arena.h"
#include "sampling/distribution.h"
#include "sampling/logits.h"
#include "sampling/select.h"

typedef enum { NO_MAXIMA, UPPER_BOUNDS, EXACT_MAXIMA } maxima_state;

typedef struct {
    /* For stages to read. */
    const kernel_table *table;
    size_t vocabulary, count;
    size_t bans; /* how often candidates_ban has been called */
    float max;
    double unit; /* what a difference of 1 between the caller's logits has become */
    temperature temperature;
    float *spare, *mixture; /* scratch for a stage, and for the pipeline */

    /* For candidates.c alone. */
    struct {
        const float *logits;
        const int32_t *ids; /* null while a token's place is its id */
        bool weighed, summed;
        maxima_state maxima;
        /* Penalties that `logits` lacks. A bucket that has had them lies in own.logits. */
        const penalties *pending;
        bool *penalised;
        const double *exact; /* null, or float64 logits by id */

        token_arrays own;
        float *bucket_max;
        double *cumulative, *doubles;
        selector selector;
    } cache;
} candidates;

/* The least finite float, or +inf, that is not below x. */
static inline float float_at_least(double x) {
    float nearest = x > -FLT_MAX ? (float)x : -FLT_MAX;
    return nearest < x ? nextafterf(nearest, INFINITY) : nearest;
}

/* At such a temperature, float64 logits are rescaled before they are narrowed to floats. */
static inline bool is_extreme_temperature(double value) {
    return (value > 0x1p30) | ((value > 0) & (value < 0x1p-30));
}

/* For rows like those of `logits`. */
void candidates_allocate(candidates *c, const kernel_table *table, const ps_array *logits,
                         arena *a);
/* `first_temperature` is that at which the row will first be weighed. */
ps_status candidates_load(candidates *c, const logits_source *source, double first_temperature);

/* -inf for a banned token. */
const float *candidates_logits(candidates *c);
/* The same as the caller gave them, for which the maximum and the temperature are the caller's too.
 */
typedef struct {
    const double *doubles; /* by id, or null */
    const float *floats;   /* else by place */
    const int32_t *ids;
    double max, temperature;
} exact_logits;
exact_logits candidates_exact_logits(candidates *c);
/* The weights are exp((logit - max) / temperature). It holds until the set next changes. */
distribution candidates_distribution(candidates *c);
double candidates_total(candidates *c);
/* A little slower, for where the total is compared with a sum that is nearly all of it. */
double candidates_exact_total(candidates *c);
/* The expected value of log(weight). */
double candidates_mean_log_weight(candidates *c);

void candidates_set_temperature(candidates *c, double value);
void candidates_ban(candidates *c, const uint32_t *places, size_t count);
void candidates_keep_at_least(candidates *c, double logit);
void candidates_keep_best(candidates *c);
/* These keep the fewest tokens that reach the count or the weight. They go by falling logit, or by
 * falling key in `spare`, and then by rising id. */
void candidates_keep_count(candidates *c, double count);
void candidates_keep_weight(candidates *c, double weight);
void candidates_keep_weight_by_spare(candidates *c, double weight);
/* Keeps the most tokens, by falling logit, whose terms in `spare` add up to at most the limit, but
 * at least one. Equal logits have equal terms, and `sum` is that of all. */
void candidates_keep_within(candidates *c, double sum, double limit);
