/* The paths for pages of integers: those of a KV cache, and those that are rounded from arrays.
 *
 * A tile is a page. Sums restart at the same keys whether one task or many cover them, so a
 * row's bits depend neither on the chunks in which a cache got its tokens, nor on the threads. */
#include "attention/float_tiles.h"
#include "attention/rounded_arrays.h"
#include "attention/visibility.h"

enum { SEGMENT_KEYS = SEGMENT_PAGES * PAGE_TOKENS };

/* A worker's scratch. */
typedef struct {
    rounded_rows queries;
    bool queries_rounded;
    uint32_t epoch; /* of the channel factors that the queries were rounded for */
    float *factors; /* a copy of those */
    float *query_work, *weights, *scaled_weights, *ones, *rotated_sums;
    int16_t *rounded_weights;
    page_format format; /* of rounded arrays */
} integer_scratch;

/* Planning */

static bool holds_integers(const attention_job *job, const sequence_plan *plan) {
    (void)job;
    return plan->key_dtype == PS_ABSENT;
}

static bool may_round(const attention_job *job, const sequence_plan *plan) {
    return attends_to_floats(job, plan) && traits_of(plan->precision)->integer_bytes &&
           !plan->kept_keys;
}

/* Narrower vectors were never timed, so they count as no better off than AVX2's. */
static double lanes_paid_for(const workload *w) { return (double)max_size(w->lanes, 8); }

static double time_on_pages(const attention_job *job, const sequence_plan *plan,
                            const workload *w) {
    double product = !job->table->integer->has_dot_products && !job->table->amx
                         ? INTEGER_PRODUCT_COST
                     : traits_of(plan->precision)->integer_bytes == 1 ? INT8_DOT_COST
                                                                      : INT16_DOT_COST;
    double dims = (double)w->key_dim + whole_steps((double)w->value_dim, w->lanes),
           lanes = lanes_paid_for(w);
    double of_a_score = product * dims + EXP_COST + WEIGHT_ROUNDING_COST * lanes;
    double scores = whole_steps(keys_of_a_block(w, MAX_LANES), w->lanes);
    return time_on_vectors(w, w->rows * (scores * of_a_score + QUERY_ROUNDING_COST * lanes));
}

static double time_with_rounding(const attention_job *job, const sequence_plan *plan,
                                 const workload *w) {
    double of_a_key = NUMBER_ROUNDING_COST * (double)(w->key_dim + w->value_dim) +
                      KEY_ROUNDING_COST * lanes_paid_for(w);
    return time_on_pages(job, plan, w) +
           MULTIPLICATION_NANOSECONDS * whole_steps(w->keys, PAGE_TOKENS / 4) * of_a_key;
}

static size_t block_rows(const attention_job *job, const sequence_plan *plan) {
    (void)job;
    return min_size(plan->rows, INTEGER_BLOCK_ROWS);
}

static rounded_rows allocate_queries(const attention_job *job, size_t rows, arena *a) {
    size_t groups = scale_groups_in(job->source->key_dim);
    rounded_rows queries = {.row_bytes = job->key_pitch * sizeof(int16_t), .scale_pitch = rows};
    queries.numbers = arena_take(a, rows, queries.row_bytes);
    queries.scales = arena_take(a, groups, rows * sizeof(float));
    queries.offsets = arena_take(a, groups, rows * sizeof(int32_t));
    return queries;
}

static void *allocate_scratch(const attention_job *job, const sequence_plan *largest, arena *a) {
    integer_scratch *s = arena_take(a, 1, sizeof *s), scratch = {0};
    scratch.queries = allocate_queries(job, largest->panel_rows, a);
    scratch.query_work = arena_take(a, job->key_pitch, 4 * sizeof(float));
    scratch.weights = arena_take(a, largest->block_rows, PAGE_TOKENS * sizeof(float));
    scratch.scaled_weights = arena_take(a, largest->block_rows, PAGE_TOKENS * sizeof(float));
    scratch.rounded_weights = arena_take(a, largest->block_rows, PAGE_TOKENS * sizeof(int16_t));
    scratch.rotated_sums = arena_take(a, largest->panel_rows, job->value_pitch * sizeof(float));
    scratch.factors = arena_take(a, job->key_pitch, sizeof(float));
    scratch.ones = arena_take(a, job->value_pitch, sizeof(float));
    for (size_t i = 0; scratch.ones && i < job->value_pitch; i++)
        scratch.ones[i] = 1;
    if (s)
        *s = scratch;
    return s;
}

/* Finding pages */

static page_head page_at(panel *p, size_t origin) {
    const integer_scratch *s = p->path_scratch;
    return p->plan->path->packer ? (page_head){&s->format, packed_page(p, origin / PAGE_TOKENS)}
                                 : cached_page(&p->k, p->kv_head, origin / PAGE_TOKENS);
}

/* What this thread will most likely read from memory after the tile at `origin`. Rounded arrays
 * have just been written, and need no fetching. Attending to a few kept keys takes too little time
 * to fetch a page in. */
