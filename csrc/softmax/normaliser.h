/* What turns a logit into a log-probability, once its row has been summed. */
#pragma once

#include "softmax/job.h"

typedef struct {
    double max, log_sum;
} normaliser;

static inline normaliser normaliser_of(const softmax_job *job, size_t row,
                                       const softmax_workspace *w) {
    if (has_long_rows(job))
        return (normaliser){w->row_sums[row].max, log_of_sum(&w->row_sums[row])};
    row_view results = {w->row_results, job->kernels->dtype, (ptrdiff_t)element_size(job),
                        ROW_RESULTS};
    return (normaliser){real_at(&results, MAXIMA + row), real_at(&results, LOG_SUMS + row)};
}

static inline double log_probability(const softmax_job *job, normaliser n, double logit) {
    if (job->temperature.value == 1 && isfinite(n.max))
        return (logit - n.max) - n.log_sum;
    return tempered(logit, n.max, &job->temperature) - n.log_sum;
}
