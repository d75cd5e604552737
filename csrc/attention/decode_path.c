/* The path for few rows of float keys and values, and the one that stops at their weights. */
#include "attention/cuts.h"
#include "attention/float_tiles.h"
#include "attention/paths.h"
#include "attention/visibility.h"

static void decode_cut(const attention_job *job, sequence_plan *plan) {
    (void)job;
    plan->block_rows = plan->panel_rows = plan->rows;
    plan->split_keys = split_keys(plan);
}

static void decode_load(panel *p) {
    memset(p->tile_accumulator, 0, p->rows * p->job->value_pitch * sizeof(float));
    load_query_rows(p);
}

static bool can_read_rows(const panel *p, const matrix *m, size_t dim) {
    return m->dtype != PS_F64 && m->column_stride == dtype_size(m->dtype) &&
           dim >= p->job->table->attention->lanes;
}

static bool can_read_transposed(const panel *p, const key_tile *tile) {
    const matrix *k = &p->k.rows;
    return k->dtype != PS_F64 && !p->k.pages.dtype && k->row_stride == dtype_size(k->dtype) &&
           k->column_stride != k->row_stride &&
           tile->end >= TRANSPOSED_VECTORS * p->job->table->attention->lanes;
}

/* Makes a packed copy stand in for a tile's K or V. There is nothing to fetch ahead in it. */
static void use_packed(matrix packed, size_t end, ptrdiff_t offsets[KEY_TILE], matrix *rows,
                       const ptrdiff_t **ahead) {
    static const ptrdiff_t nothing[KEY_TILE + 1];
    for (size_t i = 0; i < round_up(end, 4); i++)
        offsets[i] = (ptrdiff_t)i * packed.row_stride;
    *rows = packed;
    rows->row_offsets = offsets;
    *ahead = nothing;
}

/* Leaves the panel's head ready for its scores. */
static void prepare_keys(const panel *p, size_t origin) {
    size_t dim = p->job->source->key_dim;
    key_tile *tile = &p->head->tile;
    if (can_read_transposed(p, tile))
        tile->keys = submatrix(&p->k.rows, origin, 0);
    else if (!can_read_rows(p, &tile->keys, dim))
        use_packed(pack_rows(p, &p->k, &tile->keys, tile, dim, p->buffers.packed_keys), tile->end,
                   p->buffers.key_offsets, &tile->keys, &tile->keys_ahead);
    p->head->block = block_at(p, 0);
    make_rule(p, 0, origin, &tile->first, &tile->end, &p->head->rule);
}

static void pack_values(const panel *p, key_tile *tile) {
    size_t dim = p->job->source->value_dim;
    use_packed(pack_rows(p, &p->v, &tile->values, tile, dim, p->buffers.packed_values), tile->end,
               p->buffers.value_offsets, &tile->values, &tile->values_ahead);
}

/* For a tile whose sum a hidden value may have spoilt. */
static void fold_carefully(panel *p, size_t origin, size_t first, size_t end) {
    const attention_kernels *kernels = p->job->table->attention;
    key_tile located, *tile = &p->head->tile;
    locate_tile(p, origin, first, end, &located);
    *tile = located;
    pack_values(p, tile);
    bool cleared = clear_non_finite(p, tile);
    memset(p->tile_accumulator, 0, p->rows * p->job->value_pitch * sizeof(float));
    kernels->decode_values(p->head, 1);
    kernels->decode_fold(p->head);
    if (cleared)
        add_non_finite(p, origin, &located);
}

static void decode_attend(panel *panels, size_t count, size_t origin, size_t first, size_t end) {
    const attention_kernels *kernels = panels->job->table->attention;
    size_t dim = panels->job->source->value_dim, pitch = panels->job->value_pitch;
    head_tile *heads = panels->head;
    locate_tile(panels, origin, first, end, &heads->tile);
    for (size_t i = 1; i < count; i++) {
        heads[i].tile = heads->tile;
        heads[i].tile.keys.data += (ptrdiff_t)i * panels->k.head_stride;
        heads[i].tile.values.data += (ptrdiff_t)i * panels->v.head_stride;
    }
    for (panel *p = panels; p < panels + count; p++) {
        prepare_keys(p, origin);
        if (!can_read_rows(p, &p->v.rows, dim))
            pack_values(p, &p->head->tile);
    }
    kernels->decode_weights(heads, count);
    kernels->decode_values(heads, count);
    for (panel *p = panels; p < panels + count; p++) {
        if (hides_keys(p, first, end) &&
            kernels->largest(p->tile_accumulator, p->rows, dim, pitch) == INFINITY)
            fold_carefully(p, origin, first, end);
        else
            kernels->decode_fold(p->head);
    }
}

const attention_path decode_path = {.tile_keys = KEY_TILE,
                                    .fold_keys = FOLD_TILES * KEY_TILE,
                                    .key_step = MAX_LANES,
                                    .cut = decode_cut,
                                    .load_queries = decode_load,
                                    .attend_tile = decode_attend,
                                    .bound_keys = bound_float_keys,
                                    .rows_for_bound = ROWS_FOR_BOUND};

static bool wants_weights(const attention_job *job, const sequence_plan *plan) {
    (void)plan;
    return job->weights_only;
}

static void weights_cut(const attention_job *job, sequence_plan *plan) {
    (void)job;
    plan->block_rows = plan->panel_rows = min_size(plan->rows, WEIGHTS_ROWS);
    plan->split_keys = SIZE_MAX;
}

static float *scores_of(const panel *p, size_t row) {
    return p->buffers.weights + row * padded_pitch(p->job->source->most_keys);
}

static void weights_load(panel *p) {
    decode_load(p);
    for (size_t row = 0; p->mask.dtype && row < p->rows; row++) /* for the tiles that it skips */
        for (size_t key = p->reach.first; key < p->reach.end; key++)
            scores_of(p, row)[key] = -INFINITY;
}

static void weights_attend(panel *p, size_t count, size_t origin, size_t first, size_t end) {
    locate_tile(p, origin, first, end, &p->head->tile);
    prepare_keys(p, origin);
    p->job->table->attention->decode_scores(p->head, count);
    for (size_t row = 0; row < p->rows; row++)
        memcpy(scores_of(p, row) + first, p->buffers.scores + row * KEY_TILE + (first - origin),
               (end - first) * sizeof(float));
}

/* It leaves the scores in the weights buffer, for write_weights. */
const attention_path weights_path = {.tile_keys = KEY_TILE,
                                     .fold_keys = SIZE_MAX,
                                     .key_step = MAX_LANES,
                                     .is_best = wants_weights,
                                     .cut = weights_cut,
                                     .load_queries = weights_load,
                                     .attend_tile = weights_attend,
                                     .rows_for_bound = SIZE_MAX};
