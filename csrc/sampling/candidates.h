/* The candidate set: the tokens that are still in the running, in id order.
 *
 * It starts as the caller's own row and is copied only when it must be. What stages ask about it is
 * computed on demand and remembered. Nothing is ever sorted. */
#ifndef PS_CANDIDATES_H
#define PS_CANDIDATES_H

#include "kernels/table.h"
#include "runtime/arena.h"

/* Weights are summed in chunks, so that a draw scans only one. */
enum { CHUNK = 1024 };

typedef struct {
    int32_t id, next; /* the next patch in the same block, or -1 */
    float logit;
} patch;

typedef struct {
    const real_kernels *real;
    const sampling_kernels *kernels;
    size_t vocabulary;

    size_t count;
    const float *logits; /* -inf for a banned token. Call settle() before reading them all. */
    const int32_t *ids;  /* null while a token's place is its id */
    float max;
    temperature temperature;
    float *weights;     /* exp((logit - max) / temperature), or null until needed */
    bool surveyed;      /* block_max holds */
    bool summed;        /* cumulative holds */
    bool at_last_stage; /* so only the weights will be read again */
    size_t patch_count, edits;

    /* Buffers. Stages may use `keys` as they like. */
    token_arrays own;
    float *block_max, *keys, *select_keys, *select_weights, *mixture;
    double *cumulative;
    patch *patches;
    int32_t *first_patch;
} candidates;

/* The least finite float, or +inf, that is not below x. */
static inline float float_at_least(double x) {
    float nearest = x > -FLT_MAX ? (float)x : -FLT_MAX;
    return nearest < x ? nextafterf(nearest, INFINITY) : nearest;
}

/* candidates.c */
void lay_out_candidates(candidates *c, size_t vocabulary, arena *a);
/* Begin with load_row, patch any tokens, at most once each, and then check_row. */
void load_row(candidates *c, const row_view *logits, const row_view *allowed);
void patch_token(candidates *c, int32_t id, float logit);
ps_status check_row(candidates *c);
void settle(candidates *c);
void survey(candidates *c);
/* For a stage that edits logits: get them with own_logits, and then call logits_changed. */
float *own_logits(candidates *c);
void logits_changed(candidates *c);
void keep_at_least(candidates *c, double logit);
void keep_best(candidates *c);
/* Keeps keys above the pivot, and those equal to it that come before place `ties_end`. */
void keep_keys(candidates *c, const float *keys, float pivot, size_t ties_end);

/* select.c. Null weights are all 1, and `mass` is their sum. */
typedef struct {
    float pivot;
    double tie_mass, needed; /* of the keys equal to the pivot, and how much of that to take */
} cut;
/* The key at which the weights, taken by falling key, add up to the target. */
cut find_cut(const candidates *c, const float *keys, const float *weights, size_t n, double mass,
             double target);
/* Keeps the fewest candidates, by falling key and rising id, whose weights reach the target. */
void keep_mass(candidates *c, const float *keys, const float *weights, double mass, double target);

/* distribution.c */
double total_weight(candidates *c);
/* A little slower, for where the total is compared with a sum that is nearly all of it. */
double exact_total_weight(candidates *c);
/* The expected value of log(weight). */
double mean_log_weight(candidates *c);
int64_t draw(candidates *c, double u);
/* Adds share * probability to each candidate's place in an array over the vocabulary. */
void add_probabilities(candidates *c, double share, float *probs);

#endif
