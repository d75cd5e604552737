#include "attention/mask.h"

bool can_read_by_columns(const attention_job *job, const sequence_plan *plan) {
    const ps_array *mask = &job->options->mask;
    ptrdiff_t size = dtype_size(mask->dtype);
    return mask->dtype && axis_stride(mask, -1) != size && axis_stride(mask, -2) == size &&
           (job->group == 1 || axis_stride(mask, -3) == 0) && plan->keys <= MOST_MASK_COLUMNS;
}

/* By columns, column_changes[key] is the first column from that key on that differs from the one
 * before. */
void prepare_mask(panel *p) {
    const ps_array *mask = &p->job->options->mask;
    ptrdiff_t size = dtype_size(mask->dtype), stride = p->mask.column_stride;
    p->bound.stage = UNTRIED;
    p->gap = (key_gap){0};
    p->by_columns =
        can_read_by_columns(p->job, p->plan) && p->window_keys.first < p->window_keys.end;
    if (!p->by_columns)
        return;
    trace(TRACE_MASK_BY_COLUMNS);
    const char *top = matrix_row(&p->mask, 0);
    size_t bytes = (size_t)(matrix_row(&p->mask, p->rows - 1) + size - top);
    uint32_t change = p->column_changes[p->window_keys.end] = (uint32_t)p->window_keys.end;
    for (size_t key = p->window_keys.end - 1; key > p->window_keys.first; key--) {
        const char *column = top + (ptrdiff_t)key * stride;
        for (size_t byte = 0; byte < bytes + CACHE_LINE - 1; byte += CACHE_LINE)
            PREFETCH((uintptr_t)column - 8 * (uintptr_t)stride + byte);
        p->column_changes[key] = change =
            memcmp(column, column - stride, bytes) ? (uint32_t)key : change;
    }
}

/* How many bytes from `start` on equal those `period` further on, in whole words. */
static size_t repeating_bytes(const char *start, size_t period, size_t most) {
    size_t count = 0;
    for (size_t step = 2048; step > 8; step /= 4) /* The C library has the widest vectors. */
        while (count + step <= most && memcmp(start + count, start + count + period, step) == 0)
            count += step;
    while (count + 8 <= most && memcmp(start + count, start + count + period, 8) == 0)
        count += 8;
    return count;
}

size_t end_of_repeats(const panel *p, const row_view *mask, double value, size_t key, size_t end) {
    size_t size = (size_t)dtype_size(mask->dtype);
    if (mask->stride == 0)
        return end;
    if ((size_t)mask->stride == size)
        key += repeating_bytes(mask->data + key * size, size, (end - key - 1) * size) / size;
    do
        key = p->by_columns ? p->column_changes[key + 1] : key + 1;
    while (key < end && mask_value(mask, key) == value);
    return min_size(key, end);
}

size_t first_above(const panel *p, size_t row, double floor, size_t first, size_t end) {
    row_view mask = mask_row(p, row);
    for (double value; first < end && (value = mask_value(&mask, first)) <= floor;)
        first = end_of_repeats(p, &mask, value, first, end);
    return first;
}

/* Where the keys with a large negative mask that end at `end` begin. Repeats are read forwards, so
 * this looks at ranges that double in length until one has a visible key, and then halves it. */
static size_t start_of_gap(const panel *p, size_t row, size_t end) {
    size_t first = end;
    for (size_t length = 1; first_above(p, row, LARGE_NEGATIVE, first, end) == end; length *= 2) {
        if ((end = first) == p->window_keys.first)
            return end;
        first -= min_size(length, first - p->window_keys.first);
    }
    while (end - first > 1) {
        size_t middle = first + (end - first) / 2;
        *(first_above(p, row, LARGE_NEGATIVE, middle, end) < end ? &first : &end) = middle;
    }
    return end;
}

key_gap gap_around(panel *p, size_t row, size_t key) {
    const char *mask = matrix_row(&p->mask, row);
    /* Rows that share a row of the mask usually share the gap too. */
    if (mask != p->gap.mask_row || key < p->gap.first || key >= p->gap.end) {
        size_t end = first_above(p, row, LARGE_NEGATIVE, key, p->window_keys.end);
        p->gap = (key_gap){mask, end > key ? start_of_gap(p, row, key) : key, end};
    }
    return p->gap;
}

bool is_likely_padding(const panel *p, size_t key) {
    const ps_array *mask = &p->job->options->mask;
    if (!mask->dtype)
        return false;
    char *top = first_row_in(p->job, p->plan, p->kv_head, mask, 1);
    int64_t last = (int64_t)p->plan->queries - 1;
    const int64_t queries[] = {clamp((int64_t)key - p->plan->position, 0, last), last};
    for (int i = 0; i < 2; i++) {
        row_view row = {top + queries[i] * axis_stride(mask, -2), mask->dtype,
                        axis_stride(mask, -1), key + 1};
        if (mask_value(&row, key) > LARGE_NEGATIVE)
            return false;
    }
    return true;
}

/* The kernels have made infinities of these. */
static void squeeze_biases(const panel *p, size_t row, size_t first, size_t end, float *to,
                           size_t step) {
    row_view mask = mask_row(p, row);
    double found = 0; /* so that compilers vectorise the search */
    for (size_t key = first; mask.stride == sizeof(double) && key < end; key++)
        found = is_squeezed(read_real(PS_F64, mask.data + key * sizeof(double))) ? 1 : found;
    for (size_t key = first; (found || mask.stride != sizeof(double)) && key < end;
         key++, to += step)
        *to = mask_value(&mask, key);
}

void load_bias(const panel *p, size_t first_row, size_t origin, size_t first, size_t end) {
    const real_kernels *real = p->job->table->f32;
    bool in_lanes = p->plan->path->rows_in_lanes;
    size_t rows = rows_of_block(p, first_row);
    size_t key_step = in_lanes ? p->plan->block_rows : 1;
    size_t row_step = in_lanes ? 1 : p->plan->path->tile_keys;
    /* Along a row, whole vectors are loaded, which must not run into the next row. */
    first = in_lanes ? first : first / MAX_LANES * MAX_LANES;
    matrix mask = submatrix(&p->mask, first_row, origin + first);
    float *bias = p->buffers.bias + first * key_step;
    if (in_lanes)
        real->read_transposed(&mask, rows, end - first, bias, key_step);
    else
        real->read(&mask, rows, end - first, bias, row_step);
    for (size_t row = 0; mask.dtype == PS_F64 && row < rows; row++)
        squeeze_biases(p, first_row + row, origin + first, origin + end, bias + row * row_step,
                       key_step);
}
