/* The k best tokens of each row. A list takes in the tokens that beat the k-th best so far, so
 * memory is O(k), and time is O(n) in any order of the logits. */
#ifndef PS_SOFTMAX_TOP_H
#define PS_SOFTMAX_TOP_H

#include "softmax/job.h"

void measure_top(const softmax_job *job, arena *a);
void write_top(const softmax_job *job, const strip *s, const softmax_workspace *w);

#endif
