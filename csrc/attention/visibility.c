/* Which keys each row sees, and the rule that turns its dot products into scores. */
#include "attention/job.h"

/* Far beyond any length, and small enough that nothing here overflows. */
#define FAR ((int64_t)1 << 61)

static int64_t per_sequence(const attention_job *job, const ps_array *a, size_t sequence) {
    return clamp(read_integer(a->dtype, batch_item(&job->batch, sequence, a, 0)), -FAR, FAR);
}

size_t sequence_length(const attention_job *job, size_t sequence) {
    if (!job->kv_lengths.dtype)
        return job->keys;
    return (size_t)clamp(per_sequence(job, &job->kv_lengths, sequence), 0, (int64_t)job->keys);
}

/* Counts the elements of a mask row that equal `value`, from key `from` on, in either direction. */
static size_t run_of(double value, const row_view *mask, size_t from, ptrdiff_t direction,
                     size_t limit) {
    enum { CHUNK = 32 };
    ptrdiff_t size = dtype_size(mask->dtype);
    size_t count = 0, per_chunk = CHUNK / (size_t)size;
    if (mask->stride == size && limit >= per_chunk) {
        char pattern[CHUNK];
        memset(pattern, value == 0, CHUNK);
        for (ptrdiff_t byte = 0; byte < CHUNK && mask->dtype != PS_BOOL; byte += size)
            write_real(mask->dtype, pattern + byte, value);
        const char *start =
            mask->data + (direction > 0 ? from : from + 1 - per_chunk) * (size_t)size;
        while (count + per_chunk <= limit &&
               memcmp(start + direction * (ptrdiff_t)count * size, pattern, CHUNK) == 0)
            count += per_chunk;
    }
    while (count < limit && (float)real_at(mask, from + (size_t)direction * count) == value)
        count++;
    return count;
}

typedef struct {
    const char *row;
    size_t first, end;
    bool masked;
} mask_span;

/* Padding, causal and banded masks come down to a range, and then cost no more than one. */
static mask_span span_of_mask(const row_view *mask, size_t first, size_t end) {
    first += run_of(-INFINITY, mask, first, 1, end - first);
    end -= run_of(-INFINITY, mask, end - 1, -1, end - first);
    return (mask_span){mask->data, first, end,
                       run_of(0, mask, first, 1, end - first) < end - first};
}

static const joint_span NO_ROWS = {SIZE_MAX, 0, 0, SIZE_MAX, false};

static joint_span join(joint_span a, joint_span b) {
    return (joint_span){min_size(a.first, b.first), max_size(a.end, b.end),
                        max_size(a.plain_first, b.plain_first), min_size(a.plain_end, b.plain_end),
                        a.masked || b.masked};
}

static void anchor_alibi(const attention_job *job, row_span *span, int64_t position) {
    row_view slopes = only_row(&job->alibi_slopes);
    int64_t anchor = clamp(position, (int64_t)span->first, (int64_t)span->end - 1);
    span->anchor = (size_t)anchor;
    span->slope = real_at(&slopes, span->head);
    span->base_score = -span->slope * fabs((double)(position - anchor));
}

static void find_spans(const attention_job *job, panel *p, size_t first_row,
                       const attention_workspace *w) {
    int64_t length = (int64_t)p->length;
    int64_t offset = job->q_offset.dtype ? per_sequence(job, &job->q_offset, p->sequence)
                                         : length - (int64_t)job->queries;
    int64_t before = job->left < 0 ? 2 * FAR : clamp(job->left, 0, 2 * FAR);
    int64_t after = (job->right < 0 ? 2 * FAR : clamp(job->right, 0, 2 * FAR)) + 1;
    int64_t position = offset + (int64_t)(first_row / job->group);
    int64_t last_position = offset + (int64_t)((first_row + p->rows - 1) / job->group);
    size_t first = (size_t)clamp(position - before, 0, length);
    size_t end = (size_t)clamp(last_position + after, 0, length);

    mask_span mask = {NULL, first, end, false};
    size_t row = 0, member = first_row % job->group;
    p->span = NO_ROWS;
    for (joint_span *block = w->block_spans; row < p->rows; block++) {
        joint_span joint = NO_ROWS;
        for (size_t block_end = min_size(row + job->block_rows, p->rows); row < block_end; row++) {
            if (p->mask.dtype && matrix_row(&p->mask, row) != mask.row) {
                row_view view = {matrix_row(&p->mask, row), p->mask.dtype, p->mask.column_stride,
                                 end};
                mask = span_of_mask(&view, first, end);
            }
            size_t from = max_size((size_t)clamp(position - before, 0, length), mask.first);
            size_t to = min_size((size_t)clamp(position + after, 0, length), mask.end);
            w->spans[row] =
                (row_span){p->kv_head * job->group + member, from, to, mask.masked, 0, 0, 0};
            if (job->alibi_slopes.dtype)
                anchor_alibi(job, &w->spans[row], position);
            if (from < to)
                joint = join(joint, (joint_span){from, to, from, to, mask.masked});
            if (++member == job->group) {
                member = 0;
                position++;
            }
        }
        *block = joint;
        p->span = join(p->span, joint);
    }
}

