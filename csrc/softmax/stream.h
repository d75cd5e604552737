/* An output too large for the cache is written past it, which spares reading each line only to
 * overwrite it. A strip's exponentials wait in the buffer, and leave while those of the thread's
 * next strip are computed, so that memory and arithmetic work at the same time. */
#pragma once

#include "softmax/job.h"

bool should_stream(const softmax_job *job);
/* None for medium rows, whose kernel streams them itself. */
size_t deferred_chunks(const softmax_job *job);
void start_stream(const softmax_job *job, const softmax_workspace *w);
exp_sums sum_while_streaming(const softmax_job *job, const void *x, double max, size_t row,
                             size_t chunk, const softmax_workspace *w);
void defer_write(const softmax_job *job, const strip *s, size_t row, size_t chunk, double factor,
                 const softmax_workspace *w);
void finish_stream(const softmax_job *job, const softmax_workspace *w);
