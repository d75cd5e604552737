#include "attention/visibility.h"

#include "attention/mask.h"

static const joint_span NO_ROWS = {SIZE_MAX, 0, 0, SIZE_MAX, false};

static joint_span join(joint_span a, joint_span b) {
    return (joint_span){min_size(a.first, b.first), max_size(a.end, b.end),
                        max_size(a.common_first, b.common_first),
                        min_size(a.common_end, b.common_end), a.masked || b.masked};
}

static joint_span joint_of(key_span s) {
    return s.first < s.end ? (joint_span){s.first, s.end, s.first, s.end, s.masked}
                           : (joint_span){SIZE_MAX, 0, SIZE_MAX, 0, false};
}

static int64_t distance_to_nearest_key(panel *p, size_t row) {
    const query_row *r = &p->row[row];
    int64_t closest = clamp(r->position, (int64_t)r->reach.first, (int64_t)r->reach.end - 1);
    int64_t nearest = closest;
    if (p->mask.dtype && r->reach.first < r->reach.end) {
        key_gap gap = gap_around(p, row, (size_t)closest);
        int64_t left = (int64_t)gap.first - 1, right = (int64_t)gap.end;
        bool has_left = gap.first > r->reach.first, has_right = gap.end < r->reach.end;
        nearest = has_left && (!has_right || closest - left < right - closest) ? left
                  : has_right                                                  ? right
                                                                               : closest;
    }
    return llabs(r->position - nearest);
}

typedef struct {
    int64_t before, after, keys;
} window;

static window window_of(const attention_job *job, const sequence_plan *plan) {
    int64_t right = job->options->right;
    return (window){plan->left < 0 ? 2 * FAR : clamp(plan->left, 0, 2 * FAR),
                    right < 0 ? 2 * FAR : clamp(right, 0, 2 * FAR), (int64_t)plan->keys};
}

/* The keys that the queries from one position to another may see. */
static key_span reach_of(window w, int64_t first, int64_t last) {
    return (key_span){(size_t)clamp(first - w.before, 0, w.keys),
                      (size_t)clamp(last + w.after + 1, 0, w.keys), false};
}

key_span reach_of_sequence(const attention_job *job, const sequence_plan *plan) {
    int64_t first = first_position(job, plan);
    return reach_of(window_of(job, plan), first, first + (int64_t)plan->queries - 1);
}

size_t pages_in_reach(const attention_job *job, const sequence_plan *plan) {
    key_span reach = reach_of_sequence(job, plan);
    return reach.first < reach.end ? ceil_div(reach.end, PAGE_TOKENS) - reach.first / PAGE_TOKENS
                                   : 0;
}

static key_span reach_in_stretch(const panel *p, window w, int64_t position) {
    key_span reach = reach_of(w, position, position);
    return p->stretch == WINDOW ? reach
           : p->stretch == KEPT_KEYS
               ? (key_span){0, min_size(p->plan->kept_keys, reach.first), false}
               : (key_span){0, p->plan->shared_keys, false};
}

void find_reach(panel *p, key_stretch stretch) {
    const attention_job *job = p->job;
    const window w = window_of(job, p->plan);
    int64_t position = first_position(job, p->plan) + (int64_t)(p->first_row / job->group);
    size_t row = 0, member = p->first_row % job->group;
    p->stretch = stretch;
    p->reach = NO_ROWS;
    for (joint_span *block = p->block_spans; row < p->rows; block++) {
        joint_span joint = NO_ROWS;
        for (size_t block_end = row + rows_of_block(p, row); row < block_end; row++) {
            query_row *r = &p->row[row];
            r->member = member;
            r->position = position;
            key_span reach = reach_in_stretch(p, w, position);
            r->reach = r->span = reach;
            joint = join(joint, joint_of(reach));
            if (++member == job->group) {
                member = 0;
                position++;
            }
        }
        *block = joint;
        p->reach = join(p->reach, joint);
    }
}

void start_viewing(panel *p) {
    p->span = p->reach;
    p->offsets_regular = false;
    if (p->mask.dtype)
        prepare_mask(p);
}

void find_alibi(panel *p) {
    row_view slopes = batch_row(&p->job->batch, p->plan->sequence, &p->job->options->alibi_slopes);
    for (size_t row = 0; row < p->rows; row++) {
        p->row[row].slope = real_at(&slopes, head_of_row(p, row));
        p->row[row].nearest = distance_to_nearest_key(p, row);
    }
}

