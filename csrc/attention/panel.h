/* A panel of rows on its way through the keys. */
#pragma once

#include "attention/packing.h"

/* Keys [first, end). If `masked`, the mask is not just 0 or true there, and must be applied. */
typedef struct {
    size_t first, end;
    bool masked;
} visible_keys;

/* What several rows see of some keys. */
typedef struct {
    size_t first, end;               /* some row sees into this range */
    size_t common_first, common_end; /* every row sees all of this one */
    bool masked;
} joint_visibility;

/* How far a row of the mask has been read: it hides the keys up to `next`, and is 0 or true from
 * there up to `clear_end`. */
typedef struct {
    size_t next, clear_end;
} mask_cursor;

/* The query at a position sees from `before` keys before it to `after` after it, of `keys`. */
typedef struct {
    int64_t before, after, keys;
} key_window;

/* What is kept for each row only if a mask or ALiBi differs from row to row. */
typedef struct {
    range window_keys;    /* what its position lets it see */
    visible_keys visible; /* what the mask leaves of that in the tile at hand */
    mask_cursor cursor;
    /* ALiBi counts only the distance beyond that of the nearest visible key, to keep scores small
     * and precise. The rest is the same for every key, and is added at the end. */
    int64_t position, nearest;
    double slope;
} query_row;

/* Keys [first, end) that one row of the mask hides, with a visible key or none on either side. */
typedef struct {
    const char *mask_row;
    size_t first, end;
} key_gap;

/* What is known of a panel's scores, for skipping keys whose mask is finite but very low. */
typedef struct {
    enum { UNTRIED, IMPOSSIBLE, STARTED } stage;
    size_t first, end; /* the keys that have been looked at */
    double query_norm, largest_key, alibi_range;
} score_bound;

/* Where a softmax over some keys stands, for each row. The accumulator is laid out as in a
 * query_block. */
typedef struct {
    float *max, *sum, *accumulator;
} online_softmax;

/* The keys that a panel is going through. Each row sees one unbroken range of any of them. */
typedef enum {
    WINDOW,     /* those that its position, the window and the length allow */
    KEPT_KEYS,  /* a cache's first ones, as far as they lie before the window */
    SHARED_KEYS /* those that a family of forks have in common, all of which all rows see */
} key_region;

/* The integer paths' hold on the units of the values at hand. Rotated values are summed apart, and
 * join the state when their units change or the segment ends. */
typedef struct {
    page_head page; /* the first with these units, or no data at the start of a segment */
    float *rotated_sums;
    bool state_in_use; /* whether the state's accumulator holds anything beside those */
} value_epoch;

enum { TILE_OFFSETS = KEY_TILE + LOOKAHEAD + 1 };

/* Buffers that hold nothing between tiles. */
typedef struct {
    float *scores, *bias, *packed_keys, *packed_values, *weights;
    ptrdiff_t *key_offsets, *value_offsets; /* of the packed rows */
} tile_buffers;

struct panel {
    const attention_job *job;
    const sequence_plan *plan;
    size_t kv_head, first_row, rows;
    matrix q, out, lse, mask;
    kv_rows k, v;

    key_region region;
    key_window window;
    joint_visibility window_keys, visible;
    bool mask_varies; /* from row to row; else `shown` is what it leaves of the tile at hand */
    visible_keys shown;
    size_t resume; /* no row sees a key between the tile at hand and this */
    score_bound bound;
    key_gap gap;
    bool by_columns;      /* whether column_changes is filled in */
    bool offsets_regular; /* whether the offsets are those of any whole tile */

    query_row *row;
    joint_visibility *visible_to_blocks;
    uint32_t *column_changes;
    ptrdiff_t *q_offsets, *out_offsets, *lse_offsets, *mask_offsets, *key_offsets, *value_offsets;
    head_tile *head; /* Those of a task's panels are adjacent. */
    float *queries;  /* in the path's own layout */
    float *tile_accumulator;
    /* The softmax within the segment at hand, and that of any earlier segments. */
    online_softmax state, earlier;
    size_t segment;
    bool has_earlier;
    value_epoch values;
    tile_buffers buffers;
    void *path_scratch; /* what the path's allocate_scratch gave */
    worker_pages *worker_pages;
    page_store shared_pages;
    atomic_uint *tile_bounds; /* the team's, for the plan's bounded_tiles; 0 until known */
};

static inline size_t rows_of_block(const panel *p, size_t first_row) {
    return min_size(p->plan->block_rows, p->rows - first_row);
}

static inline size_t head_of_row(const panel *p, size_t row) {
    return p->kv_head * p->job->group + (p->first_row + row) % p->job->group;
}

/* A scale need not fit a float, as long as the scaled queries do. */
static inline void scale_queries(const attention_job *job, float *queries, size_t n, double scale) {
    if (fabs(scale) >= FLT_MIN && fabs(scale) <= FLT_MAX)
        job->table->f32->scale(queries, n, scale);
    else
        for (size_t i = 0; i < n; i++)
            queries[i] = (float)(queries[i] * scale);
}

/* For a path whose queries are [row][key_pitch]. They are multiplied by the softmax's scale. */
static inline void load_query_rows(const panel *p) {
    const attention_job *job = p->job;
    size_t dim = job->source->key_dim;
    job->table->f32->read(&p->q, p->rows, dim, p->queries, job->key_pitch);
    for (size_t row = 0; row < p->rows; row++)
        scale_queries(job, p->queries + row * job->key_pitch, dim, job->options->scale);
}

static inline size_t accumulator_index(const panel *p, size_t row, size_t i) {
    size_t width = p->plan->path->rows_in_lanes ? p->plan->block_rows : 1;
    return row / width * width * p->job->value_pitch + i * width + row % width;
}
