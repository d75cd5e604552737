/* The passes over a strip. A long row takes two: the first sums each chunk against the chunk's own
 * maximum, and once those sums are merged, the second writes the results. */
#ifndef PS_SOFTMAX_PASSES_H
#define PS_SOFTMAX_PASSES_H

#include "softmax/job.h"

void run_strip(const softmax_job *job, const strip *s, const softmax_workspace *w);
/* The steps of run_strip for long rows. Threads share them by taking chunks [first, end). */
void sum_chunks(const softmax_job *job, const strip *s, size_t first, size_t end,
                const softmax_workspace *w);
void merge_rows(const softmax_job *job, const strip *s, const softmax_workspace *w);
void write_chunks(const softmax_job *job, const strip *s, size_t first, size_t end,
                  const softmax_workspace *w);

#endif
