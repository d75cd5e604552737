/* What the AMX kernel and its driver hand to each other.
 *
 * AMX multiplies bfloat16 and sums in float32. A number is held as up to three bfloat16 parts, each
 * what the ones before have left, so that three are exactly a float32. Summing the products of
 * parts gives one kernel for every precision. */
#pragma once

#include "kernels/attention/types.h"

enum {
    REGISTER_ROWS = 16,
    /* A slab is two registers' worth, 32 x 32 of one part: the step of rows, keys and dims. */
    SLAB = 2 * REGISTER_ROWS,
    SLAB_WORDS = SLAB * REGISTER_ROWS,
    STEP_SLABS = 2,
    STEP_KEYS = STEP_SLABS * SLAB,
    AMX_TILE_KEYS = 2 * STEP_KEYS,
    MOST_PARTS = 3
};

/* A word pairs two of the 32 numbers that a product sums over. Each half is a register:
 *
 *     queries    [16 rows][word]    a word is dims 2i and 2i + 1, as they lie in bfloat16
 *     keys       [word][16 keys]    likewise
 *     weights    [16 rows][word]    a word is keys i and i + 16, from one lane of two vectors
 *     values     [word][16 dims]    likewise
 *
 * The parts of a slab follow each other. Slabs run along the head, and then along the keys. */
typedef struct {
    uint32_t half[2][REGISTER_ROWS][REGISTER_ROWS];
} slab;

static_assert(sizeof(uint32_t[REGISTER_ROWS]) == CACHE_LINE, "a register's row is a line");
static_assert((int)SLAB <= (int)MAX_BLOCK_ROWS, "a score_rule covers a block");

static inline size_t slabs_along(size_t dim, int parts) {
    return ceil_div(dim, SLAB) * (size_t)parts;
}

typedef struct {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} amx_configuration;

static_assert(sizeof(amx_configuration) == 64, "the CPU defines it");

/* Weights have all the precision's parts, and the others no more than their type needs. */
typedef struct {
    int queries, keys, values, weights;
} part_counts;

/* A row's weights are exp(score - shift). bfloat16 has float32's range, so the shift need
 * not be the maximum, and is raised only for a score far above it. */
typedef struct {
    float shifts[SLAB];             /* -inf until a row has seen a key */
    float sums[2][SLAB][MAX_LANES]; /* of weights: a step reads one and writes the other */
    uint32_t current;
    bool expects_raise;
    bool has_sums; /* Until it has, the rest of this and the accumulator hold anything. */
} amx_softmax;

/* One or two slabs of keys, which start at a fixed place in their tile. */
typedef struct {
    const slab *keys, *values;
    size_t origin, first,
        slabs; /* The tile starts at key `origin`, and `first` counts from there. */
    uint64_t outlying_keys, outlying_values; /* a bit for each from `first` on */
    const score_rule *rule;      /* or null, if every row sees all of them as they are */
    size_t rule_first, rule_end; /* the keys of the tile that it was made for */
} amx_step;

typedef enum { AS_QUERIES, AS_KEYS, AS_VALUES } slab_role;

/* Up to SLAB rows. The products of its queries times `scale`, which is positive, are the scores. */
typedef struct amx_block {
    size_t rows, key_dim, value_dim, query_pitch, accumulator_pitch;
    part_counts parts;
    float scale;
    const slab *queries;
    uint32_t outlying_queries;
    amx_softmax *softmax;
    float *accumulator; /* [SLAB][accumulator_pitch] */

    /* Buffers. Steps take turns in the two halves of the first two. */
    float *products; /* [SLAB][AMX_TILE_KEYS] */
    slab *weights;   /* [2][STEP_SLABS][part] */
    float *scores;   /* [SLAB][STEP_KEYS], for a step whose scores are not just scaled products */
    float *square;   /* [SLAB][SLAB] */

    /* The driver supplies what is not packed, when a step needs it: the bias that its rule points
     * to, and floats for its outliers. Those are one key or value, or all the scaled queries. */
    const void *panel;
    size_t first_row;
    void (*load_bias)(const struct amx_block *block, const amx_step *step);
    const float *(*read_floats)(const struct amx_block *block, slab_role role, size_t key);
} amx_block;

/* A row is an outlier if it has a number that is NaN or reaches the first of these, or if it is a
 * value whose largest number is below the second but not 0. Its parts or their products might
 * overflow or underflow. So it is packed as zeros, and the kernel works on its floats. */
#define HUGE_FOR_AMX 0x1p56f
#define TINY_FOR_AMX 0x1p-60f

typedef struct {
    bool (*is_allowed)(void);
    /* A thread calls these around all that follows, and starts no thread meanwhile. */
    void (*enter)(amx_configuration *saved_tile_config),
        (*leave)(const amx_configuration *saved_tile_config);
    /* Packs up to SLAB rows of adjacent float32, or of an even number of bfloat16. False if one of
     * them may be an outlier. */
    bool (*pack)(slab_role role, int parts, const matrix *rows, size_t count, size_t dim, slab *to);
    /* Takes a block through steps of rising keys. */
    void (*attend)(const amx_block *block, const amx_step *steps, size_t count);
    /* Completes the state as the other paths have it, and starts the softmax anew. */
    void (*total)(const amx_block *block, float *max, float *sum);
    double (*peak_flops)(int64_t steps);
} amx_kernels;
