/* Copies an array of any layout into C order, without losing cache lines between their uses. */
#ifndef PS_SOFTMAX_REORDER_H
#define PS_SOFTMAX_REORDER_H

#include "softmax/job.h"

bool is_c_contiguous(const ps_array *a);
void copy_in_c_order(const ps_array *from, char *to);

#endif
