#include "attention/walk.h"

#include "attention/finish.h"
#include "attention/tiling.h"
#include "attention/visibility.h"

/* The panel's rows in an array of shape (..., H, L) and `tail` more axes. */
static matrix rows_in(const panel *p, const ps_array *a, int tail, ptrdiff_t *offsets) {
    if (!a->dtype)
        return (matrix){0};
    size_t group = p->job->group;
    ptrdiff_t head_stride = axis_stride(a, -2 - tail), query_stride = axis_stride(a, -1 - tail);
    char *start = first_row_in(p->job, p->plan, p->kv_head, a, tail);
    if (group == 1 || p->plan->queries == 1) {
        matrix all = {start, a->dtype, group == 1 ? query_stride : head_stride, axis_stride(a, -1),
                      NULL};
        return submatrix(&all, p->first_row, 0);
    }
    size_t query = p->first_row / group, member = p->first_row % group;
    for (size_t row = 0; row < p->rows; row++) {
        offsets[row] = (ptrdiff_t)member * head_stride + (ptrdiff_t)query * query_stride;
        if (++member == group) {
            member = 0;
            query++;
        }
    }
    return (matrix){start, a->dtype, 0, axis_stride(a, -1), offsets};
}

void panel_open_head(panel *p, const attention_job *job, const sequence_plan *plan,
                     size_t kv_head) {
    head_memory shared = memory_of_head(job, plan, kv_head);
    p->job = job;
    p->plan = plan;
    p->kv_head = kv_head;
    p->shared_pages = shared.pages;
    p->tile_bounds = shared.tile_bounds;
    job->source->find(job, plan, kv_head, &p->k, &p->v);
}

void panel_open(panel *p, const attention_job *job, const sequence_plan *plan, size_t kv_head,
                size_t index) {
    panel_open_head(p, job, plan, kv_head);
    p->first_row = index * plan->panel_rows;
    p->rows = min_size(plan->panel_rows, plan->rows - p->first_row);
    p->q = rows_in(p, &job->q, 1, p->q_offsets);
    p->out = rows_in(p, &job->out, 1, p->out_offsets);
    p->lse = rows_in(p, &job->lse, 0, p->lse_offsets);
    p->mask = rows_in(p, &job->options->mask, 1, p->mask_offsets);
    start_viewing(p, WINDOW);
    if (job->options->alibi_slopes.dtype)
        find_alibi(p);
}

static void clear_state(panel *p) {
    size_t rows = round_up(p->rows, p->plan->block_rows);
    for (size_t row = 0; row < rows; row++) {
        p->state.max[row] = -INFINITY;
        p->state.sum[row] = 0;
    }
    memset(p->state.accumulator, 0, rows * p->job->value_pitch * sizeof(float));
}

static visible_keys seen_of(const panel *p, size_t first, size_t end) {
    return (visible_keys){max_size(first, p->visible.first), min_size(end, p->visible.end), false};
}

/* Neighbours that see the same keys take them together. */
static void attend_tile(panel *panels, size_t count, size_t origin, size_t first, size_t end) {
    for (size_t i = 0, alike; i < count; i += alike) {
        visible_keys seen = seen_of(&panels[i], first, end);
        for (alike = 1; i + alike < count; alike++) {
            visible_keys next = seen_of(&panels[i + alike], first, end);
            if (next.first != seen.first || next.end != seen.end)
                break;
        }
        if (seen.first < seen.end)
            panels->plan->path->attend_tile(&panels[i], alike, origin, seen.first, seen.end);
    }
}

static void attend_tiles(panel *panels, size_t count, size_t first, size_t end) {
    const attention_path *path = panels->plan->path;
    while (first < end) {
        size_t origin = first / path->tile_keys * path->tile_keys, resume = SIZE_MAX;
        size_t tile_end = min_size(origin + path->tile_keys, end);
        for (panel *p = panels; p < panels + count; p++) {
            view_tile(p, first, tile_end);
            resume = min_size(resume, p->resume);
        }
        attend_tile(panels, count, origin, first, tile_end);
        if (resume >= tile_end + path->tile_keys)
            trace(TRACE_SKIPPED_TILES);
        first = resume;
    }
}

static void swap_states(panel *p) {
    online_softmax state = p->state;
    p->state = p->earlier;
    p->earlier = state;
}

#define NO_SEGMENT SIZE_MAX

static void start_segment(panel *p) {
    if (!p->plan->path->defers_tiles)
        clear_state(p);
    p->segment = NO_SEGMENT;
}

void take_earlier_state(panel *p) {
    if (p->has_earlier)
        swap_states(p);
    else
        clear_state(p);
}

void panel_start(panel *p) {
    p->plan->path->load_queries(p);
    start_segment(p);
    p->has_earlier = false;
}

static void close_segment(panel *p) {
    if (p->segment == NO_SEGMENT)
        return;
    if (p->plan->path->close_segment)
        p->plan->path->close_segment(p);
    if (p->has_earlier)
        merge_state(p, &p->earlier, &p->state);
    else
        swap_states(p);
    start_segment(p);
    p->has_earlier = true;
}

void panels_advance(panel *panels, size_t count, size_t first, size_t end) {
    size_t segment_keys = panels->plan->segment_keys;
    end = min_size(end, panels->window_keys.end);
    for (size_t stop, key = max_size(first, panels->window_keys.first); key < end; key = stop) {
        stop = key + min_size(segment_keys - key % segment_keys, end - key);
        for (panel *p = panels; p < panels + count; p++) {
            if (p->segment != key / segment_keys)
                close_segment(p);
            p->segment = key / segment_keys;
        }
        attend_tiles(panels, count, key, stop);
    }
}

void panel_finish(panel *p) {
    if (p->plan->path->close_segment)
        p->plan->path->close_segment(p);
    if (!p->has_earlier)
        return;
    merge_state(p, &p->earlier, &p->state);
    swap_states(p);
}

/* They are a segment of their own, so that a row's bits don't depend on which others see them. */
void attend_kept_keys(panel *p) {
    if (!p->plan->kept_keys)
        return;
    start_viewing(p, KEPT_KEYS);
    panels_advance(p, 1, 0, p->plan->kept_keys);
    close_segment(p);
    start_viewing(p, WINDOW);
}
