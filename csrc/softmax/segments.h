/* Rows that are cut into segments. Each segment gets the bits that it would as a row of its own:
 * short ones share the lanes, filled up with -inf, plain medium ones share a kernel call, and the
 * others go one by one. */
#ifndef PS_SOFTMAX_SEGMENTS_H
#define PS_SOFTMAX_SEGMENTS_H

#include "softmax/job.h"

ps_status run_segments(softmax_job *job, uint64_t axes, const ps_array *lengths, fp_mode_name mode);

#endif