/* Moves a row's cursor past the keys, from `key` on, that its mask hides. */
static void seek(panel *p, size_t row, size_t key) {
    row_view mask = mask_row(p, row);
    double value = 1;
    for (size_t end; key < mask.length && (value = mask_value(&mask, key)) <= FAINT; key = end) {
        if (value != -INFINITY && p->bound.stage == IMPOSSIBLE)
            break;
        end = end_of_run(p, &mask, value, key, mask.length);
        if (value != -INFINITY && !provably_weightless(p, value, key, end))
            break;
    }
    size_t clear_end = value == 0 ? end_of_run(p, &mask, 0, key, mask.length) : key;
    p->row[row].cursor = (mask_cursor){key, clear_end};
}

/* Tiles must come in order. */
static key_span mask_in_tile(panel *p, size_t row, size_t first, size_t end) {
    const mask_cursor *cursor = &p->row[row].cursor;
    if (cursor->clear_end <= first)
        seek(p, row, first);
    first = max_size(first, cursor->next);
    if (cursor->clear_end >= end)
        return (key_span){first, end, false};
    size_t clear_end = cursor->clear_end;
    seek(p, row, clear_end);
    return cursor->next >= end ? (key_span){first, clear_end, false} : (key_span){first, end, true};
}

void view_tile(panel *p, size_t first, size_t end) {
    p->resume = end;
    if (!p->mask.dtype)
        return;
    size_t row = 0, resume = SIZE_MAX, next = 0;
    const char *last_read = NULL;
    key_span seen = {0};
    p->span = NO_ROWS;
    for (joint_span *block = p->block_spans; row < p->rows; block++) {
        joint_span joint = NO_ROWS;
        for (size_t block_end = row + rows_of_block(p, row); row < block_end; row++) {
            query_row *r = &p->row[row];
            if (joint.masked && joint.first == first && joint.end == end) {
                /* The block will apply the mask to the whole tile, whatever this row holds. */
                seen = (key_span){first, end, true};
                next = end;
                last_read = NULL;
            } else if (matrix_row(&p->mask, row) != last_read) {
                last_read = matrix_row(&p->mask, row);
                seen = mask_in_tile(p, row, first, end);
                next = r->cursor.next;
            }
            r->span = (key_span){max_size(seen.first, r->reach.first),
                                 min_size(seen.end, r->reach.end), seen.masked};
            joint = join(joint, joint_of(r->span));
            resume = min_size(resume, next);
        }
        *block = joint;
        p->span = join(p->span, joint);
    }
    p->resume = max_size(resume, end);
}

static size_t within(size_t key, size_t origin, size_t first, size_t end) {
    return min_size(max_size(key, origin + first), origin + end) - origin;
}

bool make_rule(const panel *p, size_t first_row, size_t origin, size_t *first, size_t *end,
               score_rule *rule) {
    const joint_span *joint = &p->block_spans[first_row / p->plan->block_rows];
    size_t from = within(joint->first, origin, *first, *end);
    size_t to = within(joint->end, origin, *first, *end);
    if (from >= to)
        return false;
    *first = from;
    *end = to;
    rule->softcap = p->job->softcap;
    rule->inverse_softcap = rule->softcap != 0 ? 1 / rule->softcap : 0;
    rule->alibi = p->job->options->alibi_slopes.dtype != PS_ABSENT;
    rule->bias = joint->masked ? p->buffers.bias : NULL;
    rule->common_first = within(joint->common_first, origin, from, to);
    rule->common_end = max_size(within(joint->common_end, origin, from, to), rule->common_first);
    if (rule->softcap != 0 || rule->alibi || rule->bias || rule->common_first == rule->common_end)
        rule->common_first = rule->common_end = from;
    bool whole_steps = ((from | to) & (p->plan->path->key_step - 1)) == 0;
    if (rule->common_first == from && rule->common_end == to && whole_steps)
        return true;

    if (rule->bias)
        load_bias(p, first_row, origin, from, to);
    size_t rows = rows_of_block(p, first_row);
    for (size_t row = 0; row < p->plan->block_rows; row++) {
        const query_row *r = &p->row[first_row + min_size(row, rows - 1)];
        rule->first[row] = (float)(int)within(r->span.first, origin, from, to);
        rule->end[row] = (float)(int)within(r->span.end, origin, from, to);
        if (!rule->alibi)
            continue;
        rule->left[row] = (float)(r->position - r->nearest - (int64_t)origin);
        rule->right[row] = (float)(r->position + r->nearest - (int64_t)origin);
        rule->slope[row] = (float)r->slope;
    }
    return true;
}

bool row_sees(const panel *p, size_t row, size_t key) {
    const key_span *span = &p->row[row].span;
    if (key < span->first || key >= span->end)
        return false;
    if (!span->masked)
        return true;
    row_view mask = mask_row(p, row);
    return mask_value(&mask, key) != -INFINITY;
}
