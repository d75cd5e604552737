/* Cuts arrays of any layout into strips of rows, and moves them to and from the kernels. */
#pragma once

#include "softmax/job.h"

/* Sorts the axes into those that a row spans, whose bits are set in `axes`, and all the others. */
void split_axes(softmax_job *job, uint64_t axes);
/* Decides how the kernels reach the rows, and how many rows make a strip. */
void plan_strips(softmax_job *job);
/* Makes a planned job take one row at a time, of any length up to its own. */
void plan_single_rows(softmax_job *job);
/* Decides anew which operands need no buffer, after a change of kernels. */
void find_direct_operands(softmax_job *job);
/* Whether medium rows go to their kernel with no buffer. */
bool pipelines_in_place(const softmax_job *job);
void find_strip(const softmax_job *job, size_t index, strip *s);

/* These take elements [first, first + count) of each row. Where kernels can use the caller's memory
 * they move nothing. The loads say where the elements now lie. */
matrix load_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                     const softmax_workspace *w);
matrix load_second(const softmax_job *job, const strip *s, size_t first, size_t count,
                   const softmax_workspace *w);
void store_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                    const softmax_workspace *w);

/* reorder.c */
void copy_in_c_order(const ps_array *from, char *to);

/* segments.c. A job with temperatures starts in double, so that it has room for either type. */
ps_status run_segments(softmax_job *job, uint64_t axes, const ps_array *lengths);
