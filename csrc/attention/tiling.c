#include "attention/tiling.h"

#include "attention/mask.h"
#include "attention/visibility.h"

/* The team's memory */

online_softmax allocate_state(const attention_job *job, size_t rows, arena *a) {
    online_softmax state;
    state.max = arena_take(a, rows, sizeof(float));
    state.sum = arena_take(a, rows, sizeof(float));
    state.accumulator = arena_take(a, job->value_pitch, rows * sizeof(float));
    return state;
}

static size_t state_bytes(const attention_job *job, const sequence_plan *plan) {
    arena measured = {0};
    allocate_state(job, plan->panel_rows, &measured);
    return measured.used;
}

static head_memory allocate_head(const attention_job *job, const sequence_plan *plan, arena *a) {
    head_memory m;
    m.pages = allocate_store(plan, plan->shared_pages, a);
    m.tile_bounds = arena_take(a, plan->bounded_tiles, sizeof *m.tile_bounds);
    m.states = arena_take(a, plan->round_panels * plan->saved_states, state_bytes(job, plan));
    return m;
}

range keys_of_segments(const sequence_plan *plan, range segments) {
    return (range){max_size(segments.first * plan->segment_keys, plan->window_keys.first),
                   min_size(segments.end * plan->segment_keys, plan->window_keys.end)};
}

head_memory memory_of_head(const attention_job *job, const sequence_plan *plan, size_t kv_head) {
    if (!plan->head_bytes)
        return (head_memory){0};
    arena a = {plan->shared_memory, (kv_head - plan->part.heads.first) * plan->head_bytes};
    head_memory m = allocate_head(job, plan, &a);
    if (plan->shared_pages)
        m.pages.held = pages_of(plan, keys_of_segments(plan, plan->part.segments));
    return m;
}

online_softmax saved_state(const panel *p, size_t index) {
    const sequence_plan *plan = p->plan;
    index += (p->first_row / plan->panel_rows - plan->part.panels.first) * plan->saved_states;
    arena a = {memory_of_head(p->job, plan, p->kv_head).states, index * state_bytes(p->job, plan)};
    return allocate_state(p->job, plan->panel_rows, &a);
}

/* Rounds */

/* Rows that see no key still have one segment, in which their output is written. */
static range segments_of(const sequence_plan *plan, range keys) {
    size_t first = keys.first / plan->segment_keys;
    return (range){first,
                   (keys.first < keys.end ? (keys.end - 1) / plan->segment_keys : first) + 1};
}

static range range_from(size_t first, size_t most, size_t end) {
    return (range){first, min_size(first + most, end)};
}

static void begin_segments(sequence_plan *plan, size_t first) {
    round_part *part = &plan->part;
    part->segments = range_from(first, plan->round_segments, part->visible_segments.end);
    plan->tasks = ceil_div(length_of(part->heads), plan->heads_together) *
                  (plan->whole_heads ? 1 : length_of(part->panels)) *
                  (plan->splits ? length_of(part->segments) : 1);
}

static void begin_panels(const attention_job *job, sequence_plan *plan, size_t first) {
    round_part *part = &plan->part;
    part->panels = range_from(first, plan->round_panels, plan->panels);
    range keys = plan->window_keys;
    if (plan->round_panels < plan->panels) {
        size_t end_row = min_size(part->panels.end * plan->panel_rows, plan->rows);
        keys = window_keys_of_queries(job, plan, first * plan->panel_rows / job->group,
                                      ceil_div(end_row, job->group));
    }
    part->visible_segments = segments_of(plan, keys);
    begin_segments(plan, part->visible_segments.first);
}

static void begin_heads(const attention_job *job, sequence_plan *plan, size_t first) {
    plan->part.heads = range_from(first, plan->round_heads, job->source->kv_heads);
    begin_panels(job, plan, 0);
}

bool needs_several_rounds(const attention_job *job, const sequence_plan *plan) {
    return plan->rows &&
           (plan->round_heads < job->source->kv_heads || plan->round_panels < plan->panels ||
            plan->round_segments < length_of(plan->part.visible_segments));
}

bool next_round(const attention_job *job, sequence_plan *plan) {
    const round_part *part = &plan->part;
    if (part->segments.end < part->visible_segments.end)
        begin_segments(plan, part->segments.end);
    else if (part->panels.end < plan->panels)
        begin_panels(job, plan, part->panels.end);
    else if (part->heads.end < job->source->kv_heads)
        begin_heads(job, plan, part->heads.end);
    else
        return false;
    return true;
}

/* How many items of this size fit, from one to all. */
static size_t fitting(size_t budget, size_t item_bytes, size_t all) {
    return size_product(item_bytes, all) <= budget ? all : max_size(budget / item_bytes, 1);
}

static size_t segments_of_pages_fitting(size_t budget, const sequence_plan *plan, size_t segments) {
    return fitting(budget, size_product(plan->page_bytes, plan->segment_keys / PAGE_TOKENS),
                   segments);
}

