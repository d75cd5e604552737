/* The paths for float keys and values: prefill for many rows, decode for few, and weights. */
#include "attention/panel.h"

enum { FOLD_KEYS = 64 * KEY_TILE };
/* With fewer rows, reading K and V for a bound takes as long as attending to them. */
enum { ROWS_FOR_BOUND = 8 };

/* With one panel to a head there may be too few tasks, so a long sequence is split. */
static size_t split_keys(const sequence_plan *plan) {
    enum { MOST_SPLITS = 32, LEAST_KEYS = 1024, KEYS_PER_ROW = 32 };
    size_t splits =
        min_size(plan->keys / max_size(LEAST_KEYS, KEYS_PER_ROW * plan->rows), MOST_SPLITS);
    if (plan->rows > plan->panel_rows || splits < 2)
        return SIZE_MAX;
    return round_up(ceil_div(plan->keys, splits), KEY_TILE);
}

static query_block block_at(const panel *p, size_t row, float *accumulator) {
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
                         .accumulator = accumulator + row * job->value_pitch,
                         .tile_accumulator = p->own_accumulator};
}

static bool hides_keys(const panel *p, size_t first, size_t end) {
    return p->span.masked || first < p->span.plain_first || end > p->span.plain_end;
}

/* A hidden key has weight 0, but 0 * NaN is NaN. So where a tile hides keys, values that are not
 * finite are cleared from the packed copy, and later added to only the rows that see them. */
static bool clear_non_finite(const panel *p, const key_tile *tile) {
    size_t keys = tile->end - tile->first, dim = p->job->source->value_dim,
           pitch = p->job->value_pitch;
    float *values = p->buffers.packed_values + tile->first * pitch;
    if (p->job->table->attention->largest(values, keys, dim, pitch) < INFINITY)
        return false;
    for (; keys--; values += pitch)
        for (size_t i = 0; i < dim; i++)
            values[i] = isfinite(values[i]) ? values[i] : 0;
    return true;
}

typedef float *accumulator_entry(const panel *p, size_t row, size_t dim);

static void add_non_finite(const panel *p, size_t origin, const key_tile *located,
                           accumulator_entry *entry) {
    const kernel_table *table = p->job->table;
    size_t dim = p->job->source->value_dim;
    float *value = p->buffers.packed_values;
    for (size_t key = located->first; key < located->end; key++) {
        matrix original = submatrix(&located->values, key, 0);
        table->f32->read(&original, 1, dim, value, 0);
        if (table->attention->largest(value, 1, dim, 0) < INFINITY)
            continue;
        for (size_t row = 0; row < p->rows; row++) {
            bool seen = row_sees(p, row, origin + key);
            for (size_t i = 0; seen && i < dim; i++)
                if (!isfinite(value[i])) /* No weight would change it. */
                    *entry(p, row, i) += value[i];
        }
    }
}

static float bound_keys(panel *p, size_t origin, size_t first, size_t end) {
    const attention_job *job = p->job;
    size_t key_dim = job->source->key_dim, value_dim = job->source->value_dim;
    key_tile tile = locate_tile(p, origin, first, end, end);
    p->offsets_regular = false; /* These don't look ahead. */
    matrix k = pack_rows(p, &p->k, &tile.keys, &tile, key_dim, p->buffers.packed_keys);
    matrix v = pack_rows(p, &p->v, &tile.values, &tile, value_dim, p->buffers.packed_values);
    const attention_kernels *kernels = job->table->attention;
    if (kernels->largest((float *)matrix_row(&v, tile.first), end - first, value_dim,
                         job->value_pitch) == INFINITY)
        return INFINITY;
    return kernels->largest((float *)matrix_row(&k, tile.first), end - first, key_dim,
                            job->key_pitch);
}

static void prefill_cut(const attention_job *job, sequence_plan *plan) {
    cut_panels(job, plan, job->table->attention->prefill_rows);
    plan->split_keys = split_keys(plan);
}

/* A small head is over before the CPU sees a pattern, so this fetches the same rows of the next. */
static void fetch_next_head(const panel *p, const matrix *rows, const ps_array *a) {
    enum { MOST_BYTES = 16 << 10 };
    size_t bytes = axis_size(a, -1) * (size_t)dtype_size(a->dtype);
    uintptr_t head = (uintptr_t)(axis_stride(a, -3) * (ptrdiff_t)p->job->group);
    for (size_t row = 0; p->rows * bytes <= MOST_BYTES && row < p->rows; row++)
        for (size_t byte = 0; byte < bytes; byte += CACHE_LINE)
            PREFETCH_TO_L2((uintptr_t)matrix_row(rows, row) + head + byte);
}

