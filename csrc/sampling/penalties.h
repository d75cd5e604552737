/* How a sampler's settings and history change the logits.
 *
 * A tally of the tokens in the penalty window follows it one token at a time. Tallies are chained
 * by the bucket of their id, so a step pays only for the buckets that it reads. */
#pragma once

#include "kernels/table.h"
#include "sampling/history.h"
#include "sampling/settings.h"

typedef struct {
    int32_t id;
    uint32_t next; /* 1 + the place of the bucket's next tally, or 0 */
    uint32_t count, generated;
    uint32_t dry_match; /* 1 + the most last tokens that it once followed, or 0 */
    bool repeats_ngram, banned, breaker, exempt;
    double bias;
} tally;

/* All zeros is an empty one. It only caches what follows from the settings and the history. */
typedef struct {
    const sampler_settings *settings;
    size_t vocabulary, first, end; /* Tokens [first, end) of the history are tallied. */
    uint32_t *bucket_heads;        /* like `next` */
    tally *tallies;
    size_t count, capacity;
    size_t unbroken; /* how many of the last tokens DRY may match */
    bool knows_history, knows_settings;
} penalties;

/* Call before each step. `matches` is scratch for a number for each token of the history. */
ps_status penalties_update(penalties *p, const sampler_settings *settings, const history *h,
                           size_t vocabulary, uint32_t *matches);
/* Call before the history is cut to this length. */
void penalties_truncate(penalties *p, const history *h, size_t length);
/* Call when the prompt changes. */
static inline void penalties_forget_history(penalties *p) { p->knows_history = false; }
/* Call when the settings change. The counts stay, so a long history is not tallied again. */
static inline void penalties_forget_settings(penalties *p) { p->knows_settings = false; }
/* Into an empty one. False if memory ran out. */
bool penalties_copy(penalties *to, const penalties *from);
void penalties_free(penalties *p);

/* Whether the history can make a token likelier. */
bool penalties_can_reward(const penalties *p);
static inline bool penalties_touch(const penalties *p, size_t bucket) {
    return p->bucket_heads[bucket] != 0;
}
/* Each changes logits in place, in an array over the whole vocabulary. */
void penalise_bucket(const penalties *p, size_t bucket, float *logits);
void penalise_floats(const penalties *p, float *logits);
void penalise_doubles(const penalties *p, double *logits);
