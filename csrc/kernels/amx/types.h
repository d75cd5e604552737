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
    AMX_TILE_KEYS = 4 * SLAB,
    MOST_PARTS = 3
};

/* A word pairs numbers i and i + 16 of the 32 that a product sums over. Each half is a register:
 *
 *     queries and weights    [16 rows][word]
 *     keys                   [word][16 keys]
 *     values                 [word][16 dims]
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
    float sums[2][SLAB][MAX_LANES]; /* of weights: a tile reads one and writes the other */
    uint32_t current;
    bool expects_raise;
} amx_softmax;

/* Up to SLAB rows. `scale` is from 1 to 2, since the rest of the softmax's is in the queries. */
typedef struct {
    size_t rows, key_dim, value_dim, accumulator_pitch;
    part_counts parts;
    float scale;
    const slab *queries;
    amx_softmax *softmax;
    float *accumulator; /* [SLAB][accumulator_pitch] */
    float *scores;      /* [SLAB][AMX_TILE_KEYS] */
    float *ruled;       /* likewise; it may be the rule's bias */
    slab *weights;
} amx_block;

/* Keys [first, end), which are whole slabs. */
typedef struct {
    const slab *keys, *values;
    size_t first, end;
    const float *ruled; /* the scores that a rule has made, if one has */
} amx_tile;

typedef enum { AS_QUERIES, AS_KEYS, AS_VALUES } slab_role;

/* Rows of floats are filled up with zeros to a whole vector. */
typedef struct {
    bool (*is_allowed)(void);
    /* A thread calls these around all that follows, and starts no thread meanwhile. */
    void (*enter)(amx_configuration *hosts), (*leave)(const amx_configuration *hosts);
    /* Packs up to SLAB rows, and returns a bit for each outlier, which it packs as zeros. That is a
     * row with a number that is not finite or is past 2^64, or a value that is all below 2^-63.
     * Their parts, or the products of those, might overflow or underflow. */
    uint32_t (*pack)(slab_role role, int parts, const float *rows, size_t count, size_t dim,
                     size_t pitch, slab *to);
    /* The steps of a tile, in order. The second and fourth are for outliers, in float32. */
    void (*score)(const amx_block *block, const amx_tile *tile);
    void (*score_outlier)(const amx_block *block, uint32_t rows, const float *queries, size_t pitch,
                          size_t slot, const float *key);
    void (*apply_rule)(const amx_block *block, amx_tile *tile, const score_rule *rule);
    void (*add_outlier)(const amx_block *block, const amx_tile *tile, size_t slot,
                        const float *value);
    void (*add_values)(const amx_block *block, const amx_tile *tile);
    /* Writes the rows' maxima and sums as the other paths have them. */
    void (*total)(const amx_block *block, float *max, float *sum);
    double (*peak_flops)(int64_t steps);
} amx_kernels;
