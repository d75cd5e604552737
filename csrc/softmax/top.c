/* The k best tokens of each row. A list takes in the tokens that beat the k-th best so far, so
 * memory is O(k), and time is O(n) in any order of the logits. */
#include "softmax/normaliser.h"
#include "softmax/passes.h"

typedef struct {
    token_list list;
    sort_workspace sort;
    size_t room; /* for tokens in the list */
} top_workspace;

/* The sort reads a vector beyond either end of an array of numbers. */
static void *take_numbers(const softmax_job *job, size_t count, arena *a) {
    char *numbers = arena_take(a, count + 2 * MAX_LANES, element_size(job));
    return numbers ? numbers + MAX_LANES * element_size(job) : NULL;
}

static top_workspace allocate_scratch(const softmax_job *job, arena *a) {
    size_t k = axis_size(&job->arrays[OUT], -1);
    size_t room = k <= MOST_INSERTED ? k : max_size(TOP_ROOM_FACTOR * k, LEAST_TOP_ROOM);
    /* A row not much longer than a list is taken whole and sorted once. One best needs no sort. */
    size_t n = job->elements.count;
    top_workspace w = {.room = k > 1 && n <= 2 * max_size(room, LEAST_TOP_ROOM) ? n : room};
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

void measure_top(const softmax_job *job, arena *a) { allocate_scratch(job, a); }

TEMPLATE double number_at(ps_dtype dtype, const char *numbers, size_t i) {
    return read_real(dtype, numbers + i * (size_t)dtype_size(dtype));
}

TEMPLATE void put_token(ps_dtype dtype, token_list to, size_t index, double logit, int64_t id) {
    write_real(dtype, (char *)to.logits + index * (size_t)dtype_size(dtype), logit);
    to.ids[index] = id;
}

/* The logit as it is ranked: -0 ties with 0, and a NaN comes last. */
TEMPLATE double comparable(double logit) { return isnan(logit) ? -INFINITY : logit + 0.0; }

/* One byte of an integer that falls as the logit rises. */
TEMPLATE size_t digit_at(ps_dtype dtype, const char *logits, size_t i, size_t byte) {
    int64_t bits =
        read_integer(dtype == PS_F64 ? PS_I64 : PS_I32, logits + i * (size_t)dtype_size(dtype));
    uint64_t magnitude = dtype == PS_F64 ? INT64_MAX : INT32_MAX;
    uint64_t key = (uint64_t)bits ^ (bits < 0 ? 0 : magnitude);
    return key >> 8 * byte & 255;
}

TEMPLATE void radix_sort(ps_dtype dtype, top_workspace *top, size_t count) {
    /* Count how often each digit occurs in each byte. */
    size_t bytes = (size_t)dtype_size(dtype), starts[sizeof(double)][256];
    memset(starts, 0, bytes * sizeof *starts);
    for (size_t i = 0; i < count; i++)
        for (size_t byte = 0; byte < bytes; byte++)
            starts[byte][digit_at(dtype, top->list.logits, i, byte)]++;

    for (size_t byte = 0; byte < bytes; byte++) {
        /* Turn the counts into the place where each digit's tokens start. */
        size_t *start = starts[byte];
        for (size_t digit = 0, total = 0; digit < 256; digit++) {
            total += start[digit];
            start[digit] = total - start[digit];
        }
        /* Deal the tokens into the spare list, which then becomes the list. */
        token_list from = top->list, to = top->sort.spare;
        for (size_t i = 0; i < count; i++) {
            size_t place = start[digit_at(dtype, from.logits, i, byte)]++;
            put_token(dtype, to, place, number_at(dtype, from.logits, i), from.ids[i]);
        }
        top->list = to;
        top->sort.spare = from;
    }
}

/* Lets a token take the place of the last in a sorted list of k. Returns the new last logit. */
TEMPLATE double insert(ps_dtype dtype, token_list list, size_t k, double logit, int64_t id) {
    size_t place = k - 1;
    for (; place && number_at(dtype, list.logits, place - 1) < logit; place--)
        put_token(dtype, list, place, number_at(dtype, list.logits, place - 1),
                  list.ids[place - 1]);
    put_token(dtype, list, place, logit, id);
    return number_at(dtype, list.logits, k - 1);
}

TEMPLATE void insertion_sort(ps_dtype dtype, token_list list, size_t count, size_t k) {
    for (size_t i = 1; i < count; i++) {
        double logit = number_at(dtype, list.logits, i);
        if (i < k || logit > number_at(dtype, list.logits, k - 1))
            insert(dtype, list, min_size(i + 1, k), logit, list.ids[i]);
    }
}

/* Puts the k best of the list first, in order, and returns the last one's logit. The kernel's sort
 * is quickest for all but a few tokens, and declines crowded logits. Ties stay in order of id. */
TEMPLATE double sort_list(ps_dtype dtype, const softmax_job *job, top_workspace *top, size_t count,
                          size_t k) {
    if (count < MOST_INSERTED)
        insertion_sort(dtype, top->list, count, k);
    else if (!job->kernels->sort_best(top->list, count, k, &top->sort))
        radix_sort(dtype, top, count);
    return number_at(dtype, top->list.logits, k - 1);
}

/* Copies n tokens, from id `first` on, to the same places in the list. Compilers vectorise it. */
TEMPLATE void take_all(ps_dtype dtype, token_list list, const char *logits, size_t first,
                       size_t n) {
    for (size_t i = 0; i < n; i++)
        write_real(dtype, (char *)list.logits + (first + i) * (size_t)dtype_size(dtype),
                   comparable(number_at(dtype, logits, i)));
    for (size_t id = first; id < first + n; id++)
        list.ids[id] = (int64_t)id;
}

/* Gives n plain logits of a row, from `first` on, with the hidden ones at -inf. */
TEMPLATE const char *load_chunk(ps_dtype dtype, const softmax_job *job, const strip *s, size_t row,
                                size_t first, size_t n, const softmax_workspace *w) {
    matrix x = submatrix(&s->of[X], row, first), where = s->of[WHERE];
    if (is_c_array(&x, 0, dtype) && !where.dtype)
        return matrix_row(&x, 0);
    job->kernels->read(&x, 1, n, w->values, 0);
    if (where.dtype) {
        where = submatrix(&where, row, first);
        job->kernels->read(&where, 1, n, w->biases, 0);
        job->kernels->hide(w->values, w->biases, n);
    }
    return w->values;
}

/* Leaves the row's k best at the start of the list, in order. A list with no spare room is kept
 * sorted. Any other takes tokens as they come, and is sorted when it is full. */
TEMPLATE void find_best(ps_dtype dtype, const softmax_job *job, const strip *s, size_t row,
                        size_t k, const softmax_workspace *w, top_workspace *top) {
    size_t count = 0, room = top->room;
    double bar = 0;
    for (size_t chunk = 0; chunk < job->chunks; chunk++) {
        size_t first = chunk * CHUNK, n = chunk_length(job, chunk), i = 0;
        const char *logits = load_chunk(dtype, job, s, row, first, n, w);

        /* The first tokens of the row fill the list. */
        if (first < room) {
            i = min_size(room - first, n);
            take_all(dtype, top->list, logits, first, i);
            count += i;
        }
        for (; i < n; i++) {
            /* A full list is cut back to its k best. The last of those is the bar to beat. */
            if (room > k ? count == room : first + i == k) {
                bar = sort_list(dtype, job, top, count, k);
                count = k;
            }
            if (!(number_at(dtype, logits, i) > bar))
                i += job->kernels->find_above(logits + i * (size_t)dtype_size(dtype), n - i, bar);
            if (i == n)
                break;
            double logit = comparable(number_at(dtype, logits, i));
            if (room > k)
                put_token(dtype, top->list, count++, logit, (int64_t)(first + i));
            else
                bar = insert(dtype, top->list, k, logit, (int64_t)(first + i));
        }
    }
    sort_list(dtype, job, top, count, k);
}

TEMPLATE void write_logprobs(ps_dtype dtype, const softmax_job *job, const char *logits, size_t k,
                             normaliser n, char *to) {
    const ps_array *out = &job->arrays[OUT];
    ptrdiff_t stride = axis_stride(out, -1), size = dtype_size(dtype);
    /* The usual case has a loop of its own, which compilers vectorise. */
    if (n.temperature == 1 && isfinite(n.max) && out->dtype == dtype && stride == size) {
        for (size_t i = 0; i < k; i++)
            write_real(dtype, to + i * (size_t)size,
                       (number_at(dtype, logits, i) - n.max) - n.log_sum);
        return;
    }
    for (size_t i = 0; i < k; i++)
        write_real(out->dtype, to + (ptrdiff_t)i * stride,
                   log_probability(n, number_at(dtype, logits, i)));
}

TEMPLATE void write_top_as(ps_dtype dtype, const softmax_job *job, const strip *s,
                           const softmax_workspace *w) {
    size_t k = axis_size(&job->arrays[OUT], -1);
    ptrdiff_t id_stride = axis_stride(&job->arrays[EXTRA], -1);
    arena scratch = w->top;
    top_workspace top = allocate_scratch(job, &scratch);
    for (size_t row = 0; row < s->rows; row++) {
        find_best(dtype, job, s, row, k, w, &top);
        write_logprobs(dtype, job, top.list.logits, k, normaliser_of(job, row, w),
                       matrix_row(&s->of[OUT], row));
        char *to = matrix_row(&s->of[EXTRA], row);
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
