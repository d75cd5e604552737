/* The path for many rows of float keys and values on AMX.
 *
 * The panel walks through its tiles as on any path, but only lists the steps that each block must
 * take. Once those cover as much as the L2 cache holds, each block goes through its list in one
 * pass of the kernel. */
#include "attention/float_tiles.h"
#include "attention/mask.h"
#include "attention/visibility.h"

static_assert((int)AMX_TILE_KEYS == (int)PAGE_TOKENS, "a tile is a page");
enum {
    TILE_SLABS = AMX_TILE_KEYS / SLAB,
    TILE_STEPS = AMX_TILE_KEYS / STEP_KEYS,
    PANEL_BLOCKS = AMX_PANEL_ROWS / SLAB,
    MOST_PASS_TILES = 32
};

/* A packed page is this line, the slabs of its keys, and those of its values. */
typedef union {
    uint32_t outliers[SIDES][TILE_SLABS]; /* a bit for each token */
    char line[CACHE_LINE];
} page_header;

/* A worker's scratch. */
typedef struct {
    amx_configuration saved_tile_config;
    slab *queries, *weights;
    float *scores, *square;
    amx_softmax *softmaxes[PANEL_BLOCKS];
    amx_block blocks[PANEL_BLOCKS];
    /* The pass that is being listed. */
    amx_step *steps[PANEL_BLOCKS];
    size_t step_counts[PANEL_BLOCKS], tiles;
    score_rule *rules;
    size_t rule_count;
} amx_scratch;

/* Planning */

static bool supports(const attention_job *job, const sequence_plan *plan) {
    return job->table->amx && attends_to_floats(job, plan);
}

static bool is_allowed(const attention_job *job) { return job->table->amx->is_allowed(); }

static int parts_of(ps_dtype dtype, int most) {
    int exact = dtype == PS_BF16 ? 1 : dtype == PS_F16 ? 2 : MOST_PARTS;
    return exact < most ? exact : most;
}

static part_counts count_parts(const attention_job *job, const sequence_plan *plan) {
    int most = traits_of(plan->precision)->parts;
    return (part_counts){parts_of(job->q.dtype, most), parts_of(plan->key_dtype, most),
                         parts_of(plan->value_dtype, most), most};
}

/* It counts all the precision's parts, so that numbers take the same path in any type. */
static double estimate(const attention_job *job, const sequence_plan *plan, const workload *w) {
    (void)job;
    double parts = traits_of(plan->precision)->parts, products = parts * (parts + 1) / 2;
    double dims =
        whole_steps((double)w->key_dim, SLAB) + whole_steps((double)w->value_dim, REGISTER_ROWS);
    double seen = whole_steps(keys_of_a_block(w, SLAB / 2), SLAB);
    return AMX_HEAD + AMX_PRODUCT * whole_steps(w->rows, SLAB) * seen * dims * products +
           w->rows *
               (seen * (AMX_SCORE + AMX_SCORE_PART * parts) + AMX_ROW + AMX_ROW_NUMBER * dims) +
           whole_steps(w->keys, SLAB) * dims * (AMX_KEY_NUMBER + AMX_KEY_PART * parts);
}

static size_t block_rows(const attention_job *job, const sequence_plan *plan) {
    (void)job, (void)plan;
    return SLAB;
}

static void *allocate_scratch(const attention_job *job, const sequence_plan *largest, arena *a) {
    amx_scratch measured, *s = arena_take(a, 1, sizeof *s), *scratch = s ? s : &measured;
    int parts = traits_of(largest->precision)->parts;
    scratch->queries =
        arena_take(a, PANEL_BLOCKS, slabs_along(job->source->key_dim, parts) * sizeof(slab));
    scratch->weights = arena_take(a, 2 * STEP_SLABS * (size_t)parts, sizeof(slab));
    scratch->square = arena_take(a, SLAB * SLAB, sizeof(float));
    scratch->scores = arena_take(a, SLAB * STEP_KEYS, sizeof(float));
    for (size_t block = 0; block < PANEL_BLOCKS; block++) {
        scratch->softmaxes[block] = arena_take(a, 1, sizeof(amx_softmax));
        scratch->steps[block] = arena_take(a, MOST_PASS_TILES * TILE_STEPS, sizeof(amx_step));
        scratch->step_counts[block] = 0;
    }
    scratch->rules = arena_take(a, MOST_PASS_TILES * PANEL_BLOCKS, sizeof(score_rule));
    scratch->tiles = scratch->rule_count = 0;
    return s;
}

