/* The path for many rows of float keys and values. */
#include "attention/float_tiles.h"
#include "attention/panel.h"
#include "attention/visibility.h"

/* It works on whole blocks of rows, of which a half empty one costs two thirds, and it fetches or
 * packs each tile. */
static double prefill_time(const attention_job *job, const sequence_plan *plan, const workload *w) {
    (void)plan;
    size_t block = job->table->amx ? MAX_BLOCK_ROWS : job->table->attention->prefill_rows;
    double paid = whole_steps(w->rows, block), dims = (double)(w->key_dim + w->value_dim);
    paid -= paid - w->rows >= (double)(block / 2) ? (double)(block / 3) : 0;
    return time_on_vectors(w, paid * keys_of_a_block(w, block / 2) * (dims + EXP_COST) +
                                  PACKING_ROWS * w->keys * dims + PREFILL_SETUP * (double)w->lanes);
}

static size_t prefill_block_rows(const attention_job *job, const sequence_plan *plan) {
    (void)plan;
    return job->table->attention->prefill_rows;
}

static void prefill_load(panel *p) {
    const attention_job *job = p->job;
    size_t block_rows = p->plan->block_rows, dim = job->source->key_dim;
    for (size_t row = 0; row < p->rows; row += block_rows) {
        matrix q = submatrix(&p->q, row, 0);
        float *queries = p->queries + row * job->key_pitch;
        job->table->f32->read_transposed(&q, rows_of_block(p, row), dim, queries, block_rows);
        scale_queries(job, queries, dim * block_rows, job->options->scale);
    }
}

static bool is_dense(const kv_rows *r, size_t dim) {
    ptrdiff_t size = dtype_size(r->rows.dtype);
    return !r->pages.dtype && r->rows.column_stride == size &&
           r->rows.row_stride == (ptrdiff_t)dim * size;
}

/* Packing pays if many rows share it, or if many strided keys would crowd a few sets of the cache.
 */
static bool can_stay_in_place(const panel *p, const kv_rows *r, size_t dim, size_t keys) {
    if (p->rows > MOST_ROWS_IN_PLACE || !dim || r->pages.dtype || !is_c_array(&r->rows, 0, PS_F32))
        return false;
    return is_dense(r, dim) || (keys <= MOST_STRIDED_KEYS && dim % TILE_OVERSHOOT == 0 &&
                                r->rows.row_stride > 0 && r->rows.row_stride % sizeof(float) == 0);
}

/* The kernel reads a block's keys and a row's values in steps of TILE_OVERSHOOT. If it `overshoots`
 * their end, later keys must cover that. */
static matrix prefill_rows(const panel *p, const kv_rows *r, size_t dim, size_t origin,
                           size_t first, size_t end, bool overshoots) {
    bool in_place = can_stay_in_place(p, r, dim, end - first) &&
                    (!overshoots || end + TILE_OVERSHOOT <= p->plan->keys);
    if (in_place)
        trace(TRACE_PREFILL_IN_PLACE);
    return in_place ? submatrix(&r->rows, origin, 0) : pack_tile(p, r, origin, first, end);
}

/* The next tile, or else the next head's first. The step is the size of an element. */
static prefetcher next_rows(const panel *p, const kv_rows *r, size_t dim, size_t end) {
    if (p->rows > MOST_ROWS_FETCHING || !is_dense(r, dim))
        return (prefetcher){0, 0};
    uintptr_t start = end < p->window_keys.end
                          ? (uintptr_t)matrix_row(&r->rows, end)
                          : (uintptr_t)r->rows.data + (uintptr_t)r->head_stride;
    return (prefetcher){start, (uintptr_t)dtype_size(r->rows.dtype)};
}

static void prefill_attend(panel *p, size_t count, size_t origin, size_t first, size_t end) {
    (void)count;
    size_t key_dim = p->job->source->key_dim, value_dim = p->job->source->value_dim;
    bool hides = hides_keys(p, first, end);
    bool uneven_keys = (end - first) % TILE_OVERSHOOT || (hides && p->rows > p->plan->block_rows);
    key_tile tile = {.keys = prefill_rows(p, &p->k, key_dim, origin, first, end, uneven_keys),
                     .values = hides ? pack_tile(p, &p->v, origin, first, end)
                                     : prefill_rows(p, &p->v, value_dim, origin, first, end,
                                                    value_dim % TILE_OVERSHOOT),
                     .first = first - origin,
                     .end = end - origin,
                     .next_keys = next_rows(p, &p->k, key_dim, end),
                     .next_values = next_rows(p, &p->v, value_dim, end)};
    bool spoilt = hides && clear_non_finite(p, &tile);
    for (size_t row = 0; row < p->rows; row += p->plan->block_rows) {
        key_tile seen = tile;
        score_rule rule;
        if (!make_rule(p, row, origin, &seen.first, &seen.end, &rule))
            continue;
        if (spoilt) /* Each block decides for itself, as it would in any other panel. */
            pack_tile(p, &p->v, origin, first, end);
        bool cleared = spoilt && rule.hides && clear_non_finite(p, &tile);
        query_block block = block_at(p, row);
        p->job->table->attention->prefill_tile(&block, &seen, &rule);
        tile.next_keys = tile.next_values = (prefetcher){0, 0};
        if (cleared)
            add_non_finite(p, row, first, end);
    }
}

const attention_path prefill_path = {.name = TRACE_PREFILL_PATH,
                                     .supports = attends_to_floats,
                                     .nanoseconds = prefill_time,
                                     .block_rows = prefill_block_rows,
                                     .most_panel_rows = MOST_PANEL_ROWS,
                                     .tile_keys = KEY_TILE,
                                     .key_step = 1,
                                     .least_segment_keys = LEAST_PREFILL_SEGMENT_TILES * KEY_TILE,
                                     .most_segment_keys = SEGMENT_TILES * KEY_TILE,
                                     .rows_in_lanes = true,
                                     .load_queries = prefill_load,
                                     .attend_tile = prefill_attend,
                                     .bound_keys = bound_float_keys,
                                     .rows_for_bound = ROWS_FOR_BOUND};
