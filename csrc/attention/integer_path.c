/* The paths for pages of integers: those of a KV cache, and those that a task rounds from arrays.
 *
 * A tile is a page. Sums are folded at the same keys whether one task or many cover them, so a
 * row's bits depend neither on the chunks in which a cache got its tokens, nor on the threads. */
#include "attention/cuts.h"
#include "attention/panel.h"
#include "attention/rounded_arrays.h"
#include "attention/visibility.h"
#include "runtime/threads.h"

enum { FOLD_KEYS = FOLD_PAGES * PAGE_TOKENS };

/* A worker's scratch. */
typedef struct {
    rounded_rows queries;
    bool queries_rounded;
    uint32_t epoch; /* of the channel factors that the queries were rounded for */
    float *query_work, *weights, *scaled_weights, *ones, *rotated_sums;
    int16_t *rounded_weights;
    rounded_arrays *arrays; /* null for a cache */
} integer_scratch;

/* Planning */

/* A decode has too few rows to keep the threads busy, so its keys are split at the folds. */
static void cut_for_cache(const attention_job *job, sequence_plan *plan) {
    cut_panels(job, plan, min_size(plan->rows, INTEGER_BLOCK_ROWS));
    size_t threads = threads_allowed();
    size_t tasks = job->source->kv_heads * ceil_div(plan->rows, plan->panel_rows);
    bool splits =
        threads > 1 && tasks < TASKS_PER_THREAD * threads && plan->rows <= MOST_SPLIT_ROWS;
    plan->split_keys = splits ? FOLD_KEYS : SIZE_MAX;
    /* Splits that lie wholly before the window are left out. */
    plan->first_split = reach_of_sequence(job, plan).first / plan->split_keys;
}

/* Rounding a query or a key takes as long as many of its products, so it must have enough. */
static bool rounding_pays(const attention_job *job, const sequence_plan *plan) {
    size_t bytes = traits_of(plan->precision)->integer_bytes;
    if (!bytes || plan->kept_keys)
        return false;
    double keys = (double)keys_in_window(job, plan), queries = (double)plan->queries;
    bool is_triangle = job->options->right >= 0 && keys == (double)plan->keys;
    double keys_of_a_row = is_triangle ? keys - fmin(queries, keys) / 2 : keys;
    double rows_of_a_key =
        (double)plan->rows * keys_of_a_row / fmin((double)plan->keys, keys + queries);
    double dim = (double)(job->source->key_dim + job->source->value_dim) / 2;
    double query_cost = QUERY_ROUNDING + NARROW_QUERY_ROUNDING / dim;
    if (job->table->integer->has_dot_products)
        query_cost /= bytes == 1 ? INT8_DOT_GAIN : INT16_DOT_GAIN;
    return query_cost / keys_of_a_row + KEY_ROUNDING * query_cost / rows_of_a_key < 1;
}

/* Each task rounds its head's keys, so a head is shared out only as far as the threads need. */
static void cut_for_arrays(const attention_job *job, sequence_plan *plan) {
    cut_panels(job, plan, INTEGER_BLOCK_ROWS);
    plan->split_keys = SIZE_MAX;
    plan->own_pages = pages_in_reach(job, plan);
    plan->panel_tasks =
        shares_for_threads(job->source->kv_heads * job->batch.count, TASKS_PER_THREAD);
}

static rounded_rows lay_out_queries(const attention_job *job, size_t rows, arena *a) {
    size_t runs = runs_in(job->source->key_dim);
    rounded_rows queries = {.row_bytes = job->key_pitch * sizeof(int16_t), .run_pitch = rows};
    queries.numbers = arena_take(a, rows, queries.row_bytes);
    queries.scales = arena_take(a, runs, rows * sizeof(float));
    queries.offsets = arena_take(a, runs, rows * sizeof(int32_t));
    return queries;
}

