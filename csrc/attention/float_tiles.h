/* What the paths for float keys and values have in common. */
#pragma once

#include "attention/panel.h"

/* A float path's time, given its own work in multiplications of one lane. Both also read the keys
 * and the queries, and write the output. */
static inline double time_on_vectors(const workload *w, double multiplications) {
    double dims = (double)(w->key_dim + w->value_dim);
    return MULTIPLICATION_NANOSECONDS * (multiplications + KEY_COST * w->keys * dims +
                                         w->rows * (ROW_COST * dims + ROW_SETUP) + HEAD_SETUP);
}

static inline query_block block_at(const panel *p, size_t row) {
    const attention_job *job = p->job;
    return (query_block){.rows = rows_of_block(p, row),
                         .key_dim = job->source->key_dim,
                         .value_dim = job->source->value_dim,
                         .query_pitch = job->key_pitch,
                         .accumulator_pitch = job->value_pitch,
                         .queries = p->queries + row * job->key_pitch,
                         .scores = p->buffers.scores,
                         .max = p->state.max + row,
                         .sum = p->state.sum + row,
                         .accumulator = p->state.accumulator + row * job->value_pitch,
                         .tile_accumulator = p->tile_accumulator};
}

static inline bool hides_keys(const panel *p, size_t first, size_t end) {
    return p->visible.masked || first < p->visible.common_first || end > p->visible.common_end;
}

/* tiles.c */
void locate_tile(panel *p, size_t origin, size_t first, size_t end, key_tile *tile);
/* Some rows of K or V, as a matrix that may need `offsets`. */
matrix find_tokens(const kv_rows *source, size_t first, size_t count, ptrdiff_t *offsets);
/* Copies up to a page's worth of rows of K or V as floats, wherever they lie. */
void read_tokens(const panel *p, const kv_rows *source, size_t first, size_t count, size_t dim,
                 float *to, size_t pitch);
/* The same for keys [first, end) of a tile, to their places in the panel's buffer for K or V. */
matrix pack_tile(const panel *p, const kv_rows *source, size_t origin, size_t first, size_t end);

/* non_finite.c. A hidden key has weight 0, but 0 * NaN is NaN. So where a tile hides keys, values
 * that are not finite are cleared from the packed copy, and later added to only the rows that see
 * them. */
bool clear_non_finite(const panel *p, const key_tile *tile);
/* For the block at this row. */
void add_non_finite(const panel *p, size_t first_row, size_t first, size_t end);
float bound_float_keys(panel *p, size_t first, size_t end);