static void prefill_load(panel *p) {
    fetch_next_head(p, &p->q, &p->job->q);
    const attention_job *job = p->job;
    size_t block_rows = p->plan->block_rows, dim = job->source->key_dim;
    for (size_t row = 0; row < p->rows; row += block_rows) {
        matrix q = submatrix(&p->q, row, 0);
        float *queries = p->queries + row * job->key_pitch;
        job->table->f32->read_transposed(&q, rows_of_block(p, row), dim, queries, block_rows);
        job->table->f32->scale(queries, dim * block_rows, job->options->scale);
    }
}

static float *prefill_entry(const panel *p, size_t row, size_t dim) {
    size_t lane = row % p->plan->block_rows;
    return p->own_accumulator + (row - lane) * p->job->value_pitch + dim * p->plan->block_rows +
           lane;
}

static bool is_dense(const kv_rows *r, size_t dim) {
    ptrdiff_t size = dtype_size(r->rows.dtype);
    return !r->pages.dtype && r->rows.column_stride == size &&
           r->rows.row_stride == (ptrdiff_t)dim * size;
}

/* Packing pays only if several blocks share it. The kernel reads a little past its rows and
 * columns, which later keys must cover. */
static matrix prefill_rows(const panel *p, const kv_rows *r, const matrix *located,
                           const key_tile *tile, size_t origin, size_t dim, float *buffer,
                           bool must_pack) {
    bool in_place = !must_pack && p->rows <= p->plan->block_rows && is_dense(r, dim) && dim &&
                    origin + tile->end + TILE_OVERSHOOT <= p->plan->keys &&
                    is_plain(&r->rows, 0, PS_F32);
    return in_place ? submatrix(&r->rows, origin, 0) : pack_rows(p, r, located, tile, dim, buffer);
}

/* The next tile, or else the next head's first. The step is the size of an element. */
static prefetcher next_rows(const panel *p, const kv_rows *r, size_t dim, size_t end,
                            size_t limit) {
    enum { MOST_ROWS = 64 };
    if (p->rows > MOST_ROWS || !is_dense(r, dim))
        return (prefetcher){0, 0};
    uintptr_t start = end < limit ? (uintptr_t)matrix_row(&r->rows, end)
                                  : (uintptr_t)r->rows.data + (uintptr_t)r->head_stride;
    return (prefetcher){start, (uintptr_t)dtype_size(r->rows.dtype)};
}

static void prefill_attend(panel *p, size_t origin, size_t first, size_t end, size_t limit) {
    size_t key_dim = p->job->source->key_dim, value_dim = p->job->source->value_dim;
    key_tile located = p->k.pages.dtype ? locate_tile(p, origin, first, end, end)
                                        : (key_tile){submatrix(&p->k.rows, origin, 0),
                                                     submatrix(&p->v.rows, origin, 0),
                                                     .first = first - origin, .end = end - origin};
    key_tile tile = located;
    bool hides = hides_keys(p, first, end);
    tile.keys =
        prefill_rows(p, &p->k, &tile.keys, &tile, origin, key_dim, p->buffers.packed_keys, false);
    tile.values = prefill_rows(p, &p->v, &tile.values, &tile, origin, value_dim,
                               p->buffers.packed_values, hides);
    tile.next_keys = next_rows(p, &p->k, key_dim, end, limit);
    tile.next_values = next_rows(p, &p->v, value_dim, end, limit);
    bool cleared = hides && clear_non_finite(p, &tile);
    for (size_t row = 0; row < p->rows; row += p->plan->block_rows) {
        key_tile seen = tile;
        score_rule rule;
        if (make_rule(p, row, origin, &seen.first, &seen.end, &rule)) {
            query_block block = block_at(p, row, p->own_accumulator);
            p->job->table->attention->prefill_tile(&block, &seen, &rule);
            tile.next_keys = tile.next_values = (prefetcher){0, 0};
        }
    }
    if (cleared)
        add_non_finite(p, origin, &located, prefill_entry);
}

static void prefill_store(panel *p) {
    fetch_next_head(p, &p->out, &p->job->out);
    size_t block_rows = p->plan->block_rows, pitch = p->job->value_pitch;
    for (size_t row = 0; row < p->rows; row += block_rows) {
        matrix to = {(char *)(p->state.accumulator + row * pitch), PS_F32,
                     (ptrdiff_t)(pitch * sizeof(float)), sizeof(float), NULL};
        p->job->table->f32->write_transposed(&to, block_rows, p->job->source->value_dim,
                                             p->own_accumulator + row * pitch, block_rows);
    }
}

