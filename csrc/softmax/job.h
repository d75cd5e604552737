/* A job of the softmax family, shared by the files that carry it out.
 *
 * Rows are taken a strip at a time, and long rows a chunk at a time. The arithmetic on a row
 * depends on its length alone, so its bits are the same in any layout, batch or thread. */
#ifndef PS_SOFTMAX_JOB_H
#define PS_SOFTMAX_JOB_H

#include "kernels/table.h"
#include "runtime/arena.h"
#include "runtime/fp_mode.h"
#include "softmax/walk.h"

/* A chunk stays in the cache between finding its maximum and its exponentials. Shorter ones lose
 * more to their sums across lanes. */
enum { CHUNK = 4096, MAX_STRIP = SHORT_BATCH };

typedef enum { EVERY_ELEMENT, PER_ROW, WEIGHTED, AT_TARGET, AT_TOP } result_kind;

typedef struct {
    ps_softmax_op op;
    result_kind result;
    ps_array arrays[OPERANDS];
    temperature temperature;
    const kernel_table *table;
    const real_kernels *kernels;
    walk rows, elements;
    size_t chunks, strips, strip_rows, strip_runs, pitch;
    /* Whether kernels can work on the caller's memory. If not, chunks pass through a buffer. */
    bool direct_in, direct_out;
    bool in_lanes;     /* Each row is a column, of the buffer or of a direct operand. */
    bool follows_runs; /* If not, a strip lists where each of its rows is. */
    bool streams;      /* See stream.c. */
} softmax_job;

/* Up to strip_rows rows of each operand. Rows in lanes that need no buffer may come in several
 * runs of that many. */
typedef struct {
    size_t rows, runs;
    matrix of[OPERANDS];
    ptrdiff_t offsets[OPERANDS][MAX_STRIP];
} strip;

typedef struct {
    char *values, *biases, *factors;
    char *kept;        /* for rows_in_lanes */
    char *row_results; /* of rows that are taken whole */
    exp_sums *chunk_sums, *row_sums;
    double *chunk_weights; /* exp(d) of each chunk's maximum */
    arena top;
    deferred_write *deferred; /* one for each of chunk_sums, and a spare buffer */
} softmax_workspace;

/* softmax.c */
softmax_workspace lay_out_workspace(const softmax_job *job, arena *a);
#define NANOSECONDS_PER_ELEMENT 0.35

/* segments.c */
ps_status run_segments(softmax_job *job, uint64_t axes, const ps_array *lengths, fp_mode_name mode);

/* reorder.c */
bool is_c_contiguous(const ps_array *a);
void copy_in_c_order(const ps_array *from, char *to);

/* strips.c */
void split_axes(softmax_job *job, uint64_t axes);
void plan_strips(softmax_job *job);
/* Makes a planned job take one row at a time, of any length up to its own. */
void plan_single_rows(softmax_job *job);
void move_elements(const softmax_job *job, const strip *s, operand which, size_t first,
                   size_t count, char *buffer);
void find_strip(const softmax_job *job, size_t index, strip *s);
/* Into the buffer, unless they are direct. */
matrix load_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                     const softmax_workspace *w);
void store_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                    const softmax_workspace *w);

/* passes.c */
void run_strip(const softmax_job *job, const strip *s, const softmax_workspace *w);
/* Its steps for long rows, which threads can share out by chunks [first, end). */
void sum_chunks(const softmax_job *job, const strip *s, size_t first, size_t end,
                const softmax_workspace *w);
void merge_rows(const softmax_job *job, const strip *s, const softmax_workspace *w);
void write_chunks(const softmax_job *job, const strip *s, size_t first, size_t end,
                  const softmax_workspace *w);

/* stream.c */
bool should_stream(const softmax_job *job);
void start_stream(const softmax_job *job, const softmax_workspace *w);
exp_sums sum_while_streaming(const softmax_job *job, const void *x, double max, size_t row,
                             size_t chunk, const softmax_workspace *w);
void defer_write(const softmax_job *job, const strip *s, size_t row, size_t chunk, double factor,
                 const softmax_workspace *w);
void finish_stream(const softmax_job *job, const softmax_workspace *w);

/* results.c */
bool needs_sums(const softmax_job *job, const strip *s);
void write_row_results(const softmax_job *job, const strip *s, const softmax_workspace *w);

typedef struct {
    double max, log_sum;
} normaliser;
normaliser normaliser_of(const softmax_job *job, size_t row, const softmax_workspace *w);

static inline double log_probability(const softmax_job *job, normaliser n, double logit) {
    if (job->temperature.value == 1 && isfinite(n.max))
        return (logit - n.max) - n.log_sum;
    return tempered(logit, n.max, &job->temperature) - n.log_sum;
}

/* top.c */
void measure_top(const softmax_job *job, arena *a);
void write_top(const softmax_job *job, const strip *s, const softmax_workspace *w);

/* weighted.c */
void run_weighted(const softmax_job *job, const strip *s, const softmax_workspace *w);

static inline bool has_short_rows(const softmax_job *job) {
    return job->elements.count <= SHORT_ROW;
}

static inline size_t element_size(const softmax_job *job) {
    return (size_t)dtype_size(job->kernels->dtype);
}

static inline size_t chunk_length(const softmax_job *job, size_t chunk) {
    return min_size(job->elements.count - chunk * CHUNK, CHUNK);
}

static inline matrix buffered_rows(const softmax_job *job, const softmax_workspace *w) {
    ptrdiff_t size = (ptrdiff_t)element_size(job);
    ptrdiff_t pitch = (ptrdiff_t)job->pitch * size;
    return (matrix){w->values, job->kernels->dtype, job->in_lanes ? size : pitch,
                    job->in_lanes ? pitch : size, NULL};
}

static inline char *output_chunk(const softmax_job *job, const strip *s, size_t row, size_t chunk) {
    return matrix_row(&s->of[OUT], row) + chunk * CHUNK * element_size(job);
}

#endif