/* The panel's rows in an array of shape (..., H, L) and `tail` more axes. */
static matrix rows_in(const attention_job *job, const panel *p, size_t first_row, const ps_array *a,
                      int tail, ptrdiff_t *offsets) {
    if (!a->dtype)
        return (matrix){0};
    ptrdiff_t head_stride = axis_stride(a, -2 - tail), query_stride = axis_stride(a, -1 - tail);
    ptrdiff_t query = (ptrdiff_t)(first_row / job->group),
              member = (ptrdiff_t)(first_row % job->group);
    for (size_t row = 0; row < p->rows; row++) {
        offsets[row] = member * head_stride + query * query_stride;
        if (++member == (ptrdiff_t)job->group) {
            member = 0;
            query++;
        }
    }
    char *group = batch_item(&job->batch, p->sequence, a, 2 + tail) +
                  (ptrdiff_t)(p->kv_head * job->group) * head_stride;
    return (matrix){group, a->dtype, 0, axis_stride(a, -1), offsets};
}

static const char *head_in(const attention_job *job, const panel *p, const ps_array *cache) {
    if (!cache->dtype)
        return NULL;
    const char *sequence =
        job->block_table.dtype ? cache->data : batch_item(&job->batch, p->sequence, cache, 3);
    return sequence + (ptrdiff_t)p->kv_head * axis_stride(cache, -3);
}

panel find_panel(const attention_job *job, size_t head_index, size_t panel_index,
                 const attention_workspace *w) {
    size_t first_row = panel_index * job->panel_rows;
    panel p = {.sequence = head_index / job->kv_heads,
               .kv_head = head_index % job->kv_heads,
               .rows = min_size(job->panel_rows, job->rows - first_row)};
    p.length = sequence_length(job, p.sequence);
    p.q = rows_in(job, &p, first_row, &job->q, 1, w->q_offsets);
    p.out = rows_in(job, &p, first_row, &job->out, 1, w->out_offsets);
    p.lse = rows_in(job, &p, first_row, &job->lse, 0, w->lse_offsets);
    p.mask = rows_in(job, &p, first_row, &job->mask, 1, w->mask_offsets);
    p.k = head_in(job, &p, &job->k);
    p.v = head_in(job, &p, &job->v);
    p.pages = batch_item(&job->batch, p.sequence, &job->block_table, 1);
    find_spans(job, &p, first_row, w);
    return p;
}

static void load_bias(const attention_job *job, const panel *p, size_t first_row, size_t rows,
                      size_t origin, const key_tile *tile, float *bias) {
    /* A narrow block loads whole vectors, which must not run into the next row. */
    size_t first = job->wide ? tile->first : tile->first / MAX_LANES * MAX_LANES;
    matrix mask = submatrix(&p->mask, first_row, origin + first);
    if (job->wide)
        job->real->read_transposed(&mask, rows, tile->end - first, bias + first * job->block_rows,
                                   job->block_rows);
    else
        job->real->read(&mask, rows, tile->end - first, bias + first, KEY_TILE);
}

static size_t within_tile(size_t key, size_t origin, const key_tile *tile) {
    return min_size(max_size(key, origin + tile->first), origin + tile->end) - origin;
}

void make_rule(const attention_job *job, const panel *p, size_t block, size_t origin,
               const key_tile *tile, const attention_workspace *w, score_rule *rule) {
    const joint_span *joint = &w->block_spans[block];
    size_t first_row = block * job->block_rows,
           rows = min_size(job->block_rows, p->rows - first_row);
    rule->softcap = job->softcap;
    rule->inverse_softcap = job->softcap != 0 ? 1 / job->softcap : 0;
    rule->alibi = job->alibi_slopes.dtype != PS_ABSENT;
    rule->bias = joint->masked ? w->bias : NULL;
    rule->plain_first = within_tile(joint->plain_first, origin, tile);
    rule->plain_end = max_size(within_tile(joint->plain_end, origin, tile), rule->plain_first);
    if (rule->softcap != 0 || rule->alibi || rule->bias)
        rule->plain_end = rule->plain_first;
    if (rule->plain_first == 0 && rule->plain_end == KEY_TILE)
        return;

    if (rule->bias)
        load_bias(job, p, first_row, rows, origin, tile, w->bias);
    for (size_t row = 0; row < job->block_rows; row++) {
        const row_span *span = &w->spans[first_row + min_size(row, rows - 1)];
        rule->first[row] = (float)(int)within_tile(span->first, origin, tile);
        rule->end[row] = (float)(int)within_tile(span->end, origin, tile);
        rule->anchor[row] = (float)((int64_t)span->anchor - (int64_t)origin);
        rule->slope[row] = (float)span->slope;
    }
}

bool row_sees(const panel *p, const attention_workspace *w, size_t row, size_t key) {
    const row_span *span = &w->spans[row];
    if (key < span->first || key >= span->end)
        return false;
    if (!span->masked)
        return true;
    const char *bias = matrix_row(&p->mask, row) + (ptrdiff_t)key * p->mask.column_stride;
    return (float)read_real(p->mask.dtype, bias) != -INFINITY;
}
