/* The k best tokens of a row. A list takes in the tokens that beat the k-th best so far, and is cut
 * back whenever it fills. So memory is O(k), and time O(n) in any order of the logits. */
#include "sampling/select.h"
#include "softmax/job.h"

enum { MOST_INSERTED = 8, LEAST_ROOM = 48, MOST_RANKED = 160 };

typedef struct {
    char *logits; /* in the kernels' type */
    int64_t *ids;
} token_list;

typedef struct {
    token_list list, spare;
    char *ranks;
    float *keys;
    size_t room;
} top_workspace;

static top_workspace lay_out(const softmax_job *job, arena *a) {
    size_t k = axis_size(&job->arrays[OUT], -1), size = element_size(job);
    top_workspace w = {.room = min_size(max_size(4 * k, LEAST_ROOM), job->elements.count)};
    w.list.logits = arena_take(a, w.room + MAX_LANES, size);
    w.list.ids = arena_take(a, w.room, sizeof(int64_t));
    w.spare.logits = arena_take(a, w.room + MAX_LANES, size);
    w.spare.ids = arena_take(a, w.room, sizeof(int64_t));
    w.ranks = arena_take(a, MOST_RANKED + MAX_LANES, size);
    w.keys = arena_take(a, w.room + MAX_LANES, sizeof(float));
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

/* Drops tokens that are not among the k best, and gives the least logit that is left. Selection on
 * floats is quick, but keeps ties, so a sort may have to finish the job. */
TEMPLATE double cut_back(ps_dtype dtype, const softmax_job *job, top_workspace *w, size_t k,
                         size_t *count) {
    if (*count > MOST_RANKED / 2) {
        for (size_t i = 0; i < *count; i++)
            w->keys[i] = (float)number_at(dtype, w->list.logits, i);
        selector s = {job->table->sampling, w->keys, NULL};
        float pivot = find_cut(&s, w->keys, NULL, *count, (double)*count, (double)k).pivot;
        size_t kept = 0;
        for (size_t i = 0; i < *count; i++) {
            double logit = number_at(dtype, w->list.logits, i);
            place(dtype, w->list, kept, logit, w->list.ids[i]);
            kept += (float)logit >= pivot;
        }
        if ((*count = kept) <= 2 * k && kept < w->room) {
            double least = INFINITY;
            for (size_t i = 0; i < kept; i++)
                least = number_at(dtype, w->list.logits, i) < least
                            ? number_at(dtype, w->list.logits, i)
                            : least;
            return least;
        }
    }
    sort(dtype, job, w, *count);
    return number_at(dtype, w->list.logits, (*count = k) - 1);
}

/* For a very small k, the list is kept sorted. */
TEMPLATE void insert(ps_dtype dtype, token_list list, size_t last, double logit, int64_t id) {
    for (; last && number_at(dtype, list.logits, last - 1) < logit; last--)
        place(dtype, list, last, number_at(dtype, list.logits, last - 1), list.ids[last - 1]);
    place(dtype, list, last, logit, id);
}

TEMPLATE void find_best(ps_dtype dtype, const softmax_job *job, const strip *s, size_t row,
                        size_t k, const softmax_workspace *w, top_workspace *top) {
    size_t count = 0, length = job->elements.count, size = (size_t)dtype_size(dtype);
    bool inserts = k <= MOST_INSERTED;
    size_t unconditional = inserts ? k : top->room;
    double bar = 0;
    for (size_t first = 0; first < length; first += CHUNK) {
        size_t n = min_size(length - first, CHUNK);
        const char *logits = load_chunk(dtype, job, s, row, first, n, w);
        for (size_t i = 0; i < n; i++) {
            if (first + i >= unconditional && !(number_at(dtype, logits, i) > bar) &&
                (length <= SHORT_ROW ||
                 (i += job->kernels->find_above(logits + i * size, n - i, bar)) == n))
                continue;
            double logit = number_at(dtype, logits, i) + 0.0; /* -0 ties with 0 */
            logit = isnan(logit) ? -INFINITY : logit;
            if (inserts) {
                count += count < k;
                insert(dtype, top->list, count - 1, logit, (int64_t)(first + i));
                bar = number_at(dtype, top->list.logits, count - 1);
            } else {
                place(dtype, top->list, count++, logit, (int64_t)(first + i));
                if (count == top->room && first + i + 1 < length)
                    bar = cut_back(dtype, job, top, k, &count);
            }
        }
    }
    if (!inserts && count > MOST_RANKED / 2 && count > k + k / 4)
        cut_back(dtype, job, top, k, &count);
    if (!inserts)
        sort(dtype, job, top, count);
}

TEMPLATE void write_top_as(ps_dtype dtype, const softmax_job *job, const strip *s,
                           const softmax_workspace *w) {
    const ps_array *out = &job->arrays[OUT];
    ptrdiff_t k = (ptrdiff_t)axis_size(out, -1), logprob_stride = axis_stride(out, -1),
              id_stride = axis_stride(&job->arrays[BESIDE], -1);
    arena scratch = w->top;
    top_workspace top = lay_out(job, &scratch);
    for (size_t row = 0; row < s->rows; row++) {
        find_best(dtype, job, s, row, (size_t)k, w, &top);
        normaliser normal = normaliser_of(job, row, w);
        char *logprob = matrix_row(&s->of[OUT], row), *id = matrix_row(&s->of[BESIDE], row);
        for (ptrdiff_t i = 0; i < k; i++) {
            write_real(out->dtype, logprob + i * logprob_stride,
                       log_probability(job, normal, number_at(dtype, top.list.logits, (size_t)i)));
            memcpy(id + i * id_stride, &top.list.ids[i], sizeof(int64_t));
        }
    }
}

void write_top(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    if (job->kernels->dtype == PS_F64)
        write_top_as(PS_F64, job, s, w);
    else
        write_top_as(PS_F32, job, s, w);
}
