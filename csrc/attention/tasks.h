/* What one task does in each loop of a round. The loops come in this order, and number a plan's
 * tasks alike. */
#pragma once

#include "attention/panel.h"

typedef struct {
    size_t first_head; /* of those that it takes together */
    size_t turn; /* The last panel has the first, since under a causal mask it takes longest. */
    size_t split;
} task_place;

typedef void task_step(const attention_job *job, const sequence_plan *plan, task_place at,
                       panel *panels);

task_place place_of_task(const sequence_plan *plan, size_t task, size_t workers);

/* If a head's tasks share its pages, each first surveys and packs its part of them. Otherwise they
 * would all wait for the same page at the same time. */
task_step survey_ahead, pack_ahead;
task_step attend_task;
task_step merge_splits;
