/* What turns a logit into a log-probability, once its row has been summed. */
#pragma once

#include "softmax/job.h"

typedef struct {
    double max, log_sum, temperature;
} normaliser;

static inline double temperature_of(const softmax_job *job, size_t row,
                                    const softmax_workspace *w) {
    return job->in_lanes && has_temperatures(job) ? w->temperatures[row] : job->temperature.value;
}

static inline normaliser normaliser_of(const softmax_job *job, size_t row,
                                       const softmax_workspace *w) {
    if (has_long_rows(job))
        return (normaliser){w->row_sums[row].max, log_of_sum(&w->row_sums[row]),
                            job->temperature.value};
    row_view results = {w->row_results, job->kernels->dtype, (ptrdiff_t)element_size(job),
                        ROW_RESULTS};
    return (normaliser){real_at(&results, MAXIMA + row), real_at(&results, LOG_SUMS + row),
                        temperature_of(job, row, w)};
}

static inline double log_probability(normaliser n, double logit) {
    if (n.temperature == 1 && isfinite(n.max))
        return (logit - n.max) - n.log_sum;
    temperature t = make_temperature(n.temperature);
    return tempered(logit, n.max, &t) - n.log_sum;
}