static page_head page_after(const panel *p, size_t origin) {
    if (p->plan->path->packer || p->region == KEPT_KEYS)
        return (page_head){0};
    if (origin + PAGE_TOKENS < p->window_keys.end)
        return cached_page(&p->k, p->kv_head, origin / PAGE_TOKENS + 1);
    if (p->kv_head + 1 < p->job->source->kv_heads && !p->plan->shared_keys)
        return cached_page(&p->k, p->kv_head + 1, p->window_keys.first / PAGE_TOKENS);
    return cached_page(&p->k, p->kv_head, origin / PAGE_TOKENS);
}

/* Attending */

static void load_queries(panel *p) {
    integer_scratch *s = p->path_scratch;
    load_query_rows(p);
    s->queries_rounded = false;
    if (p->plan->path->packer)
        s->format = rounded_format(p->job, p->plan);
    p->values = (value_epoch){.rotated_sums = s->rotated_sums};
}

/* Queries are divided by a page's channel factors before they are rounded. Those seldom change. */
static void round_queries_for(const panel *p, page_head page) {
    integer_scratch *s = p->path_scratch;
    const integer_kernels *kernels = p->job->table->integer;
    const float *factors = floats_at(page, page.format->channel_factors);
    size_t bytes = page.format->key_dim * sizeof(float);
    bool fit = s->queries_rounded &&
               (s->epoch == key_calibration_of(page)->epoch || !memcmp(s->factors, factors, bytes));
    s->epoch = key_calibration_of(page)->epoch;
    if (fit)
        return;
    kernels->round_queries(page, p->queries, p->rows, p->job->key_pitch, s->query_work, s->queries);
    s->queries_rounded = true;
    memcpy(s->factors, factors, bytes);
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
    if (v->page.data && value_calibration_of(v->page)->epoch == value_calibration_of(page)->epoch)
        return;
    end_value_epoch(p);
    v->page = page;
    if (page.format->rotates_values)
        memset(v->rotated_sums, 0, p->rows * p->job->value_pitch * sizeof(float));
}

static void close_segment(panel *p) {
    end_value_epoch(p);
    p->values.state_in_use = false;
}

static integer_block integer_block_at(const panel *p, size_t row) {
    const attention_job *job = p->job;
    const integer_scratch *s = p->path_scratch;
    page_head page = p->values.page;
    bool rotated = page.format->rotates_values,
         has_units = !rotated && value_calibration_of(page)->epoch;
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
        integer_block block = integer_block_at(p, row);
        p->job->table->integer->attend_tile(&block, &tile, &rule);
        next.data = NULL; /* The first block has fetched it. */
    }
}

/* Bounding a cache's keys, for finite_mask.c */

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
    for (size_t group = 0;
         group < scale_groups_in(of_keys ? page.format->key_dim : page.format->value_dim);
         group++) {
        const float *scales = of_keys ? key_scales(page, group) : value_scales(page, group);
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
        exact = fmaxf(exact, largest_of(exact_key(page, first), 0, f->key_dim, WORDS_PER_LINE));
    if (first == end)
        return exact;
    for (size_t i = outliers_before(page, KEYS, first); i < outliers_before(page, KEYS, end); i++)
        exact = fmaxf(exact, largest_of(outlier_at(page, KEYS, i), 0, f->key_dim, 1));

    /* Times its factor, no element of the direction is above 1. */
    float calibrated =
        largest_scale(page, true, first, end) * (f->number_bytes == 1 ? -INT8_MIN : -INT16_MIN) +
        largest_of(floats_at(page, f->coefficients), first, end, 1);
    float least_factor = INFINITY;
    for (size_t i = 0; i < f->key_dim; i++)
        least_factor = fminf(least_factor, floats_at(page, f->channel_factors)[i]);
    return fmaxf(exact, calibrated / least_factor);
}

#define INTEGER_PATH                                                                               \
    .block_rows = block_rows, .most_panel_rows = MOST_PANEL_ROWS, .tile_keys = PAGE_TOKENS,        \
    .key_step = MAX_LANES, .least_segment_keys = SEGMENT_KEYS, .most_segment_keys = SEGMENT_KEYS,  \
    .allocate_scratch = allocate_scratch, .load_queries = load_queries,                            \
    .attend_tile = attend_tile, .close_segment = close_segment

const attention_path integer_cache_path = {.name = TRACE_INTEGER_CACHE_PATH,
                                           .supports = holds_integers,
                                           .nanoseconds = time_on_pages,
                                           INTEGER_PATH,
                                           .bound_keys = bound_keys};
const attention_path integer_array_path = {.name = TRACE_INTEGER_ARRAY_PATH,
                                           .supports = may_round,
                                           .nanoseconds = time_with_rounding,
                                           INTEGER_PATH,
                                           .packer = &rounding_packer,
                                           .bound_keys = bound_float_keys,
                                           .rows_for_bound = ROWS_FOR_BOUND};