static void *lay_out_for_cache(const attention_job *job, const sequence_plan *largest, arena *a) {
    integer_scratch *s = arena_take(a, 1, sizeof *s), own = {0};
    own.queries = lay_out_queries(job, largest->panel_rows, a);
    own.query_work = arena_take(a, job->key_pitch, 4 * sizeof(float));
    own.weights = arena_take(a, largest->block_rows, PAGE_TOKENS * sizeof(float));
    own.scaled_weights = arena_take(a, largest->block_rows, PAGE_TOKENS * sizeof(float));
    own.rounded_weights = arena_take(a, largest->block_rows, PAGE_TOKENS * sizeof(int16_t));
    own.rotated_sums = arena_take(a, largest->panel_rows, job->value_pitch * sizeof(float));
    own.ones = arena_take(a, job->value_pitch, sizeof(float));
    for (size_t i = 0; own.ones && i < job->value_pitch; i++)
        own.ones[i] = 1;
    if (s)
        *s = own;
    return s;
}

static void *lay_out_for_arrays(const attention_job *job, const sequence_plan *largest, arena *a) {
    integer_scratch *s = lay_out_for_cache(job, largest, a);
    rounded_arrays *arrays = lay_out_rounded_arrays(job, largest, a);
    if (s)
        s->arrays = arrays;
    return s;
}

/* Finding pages */

static page_head page_at(panel *p, size_t origin) {
    rounded_arrays *arrays = ((integer_scratch *)p->own)->arrays;
    return arrays ? rounded_page(arrays, p, origin / PAGE_TOKENS)
                  : cached_page(&p->k, p->kv_head, origin / PAGE_TOKENS);
}

/* What this thread will most likely read from memory after the tile at `origin`. Rounded arrays
 * have just been written, and need no fetching. Attending to a few kept keys takes too little time
 * to fetch a page in. */
static page_head page_after(const panel *p, size_t origin) {
    if (((integer_scratch *)p->own)->arrays || p->stretch == KEPT_KEYS)
        return (page_head){0};
    if (origin + PAGE_TOKENS < p->reach.end)
        return cached_page(&p->k, p->kv_head, origin / PAGE_TOKENS + 1);
    if (p->kv_head + 1 < p->job->source->kv_heads && !p->plan->shared_keys)
        return cached_page(&p->k, p->kv_head + 1, p->reach.first / PAGE_TOKENS);
    return cached_page(&p->k, p->kv_head, origin / PAGE_TOKENS);
}

/* Attending */

static void load_queries(panel *p) {
    integer_scratch *s = p->own;
    load_query_rows(p);
    s->queries_rounded = false;
    p->values = (value_epoch){.rotated_sums = s->rotated_sums};
}

/* Queries are divided by a page's channel factors before they are rounded. Those seldom change. */
static void round_queries_for(const panel *p, page_head page) {
    integer_scratch *s = p->own;
    const integer_kernels *kernels = p->job->table->integer;
    if (s->queries_rounded && s->epoch == key_frame_of(page)->epoch)
        return;
    kernels->round_queries(page, p->queries, p->rows, p->job->key_pitch, s->query_work, s->queries);
    s->queries_rounded = true;
    s->epoch = key_frame_of(page)->epoch;
}

static void end_value_epoch(panel *p) {
    value_epoch *v = &p->values;
    if (v->page.data && v->page.format->rotates_values) {
        p->job->table->integer->add_rotated_sums(v->page, p->rows, p->job->value_pitch,
                                                 v->rotated_sums, p->state.accumulator);
        v->state_in_use = true;
    }
    v->page.data = NULL;
}

static void follow_value_epoch(panel *p, page_head page) {
    value_epoch *v = &p->values;
    v->state_in_use |= has_outliers(page, VALUES);
    if (v->page.data && value_frame_of(v->page)->epoch == value_frame_of(page)->epoch)
        return;
    end_value_epoch(p);
    v->page = page;
    if (page.format->rotates_values)
        memset(v->rotated_sums, 0, p->rows * p->job->value_pitch * sizeof(float));
}

static void close_fold(panel *p) {
    end_value_epoch(p);
    p->values.state_in_use = false;
}

