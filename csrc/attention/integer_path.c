/* The path for an integer KV cache. Tiles are pages, and sums are folded at the same keys whether
 * one task or many cover them. So a row's bits depend neither on the chunks nor on the threads. */
#include "attention/cuts.h"
#include "attention/paths.h"
#include "attention/visibility.h"
#include "runtime/threads.h"

enum { BLOCK_ROWS = 16, FOLD_KEYS = 8 * PAGE_TOKENS };

static void cut(const attention_job *job, sequence_plan *plan) {
    cut_panels(job, plan, min_size(plan->rows, BLOCK_ROWS));
    size_t threads = threads_allowed();
    size_t heads = job->source->kv_heads * ceil_div(plan->rows, plan->panel_rows);
    bool splits = threads > 1 && heads < TASKS_PER_THREAD * threads && plan->rows <= 4 * BLOCK_ROWS;
    plan->split_keys = splits ? FOLD_KEYS : SIZE_MAX;
    size_t seen = plan->left < 0 ? SIZE_MAX : plan->queries + (size_t)plan->left;
    plan->first_split = (plan->keys - min_size(seen, plan->keys)) / plan->split_keys;
}

static void load_queries(panel *p) {
    const attention_job *job = p->job;
    for (size_t row = 0; row < p->rows; row += p->plan->block_rows) {
        matrix q = submatrix(&p->q, row, 0);
        size_t rows = rows_of_block(p, row), pitch = job->key_pitch;
        job->table->f32->read(&q, rows, job->source->key_dim, p->buffers.packed_keys, pitch);
        for (size_t i = 0; i < rows; i++)
            job->table->integer->encode_query(p->k.format, p->buffers.packed_keys + i * pitch,
                                              job->options->scale, p->queries + (row + i) * pitch,
                                              pitch);
    }
}

static const char *head_at(const panel *p, size_t origin) {
    return p->k.rows.data + page_offset(&p->k, origin / PAGE_TOKENS);
}

/* What this thread will most likely read after the tile at `origin`. */
static const char *next_head(const panel *p, size_t origin) {
    if (origin + PAGE_TOKENS < p->reach.end)
        return head_at(p, origin + PAGE_TOKENS);
    bool more = p->kv_head + 1 < p->job->source->kv_heads;
    return more ? head_at(p, p->reach.first) + p->k.format->head_bytes : head_at(p, origin);
}

static void attend_tile(panel *p, size_t count, size_t origin, size_t first, size_t end) {
    const attention_job *job = p->job;
    const char *head = head_at(p, origin);
    const char *next = next_head(p, origin);
    (void)count;
    for (size_t row = 0; row < p->rows; row += p->plan->block_rows) {
        integer_tile tile = {head, next, first - origin, end - origin};
        score_rule rule;
        if (!make_rule(p, row, origin, &tile.first, &tile.end, &rule))
            continue;
        integer_block block = {.format = p->k.format,
                               .rows = rows_of_block(p, row),
                               .query_pitch = job->key_pitch,
                               .accumulator_pitch = job->value_pitch,
                               .queries = p->queries + row * job->key_pitch,
                               .scores = p->buffers.scores,
                               .weights = p->buffers.bias,
                               .max = p->state.max + row,
                               .sum = p->state.sum + row,
                               .accumulator = p->state.accumulator + row * job->value_pitch,
                               .rounded_weights = (int16_t *)p->buffers.packed_values};
        job->table->integer->attend_tile(&block, &tile, &rule);
        next = NULL;
    }
}

static void restore(const panel *p, float *row) {
    if (p->k.format->number_bytes == 1)
        p->job->table->integer->unrotate(row, p->k.format->value_dim);
}

static float largest_scale(const char *scales, size_t dim, size_t first, size_t end) {
    float largest = 0;
    for (size_t run = 0; run < runs_in(dim); run++) {
        for (size_t slot = first; slot < end; slot++) {
            float scale = fabsf(((const float *)scales)[run * PAGE_TOKENS + slot]);
            largest = scale <= largest ? largest : isnan(scale) ? INFINITY : scale;
        }
    }
    return largest;
}

static float bound_keys(panel *p, size_t origin, size_t first, size_t end) {
    const page_format *f = p->k.format;
    const char *head = head_at(p, origin);
    if (largest_scale(head + f->value_scales, f->value_dim, first - origin, end - origin) ==
        INFINITY)
        return INFINITY;
    return largest_scale(head + f->key_scales, f->key_dim, first - origin, end - origin) *
           (f->number_bytes == 1 ? -INT8_MIN : -INT16_MIN);
}

const attention_path integer_path = {.tile_keys = PAGE_TOKENS,
                                     .fold_keys = FOLD_KEYS,
                                     .cut = cut,
                                     .load_queries = load_queries,
                                     .attend_tile = attend_tile,
                                     .restore = restore,
                                     .bound_keys = bound_keys};
