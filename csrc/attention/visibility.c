#include "attention/visibility.h"

#include "attention/mask.h"

static const joint_visibility NO_ROWS = {SIZE_MAX, 0, 0, SIZE_MAX, false};

static joint_visibility join(joint_visibility a, joint_visibility b) {
    return (joint_visibility){min_size(a.first, b.first), max_size(a.end, b.end),
                              max_size(a.common_first, b.common_first),
                              min_size(a.common_end, b.common_end), a.masked || b.masked};
}

static joint_visibility joint_of(visible_keys s) {
    return s.first < s.end ? (joint_visibility){s.first, s.end, s.first, s.end, s.masked}
                           : (joint_visibility){SIZE_MAX, 0, SIZE_MAX, 0, false};
}

static visible_keys part_within(visible_keys s, range r) {
    return (visible_keys){max_size(s.first, r.first), min_size(s.end, r.end), s.masked};
}

static joint_visibility shown_part(joint_visibility j, visible_keys shown) {
    return (joint_visibility){max_size(j.first, shown.first), min_size(j.end, shown.end),
                              max_size(j.common_first, shown.first),
                              min_size(j.common_end, shown.end), j.masked || shown.masked};
}

/* What positions allow */

static key_window window_of(const attention_job *job, const sequence_plan *plan,
                            key_region region) {
    int64_t right = job->options->right, all = 2 * FAR;
    int64_t before = plan->left < 0 ? all : clamp(plan->left, 0, all);
    if (region == WINDOW)
        return (key_window){before, right < 0 ? all : clamp(right, 0, all), (int64_t)plan->keys};
    return region == KEPT_KEYS ? (key_window){all, -before - 1, (int64_t)plan->kept_keys}
                               : (key_window){all, all, (int64_t)plan->shared_keys};
}

static range window_keys_at(key_window w, int64_t position) {
    return (range){(size_t)clamp(position - w.before, 0, w.keys),
                   (size_t)clamp(position + w.after + 1, 0, w.keys)};
}

range window_keys_of_queries(const attention_job *job, const sequence_plan *plan, size_t first,
                             size_t end) {
    key_window w = window_of(job, plan, WINDOW);
    return (range){window_keys_at(w, plan->position + (int64_t)first).first,
                   window_keys_at(w, plan->position + (int64_t)end - 1).end};
}

static int64_t position_of(const panel *p, size_t row) {
    return p->plan->position + (int64_t)((p->first_row + row) / p->job->group);
}

range window_keys_of_row(const panel *p, size_t row) {
    return window_keys_at(p->window, position_of(p, row));
}

/* Both ends of the reach rise with the row, so the first and the last row tell all. */
static joint_visibility window_keys_of_rows(const panel *p, size_t first_row, size_t rows) {
    range top = window_keys_of_row(p, first_row),
          bottom = window_keys_of_row(p, first_row + rows - 1);
    return (joint_visibility){top.first, bottom.end, bottom.first, top.end, false};
}

void start_viewing(panel *p, key_region region) {
    const ps_array *mask = &p->job->options->mask;
    p->region = region;
    p->window = window_of(p->job, p->plan, region);
    p->visible_to_blocks[0] = p->visible = p->window_keys = window_keys_of_rows(p, 0, p->rows);
    for (size_t row = 0, block = 0; p->rows > p->plan->block_rows && row < p->rows;
         row += p->plan->block_rows)
        p->visible_to_blocks[block++] = window_keys_of_rows(p, row, rows_of_block(p, row));
    p->shown = (visible_keys){0, SIZE_MAX, false};
    p->offsets_regular = p->mask_varies = false;
    if (!p->mask.dtype)
        return;
    p->mask_varies = (axis_stride(mask, -2) && p->plan->queries > 1) ||
                     (axis_stride(mask, -3) && p->job->group > 1);
    for (size_t row = 0; row < (p->mask_varies ? p->rows : 1); row++) {
        p->row[row].window_keys = window_keys_of_row(p, row);
        p->row[row].cursor = (mask_cursor){0, 0};
    }
    prepare_mask(p);
}

