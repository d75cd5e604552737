/* The k best tokens of a row. A list takes in the tokens that beat the k-th best so far, and is
 * sorted and cut back whenever it fills. So memory is O(k), and time O(n) in any order of the
 * logits. */
#include "softmax/job.h"

enum { LEAST_ROOM = 48, MOST_RANKED = 160 };

typedef struct {
    char *logits; /* in the kernels' type */
    int64_t *ids;
} token_list;

typedef struct {
    token_list list, spare;
    char *ranks;
    size_t room;
} top_workspace;

static top_workspace lay_out(const softmax_job *job, arena *a) {
    size_t k = axis_size(&job->arrays[OUT], -1), size = element_size(job);
    top_workspace w = {.room = min_size(max_size(2 * k, LEAST_ROOM), job->elements.count)};
    w.list.logits = arena_take(a, w.room + MAX_LANES, size);
    w.list.ids = arena_take(a, w.room, sizeof(int64_t));
    w.spare.logits = arena_take(a, w.room + MAX_LANES, size);
    w.spare.ids = arena_take(a, w.room, sizeof(int64_t));
    w.ranks = arena_take(a, MOST_RANKED + MAX_LANES, size);
    return w;
}

void measure_top(const softmax_job *job, arena *a) { lay_out(job, a); }

TEMPLATE double number_at(ps_dtype dtype, const char *numbers, size_t i) {
    return read_real(dtype, numbers + i * (size_t)dtype_size(dtype));
}

TEMPLATE void place(ps_dtype dtype, token_list to, size_t index, double logit, int64_t id) {
    write_real(dtype, to.logits + index * (size_t)dtype_size(dtype), logit);
    to.ids[index] = id;
}

static void swap_lists(top_workspace *w) {
    token_list list = w->list;
    w->list = w->spare;
    w->spare = list;
}

/* An integer that falls as the logit rises. */
TEMPLATE uint64_t key_at(ps_dtype dtype, const char *logits, size_t i) {
    int64_t bits =
        read_integer(dtype == PS_F64 ? PS_I64 : PS_I32, logits + i * (size_t)dtype_size(dtype));
    uint64_t magnitude = dtype == PS_F64 ? INT64_MAX : INT32_MAX;
    return (uint64_t)bits ^ (bits < 0 ? 0 : magnitude);
}

TEMPLATE void radix_sort(ps_dtype dtype, top_workspace *w, size_t count) {
    size_t bytes = (size_t)dtype_size(dtype), starts[sizeof(double)][256];
    memset(starts, 0, bytes * sizeof *starts);
    for (size_t i = 0; i < count; i++)
        for (size_t byte = 0; byte < bytes; byte++)
            starts[byte][key_at(dtype, w->list.logits, i) >> 8 * byte & 255]++;
    for (size_t byte = 0; byte < bytes; byte++, swap_lists(w)) {
        size_t *start = starts[byte];
        for (size_t digit = 0, total = 0; digit < 256; digit++) {
            total += start[digit];
            start[digit] = total - start[digit];
        }
        token_list from = w->list, to = w->spare;
        for (size_t i = 0; i < count; i++)
            place(dtype, to, start[key_at(dtype, from.logits, i) >> 8 * byte & 255]++,
                  number_at(dtype, from.logits, i), from.ids[i]);
    }
}

/* Best first. Both ways are stable, so ties stay in the order of their ids. */
TEMPLATE void sort(ps_dtype dtype, const softmax_job *job, top_workspace *w, size_t count) {
    if (count > MOST_RANKED) {
        radix_sort(dtype, w, count);
        return;
    }
    job->kernels->rank(w->list.logits, count, w->ranks);
    for (size_t i = 0; i < count; i++)
        place(dtype, w->spare, (size_t)(int)number_at(dtype, w->ranks, i),
              number_at(dtype, w->list.logits, i), w->list.ids[i]);
    swap_lists(w);
}

static const char *load_chunk(const softmax_job *job, const strip *s, size_t row, size_t first,
                              size_t n, const softmax_workspace *w) {
    matrix x = submatrix(&s->of[X], row, first), where = s->of[WHERE];
    if (is_plain(&x, 0, job->kernels->dtype) && !where.dtype)
        return matrix_row(&x, 0);
    job->kernels->read(&x, 1, n, w->values, 0);
    if (where.dtype) {
        where = submatrix(&where, row, first);
        job->kernels->read(&where, 1, n, w->biases, 0);
        job->kernels->hide(w->values, w->biases, n);
    }
    return w->values;
}

TEMPLATE void write_top_as(ps_dtype dtype, const softmax_job *job, const strip *s, size_t row,
                           const softmax_workspace *w) {
    const ps_array *out = &job->arrays[OUT];
    arena scratch = w->top;
    top_workspace top = lay_out(job, &scratch);
    size_t k = axis_size(out, -1), count = 0, length = job->elements.count,
           size = (size_t)dtype_size(dtype);
    double bar = 0;
    for (size_t first = 0; first < length; first += CHUNK) {
        size_t n = min_size(length - first, CHUNK);
        const char *logits = load_chunk(job, s, row, first, n, w);
        for (size_t i = 0; i < n; i++) {
            if (first + i >= top.room && !(number_at(dtype, logits, i) > bar) &&
                (i += job->kernels->find_above(logits + i * size, n - i, bar)) == n)
                break;
            double logit = number_at(dtype, logits, i) + 0.0; /* -0 ties with 0 */
            place(dtype, top.list, count++, isnan(logit) ? -INFINITY : logit, (int64_t)(first + i));
            if (count == top.room && first + i + 1 < length) {
                sort(dtype, job, &top, count);
                bar = number_at(dtype, top.list.logits, (count = k) - 1);
            }
        }
    }
    if (count > k || length == k)
        sort(dtype, job, &top, count);

    normaliser normal = normaliser_of(job, row, w);
    char *logprob = matrix_row(&s->of[OUT], row), *id = matrix_row(&s->of[BESIDE], row);
    ptrdiff_t logprob_stride = axis_stride(out, -1),
              id_stride = axis_stride(&job->arrays[BESIDE], -1);
    for (ptrdiff_t i = 0; i < (ptrdiff_t)k; i++) {
        write_real(out->dtype, logprob + i * logprob_stride,
                   log_probability(job, normal, number_at(dtype, top.list.logits, (size_t)i)));
        memcpy(id + i * id_stride, &top.list.ids[i], sizeof(int64_t));
    }
}

void write_top(const softmax_job *job, const strip *s, size_t row, const softmax_workspace *w) {
    if (job->kernels->dtype == PS_F64)
        write_top_as(PS_F64, job, s, row, w);
    else
        write_top_as(PS_F32, job, s, row, w);
}
