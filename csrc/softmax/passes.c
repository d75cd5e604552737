#include "softmax/passes.h"

#include "softmax/stream.h"
#include "softmax/strips.h"

/* Where a row's results go: the caller's array, or the buffer. */
static void *destination(const softmax_job *job, const strip *s, size_t row, size_t chunk,
                         const softmax_workspace *w) {
    matrix buffer = buffered_rows(job, w->values);
    return job->direct_out ? output_chunk(job, s, row, chunk) : matrix_row(&buffer, row);
}

/* Sums one chunk of each row. While the kernel computes, it can also find the maximum of the next
 * chunk, whose call then `has_max`. */
static void sum_chunk(const softmax_job *job, const strip *s, size_t chunk, bool has_max,
                      bool finds_next_max, const softmax_workspace *w) {
    const real_kernels *k = job->kernels;
    exp_mode mode = job->op == PS_SOFTMAX           ? EXP_STORE
                    : job->op == PS_SOFTMAX_AND_LSE ? EXP_STORE_AND_LOSS
                    : job->op == PS_ENTROPY         ? EXP_ENTROPY
                                                    : EXP_SUM;
    size_t n = chunk_length(job, chunk);
    size_t ahead = (s->rows * n + (finds_next_max ? n / 4 : 0)) * element_size(job);
    matrix x = load_elements(job, s, chunk * CHUNK, n, w);
    exp_sums *sums = w->chunk_sums + chunk;
    for (size_t row = 0; row < s->rows && !has_max; row++)
        sums[row * job->chunks].max = k->maximum(matrix_row(&x, row), n);
    for (size_t row = 0; row < s->rows; row++, sums += job->chunks) {
        const char *values = matrix_row(&x, row);
        if (job->streams)
            *sums = sum_while_streaming(job, values, sums->max, row, chunk, w);
        else
            *sums =
                k->exp_sum(mode, values, n, sums->max, &job->temperature,
                           job->result == EVERY_ELEMENT ? destination(job, s, row, chunk, w) : NULL,
                           values + ahead, finds_next_max ? &sums[1].max : NULL);
    }
}

void sum_chunks(const softmax_job *job, const strip *s, size_t first, size_t end,
                const softmax_workspace *w) {
    size_t whole_end =
        job->direct_in && !job->streams ? min_size(end, job->elements.count / CHUNK) : 0;
    for (size_t chunk = first; chunk < end; chunk++)
        sum_chunk(job, s, chunk, chunk > first && chunk < whole_end, chunk + 1 < whole_end, w);
}

static exp_sums merge_chunks(const softmax_job *job, const exp_sums *chunks, double *weights) {
    size_t top = 0;
    for (size_t i = 1; i < job->chunks; i++)
        top = chunks[i].max > chunks[top].max ? i : top;
    exp_sums row = chunks[top];
    weights[top] = 1;
    for (size_t i = 0; i < job->chunks; i++) {
        if (i == top)
            continue;
        double d = tempered(chunks[i].max, row.max, &job->temperature);
        double sum = chunks[i].high + chunks[i].low, weight = weights[i] = exp(d);
        row.low += weight * sum;
        double side_sum = chunks[i].side_sum + (job->op == PS_ENTROPY ? d * sum : 0);
        row.side_sum += weight == 0 ? 0 : weight * side_sum;
    }
    return row;
}

void merge_rows(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    for (size_t row = 0; row < s->rows; row++)
        w->row_sums[row] = merge_chunks(job, w->chunk_sums + row * job->chunks,
                                        w->chunk_weights + row * job->chunks);
}

static void write_softmax_chunk(const softmax_job *job, const strip *s, size_t chunk,
                                const softmax_workspace *w) {
    if (!job->direct_out && job->chunks > 1)
        sum_chunks(job, s, chunk, chunk + 1, w); /* Other chunks have used the buffer since. */
    for (size_t row = 0; row < s->rows; row++) {
        double sum = w->row_sums[row].high + w->row_sums[row].low;
        double factor = sum == 0 ? 0 : w->chunk_weights[row * job->chunks + chunk] / sum;
        if (job->streams)
            defer_write(job, s, row, chunk, factor, w);
        else
            job->kernels->scale(destination(job, s, row, chunk, w), chunk_length(job, chunk),
                                factor);
    }
}

