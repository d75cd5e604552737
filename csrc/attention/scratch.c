#include "attention/scratch.h"

#include "attention/forks.h"
#include "attention/mask.h"
#include "attention/tiling.h"

/* Where a path is among those with scratch, or their number if it is not. */
static size_t place_of_path(const scratch_size *size, const attention_path *path) {
    size_t place = 0;
    while (place < size->paths && size->largest[place].path != path)
        place++;
    return place;
}

void need_no_scratch(scratch_size *size) {
    size->first_panel = size->other_panels = (panel_size){0};
    size->panels = size->page_bytes = size->paths = 0;
}

static void widen_panel(panel_size *size, const attention_job *job, const sequence_plan *plan) {
    size->panel_rows = max_size(size->panel_rows, plan->panel_rows);
    size->block_rows = max_size(size->block_rows, plan->block_rows);
    size->blocks = max_size(size->blocks, plan->panel_rows / plan->block_rows);
    if (can_read_by_columns(job, plan))
        size->mask_columns = max_size(size->mask_columns, plan->keys + 1);
}

static void widen_path(scratch_size *size, const sequence_plan *plan) {
    size_t place = place_of_path(size, plan->path);
    sequence_plan *largest = &size->largest[place];
    if (place == size->paths)
        size->largest[size->paths++] = *plan;
    largest->panel_rows = max_size(largest->panel_rows, plan->panel_rows);
    largest->block_rows = max_size(largest->block_rows, plan->block_rows);
    if (traits_of(plan->precision)->parts > traits_of(largest->precision)->parts)
        largest->precision = plan->precision;
}

void need_scratch_for(scratch_size *size, const attention_job *job, const sequence_plan *plan) {
    size_t panels = plan->next_fork ? FAMILY_PANELS : plan->heads_together;
    sequence_plan stack;
    if (plan->next_fork) {
        stack = plan_for_stack(plan);
        plan = &stack;
    }
    size->panels = max_size(size->panels, panels);
    widen_panel(&size->first_panel, job, plan);
    if (panels > 1)
        widen_panel(&size->other_panels, job, plan);
    if (plan->path->allocate_scratch)
        widen_path(size, plan);
    arena measured = {0};
    allocate_store(plan, plan->pages_of_a_worker, &measured);
    size->page_bytes = max_size(size->page_bytes, measured.used);
}

static tile_buffers allocate_buffers(const panel_size *size, const attention_job *job, arena *a) {
    size_t column = max_size(PAGE_TOKENS, KEY_TILE + TILE_OVERSHOOT) * sizeof(float);
    size_t weights = job->weights_only ? padded_pitch(job->source->most_keys) : 0;
    tile_buffers b;
    b.scores = arena_take(a, size->block_rows, column);
    b.bias = arena_take(a, size->block_rows, column);
    b.packed_keys = arena_take(a, job->key_pitch, column);
    b.packed_values = arena_take(a, job->value_pitch, column);
    b.weights = arena_take(a, weights, size->panel_rows * sizeof(float));
    b.key_offsets = arena_take(a, KEY_TILE, sizeof(ptrdiff_t));
    b.value_offsets = arena_take(a, KEY_TILE, sizeof(ptrdiff_t));
    return b;
}

static void allocate_panel(const panel_size *size, const attention_job *job, panel *p, arena *a) {
    size_t rows = size->panel_rows;
    p->row = arena_take(a, rows, sizeof *p->row);
    p->visible_to_blocks = arena_take(a, size->blocks, sizeof *p->visible_to_blocks);
    p->column_changes = arena_take(a, size->mask_columns, sizeof *p->column_changes);
    p->q_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    p->out_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    p->lse_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    p->mask_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    p->key_offsets = arena_take(a, TILE_OFFSETS, sizeof(ptrdiff_t));
    p->value_offsets = arena_take(a, TILE_OFFSETS, sizeof(ptrdiff_t));
    p->queries = arena_take(a, job->key_pitch, rows * sizeof(float));
    p->tile_accumulator = arena_take(a, job->value_pitch, size->block_rows * sizeof(float));
    p->state = allocate_state(job, rows, a);
    p->earlier = allocate_state(job, rows, a);
    p->buffers = allocate_buffers(size, job, a);
}

void allocate_worker_scratch(const scratch_size *size, const attention_job *job, arena *a) {
    worker_scratch measured, *w = arena_take(a, 1, sizeof *w);
    w = w ? w : &measured;
    w->panels = arena_take(a, size->panels, sizeof(panel));
    head_tile *heads = arena_take(a, size->panels, sizeof *heads);
    for (size_t i = 0; i < size->paths; i++)
        w->of_path[i] = size->largest[i].path->allocate_scratch(job, &size->largest[i], a);
    for (size_t i = 0; i < size->panels; i++) {
        panel measured_panel, *p = w->panels ? &w->panels[i] : &measured_panel;
        allocate_panel(i ? &size->other_panels : &size->first_panel, job, p, a);
        p->head = heads ? &heads[i] : NULL;
        p->worker_pages = &w->pages;
    }
}

void use_path(const scratch_size *size, worker_scratch *w, const attention_path *path) {
    for (size_t i = 0; path->allocate_scratch && i < size->panels; i++)
        w->panels[i].path_scratch = w->of_path[place_of_path(size, path)];
}