static void enter(const attention_job *job, void *path_scratch) {
    job->table->amx->enter(&((amx_scratch *)path_scratch)->saved_tile_config);
}
static void leave(const attention_job *job, void *path_scratch) {
    job->table->amx->leave(&((amx_scratch *)path_scratch)->saved_tile_config);
}

/* Packing */

static bool is_outlying(slab_role role, float largest) {
    return largest >= HUGE_FOR_AMX || (role == AS_VALUES && 0 < largest && largest < TINY_FOR_AMX);
}

/* Packs up to a slab of rows, times a power of two, and returns a bit for each outlier. Most rows
 * are packed where they lie. The others pass through a buffer of floats. */
static uint32_t pack_slab(const panel *p, slab_role role, int parts, const matrix *rows,
                          size_t count, double factor, slab *to) {
    const attention_job *job = p->job;
    size_t dim = role == AS_VALUES ? job->source->value_dim : job->source->key_dim;
    bool is_readable = (rows->dtype == PS_F32 || (rows->dtype == PS_BF16 && dim % 2 == 0)) &&
                       rows->column_stride == dtype_size(rows->dtype) && factor == 1;
    if (is_readable && job->table->amx->pack(role, parts, rows, count, dim, to)) {
        trace(TRACE_PACKED_IN_ONE_PASS);
        return 0;
    }
    size_t pitch = role == AS_VALUES ? job->value_pitch : job->key_pitch;
    float *buffer = role == AS_VALUES ? p->buffers.packed_values : p->buffers.packed_keys;
    matrix floats = {(char *)buffer, PS_F32, (ptrdiff_t)(pitch * sizeof(float)), sizeof(float),
                     NULL};
    job->table->f32->read(rows, count, dim, buffer, pitch);
    if (factor != 1)
        scale_queries(job, buffer, count * pitch, factor);
    if (!is_readable && job->table->amx->pack(role, parts, &floats, count, dim, to))
        return 0;
    uint32_t outliers = 0;
    for (size_t row = 0; row < count; row++) {
        if (is_outlying(role, job->table->attention->largest(buffer + row * pitch, 1, dim, 0))) {
            memset(buffer + row * pitch, 0, dim * sizeof(float));
            outliers |= 1u << row;
        }
    }
    if (outliers)
        job->table->amx->pack(role, parts, &floats, count, dim, to);
    return outliers;
}

static size_t page_bytes(const attention_job *job, const sequence_plan *plan) {
    part_counts parts = count_parts(job, plan);
    size_t slabs = slabs_along(job->source->key_dim, parts.keys) +
                   slabs_along(job->source->value_dim, parts.values);
    return sizeof(page_header) + TILE_SLABS * slabs * sizeof(slab);
}

static void pack_page(const panel *p, size_t page, char *memory) {
    part_counts parts = count_parts(p->job, p->plan);
    size_t of_keys = slabs_along(p->job->source->key_dim, parts.keys);
    size_t of_values = slabs_along(p->job->source->value_dim, parts.values);
    page_header *header = memset(memory, 0, sizeof *header);
    slab *keys = (slab *)(header + 1), *values = keys + TILE_SLABS * of_keys;
    size_t first = page * PAGE_TOKENS,
           end = min_size(first + PAGE_TOKENS, p->plan->window_keys.end);
    for (size_t i = 0; first < end; i++, first += SLAB) {
        ptrdiff_t offsets[SLAB];
        size_t count = min_size(end - first, SLAB);
        matrix rows = find_tokens(&p->k, first, count, offsets);
        header->outliers[KEYS][i] =
            pack_slab(p, AS_KEYS, parts.keys, &rows, count, 1, keys + i * of_keys);
        rows = find_tokens(&p->v, first, count, offsets);
        header->outliers[VALUES][i] =
            pack_slab(p, AS_VALUES, parts.values, &rows, count, 1, values + i * of_values);
    }
}

