/* KL(softmax(x) || softmax(y)), where y is the job's second array. */
#ifndef PS_SOFTMAX_DIVERGENCE_H
#define PS_SOFTMAX_DIVERGENCE_H

#include "softmax/job.h"

void run_divergence(const softmax_job *job, const strip *s, const softmax_workspace *w);

#endif
