/* What the attention kernels and their driver hand to each other. */
#pragma once

#include "runtime/layout.h"
#include "tuning.h"

enum { MAX_BLOCK_ROWS = 32, TILE_OVERSHOOT = 4, MAX_HEADS_TOGETHER = 32 };
enum { TRANSPOSED_VECTORS = 3 };

/* How q . k becomes a score, for one block of rows and one tile. Keys count from the tile's start.
 * A score is hidden by replacing it with -inf, never by adding, so a hidden NaN is dropped. */
typedef struct {
    float softcap, inverse_softcap; /* 0 if off */
    bool alibi;
    bool hides;  /* whether some row may not see some key */
    float *bias; /* null, or laid out like the scores */
    /* Keys in this range need none of the rule. */
    size_t common_first, common_end;
    /* For each row. It sees keys [first, end), and loses slope * max(left - key, key - right). */
    float first[MAX_BLOCK_ROWS], end[MAX_BLOCK_ROWS];
    float left[MAX_BLOCK_ROWS], right[MAX_BLOCK_ROWS], slope[MAX_BLOCK_ROWS];
} score_rule;

/* Whether a rule does more than hide the keys outside each row's range. */
static inline bool changes_scores(const score_rule *rule) {
    return rule->softcap != 0 || rule->alibi || rule->bias;
}

/* A block of query rows and its running softmax: for each row the largest score so far, the sum
 * of exp(score - max), and the sum of values weighted by the same.
 *
 * A prefill block has one row to a lane: queries and the accumulator are [dim][prefill_rows], and
 * scores [key][prefill_rows]. A decode block's are [row][pitch] and [row][KEY_TILE]. */
typedef struct {
    size_t rows, key_dim, value_dim, query_pitch, accumulator_pitch;
    const float *queries;
    float *scores, *max, *sum, *accumulator;
    float *tile_accumulator; /* for a decode block: like accumulator, and zero between tiles */
} query_block;

typedef struct {
    uintptr_t address, step;
} prefetcher;

/* Keys [first, end) of a tile, as rows first to end - 1 of K and V. A prefill block needs floats at
 * an even stride, and may read on past K's last row and V's last column, to a multiple of
 * TILE_OVERSHOOT. A decode block needs rows of at least a vector of float, float16 or bfloat16, at
 * offsets that are readable in whole groups of four. Its K may also be transposed, if rows 0 to end
 * - 1 fill TRANSPOSED_VECTORS vectors. */
typedef struct {
    matrix keys, values;
    size_t first, end;
    /* For a decode block: as it reads row i, it fetches the row at this offset. */
    const ptrdiff_t *keys_ahead, *values_ahead;
    /* For a prefill block: where the next tile's rows start, if those are adjacent and worth
     * fetching. */
    prefetcher next_keys, next_values;
} key_tile;

typedef struct {
    query_block block;
    key_tile tile;
    score_rule rule;
    float carry[MAX_BLOCK_ROWS]; /* the factor by which each row's accumulator must shrink */
} head_tile;

typedef struct {
    size_t lanes, prefill_rows;
    /* Add a tile to a block's running softmax. */
    void (*prefill_tile)(const query_block *block, const key_tile *tile, const score_rule *rule);
    /* Decode does that in the three steps of decode.h. It takes several KV heads through the same
     * keys, KEY_STEP at a time. They must be alike in their sizes, types and layout. */
    void (*decode_weights)(head_tile *heads, size_t count);
    void (*decode_values)(const head_tile *heads, size_t count);
    void (*decode_add_tile)(const head_tile *head);
    /* Only the scores, with -inf for the keys of the last vector that are not in the tile. */
    void (*decode_scores)(const head_tile *heads, size_t count);
    /* The largest magnitude, or inf if there is a NaN. Reads whole vectors. */
    float (*largest)(const float *rows, size_t count, size_t length, size_t pitch);
    /* to = to * keep + from * add, with factors for each row. The second is for a prefill block. */
    void (*merge_rows)(float *to, const float *keep, const float *from, const float *add,
                       size_t dim, size_t rows, size_t pitch);
    void (*merge_lanes)(float *to, const float *keep, const float *from, const float *add,
                        size_t dim);
    /* Writes each row times its factor. It may overwrite them. */
    void (*write_scaled)(const matrix *to, size_t rows, size_t dim, float *from, size_t pitch,
                         const float *factors);
    /* Only multiplies, for a prefill block. */
    void (*scale_lanes)(float *accumulator, size_t dim, const float *factors);
    double (*peak_flops)(int64_t steps);
} attention_kernels;
