/* A job of the softmax family, shared by the files that carry it out.
 *
 * Rows are taken a strip at a time, and long rows a chunk at a time. The arithmetic on a row
 * depends on its length alone, so its bits are the same in any layout, batch or thread. */
#pragma once

#include <stdatomic.h>

#include "kernels/table.h"
#include "runtime/arena.h"
#include "runtime/fp_mode.h"
#include "softmax/walk.h"

enum { MAX_STRIP = SHORT_BATCH };

typedef enum { EVERY_ELEMENT, PER_ROW, WEIGHTED, DIVERGENCE, AT_TARGET, AT_TOP } result_kind;

typedef struct {
    ps_softmax_op op;
    result_kind result;
    ps_array arrays[OPERANDS];
    temperature temperature;
    const kernel_table *table;
    const real_kernels *kernels;
    bool needs_double; /* at any temperature */
    walk rows, elements;
    const walk *targets; /* those of one row */
    size_t chunks;       /* in a row */
    size_t strips, strip_rows, strip_runs;
    size_t pitch; /* from one line of a buffer to the next, in elements */
    /* Whether kernels can work on the caller's memory. If not, chunks pass through a buffer. */
    bool direct_in, direct_second, direct_out;
    bool in_lanes;     /* Kernels take one row to a lane, so a buffer holds each as a column. */
    bool follows_runs; /* A strip's rows are evenly spaced. If not, it lists where each is. */
    bool streams;      /* See stream.h. */
    atomic_bool *out_of_memory; /* See weighted.c. */
} softmax_job;

/* Up to strip_rows rows of each operand. If the rows lie in lanes and need no buffer, a strip takes
 * that many from each of several runs. */
typedef struct {
    size_t rows, runs;
    matrix of[OPERANDS];
    ptrdiff_t offsets[OPERANDS][MAX_STRIP];
} strip;

typedef struct {
    char *values, *biases, *second;
    char *kept;           /* for rows_in_lanes and medium_rows */
    double *temperatures; /* of a strip in lanes, if its rows have their own */
    char *row_results;    /* of rows that are taken whole */
    exp_sums *chunk_sums, *row_sums;
    double *chunk_weights;              /* exp(d) of each chunk's maximum */
    divergence_sums *chunk_divergences; /* [chunk][row] */
    arena top;
    deferred_write *deferred; /* one for each of chunk_sums, and a spare buffer */
} softmax_workspace;

/* A log-probability near 0 may be subnormal, but a probability that small is allowed to be 0. */
static inline fp_mode_name fp_mode_for(ps_softmax_op op, ps_dtype real) {
    return is_softmax(op) && real == PS_F32 ? FP_FLUSH : FP_IEEE;
}

static inline fp_mode_name mode_of(const softmax_job *job) {
    return fp_mode_for(job->op, job->kernels->dtype);
}

/* Chooses the kernels. The temperature's other fields are found later, in the job's own mode. */
static inline void set_temperature(softmax_job *job, double divisor) {
    /* Without FMA, dividing by a temperature would cost float one rounding too many. */
    bool in_double = job->needs_double || divisor < LEAST_FLOAT_TEMPERATURE ||
                     (divisor != 1 && !job->table->f32->fused_fma);
    job->kernels = in_double ? job->table->f64 : job->table->f32;
    job->temperature.value = divisor;
}

static inline bool has_short_rows(const softmax_job *job) {
    return job->elements.count <= SHORT_ROW;
}

static inline bool has_long_rows(const softmax_job *job) {
    return job->elements.count > longest_medium_row(job->kernels->dtype);
}

/* Such jobs compute in double, and take each row by itself unless it is short. */
static inline bool has_second(const softmax_job *job) { return job->arrays[SECOND].dtype; }

/* Whether a softmax or its log also gives each row's log-sum-exp. */
static inline bool has_lse(const softmax_job *job) {
    return job->result == EVERY_ELEMENT && job->arrays[EXTRA].dtype;
}

static inline bool has_temperatures(const softmax_job *job) {
    return job->arrays[TEMPERATURES].dtype;
}

static inline bool has_row_results(const softmax_job *job) {
    return job->result != EVERY_ELEMENT || has_lse(job);
}

static inline size_t element_size(const softmax_job *job) {
    return (size_t)dtype_size(job->kernels->dtype);
}

static inline size_t chunk_length(const softmax_job *job, size_t chunk) {
    return min_size(job->elements.count - chunk * CHUNK, CHUNK);
}

static inline size_t kept_pitch(const softmax_job *job) {
    return round_up(job->pitch, 2 * MAX_LANES);
}

static inline matrix buffered_rows(const softmax_job *job, char *buffer) {
    ptrdiff_t size = (ptrdiff_t)element_size(job);
    ptrdiff_t pitch = (ptrdiff_t)job->pitch * size;
    return (matrix){buffer, job->kernels->dtype, job->in_lanes ? size : pitch,
                    job->in_lanes ? pitch : size, NULL};
}

static inline char *output_chunk(const softmax_job *job, const strip *s, size_t row, size_t chunk) {
    return matrix_row(&s->of[OUT], row) + chunk * CHUNK * element_size(job);
}
