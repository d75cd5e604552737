/* A temperature decides which kernels a row gets. Rows that each have their own are therefore taken
 * one by one, which gives each the bits that it would get in a call of its own. */
#ifndef PS_SOFTMAX_TEMPERATURES_H
#define PS_SOFTMAX_TEMPERATURES_H

#include "softmax/job.h"

/* Chooses the kernels. The temperature's other fields are found later, in the job's own mode. */
void set_temperature(softmax_job *job, double divisor);
/* For a worker's own copy of a job, which it changes. It may change the floating-point mode too. */
void run_row_alone(softmax_job *own, const strip *row, const softmax_workspace *w);
/* For a job that starts in double, so that its workspace has room for either type. */
ps_status run_with_temperatures(softmax_job *job);

#endif