static int64_t distance_to_nearest_key(panel *p, size_t row, int64_t position) {
    range window_keys = window_keys_at(p->window, position);
    int64_t closest = clamp(position, (int64_t)window_keys.first, (int64_t)window_keys.end - 1);
    int64_t nearest = closest;
    if (p->mask.dtype && window_keys.first < window_keys.end) {
        key_gap gap = gap_around(p, row, (size_t)closest);
        int64_t left = (int64_t)gap.first - 1, right = (int64_t)gap.end;
        bool has_left = gap.first > window_keys.first, has_right = gap.end < window_keys.end;
        nearest = has_left && (!has_right || closest - left < right - closest) ? left
                  : has_right                                                  ? right
                                                                               : closest;
    }
    return llabs(position - nearest);
}

void find_alibi(panel *p) {
    row_view slopes = batch_row(&p->job->batch, p->plan->sequence, &p->job->options->alibi_slopes);
    for (size_t row = 0; row < p->rows; row++) {
        query_row *r = &p->row[row];
        r->position = position_of(p, row);
        r->slope = real_at(&slopes, head_of_row(p, row));
        r->nearest = distance_to_nearest_key(p, row, r->position);
    }
}

/* What the mask allows */

/* Moves a row's cursor past the keys, from `key` on, that its mask hides. */
static void seek(panel *p, size_t row, size_t key) {
    row_view mask = mask_row(p, row);
    double value = 1;
    for (size_t end; key < mask.length && (value = mask_value(&mask, key)) <= LARGE_NEGATIVE;
         key = end) {
        if (value != -INFINITY && p->bound.stage == IMPOSSIBLE)
            break;
        end = end_of_repeats(p, &mask, value, key, mask.length);
        if (value != -INFINITY && !provably_weightless(p, value, key, end))
            break;
    }
    size_t clear_end = value == 0 ? end_of_repeats(p, &mask, 0, key, mask.length) : key;
    p->row[row].cursor = (mask_cursor){key, clear_end};
}

/* Tiles must come in order. */
static visible_keys mask_in_tile(panel *p, size_t row, size_t first, size_t end) {
    const mask_cursor *cursor = &p->row[row].cursor;
    if (cursor->clear_end <= first)
        seek(p, row, first);
    first = max_size(first, cursor->next);
    if (cursor->clear_end >= end)
        return (visible_keys){first, end, false};
    size_t clear_end = cursor->clear_end;
    seek(p, row, clear_end);
    return cursor->next >= end ? (visible_keys){first, clear_end, false}
                               : (visible_keys){first, end, true};
}

static void view_row_by_row(panel *p, size_t first, size_t end) {
    size_t row = 0, resume = SIZE_MAX, next = 0;
    const char *last_read = NULL;
    visible_keys seen = {0};
    p->visible = NO_ROWS;
    for (joint_visibility *block = p->visible_to_blocks; row < p->rows; block++) {
        joint_visibility joint = NO_ROWS;
        for (size_t block_end = row + rows_of_block(p, row); row < block_end; row++) {
            query_row *r = &p->row[row];
            if (joint.masked && joint.first == first && joint.end == end) {
                /* The block will apply the mask to the whole tile, whatever this row holds. */
                seen = (visible_keys){first, end, true};
                next = end;
                last_read = NULL;
            } else if (matrix_row(&p->mask, row) != last_read) {
                last_read = matrix_row(&p->mask, row);
                seen = mask_in_tile(p, row, first, end);
                next = r->cursor.next;
            }
            r->visible = part_within(seen, r->window_keys);
            joint = join(joint, joint_of(r->visible));
            resume = min_size(resume, next);
        }
        *block = joint;
        p->visible = join(p->visible, joint);
    }
    p->resume = max_size(resume, end);
}

void view_tile(panel *p, size_t first, size_t end) {
    p->resume = end;
    if (p->mask_varies) {
        view_row_by_row(p, first, end);
    } else if (p->mask.dtype) {
        p->shown = mask_in_tile(p, 0, first, end);
        p->visible = shown_part(p->window_keys, p->shown);
        p->resume = max_size(p->row->cursor.next, end);
    }
}