const attention_path prefill_path = {.tile_keys = KEY_TILE,
                                     .fold_keys = FOLD_KEYS,
                                     .rows_in_lanes = true,
                                     .cut = prefill_cut,
                                     .load_queries = prefill_load,
                                     .attend_tile = prefill_attend,
                                     .store = prefill_store,
                                     .bound_keys = bound_keys,
                                     .rows_for_bound = ROWS_FOR_BOUND};

static void decode_cut(const attention_job *job, sequence_plan *plan) {
    (void)job;
    plan->block_rows = plan->panel_rows = plan->rows;
    plan->split_keys = split_keys(plan);
}

static void decode_load(panel *p) {
    const attention_job *job = p->job;
    size_t dim = job->source->key_dim;
    job->table->f32->read(&p->q, p->rows, dim, p->queries, job->key_pitch);
    for (size_t row = 0; row < p->rows; row++)
        job->table->f32->scale(p->queries + row * job->key_pitch, dim, job->options->scale);
}

static bool decode_can_read(const panel *p, const matrix *m, size_t dim) {
    return m->dtype != PS_F64 && m->column_stride == dtype_size(m->dtype) &&
           dim >= p->job->table->attention->lanes;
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

static void ready_keys(const panel *p, key_tile *tile, ptrdiff_t offsets[KEY_TILE]) {
    size_t dim = p->job->source->key_dim;
    if (!decode_can_read(p, &tile->keys, dim))
        use_packed(pack_rows(p, &p->k, &tile->keys, tile, dim, p->buffers.packed_keys), tile->end,
                   offsets, &tile->keys, &tile->keys_ahead);
}

static float *decode_entry(const panel *p, size_t row, size_t dim) {
    return p->state.accumulator + row * p->job->value_pitch + dim;
}

static void decode_attend(panel *p, size_t origin, size_t first, size_t end, size_t limit) {
    key_tile located = locate_tile(p, origin, first, end, limit), tile = located;
    size_t dim = p->job->source->value_dim;
    bool hides = hides_keys(p, first, end);
    ptrdiff_t offsets[2][KEY_TILE];
    ready_keys(p, &tile, offsets[0]);
    if (hides || !decode_can_read(p, &tile.values, dim))
        use_packed(pack_rows(p, &p->v, &tile.values, &tile, dim, p->buffers.packed_values),
                   tile.end, offsets[1], &tile.values, &tile.values_ahead);
    bool cleared = hides && clear_non_finite(p, &tile);
    score_rule rule;
    make_rule(p, 0, origin, &tile.first, &tile.end, &rule);
    query_block block = block_at(p, 0, p->state.accumulator);
    p->job->table->attention->decode_tile(&block, &tile, &rule);
    if (cleared)
        add_non_finite(p, origin, &located, decode_entry);
}

const attention_path decode_path = {.tile_keys = KEY_TILE,
                                    .fold_keys = FOLD_KEYS,
                                    .cut = decode_cut,
                                    .load_queries = decode_load,
                                    .attend_tile = decode_attend,
                                    .bound_keys = bound_keys,
                                    .rows_for_bound = ROWS_FOR_BOUND};

static void weights_cut(const attention_job *job, sequence_plan *plan) {
    enum { MOST_ROWS = 12 };
    (void)job;
    plan->block_rows = plan->panel_rows = min_size(plan->rows, MOST_ROWS);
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

static void weights_attend(panel *p, size_t origin, size_t first, size_t end, size_t limit) {
    key_tile tile = locate_tile(p, origin, first, end, limit);
    ptrdiff_t offsets[KEY_TILE];
    ready_keys(p, &tile, offsets);
    score_rule rule;
    make_rule(p, 0, origin, &tile.first, &tile.end, &rule);
    query_block block = block_at(p, 0, p->state.accumulator);
    p->job->table->attention->decode_scores(&block, &tile, &rule);
    for (size_t row = 0; row < p->rows; row++)
        memcpy(scores_of(p, row) + first, block.scores + row * KEY_TILE + tile.first,
               (end - first) * sizeof(float));
}

/* It leaves the scores in the weights buffer, for write_weights. */
const attention_path weights_path = {.tile_keys = KEY_TILE,
                                     .fold_keys = SIZE_MAX,
                                     .cut = weights_cut,
                                     .load_queries = weights_load,
                                     .attend_tile = weights_attend,
                                     .rows_for_bound = SIZE_MAX};
