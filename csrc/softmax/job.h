/* A job of the softmax family, shared by the files that carry it out.
 *
 * Rows are taken a strip at a time, and long rows a block at a time. The arithmetic on a row
 * depends on its length alone, so its bits are the same in any layout, batch or thread. */
#ifndef PS_SOFTMAX_JOB_H
#define PS_SOFTMAX_JOB_H

#include "kernels/table.h"
#include "softmax/walk.h"

/* A block stays in the L1 cache between finding its maximum and its exponentials. */
enum { BLOCK = 2048, MAX_STRIP = SHORT_BATCH };

typedef enum { EVERY_ELEMENT, PER_ROW, AT_TARGET, AT_TOP } result_kind;

typedef struct {
    ps_softmax_op op;
    result_kind result;
    ps_array arrays[OPERANDS];
    temperature temperature;
    const real_kernels *kernels;
    walk rows, elements;
    size_t blocks, strips, strip_rows, pitch;
    /* Whether kernels can work on the caller's memory. If not, blocks pass through a buffer. */
    bool direct_in, direct_out;
    bool in_lanes; /* Each row is a column of the buffer. */
    bool streams;  /* See stream.c. */
} softmax_job;

/* Up to strip_rows rows of each operand. */
typedef struct {
    size_t rows;
    matrix of[OPERANDS];
    ptrdiff_t offsets[OPERANDS][MAX_STRIP];
} strip;

typedef struct {
    double logit;
    int64_t id;
} ranked_token;

typedef struct {
    char *values, *biases;
    exp_sums *block_sums, *row_sums;
    double *block_weights; /* exp(d) of each block's maximum */
    ranked_token *best;
    deferred_write *deferred; /* one for each of block_sums, and a spare buffer */
} softmax_workspace;

/* strips.c */
void plan_strips(softmax_job *job, uint64_t axes);
void find_strip(const softmax_job *job, size_t index, strip *s);
/* Into the buffer, unless they are direct. */
matrix load_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                     const softmax_workspace *w);
void store_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                    const softmax_workspace *w);

/* passes.c */
void run_strip(const softmax_job *job, const strip *s, const softmax_workspace *w);
/* Its steps for long rows, which threads can share out by blocks [first, end). */
void sum_blocks(const softmax_job *job, const strip *s, size_t first, size_t end,
                const softmax_workspace *w);
void merge_rows(const softmax_job *job, const strip *s, const softmax_workspace *w);
void write_blocks(const softmax_job *job, const strip *s, size_t first, size_t end,
                  const softmax_workspace *w);

/* stream.c */
bool should_stream(const softmax_job *job);
void start_stream(const softmax_job *job, const softmax_workspace *w);
exp_sums sum_while_streaming(const softmax_job *job, const void *x, double max, size_t row,
                             size_t block, const softmax_workspace *w);
void defer_write(const softmax_job *job, const strip *s, size_t row, size_t block, double factor,
                 const softmax_workspace *w);
void finish_stream(const softmax_job *job, const softmax_workspace *w);

/* results.c */
bool needs_sums(const softmax_job *job, const strip *s);
void write_row_results(const softmax_job *job, const strip *s, const softmax_workspace *w);

static inline bool has_short_rows(const softmax_job *job) {
    return job->elements.count <= SHORT_ROW;
}

static inline size_t element_size(const softmax_job *job) {
    return (size_t)dtype_size(job->kernels->dtype);
}

static inline size_t block_length(const softmax_job *job, size_t block) {
    return min_size(job->elements.count - block * BLOCK, BLOCK);
}

static inline matrix buffered_rows(const softmax_job *job, const softmax_workspace *w) {
    ptrdiff_t size = (ptrdiff_t)element_size(job);
    return (matrix){w->values, job->kernels->dtype, (ptrdiff_t)job->pitch * size, size, NULL};
}

static inline char *output_block(const softmax_job *job, const strip *s, size_t row, size_t block) {
    return matrix_row(&s->of[OUT], row) + block * BLOCK * element_size(job);
}

#endif