/* What the kernel may ask for */

static void load_bias_of_step(const amx_block *b, const amx_step *step) {
    load_bias(b->panel, b->first_row, step->origin, max_size(step->rule_first, step->first),
              min_size(step->rule_end, step->first + step->slabs * SLAB));
}

static const float *read_floats(const amx_block *b, slab_role role, size_t key) {
    const panel *p = b->panel;
    if (role == AS_QUERIES) {
        matrix q = submatrix(&p->q, b->first_row, 0);
        p->job->table->f32->read(&q, b->rows, b->key_dim, p->queries, b->query_pitch);
        scale_queries(p->job, p->queries, b->rows * b->query_pitch, p->job->options->scale);
        return p->queries;
    }
    float *to = role == AS_KEYS ? p->buffers.packed_keys : p->buffers.packed_values;
    read_tokens(p, role == AS_KEYS ? &p->k : &p->v, key, 1,
                role == AS_KEYS ? b->key_dim : b->value_dim, to, 0);
    return to;
}

/* Attending */

/* The kernel applies a usual scale to the products. Of any other, the queries take the sign and the
 * exponent, which adds no part. */
static double scale_of_products(double scale) {
    int exponent;
    return 0x1p-20 <= scale && scale <= 0x1p20 ? scale
           : scale != 0                        ? 2 * fabs(frexp(scale, &exponent))
                                               : 1;
}

static void load_queries(panel *p) {
    amx_scratch *s = p->path_scratch;
    const attention_job *job = p->job;
    double scale = scale_of_products(job->options->scale);
    amx_block block = {.key_dim = job->source->key_dim,
                       .value_dim = job->source->value_dim,
                       .query_pitch = job->key_pitch,
                       .accumulator_pitch = job->value_pitch,
                       .parts = count_parts(job, p->plan),
                       .scale = (float)scale,
                       .products = p->buffers.scores,
                       .weights = s->weights,
                       .scores = s->scores,
                       .square = s->square,
                       .panel = p,
                       .load_bias = load_bias_of_step,
                       .read_floats = read_floats};
    for (size_t i = 0, row = 0; row < p->rows; i++, row += SLAB) {
        matrix q = submatrix(&p->q, row, 0);
        slab *queries = s->queries + i * slabs_along(block.key_dim, block.parts.queries);
        block.first_row = row;
        block.rows = rows_of_block(p, row);
        block.queries = queries;
        block.outlying_queries = pack_slab(p, AS_QUERIES, block.parts.queries, &q, block.rows,
                                           job->options->scale / scale, queries);
        block.softmax = s->softmaxes[i];
        block.softmax->has_sums = false;
        s->blocks[i] = block;
    }
}

/* The state's buffers change places from segment to segment. */
static const amx_block *block_of(const panel *p, size_t index) {
    amx_block *block = &((amx_scratch *)p->path_scratch)->blocks[index];
    block->accumulator = p->state.accumulator + block->first_row * block->accumulator_pitch;
    return block;
}

static void run_pass(const panel *p) {
    amx_scratch *s = p->path_scratch;
    for (size_t i = 0; i * SLAB < p->rows; i++) {
        if (s->step_counts[i])
            p->job->table->amx->attend(block_of(p, i), s->steps[i], s->step_counts[i]);
        s->step_counts[i] = 0;
    }
    s->tiles = s->rule_count = 0;
}