static integer_block block_at(const panel *p, size_t row) {
    const attention_job *job = p->job;
    const integer_scratch *s = p->own;
    page_head page = p->values.page;
    bool rotated = page.format->rotates_values, has_units = !rotated && value_frame_of(page)->epoch;
    float *plain = p->state.accumulator + row * job->value_pitch;
    return (integer_block){
        .rows = rows_of_block(p, row),
        .query_pitch = job->key_pitch,
        .accumulator_pitch = job->value_pitch,
        .queries = p->queries + row * job->key_pitch,
        .rounded_queries = rows_from(s->queries, row),
        .value_units = has_units ? floats_at(page, page.format->value_units) : s->ones,
        .max = p->state.max + row,
        .sum = p->state.sum + row,
        .accumulator = rotated ? p->values.rotated_sums + row * job->value_pitch : plain,
        .plain_accumulator = p->values.state_in_use ? plain : NULL,
        .scores = p->buffers.scores,
        .weights = s->weights,
        .scaled_weights = s->scaled_weights,
        .rounded_weights = s->rounded_weights};
}

static void attend_tile(panel *p, size_t count, size_t origin, size_t first, size_t end) {
    (void)count;
    page_head page = page_at(p, origin), next = page_after(p, origin);
    if (end - origin > page.format->exact)
        round_queries_for(p, page);
    follow_value_epoch(p, page);
    for (size_t row = 0; row < p->rows; row += p->plan->block_rows) {
        integer_tile tile = {page, next, first - origin, end - origin};
        score_rule rule;
        if (!make_rule(p, row, origin, &tile.first, &tile.end, &rule))
            continue;
        integer_block block = block_at(p, row);
        p->job->table->integer->attend_tile(&block, &tile, &rule);
        next.data = NULL; /* The first block has fetched it. */
    }
}

/* Bounding keys, for faint.c */

/* Infinite if one of them is NaN. */
static float largest_of(const float *x, size_t first, size_t end, size_t step) {
    float largest = 0;
    for (size_t i = first; i < end; i++)
        largest = fabsf(x[i * step]) <= largest ? largest
                  : isnan(x[i * step])          ? INFINITY
                                                : fabsf(x[i * step]);
    return largest;
}

static float largest_scale(page_head page, bool of_keys, size_t first, size_t end) {
    float largest = 0;
    for (size_t run = 0; run < runs_in(of_keys ? page.format->key_dim : page.format->value_dim);
         run++) {
        const float *scales = of_keys ? key_scales(page, run) : value_scales(page, run);
        largest = fmaxf(largest, largest_of(scales, first, end, 1));
    }
    return largest;
}

static float bound_keys(panel *p, size_t first, size_t end) {
    size_t origin = first / PAGE_TOKENS * PAGE_TOKENS;
    page_head page = page_at(p, origin);
    const page_format *f = page.format;
    first -= origin;
    end -= origin;
    if (largest_scale(page, false, first, end) == INFINITY)
        return INFINITY;
    float exact = 0;
    for (; first < min_size(end, f->exact); first++)
        exact = fmaxf(exact, largest_of(exact_key(page, first), 0, f->key_dim, GROUP));
    if (first == end)
        return exact;
    for (size_t i = outliers_before(page, KEYS, first); i < outliers_before(page, KEYS, end); i++)
        exact = fmaxf(exact, largest_of(outlier_at(page, KEYS, i), 0, f->key_dim, 1));

    /* Times its factor, no element of the direction is above 1. */
    float in_frame =
        largest_scale(page, true, first, end) * (f->number_bytes == 1 ? -INT8_MIN : -INT16_MIN) +
        largest_of(floats_at(page, f->coefficients), first, end, 1);
    float least_factor = INFINITY;
    for (size_t i = 0; i < f->key_dim; i++)
        least_factor = fminf(least_factor, floats_at(page, f->channel_factors)[i]);
    return fmaxf(exact, in_frame / least_factor);
}

#define INTEGER_PATH                                                                               \
    .tile_keys = PAGE_TOKENS, .fold_keys = FOLD_KEYS, .key_step = MAX_LANES,                       \
    .load_queries = load_queries, .attend_tile = attend_tile, .close_fold = close_fold,            \
    .bound_keys = bound_keys

const attention_path integer_cache_path = {INTEGER_PATH, .cut = cut_for_cache,
                                           .lay_out = lay_out_for_cache};
const attention_path integer_array_path = {INTEGER_PATH, .is_best = rounding_pays,
                                           .cut = cut_for_arrays, .lay_out = lay_out_for_arrays};
