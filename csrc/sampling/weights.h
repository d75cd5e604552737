/* Rows of weights, in double precision, and the job that goes through a batch of them. */
#pragma once

#include "kernels/table.h"

typedef struct weights_job weights_job;

typedef struct {
    double *weights, *spare; /* Each has room for MAX_LANES more than it needs. */
    uint32_t *guide;
} weights_workspace;

struct weights_job {
    ps_status (*run_row)(const weights_job *, size_t index, const weights_workspace *);
    ps_array weights, tokens, draft;
    batch_shape batch;
    size_t spare_size;
    const double *u;
    double *cdf;
    bool in_any_way, shares_draws;

    int64_t *ids;
    const real_kernels *f64;
    size_t n, ids_per_row, guide_size;
};

/* Fills in the job's last five fields, and runs it. */
int run_weights_job(weights_job job, const ps_array *ids);
/* Copies a row to `to`, perhaps scaled, and returns its sum: 0 for a bad row. */
double load_weights(const real_kernels *f64, const row_view *row, double *to);
/* The running sums, which may replace the weights. Returns the last id that has any weight. */
size_t accumulate(const double *weights, size_t n, double *sums);

/* without_replacement.c: the spare doubles that a row of n weights needs. */
size_t room_without_replacement(size_t n);
ps_status draw_without_replacement(const weights_job *job, size_t index,
                                   const weights_workspace *w);
