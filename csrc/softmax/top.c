/* The k best tokens of a row. A list takes in the tokens that beat the k-th best so far, and is cut
 * back whenever it fills. So memory is O(k), and time O(n) in any order of the logits. */
#include "softmax/job.h"

enum { LEAST_ROOM = 128 };

typedef struct {
    token_list list;
    sort_workspace sort;
    size_t room;
} top_workspace;

static void *take_numbers(const softmax_job *job, size_t count, arena *a) {
    char *numbers = arena_take(a, count + 2 * MAX_LANES, element_size(job));
    return numbers ? numbers + MAX_LANES * element_size(job) : NULL;
}

static top_workspace lay_out(const softmax_job *job, arena *a) {
    size_t k = axis_size(&job->arrays[OUT], -1);
    size_t room = max_size(4 * k, LEAST_ROOM), n = job->elements.count;
    top_workspace w = {.room = n <= 2 * room ? n : room};
    w.list.logits = take_numbers(job, w.room, a);
    w.list.ids = arena_take(a, w.room, sizeof(int64_t));
    w.sort.spare.logits = take_numbers(job, w.room, a);
    w.sort.spare.ids = arena_take(a, w.room, sizeof(int64_t));
    w.sort.moves = take_numbers(job, w.room, a);
    w.sort.range_of = arena_take(a, w.room, sizeof(int32_t));
    w.sort.starts = arena_take(a, min_size(w.room, SORT_RANGES), sizeof(size_t));
    w.sort.chosen = arena_take(a, w.room, sizeof(size_t));
    return w;
}

void measure_top(const softmax_job *job, arena *a) { lay_out(job, a); }

TEMPLATE double number_at(ps_dtype dtype, const char *numbers, size_t i) {
    return read_real(dtype, numbers + i * (size_t)dtype_size(dtype));
}

TEMPLATE void place(ps_dtype dtype, token_list to, size_t index, double logit, int64_t id) {
    write_real(dtype, (char *)to.logits + index * (size_t)dtype_size(dtype), logit);
    to.ids[index] = id;
}

static void swap_lists(top_workspace *w) {
    token_list list = w->list;
    w->list = w->sort.spare;
    w->sort.spare = list;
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
        token_list from = w->list, to = w->sort.spare;
        for (size_t i = 0; i < count; i++)
            place(dtype, to, start[key_at(dtype, from.logits, i) >> 8 * byte & 255]++,
                  number_at(dtype, from.logits, i), from.ids[i]);
    }
}

/* Keeps the k best in order, and gives the last one's logit. Both sorts are stable, so ties stay in
 * the order of their ids. */
TEMPLATE double cut_back(ps_dtype dtype, const softmax_job *job, top_workspace *w, size_t k,
                         size_t *count) {
    if (!job->kernels->sort_best(w->list, *count, k, &w->sort))
        radix_sort(dtype, w, *count);
    *count = k;
    return number_at(dtype, w->list.logits, k - 1);
}

TEMPLATE const char *load_chunk(ps_dtype dtype, const softmax_job *job, const strip *s, size_t row,
                                size_t first, size_t n, const softmax_workspace *w) {
    matrix x = submatrix(&s->of[X], row, first), where = s->of[WHERE];
    if (is_plain(&x, 0, dtype) && !where.dtype)
        return matrix_row(&x, 0);
    job->kernels->read(&x, 1, n, w->values, 0);
    if (where.dtype) {
        where = submatrix(&where, row, first);
        job->kernels->read(&where, 1, n, w->biases, 0);
        job->kernels->hide(w->values, w->biases, n);
    }
    return w->values;
}

/* For a very small k, the list is kept sorted. That pays less where one sort takes the whole row.
 */
static bool keeps_sorted(size_t k, size_t length) { return k <= (length > LEAST_ROOM ? 8 : 5); }

TEMPLATE void insert(ps_dtype dtype, token_list list, size_t last, double logit, int64_t id) {
    for (; last && number_at(dtype, list.logits, last - 1) < logit; last--)
        place(dtype, list, last, number_at(dtype, list.logits, last - 1), list.ids[last - 1]);
    place(dtype, list, last, logit, id);
}

