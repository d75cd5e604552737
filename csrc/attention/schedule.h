/* Finds memory for the planned tasks, runs them, and folds the KV splits. */
#ifndef PS_ATTENTION_SCHEDULE_H
#define PS_ATTENTION_SCHEDULE_H

#include "attention/job.h"

ps_status run_plans(const attention_job *job, sequence_plan *plans);

#endif