bool row_sees(const panel *p, size_t row, size_t key) {
    visible_keys visible =
        p->mask_varies ? p->row[row].visible : part_within(p->shown, window_keys_of_row(p, row));
    if (key < visible.first || key >= visible.end)
        return false;
    if (!visible.masked)
        return true;
    row_view mask = mask_row(p, row);
    return mask_value(&mask, key) != -INFINITY;
}

/* A block's rule */

static size_t within(size_t key, size_t origin, size_t first, size_t end) {
    return min_size(max_size(key, origin + first), origin + end) - origin;
}

static float between(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

/* Each query's span is one key further on than the last one's. Compilers vectorise this. */
static void slide_visible_keys(const panel *p, size_t first_row, size_t origin, float from,
                               float to, score_rule *rule) {
    enum { LONG = 1024 }; /* beside a block and a tile */
    int64_t position = position_of(p, first_row) - (int64_t)origin;
    float first = (float)clamp(position - p->window.before, -LONG, LONG);
    float end = (float)clamp(position + p->window.after + 1, -LONG, LONG);
    size_t group = p->job->group, period = min_size(group, LONG);
    size_t phase = period - min_size(group - (p->first_row + first_row) % group, period);
    float start = (float)phase + 0.5f, per_row = 1 / (float)period;
    for (int row = 0, rows = (int)p->plan->block_rows; row < rows; row++) {
        float query = (float)(int)((start + (float)row) * per_row);
        rule->first[row] = between(first + query, from, to);
        rule->end[row] = between(end + query, from, to);
    }
}

/* Rows that only fill up the block repeat its last. */
static const query_row *row_of_block(const panel *p, size_t first_row, size_t row) {
    return &p->row[min_size(first_row + row, p->rows - 1)];
}

bool make_rule(const panel *p, size_t first_row, size_t origin, size_t *first, size_t *end,
               score_rule *rule) {
    size_t rows = p->plan->block_rows;
    joint_visibility joint = shown_part(p->visible_to_blocks[first_row / rows], p->shown);
    size_t from = within(joint.first, origin, *first, *end);
    size_t to = within(joint.end, origin, *first, *end);
    if (from >= to)
        return false;
    *first = from;
    *end = to;
    rule->softcap = p->job->softcap;
    rule->inverse_softcap = rule->softcap != 0 ? 1 / rule->softcap : 0;
    rule->alibi = p->job->options->alibi_slopes.dtype != PS_ABSENT;
    rule->bias = joint.masked ? p->buffers.bias : NULL;
    rule->common_first = within(joint.common_first, origin, from, to);
    rule->common_end = max_size(within(joint.common_end, origin, from, to), rule->common_first);
    bool see_the_same_keys = rule->common_first == from && rule->common_end == to;
    rule->hides = joint.masked || !see_the_same_keys;
    if (changes_scores(rule) || rule->common_first == rule->common_end)
        rule->common_first = rule->common_end = from;
    else if (see_the_same_keys && ((from | to) & (p->plan->path->key_step - 1)) == 0)
        return true;

    if (see_the_same_keys) {
        for (size_t row = 0; row < rows; row++) {
            rule->first[row] = (float)(int)from;
            rule->end[row] = (float)(int)to;
        }
    } else if (p->mask_varies) {
        for (size_t row = 0; row < rows; row++) {
            visible_keys visible = row_of_block(p, first_row, row)->visible;
            rule->first[row] = (float)(int)within(visible.first, origin, from, to);
            rule->end[row] = (float)(int)within(visible.end, origin, from, to);
        }
    } else {
        slide_visible_keys(p, first_row, origin, (float)(int)from, (float)(int)to, rule);
    }
    for (size_t row = 0; rule->alibi && row < rows; row++) {
        const query_row *r = row_of_block(p, first_row, row);
        rule->left[row] = (float)(r->position - r->nearest - (int64_t)origin);
        rule->right[row] = (float)(r->position + r->nearest - (int64_t)origin);
        rule->slope[row] = (float)r->slope;
    }
    if (rule->bias && !p->plan->path->defers_tiles)
        load_bias(p, first_row, origin, from, to);
    return true;
}
