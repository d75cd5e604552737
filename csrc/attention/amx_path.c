/* The path for many rows of float keys and values on AMX. A worker packs each tile of a KV head
 * when it is first needed, and keeps it for the head's other panels. */
#include "attention/cuts.h"
#include "attention/float_tiles.h"
#include "attention/panel.h"
#include "attention/visibility.h"

static_assert((int)AMX_TILE_KEYS == (int)PAGE_TOKENS, "a tile of a cache is one of its pages");
enum { TILE_SLABS = AMX_TILE_KEYS / SLAB, PANEL_BLOCKS = AMX_PANEL_ROWS / SLAB };

typedef struct {
    size_t origin; /* of the keys that it holds, or SIZE_MAX */
    slab *keys, *values;
    uint32_t outlying_keys[TILE_SLABS], outlying_values[TILE_SLABS];
} packed_tile;

/* A worker's scratch. */
typedef struct {
    amx_configuration hosts;
    /* The head whose tiles it holds. */
    const sequence_plan *plan;
    size_t kv_head;
    key_span reach;
    packed_tile *tiles;
    slab *packed;
    /* The panel at hand. */
    part_counts parts;
    float scale;
    slab *queries, *weights;
    uint32_t outlying_queries[PANEL_BLOCKS];
    amx_softmax *softmaxes[PANEL_BLOCKS];
} amx_scratch;

/* Planning */

/* The OS is asked last, so that a process without such work never asks. */
static bool packing_pays(const attention_job *job, const sequence_plan *plan) {
    size_t least = AMX_ROWS_PER_PART * (size_t)(traits_of(plan->precision)->parts + 1);
    return job->table->amx && plan->rows >= least && keys_in_window(job, plan) >= least &&
           job->table->amx->is_allowed();
}

static void cut(const attention_job *job, sequence_plan *plan) {
    size_t panels = ceil_div(plan->rows, AMX_PANEL_ROWS);
    plan->block_rows = SLAB;
    plan->panel_rows = round_up(ceil_div(plan->rows, panels), SLAB);
    plan->split_keys = split_keys(plan);
    /* A lone panel meets each tile once, and needs to keep none. */
    plan->own_pages =
        panels == 1 ? 1 : pages_in_reach(job, plan) + ceil_div(plan->kept_keys, AMX_TILE_KEYS);
    plan->panel_tasks =
        shares_for_threads(job->source->kv_heads * job->batch.count, TASKS_PER_THREAD);
}

static void *lay_out(const attention_job *job, const sequence_plan *largest, arena *a) {
    amx_scratch *s = arena_take(a, 1, sizeof *s), own = {0};
    int parts = traits_of(largest->precision)->parts;
    size_t of_keys = slabs_along(job->source->key_dim, parts),
           of_values = slabs_along(job->source->value_dim, parts);
    own.tiles = arena_take(a, largest->own_pages, sizeof(packed_tile));
    own.packed =
        arena_take(a, largest->own_pages, TILE_SLABS * (of_keys + of_values) * sizeof(slab));
    own.queries = arena_take(a, largest->panel_rows / SLAB, of_keys * sizeof(slab));
    own.weights = arena_take(a, TILE_SLABS * (size_t)parts, sizeof(slab));
    for (size_t block = 0; block < PANEL_BLOCKS; block++)
        own.softmaxes[block] = arena_take(a, 1, sizeof(amx_softmax));
    if (s)
        *s = own;
    return s;
}

static void enter(const attention_job *job, void *own) {
    job->table->amx->enter(&((amx_scratch *)own)->hosts);
}
static void leave(const attention_job *job, void *own) {
    job->table->amx->leave(&((amx_scratch *)own)->hosts);
}

/* Packing */

static int parts_of(ps_dtype dtype, int most) {
    int exact = dtype == PS_BF16 ? 1 : dtype == PS_F16 ? 2 : MOST_PARTS;
    return exact < most ? exact : most;
}