/* Packed pages may take the budget, and saved states half as much again. */
static void choose_rounds(const attention_job *job, sequence_plan *plan, size_t budget,
                          size_t segments) {
    size_t for_states = budget / 2 / plan->heads_together, state = state_bytes(job, plan);
    bool shares_pages = plan->path->packer && plan->panels > 1 && !plan->whole_heads;
    plan->round_segments =
        shares_pages ? segments_of_pages_fitting(budget, plan, segments) : segments;
    if (plan->splits)
        plan->round_segments = fitting(for_states, state * plan->panels, plan->round_segments);
    plan->saved_states = plan->splits ? plan->round_segments : plan->round_segments < segments;
    plan->round_panels = fitting(for_states, state * plan->saved_states, plan->panels);
    plan->shared_pages = shares_pages
                             ? min_size(length_of(pages_of(plan, plan->window_keys)),
                                        plan->round_segments * plan->segment_keys / PAGE_TOKENS)
                             : 0;
    if (shares_pages) {
        plan->pages_of_a_worker = plan->kept_keys ? plan->pages_of_a_worker : 0;
        trace(TRACE_SHARED_PACKING);
    }
    ps_dtype mask = job->options->mask.dtype;
    plan->bounded_tiles = mask && mask != PS_BOOL && plan->panels > 1
                              ? length_of(plan->window_keys) / plan->path->tile_keys + 2
                              : 0;
    arena measured = {0};
    allocate_head(job, plan, &measured);
    plan->head_bytes = measured.used;
    size_t together = plan->heads_together, groups = ceil_div(job->source->kv_heads, together);
    plan->round_heads = min_size(fitting(budget, together * plan->head_bytes, groups) * together,
                                 job->source->kv_heads);
}

/* Tasks */

/* Into equal panels of whole blocks. */
static void cut_panels(sequence_plan *plan, size_t panels) {
    plan->panel_rows = round_up(ceil_div(plan->rows, panels), plan->block_rows);
    plan->panels = ceil_div(plan->rows, plan->panel_rows);
}

static size_t most_panel_rows(const attention_job *job, const sequence_plan *plan) {
    size_t row_bytes = max_size(job->source->key_dim + job->source->value_dim, 1) * sizeof(float);
    size_t most = max_size(PANEL_BYTES / row_bytes, LEAST_PANEL_ROWS);
    return max_size(min_size(most, plan->path->most_panel_rows), plan->block_rows);
}

/* Whether the workers get the same number of heads, or so many that the odd one matters little. */
static bool heads_suffice(double heads_of_a_worker) {
    double odd = heads_of_a_worker - floor(heads_of_a_worker + 0.01);
    return heads_of_a_worker >= TASKS_PER_THREAD || (heads_of_a_worker > 1.9 && odd < 0.01);
}

/* Where memory is the limit and heads share its pages, a task takes several heads through each
 * tile, so that it reads in address order. */
static size_t heads_together(const attention_job *job, const sequence_plan *plan, size_t workers,
                             size_t splits) {
    size_t kv_heads = job->source->kv_heads;
    if (!job->source->interleaved || plan->path != &decode_path || can_read_by_columns(job, plan))
        return 1;
    size_t most = (size_t)clamp((int64_t)(BYTES_TOGETHER / max_size(job->source->head_bytes, 1)), 1,
                                MAX_HEADS_TOGETHER);
    size_t groups = ceil_div(workers, job->batch.count * splits);
    return ceil_div(kv_heads, max_size(groups, ceil_div(kv_heads, most)));
}

/* A head that has too few panels for the workers is split over its keys, and if that is not enough,
 * its panels shrink. `workers_of_a_head` is how many it should keep busy. */
static void add_tasks(const attention_job *job, sequence_plan *plan, double workers_of_a_head,
                      size_t segments) {
    /* Heads that go through their tiles together are few tasks, however many they are. */
    bool wants_more = job->source->interleaved && plan->path == &decode_path;
    wants_more |= (double)plan->panels < TASKS_PER_THREAD * workers_of_a_head - 0.01;
    plan->splits = wants_more && segments > 1 && plan->rows <= MOST_SPLIT_ROWS;
    if (plan->splits)
        trace(TRACE_SPLIT_KEYS);
    double tasks = LEAST_TASKS_PER_THREAD * workers_of_a_head - 0.01;
    size_t panels = (size_t)(tasks / (double)(plan->splits ? segments : 1)) + 1;
    if (panels > plan->panels && plan->panel_rows > plan->block_rows) {
        plan->panel_rows = max_size(plan->rows / panels / plan->block_rows, 1) * plan->block_rows;
        plan->panels = ceil_div(plan->rows, plan->panel_rows);
        trace(TRACE_SMALLER_PANELS);
    }
}

void choose_tiling(const attention_job *job, sequence_plan *plan, size_t workers, double share) {
    if (!plan->rows)
        return;
    const page_packer *packer = plan->path->packer;
    size_t budget = round_budget(workers),
           segments = length_of(segments_of(plan, plan->window_keys));
    size_t segments_at_once = segments;
    double of_a_head = share / (double)job->source->kv_heads;
    cut_panels(plan, ceil_div(plan->rows, most_panel_rows(job, plan)));
    plan->splits = plan->whole_heads = false;
    if (packer) {
        size_t pages = pages_of_head(plan);
        plan->page_bytes = packer->page_bytes(job, plan);
        size_t bytes = size_product(pages, plan->page_bytes);
        plan->whole_heads = plan->panels > 1 && bytes <= budget / workers &&
                            (workers == 1 || heads_suffice(1 / (of_a_head * (double)workers)));
        plan->pages_of_a_worker = plan->whole_heads ? pages : min_size(pages, packer->chain_pages);
        if (plan->panels > 1) { /* Large heads have a round to themselves. */
            of_a_head = fmax(of_a_head, fmin((double)bytes / (double)budget, 1));
            segments_at_once = segments_of_pages_fitting(budget, plan, segments);
        }
    }
    if (workers > 1 && !plan->whole_heads)
        add_tasks(job, plan, of_a_head * (double)workers, segments_at_once);
    plan->heads_together = heads_together(job, plan, workers, plan->splits ? segments : 1);
    if (plan->heads_together > 1)
        trace(TRACE_HEADS_TOGETHER);
    choose_rounds(job, plan, budget, segments);
    begin_heads(job, plan, 0);
}
