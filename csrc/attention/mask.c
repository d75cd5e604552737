/* Reads a mask as runs of equal elements, so that stretches which it hides cost nothing more, and
 * those which it leaves alone cost what they would without it. */
#include "attention/panel.h"

static row_view mask_row(const panel *p, size_t row) {
    return (row_view){matrix_row(&p->mask, row), p->mask.dtype, p->mask.column_stride,
                      p->reach.end};
}

/* If the panel's part of each column is in one piece, whole columns are quick to compare. Then
 * column_changes[key] is the first column from that key on that differs from the one before. */
void prepare_mask(panel *p) {
    const ps_array *mask = &p->job->options->mask;
    ptrdiff_t size = dtype_size(mask->dtype), stride = p->mask.column_stride;
    p->bound.stage = UNTRIED;
    p->by_columns = stride != size && axis_stride(mask, -2) == size &&
                    p->reach.first < p->reach.end &&
                    (p->job->group == 1 || axis_stride(mask, -3) == 0);
    if (!p->by_columns)
        return;
    const char *top = matrix_row(&p->mask, 0);
    size_t bytes = (size_t)(matrix_row(&p->mask, p->rows - 1) + size - top);
    size_t change = p->column_changes[p->reach.end] = p->reach.end;
    for (size_t key = p->reach.end - 1; key > p->reach.first; key--) {
        const char *column = top + (ptrdiff_t)key * stride;
        for (size_t byte = 0; byte < bytes + CACHE_LINE - 1; byte += CACHE_LINE)
            PREFETCH((uintptr_t)column - 8 * (uintptr_t)stride + byte);
        p->column_changes[key] = change = memcmp(column, column - stride, bytes) ? key : change;
    }
}

/* How many bytes from `start` on equal those `period` further on, in whole words. */
static size_t repeating_bytes(const char *start, size_t period, size_t most) {
    enum { WORDS = 8 };
    size_t count = 0;
    for (; count + sizeof(uint64_t[WORDS]) <= most; count += sizeof(uint64_t[WORDS])) {
        uint64_t difference = 0, a, b;
        for (size_t i = 0; i < WORDS; i++) {
            memcpy(&a, start + count + i * sizeof a, sizeof a);
            memcpy(&b, start + count + i * sizeof b + period, sizeof b);
            difference |= a ^ b;
        }
        if (difference)
            break;
    }
    while (count + 8 <= most && memcmp(start + count, start + count + period, 8) == 0)
        count += 8;
    return count;
}

/* Where the run of `value` that starts at `key` ends. */
static size_t end_of_run(const panel *p, const row_view *mask, double value, size_t key,
                         size_t end) {
    size_t size = (size_t)dtype_size(mask->dtype);
    if (mask->stride == 0)
        return end;
    if ((size_t)mask->stride == size)
        key += repeating_bytes(mask->data + key * size, size, (end - key - 1) * size) / size;
    do
        key = p->by_columns ? p->column_changes[key + 1] : key + 1;
    while (key < end && (float)real_at(mask, key) == value);
    return min_size(key, end);
}

size_t first_above(const panel *p, size_t row, double floor, size_t first, size_t end) {
    row_view mask = mask_row(p, row);
    for (double value; first < end && (value = (float)real_at(&mask, first)) <= floor;)
        first = end_of_run(p, &mask, value, first, end);
    return first;
}

static void seek(panel *p, size_t row, size_t key) {
    row_view mask = mask_row(p, row);
    double value = 1;
    for (size_t end; key < mask.length && (value = (float)real_at(&mask, key)) <= FAINT;
         key = end) {
        if (value != -INFINITY && p->bound.stage == IMPOSSIBLE)
            break;
        end = end_of_run(p, &mask, value, key, mask.length);
        if (value != -INFINITY && !provably_weightless(p, value, key, end))
            break;
    }
    size_t clear_end = value == 0 ? end_of_run(p, &mask, 0, key, mask.length) : key;
    p->row[row].cursor = (mask_cursor){key, clear_end};
}

key_span mask_in_tile(panel *p, size_t row, size_t first, size_t end) {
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