static void write_log_chunk(const softmax_job *job, const strip *s, size_t chunk,
                            const softmax_workspace *w) {
    size_t n = chunk_length(job, chunk);
    bool still_loaded = job->chunks == 1;
    matrix x = load_elements(job, s, chunk * CHUNK, still_loaded ? 0 : n, w);
    for (size_t row = 0; row < s->rows; row++)
        job->kernels->log_probs(matrix_row(&x, row), n, w->row_sums[row].max, &job->temperature,
                                log_of_sum(&w->row_sums[row]), destination(job, s, row, chunk, w));
}

/* It goes backwards if much of the row is still in the cache. */
void write_chunks(const softmax_job *job, const strip *s, size_t first, size_t end,
                  const softmax_workspace *w) {
    for (size_t i = first; i < end; i++) {
        size_t chunk = job->chunks <= CACHED_CHUNKS ? first + end - 1 - i : i;
        (is_softmax(job->op) ? write_softmax_chunk : write_log_chunk)(job, s, chunk, w);
        store_elements(job, s, chunk * CHUNK, chunk_length(job, chunk), w);
    }
}

static const double *load_temperatures(const softmax_job *job, const strip *s,
                                       const softmax_workspace *w) {
    job->table->f64->read_transposed(&s->of[TEMPERATURES], s->rows, 1, w->temperatures, 0);
    for (size_t row = s->rows; row % MAX_LANES; row++)
        w->temperatures[row] = 1;
    return w->temperatures;
}

/* One kernel call does all the steps. */
static void run_whole_rows(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    const real_kernels *k = job->kernels;
    size_t n = job->elements.count;
    matrix x = load_elements(job, s, 0, n, w);
    matrix to = job->direct_out ? s->of[OUT] : buffered_rows(job, w->values);
    if (job->in_lanes) {
        lane_rows rows = {{x.data, x.column_stride, walk_run_step(&job->rows, X)},
                          {to.data, to.column_stride, walk_run_step(&job->rows, OUT)},
                          s->runs,
                          s->rows,
                          n,
                          has_temperatures(job) ? load_temperatures(job, s, w) : NULL};
        k->rows_in_lanes(job->op, &rows, &job->temperature, job->direct_in ? w->kept : NULL,
                         has_row_results(job) ? w->row_results : NULL);
    } else if (!has_short_rows(job)) {
        size_t lengths[MAX_STRIP];
        for (size_t row = 0; row < s->rows; row++)
            lengths[row] = n;
        medium_job rows = {x, to, s->rows, lengths, w->kept, kept_pitch(job), job->streams};
        k->medium_rows(job->op, &rows, &job->temperature, w->row_results);
    } else {
        for (size_t row = 0; row < s->rows; row++)
            k->short_row(job->op, matrix_row(&x, row), n, &job->temperature, matrix_row(&to, row),
                         w->row_results, row);
    }
    if (job->result == EVERY_ELEMENT)
        store_elements(job, s, 0, n, w);
}

void run_strip(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    if (job->result == WEIGHTED) {
        run_weighted(job, s, w);
        return;
    }
    if (job->result == DIVERGENCE) {
        diverge_chunks(job, s, 0, job->chunks, w);
        write_divergences(job, s, w);
        return;
    }
    if (!has_long_rows(job)) {
        run_whole_rows(job, s, w);
    } else if (needs_sums(job, s)) {
        sum_chunks(job, s, 0, job->chunks, w);
        merge_rows(job, s, w);
        if (job->result == EVERY_ELEMENT)
            write_chunks(job, s, 0, job->chunks, w);
    }
    if (has_row_results(job))
        write_row_results(job, s, w);
}