static void start_head(amx_scratch *s, const panel *p) {
    int parts = traits_of(p->plan->precision)->parts;
    s->plan = p->plan;
    s->kv_head = p->kv_head;
    s->reach = reach_of_sequence(p->job, p->plan);
    s->parts = (part_counts){parts_of(p->q.dtype, parts), parts_of(p->k.rows.dtype, parts),
                             parts_of(p->v.rows.dtype, parts), parts};
    slab *next = s->packed;
    for (packed_tile *tile = s->tiles; tile < s->tiles + p->plan->own_pages; tile++) {
        tile->origin = SIZE_MAX;
        tile->keys = next;
        tile->values = next += TILE_SLABS * slabs_along(p->job->source->key_dim, s->parts.keys);
        next += TILE_SLABS * slabs_along(p->job->source->value_dim, s->parts.values);
    }
}

/* The kept keys' tiles come first, and then the window's. */
static packed_tile *place_for(const panel *p, size_t origin) {
    const amx_scratch *s = p->own;
    size_t index = origin / AMX_TILE_KEYS, kept = ceil_div(p->plan->kept_keys, AMX_TILE_KEYS);
    size_t skipped = max_size(s->reach.first / AMX_TILE_KEYS, kept) - kept;
    return &s->tiles[p->plan->own_pages == 1 ? 0 : index < kept ? index : index - skipped];
}

static const packed_tile *packed_at(const panel *p, size_t origin) {
    const amx_scratch *s = p->own;
    const attention_job *job = p->job;
    packed_tile *tile = place_for(p, origin);
    size_t key_dim = job->source->key_dim, value_dim = job->source->value_dim;
    float *keys = p->buffers.packed_keys, *values = p->buffers.packed_values;
    size_t end = tile->origin == origin ? origin : min_size(origin + AMX_TILE_KEYS, s->reach.end);
    for (size_t i = 0, first = origin; first < end; i++, first += SLAB) {
        size_t count = min_size(end - first, SLAB);
        read_tokens(p, &p->k, first, count, key_dim, keys, job->key_pitch);
        tile->outlying_keys[i] =
            job->table->amx->pack(AS_KEYS, s->parts.keys, keys, count, key_dim, job->key_pitch,
                                  tile->keys + i * slabs_along(key_dim, s->parts.keys));
        read_tokens(p, &p->v, first, count, value_dim, values, job->value_pitch);
        tile->outlying_values[i] = job->table->amx->pack(
            AS_VALUES, s->parts.values, values, count, value_dim, job->value_pitch,
            tile->values + i * slabs_along(value_dim, s->parts.values));
    }
    tile->origin = origin;
    return tile;
}

/* Attending */

static amx_block amx_block_at(const panel *p, size_t row) {
    const amx_scratch *s = p->own;
    const kv_source *source = p->job->source;
    return (amx_block){.rows = rows_of_block(p, row),
                       .key_dim = source->key_dim,
                       .value_dim = source->value_dim,
                       .accumulator_pitch = p->job->value_pitch,
                       .parts = s->parts,
                       .scale = s->scale,
                       .queries =
                           s->queries + row / SLAB * slabs_along(source->key_dim, s->parts.queries),
                       .softmax = s->softmaxes[row / SLAB],
                       .accumulator = p->state.accumulator + row * p->job->value_pitch,
                       .scores = p->buffers.scores,
                       .ruled = p->buffers.bias,
                       .weights = s->weights};
}

static void start_softmax(amx_softmax *softmax) {
    for (size_t row = 0; row < SLAB; row++)
        softmax->shifts[row] = -INFINITY;
    memset(softmax->sums[softmax->current = 0], 0, sizeof softmax->sums[0]);
    softmax->expects_raise = true;
}

