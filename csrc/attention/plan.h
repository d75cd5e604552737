/* Chooses each sequence's path, and cuts its work into tasks. */
#ifndef PS_ATTENTION_PLAN_H
#define PS_ATTENTION_PLAN_H

#include "attention/job.h"

/* Fills in a plan for each sequence, up to `tasks`. */
ps_status plan_sequences(const attention_job *job, sequence_plan *plans);

#endif
