/* The passes over a strip. A long row takes two: the first sums each block against the block's own
 * maximum, and once those sums are merged, the second writes the results. */
#include "softmax/job.h"

/* Where a row's results go: the caller's array, or the buffer. */
static void *destination(const softmax_job *job, const strip *s, size_t row, size_t block,
                         const softmax_workspace *w) {
    matrix buffer = buffered_rows(job, w);
    return job->direct_out ? output_block(job, s, row, block) : matrix_row(&buffer, row);
}

/* Each call can find the maxima of the block after its own, behind its arithmetic. */
static void sum_block(const softmax_job *job, const strip *s, size_t block, bool has_max,
                      bool finds_next_max, const softmax_workspace *w) {
    const real_kernels *k = job->kernels;
    exp_mode mode = job->op == PS_SOFTMAX   ? EXP_STORE
                    : job->op == PS_ENTROPY ? EXP_MOMENT
                                            : EXP_SUM;
    size_t n = block_length(job, block);
    size_t ahead = (s->rows * n + (finds_next_max ? n / 4 : 0)) * element_size(job);
    matrix x = load_elements(job, s, block * BLOCK, n, w);
    exp_sums *sums = w->block_sums + block;
    for (size_t row = 0; row < s->rows && !has_max; row++)
        sums[row * job->blocks].max = k->max(matrix_row(&x, row), n);
    for (size_t row = 0; row < s->rows; row++, sums += job->blocks) {
        const char *values = matrix_row(&x, row);
        if (job->streams)
            *sums = sum_while_streaming(job, values, sums->max, row, block, w);
        else
            *sums =
                k->exp_sum(mode, values, n, sums->max, &job->temperature,
                           job->result == EVERY_ELEMENT ? destination(job, s, row, block, w) : NULL,
                           values + ahead, finds_next_max ? &sums[1].max : NULL);
    }
}

void sum_blocks(const softmax_job *job, const strip *s, size_t first, size_t end,
                const softmax_workspace *w) {
    size_t whole_end =
        job->direct_in && !job->streams ? min_size(end, job->elements.count / BLOCK) : 0;
    for (size_t block = first; block < end; block++)
        sum_block(job, s, block, block > first && block < whole_end, block + 1 < whole_end, w);
}

static exp_sums merge_blocks(const softmax_job *job, const exp_sums *blocks, double *weights) {
    size_t top = 0;
    for (size_t i = 1; i < job->blocks; i++)
        top = blocks[i].max > blocks[top].max ? i : top;
    exp_sums row = blocks[top];
    weights[top] = 1;
    for (size_t i = 0; i < job->blocks; i++) {
        if (i == top)
            continue;
        double d = tempered(blocks[i].max, row.max, &job->temperature);
        double sum = blocks[i].high + blocks[i].low, weight = weights[i] = exp(d);
        row.low += weight * sum;
        row.moment += weight == 0 ? 0 : weight * (blocks[i].moment + d * sum);
    }
    return row;
}

void merge_rows(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    for (size_t row = 0; row < s->rows; row++)
        w->row_sums[row] = merge_blocks(job, w->block_sums + row * job->blocks,
                                        w->block_weights + row * job->blocks);
}

static void write_softmax_block(const softmax_job *job, const strip *s, size_t block,
                                const softmax_workspace *w) {
    if (!job->direct_out && job->blocks > 1)
        sum_blocks(job, s, block, block + 1, w); /* Other blocks have used the buffer since. */
    for (size_t row = 0; row < s->rows; row++) {
        double sum = w->row_sums[row].high + w->row_sums[row].low;
        double factor = sum == 0 ? 0 : w->block_weights[row * job->blocks + block] / sum;
        if (job->streams)
            defer_write(job, s, row, block, factor, w);
        else
            job->kernels->scale(destination(job, s, row, block, w), block_length(job, block),
                                factor);
    }
}

static void write_log_block(const softmax_job *job, const strip *s, size_t block,
                            const softmax_workspace *w) {
    size_t n = block_length(job, block);
    bool still_loaded = job->blocks == 1;
    matrix x = load_elements(job, s, block * BLOCK, still_loaded ? 0 : n, w);
    for (size_t row = 0; row < s->rows; row++)
        job->kernels->log_probs(matrix_row(&x, row), n, w->row_sums[row].max, &job->temperature,
                                log_of_sum(&w->row_sums[row]), destination(job, s, row, block, w));
}

/* Backwards, to begin with what is still in the cache, unless that is only a small part. */
void write_blocks(const softmax_job *job, const strip *s, size_t first, size_t end,
                  const softmax_workspace *w) {
    enum { CACHED_BLOCKS = 512 };
    for (size_t i = first; i < end; i++) {
        size_t block = job->blocks <= CACHED_BLOCKS ? first + end - 1 - i : i;
        (job->op == PS_SOFTMAX ? write_softmax_block : write_log_block)(job, s, block, w);
        store_elements(job, s, block * BLOCK, block_length(job, block), w);
    }
}

/* One kernel call does all the steps. */
static void run_whole_rows(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    const real_kernels *k = job->kernels;
    size_t n = job->elements.count;
    matrix x = load_elements(job, s, 0, n, w);
    if (!has_short_rows(job)) {
        matrix to =
            job->direct_out && job->result == EVERY_ELEMENT ? s->of[OUT] : buffered_rows(job, w);
        k->medium_rows(job->op, &x, s->rows, n, &job->temperature, &to, w->row_sums);
    } else if (job->in_lanes) {
        k->short_rows(job->op, w->values, job->pitch, s->rows, n, &job->temperature, w->row_sums);
    } else {
        for (size_t row = 0; row < s->rows; row++)
            k->short_row(job->op, matrix_row(&x, row), n, &job->temperature,
                         destination(job, s, row, 0, w), &w->row_sums[row]);
    }
    if (job->result == EVERY_ELEMENT)
        store_elements(job, s, 0, n, w);
}

void run_strip(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    if (job->elements.count <= MEDIUM_ROW) {
        run_whole_rows(job, s, w);
    } else if (needs_sums(job, s)) {
        sum_blocks(job, s, 0, job->blocks, w);
        merge_rows(job, s, w);
        if (job->result == EVERY_ELEMENT)
            write_blocks(job, s, 0, job->blocks, w);
    }
    if (job->result != EVERY_ELEMENT)
        write_row_results(job, s, w);
}