/* The queries take only the sign and the exponent of the softmax's scale, which adds no part. */
static void load_queries(panel *p) {
    amx_scratch *s = p->own;
    const attention_job *job = p->job;
    if (s->plan != p->plan || s->kv_head != p->kv_head)
        start_head(s, p);
    int exponent;
    double scale = job->options->scale, rest = scale != 0 ? 2 * fabs(frexp(scale, &exponent)) : 1;
    s->scale = (float)rest;
    size_t dim = job->source->key_dim, pitch = job->key_pitch;
    for (size_t row = 0; row < p->rows; row += SLAB) {
        amx_block block = amx_block_at(p, row);
        matrix q = submatrix(&p->q, row, 0);
        float *queries = p->queries + row * pitch;
        job->table->f32->read(&q, block.rows, dim, queries, pitch);
        scale_queries(job, queries, block.rows * pitch, scale / rest);
        s->outlying_queries[row / SLAB] = job->table->amx->pack(
            AS_QUERIES, s->parts.queries, queries, block.rows, dim, pitch, (slab *)block.queries);
        start_softmax(block.softmax);
    }
}

static bool any_outlier(const uint32_t bits[TILE_SLABS], const amx_tile *tile) {
    uint32_t any = 0;
    for (size_t i = tile->first / SLAB; i < tile->end / SLAB; i++)
        any |= bits[i];
    return any;
}

static bool is_marked(const uint32_t bits[TILE_SLABS], size_t slot) {
    return bits[slot / SLAB] >> slot % SLAB & 1;
}

/* Takes keys [first, end) of a tile. Its outliers are read again, as floats. */
static void attend_block(const panel *p, size_t row, size_t origin, size_t first, size_t end,
                         score_rule *rule) {
    const amx_kernels *kernels = p->job->table->amx;
    const packed_tile *packed = packed_at(p, origin);
    amx_block block = amx_block_at(p, row);
    amx_tile tile = {packed->keys, packed->values, first / SLAB * SLAB, round_up(end, SLAB), NULL};
    uint32_t outlying_rows = ((const amx_scratch *)p->own)->outlying_queries[row / SLAB];
    float *key = p->buffers.packed_keys, *value = p->buffers.packed_values;

    kernels->score(&block, &tile);
    for (size_t slot = outlying_rows || any_outlier(packed->outlying_keys, &tile) ? first : end;
         slot < end; slot++) {
        uint32_t rows = is_marked(packed->outlying_keys, slot) ? UINT32_MAX : outlying_rows;
        if (!rows)
            continue;
        read_tokens(p, &p->k, origin + slot, 1, block.key_dim, key, 0);
        kernels->score_outlier(&block, rows, p->queries + row * p->job->key_pitch,
                               p->job->key_pitch, slot, key);
    }
    if (rule->common_first != tile.first || rule->common_end != tile.end)
        kernels->apply_rule(&block, &tile, rule);
    for (size_t slot = any_outlier(packed->outlying_values, &tile) ? first : end; slot < end;
         slot++) {
        if (!is_marked(packed->outlying_values, slot))
            continue;
        read_tokens(p, &p->v, origin + slot, 1, block.value_dim, value, 0);
        kernels->add_outlier(&block, &tile, slot, value);
    }
    kernels->add_values(&block, &tile);
}

static void attend_tile(panel *p, size_t count, size_t origin, size_t first, size_t end) {
    (void)count;
    for (size_t row = 0; row < p->rows; row += SLAB) {
        size_t first_seen = first - origin, end_seen = end - origin;
        score_rule rule;
        if (make_rule(p, row, origin, &first_seen, &end_seen, &rule))
            attend_block(p, row, origin, first_seen, end_seen, &rule);
    }
}

static void close_fold(panel *p) {
    for (size_t row = 0; row < p->rows; row += SLAB) {
        amx_block block = amx_block_at(p, row);
        p->job->table->amx->total(&block, p->state.max + row, p->state.sum + row);
        start_softmax(block.softmax);
    }
}

const attention_path amx_path = {.tile_keys = AMX_TILE_KEYS,
                                 .fold_keys = FOLD_TILES * AMX_TILE_KEYS,
                                 .key_step = SLAB,
                                 .is_best = packing_pays,
                                 .cut = cut,
                                 .lay_out = lay_out,
                                 .enter = enter,
                                 .leave = leave,
                                 .load_queries = load_queries,
                                 .attend_tile = attend_tile,
                                 .close_fold = close_fold,
                                 .bound_keys = bound_float_keys,
                                 .rows_for_bound = ROWS_FOR_BOUND};