/* The outliers among the keys that a step's block sees. */
static uint64_t outliers_of_step(const uint32_t bits[TILE_SLABS], const amx_step *step) {
    size_t index = step->first / SLAB;
    uint64_t all = bits[index] | (step->slabs > 1 ? (uint64_t)bits[index + 1] << SLAB : 0);
    if (!all)
        return 0;
    size_t before = max_size(step->rule_first, step->first) - step->first;
    size_t after = STEP_KEYS - min_size(step->rule_end - step->first, STEP_KEYS);
    return all & UINT64_MAX << before & UINT64_MAX >> after;
}

/* Steps start at fixed keys, so that a row has the same bits in any block. Lists those with keys
 * [first, end) of a tile, and says whether any needs the rule. */
static bool list_steps(amx_scratch *s, size_t index, const page_header *page, size_t origin,
                       size_t first, size_t end, const score_rule *rule) {
    const amx_block *b = &s->blocks[index];
    size_t of_keys = slabs_along(b->key_dim, b->parts.keys),
           of_values = slabs_along(b->value_dim, b->parts.values);
    const slab *keys = (const slab *)(page + 1), *values = keys + TILE_SLABS * of_keys;
    bool needs_rule = false;
    for (size_t key = first / SLAB * SLAB, stop; key < end; key = stop) {
        stop = min_size(round_up(key + 1, STEP_KEYS), round_up(end, SLAB));
        bool is_common = rule->common_first <= key && stop <= rule->common_end;
        amx_step *step = &s->steps[index][s->step_counts[index]++];
        *step = (amx_step){.keys = keys + key / SLAB * of_keys,
                           .values = values + key / SLAB * of_values,
                           .origin = origin,
                           .first = key,
                           .slabs = (stop - key) / SLAB,
                           .rule = is_common ? NULL : rule,
                           .rule_first = first,
                           .rule_end = end};
        step->outlying_keys = outliers_of_step(page->outliers[KEYS], step);
        step->outlying_values = outliers_of_step(page->outliers[VALUES], step);
        needs_rule |= !is_common;
    }
    return needs_rule;
}

static void attend_tile(panel *p, size_t count, size_t origin, size_t first, size_t end) {
    (void)count;
    amx_scratch *s = p->path_scratch;
    const page_header *page = (const page_header *)packed_page(p, origin / PAGE_TOKENS);
    for (size_t i = 0; i * SLAB < p->rows; i++) {
        size_t first_seen = first - origin, end_seen = end - origin;
        score_rule *rule = &s->rules[s->rule_count];
        if (make_rule(p, i * SLAB, origin, &first_seen, &end_seen, rule))
            s->rule_count += list_steps(s, i, page, origin, first_seen, end_seen, rule);
    }
    if (++s->tiles == MOST_PASS_TILES || s->tiles * p->plan->page_bytes >= AMX_PASS_BYTES ||
        !page_stays(p, origin / PAGE_TOKENS))
        run_pass(p);
}

static void close_segment(panel *p) {
    run_pass(p);
    for (size_t i = 0; i * SLAB < p->rows; i++)
        p->job->table->amx->total(block_of(p, i), p->state.max + i * SLAB, p->state.sum + i * SLAB);
}

static const page_packer packer = {.page_bytes = page_bytes, .chain_pages = 1, .pack = pack_page};

const attention_path amx_path = {.name = TRACE_AMX_PATH,
                                 .supports = supports,
                                 .is_allowed = is_allowed,
                                 .nanoseconds = estimate,
                                 .block_rows = block_rows,
                                 .most_panel_rows = AMX_PANEL_ROWS,
                                 .tile_keys = AMX_TILE_KEYS,
                                 .key_step = SLAB,
                                 .least_segment_keys = LEAST_AMX_SEGMENT_TILES * AMX_TILE_KEYS,
                                 .most_segment_keys = SEGMENT_TILES * AMX_TILE_KEYS,
                                 .defers_tiles = true,
                                 .packer = &packer,
                                 .allocate_scratch = allocate_scratch,
                                 .enter = enter,
                                 .leave = leave,
                                 .load_queries = load_queries,
                                 .attend_tile = attend_tile,
                                 .close_segment = close_segment,
                                 .bound_keys = bound_float_keys,
                                 .rows_for_bound = ROWS_FOR_BOUND};
