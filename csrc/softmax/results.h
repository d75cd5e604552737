/* The results that follow from a row's sums: log-sum-exp, entropy and chosen log-probabilities. */
#ifndef PS_SOFTMAX_RESULTS_H
#define PS_SOFTMAX_RESULTS_H

#include "softmax/job.h"

bool needs_sums(const softmax_job *job, const strip *s);
void write_row_results(const softmax_job *job, const strip *s, const softmax_workspace *w);
/* The log-sum-exps or entropies of rows that a kernel has taken whole. */
void write_whole_row_results(const softmax_job *job, const matrix *to, size_t rows,
                             const softmax_workspace *w);

#endif
