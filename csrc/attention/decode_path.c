/* The path for few rows of float keys and values, and the one that stops at their weights. */
#include "attention/float_tiles.h"
#include "attention/panel.h"
#include "attention/visibility.h"

static bool decode_supports(const attention_job *job, const sequence_plan *plan) {
    return attends_to_floats(job, plan) && plan->rows <= MAX_BLOCK_ROWS;
}

/* It works on whole vectors along the head, and adds up the lanes of each score and, for each tile,
 * those of each row's softmax. */
static double decode_time(const attention_job *job, const sequence_plan *plan, const workload *w) {
    (void)job, (void)plan;
    double dims =
        whole_steps((double)w->key_dim, w->lanes) + whole_steps((double)w->value_dim, w->lanes);
    double lanes = (double)w->lanes, tiles = whole_steps(w->keys, KEY_TILE) / KEY_TILE;
    double of_a_row = w->keys * (DECODE_SLOWDOWN * dims + EXP_COST + LANE_SUM_COST * lanes) +
                      tiles * DECODE_TILE_COST * lanes;
    return time_on_vectors(w, w->rows * of_a_row);
}

static size_t all_rows(const attention_job *job, const sequence_plan *plan) {
    (void)job;
    return plan->rows;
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

/* Makes a packed copy stand in for the tile's K or V. There is nothing to fetch ahead in it. */
static void use_packed(const panel *p, const kv_rows *source, size_t origin) {
    static const ptrdiff_t nothing[KEY_TILE + 1];
    key_tile *tile = &p->head->tile;
    bool are_keys = source == &p->k;
    matrix packed = pack_tile(p, source, origin, origin + tile->first, origin + tile->end);
    ptrdiff_t *offsets = are_keys ? p->buffers.key_offsets : p->buffers.value_offsets;
    for (size_t i = 0; i < round_up(tile->end, 4); i++)
        offsets[i] = (ptrdiff_t)i * packed.row_stride;
    packed.row_offsets = offsets;
    *(are_keys ? &tile->keys : &tile->values) = packed;
    *(are_keys ? &tile->keys_ahead : &tile->values_ahead) = nothing;
}

/* Leaves the panel's head ready for its scores. */
static void prepare_keys(const panel *p, size_t origin) {
    key_tile *tile = &p->head->tile;
    if (can_read_transposed(p, tile)) {
        tile->keys = submatrix(&p->k.rows, origin, 0);
        trace(TRACE_TRANSPOSED_IN_PLACE);
    } else if (!can_read_rows(p, &tile->keys, p->job->source->key_dim)) {
        use_packed(p, &p->k, origin);
    }
    p->head->block = block_at(p, 0);
    make_rule(p, 0, origin, &tile->first, &tile->end, &p->head->rule);
}

/* For a tile whose sum a hidden value may have spoilt. */
static void add_tile_carefully(panel *p, size_t origin, size_t first, size_t end) {
    use_packed(p, &p->v, origin);
    bool cleared = clear_non_finite(p, &p->head->tile);
    memset(p->tile_accumulator, 0, p->rows * p->job->value_pitch * sizeof(float));
    p->job->table->attention->decode_values(p->head, 1);
    p->job->table->attention->decode_add_tile(p->head);
    if (cleared)
        add_non_finite(p, 0, first, end);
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
            use_packed(p, &p->v, origin);
    }
    kernels->decode_weights(heads, count);
    kernels->decode_values(heads, count);
    for (panel *p = panels; p < panels + count; p++) {
        if (hides_keys(p, first, end) &&
            kernels->largest(p->tile_accumulator, p->rows, dim, pitch) == INFINITY)
            add_tile_carefully(p, origin, first, end);
        else
            kernels->decode_add_tile(p->head);
    }
}

const attention_path decode_path = {.name = TRACE_DECODE_PATH,
                                    .supports = decode_supports,
                                    .nanoseconds = decode_time,
                                    .block_rows = all_rows,
                                    .tile_keys = KEY_TILE,
                                    .key_step = MAX_LANES,
                                    .least_segment_keys = LEAST_DECODE_SEGMENT_TILES * KEY_TILE,
                                    .most_segment_keys = SEGMENT_TILES * KEY_TILE,
                                    .load_queries = decode_load,
                                    .attend_tile = decode_attend,
                                    .bound_keys = bound_float_keys,
                                    .rows_for_bound = ROWS_FOR_BOUND};

static bool wants_weights(const attention_job *job, const sequence_plan *plan) {
    (void)plan;
    return job->weights_only;
}

/* Hidden keys have weights to write too. */
static double weights_time(const attention_job *job, const sequence_plan *plan, const workload *w) {
    double weights = w->rows * (double)job->source->most_keys;
    return decode_time(job, plan, w) + NANOSECONDS_PER_ELEMENT * weights;
}

static size_t weights_rows(const attention_job *job, const sequence_plan *plan) {
    size_t fitting = MOST_WORKER_BYTES / 2 / sizeof(float) / (job->source->most_keys + 1);
    return min_size(plan->rows, (size_t)clamp((int64_t)fitting, 1, WEIGHTS_ROWS));
}

static float *scores_of(const panel *p, size_t row) {
    return p->buffers.weights + row * padded_pitch(p->job->source->most_keys);
}

static void weights_load(panel *p) {
    decode_load(p);
    for (size_t row = 0; p->mask.dtype && row < p->rows; row++) /* for the tiles that it skips */
        for (size_t key = p->window_keys.first; key < p->window_keys.end; key++)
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
const attention_path weights_path = {.name = TRACE_WEIGHTS_PATH,
                                     .supports = wants_weights,
                                     .nanoseconds = weights_time,
                                     .block_rows = weights_rows,
                                     .tile_keys = KEY_TILE,
                                     .key_step = MAX_LANES,
                                     .least_segment_keys = SIZE_MAX,
                                     .most_segment_keys = SIZE_MAX,
                                     .load_queries = weights_load,
                                     .attend_tile = weights_attend,
                                     .rows_for_bound = SIZE_MAX};
