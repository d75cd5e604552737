/* A batch of rows to sample from, with no history. */
#pragma once

#include "runtime/arena.h"
#include "sampling/rows.h"
#include "sampling/settings.h"

typedef struct {
    const kernel_table *table;
    ps_array logits;
    const ps_sampling_options *options;
    batch_shape batch;
    size_t draws;
    bool many_draws; /* enough to repay a CDF */
    bool shares_draws;
    const double *u;
    int64_t *ids;
    double *logprobs;
    ps_array probs;
} sample_job;

static inline double setting_of(const sample_job *job, size_t row, ps_setting which) {
    const ps_array *setting = &job->options->settings[which];
    return number_in(setting->dtype, batch_item(&job->batch, row, setting, 0));
}

/* A few distinct draws are made in turn from the weights, if there is one of at least this for
 * each. Beside it, those that have underflowed don't count. */
#define LEAST_HEAVY_WEIGHT 0x1p-40f

/* sample.c: through the pipeline. */
void sample_rows(const void *job, size_t first_row, size_t end, arena scratch);

/* short_rows.c. Short rows, as a policy's actions or a shopper's choices are, lie one to a lane. */
bool can_use_lanes(const sample_job *job);
/* It needs these before the scratch of sample_rows, to which it leaves unusual rows. */
size_t lane_scratch_bytes(const sample_job *job);
void sample_in_lanes(const void *job, size_t first_row, size_t end, arena scratch);
