/* log |sum of b * exp(x)|, and its sign. */
#ifndef PS_SOFTMAX_WEIGHTED_H
#define PS_SOFTMAX_WEIGHTED_H

#include "softmax/job.h"

void run_weighted(const softmax_job *job, const strip *s, const softmax_workspace *w);

#endif
