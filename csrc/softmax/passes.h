/* The passes over a strip. A long row takes two: the first sums each chunk against the chunk's own
 * maximum, and once those sums are merged, the second writes the results. */
#pragma once

#include "softmax/job.h"

void run_strip(const softmax_job *job, const strip *s, const softmax_workspace *w);
/* The steps of run_strip for long rows. Threads share them by taking chunks [first, end). */
typedef void chunk_pass(const softmax_job *job, const strip *s, size_t first, size_t end,
                        const softmax_workspace *w);
chunk_pass sum_chunks;
void merge_rows(const softmax_job *job, const strip *s, const softmax_workspace *w);
chunk_pass write_chunks;

/* results.c */
bool needs_sums(const softmax_job *job, const strip *s);
void write_row_results(const softmax_job *job, const strip *s, const softmax_workspace *w);
/* The log-sum-exps or entropies of rows that a kernel has taken whole. */
void write_whole_row_results(const softmax_job *job, const matrix *to, size_t rows,
                             const softmax_workspace *w);

/* top.c */
void measure_top(const softmax_job *job, arena *a);
void write_top(const softmax_job *job, const strip *s, const softmax_workspace *w);

/* weighted.c */
void run_weighted(const softmax_job *job, const strip *s, const softmax_workspace *w);

/* divergence.c */
chunk_pass diverge_chunks;
void write_divergences(const softmax_job *job, const strip *s, const softmax_workspace *w);