/* -0 ties with 0, and a NaN comes last. */
TEMPLATE double comparable(double logit) { return isnan(logit) ? -INFINITY : logit + 0.0; }

/* Compilers vectorise this. */
TEMPLATE void take_all(ps_dtype dtype, token_list list, const char *logits, size_t first,
                       size_t n) {
    for (size_t i = 0; i < n; i++)
        write_real(dtype, (char *)list.logits + (first + i) * (size_t)dtype_size(dtype),
                   comparable(number_at(dtype, logits, i)));
    for (size_t id = first; id < first + n; id++)
        list.ids[id] = (int64_t)id;
}

TEMPLATE void find_best(ps_dtype dtype, const softmax_job *job, const strip *s, size_t row,
                        size_t k, const softmax_workspace *w, top_workspace *top) {
    size_t count = 0, length = job->elements.count, size = (size_t)dtype_size(dtype);
    bool inserts = keeps_sorted(k, length);
    size_t room = inserts ? k : top->room;
    double bar = 0;
    for (size_t first = 0; first < length; first += CHUNK) {
        size_t n = min_size(length - first, CHUNK), i = 0;
        const char *logits = load_chunk(dtype, job, s, row, first, n, w);
        if (!inserts && first < room) {
            i = min_size(room - first, n);
            count += i;
            take_all(dtype, top->list, logits, first, i);
        }
        for (; i < n; i++) {
            if (!inserts && count == room)
                bar = cut_back(dtype, job, top, k, &count);
            if (first + i >= room && !(number_at(dtype, logits, i) > bar) &&
                (length <= SHORT_ROW ||
                 (i += job->kernels->find_above(logits + i * size, n - i, bar)) == n))
                continue;
            double logit = comparable(number_at(dtype, logits, i));
            if (inserts) {
                count += count < k;
                insert(dtype, top->list, count - 1, logit, (int64_t)(first + i));
                bar = number_at(dtype, top->list.logits, count - 1);
            } else {
                place(dtype, top->list, count++, logit, (int64_t)(first + i));
            }
        }
    }
    if (!inserts)
        cut_back(dtype, job, top, k, &count);
}

TEMPLATE void write_logprobs(ps_dtype dtype, const softmax_job *job, const char *logits, size_t k,
                             normaliser n, char *to) {
    const ps_array *out = &job->arrays[OUT];
    ptrdiff_t stride = axis_stride(out, -1), size = dtype_size(dtype);
    if (job->temperature.value == 1 && isfinite(n.max) && out->dtype == dtype && stride == size) {
        for (size_t i = 0; i < k; i++) /* Compilers vectorise this. */
            write_real(dtype, to + i * (size_t)size,
                       (number_at(dtype, logits, i) - n.max) - n.log_sum);
        return;
    }
    for (size_t i = 0; i < k; i++)
        write_real(out->dtype, to + (ptrdiff_t)i * stride,
                   log_probability(job, n, number_at(dtype, logits, i)));
}

TEMPLATE void write_top_as(ps_dtype dtype, const softmax_job *job, const strip *s,
                           const softmax_workspace *w) {
    size_t k = axis_size(&job->arrays[OUT], -1);
    ptrdiff_t id_stride = axis_stride(&job->arrays[BESIDE], -1);
    arena scratch = w->top;
    top_workspace top = lay_out(job, &scratch);
    for (size_t row = 0; row < s->rows; row++) {
        find_best(dtype, job, s, row, k, w, &top);
        write_logprobs(dtype, job, top.list.logits, k, normaliser_of(job, row, w),
                       matrix_row(&s->of[OUT], row));
        char *to = matrix_row(&s->of[BESIDE], row);
        const int64_t *ids = top.list.ids;
        for (size_t i = 0; i < k; i++)
            memcpy(to + (ptrdiff_t)i * id_stride, &ids[i], sizeof *ids);
    }
}

void write_top(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    if (job->kernels->dtype == PS_F64)
        write_top_as(PS_F64, job, s, w);
    else
        write_top_as(PS_F32, job, s, w);
}
