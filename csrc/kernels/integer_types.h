/* The pages of a KV cache, and what the integer kernels and their drivers hand to each other. */
#ifndef PS_INTEGER_TYPES_H
#define PS_INTEGER_TYPES_H

#include "kernels/attention_types.h"

/* A page is a tile. Each run of a head's dimensions has a scale of its own for each token, so
 * appending changes no earlier token, and a wide head is as precise as a narrow one. */
enum { PAGE_TOKENS = 128, SCALE_RUN = 128, GROUP = 16 };

/* One head's part of a page. With integers, the two numbers that a lane multiplies lie side by
 * side, and a group of 16 lanes is one line:
 *
 *     K [PAGE_TOKENS / 16][key_dim / 2][16 tokens][2]    key scales   [run][PAGE_TOKENS]
 *     V [value_dim / 16][PAGE_TOKENS / 2][16 dims][2]    value scales [run][PAGE_TOKENS]
 *
 * So nothing is packed at run time, and no dot product needs a sum across lanes. With floats, K and
 * V are [PAGE_TOKENS][dim]. K comes first; the other fields are offsets in bytes. */
typedef struct {
    size_t number_bytes, key_dim, value_dim;
    size_t key_scales, values, value_scales, head_bytes;
} page_format;

static inline size_t runs_in(size_t dim) { return dim ? ceil_div(dim, SCALE_RUN) : 1; }

/* The index, among the numbers of K or V, of a token's first. */
static inline size_t key_start(const page_format *f, size_t slot) {
    return slot / GROUP * GROUP * round_up(f->key_dim, 2) + slot % GROUP * 2;
}
static inline size_t value_start(size_t slot) { return slot / 2 * 2 * GROUP + slot % 2; }
/* And from there to another of its dimensions. */
static inline size_t key_step(size_t dim) { return dim / 2 * 2 * GROUP + dim % 2; }
static inline size_t value_step(size_t dim) {
    return dim / GROUP * GROUP * PAGE_TOKENS + dim % GROUP * 2;
}

/* Like a decode query_block. Scores and weights are [row][PAGE_TOKENS]. */
typedef struct {
    const page_format *format;
    size_t rows, query_pitch, accumulator_pitch; /* in floats */
    const float *queries;                        /* as encode_query leaves them */
    float *scores, *weights, *max, *sum, *accumulator;
    int16_t *rounded_weights;
} integer_block;

typedef struct {
    const char *head;
    const char *next; /* the head that will be read after it, or null if both are in the cache */
    size_t first, end;
} integer_tile;

/* Their rows of floats are filled up with zeros to a whole GROUP, and may be overwritten. */
typedef struct {
    /* Writes int16 from the start of `to`, and each run's scale back from its end. */
    void (*encode_query)(const page_format *f, float *query, double scale, float *to, size_t pitch);
    void (*store_token)(const page_format *f, float *key, float *value, char *head, size_t slot);
    /* Takes int8's rotated numbers, or a weighted sum of them, back to the caller's axes. */
    void (*unrotate)(float *x, size_t dim);
    void (*attend_tile)(const integer_block *block, const integer_tile *tile,
                        const score_rule *rule);
} integer_kernels;

#endif
