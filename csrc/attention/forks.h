/* Forks of a cache begin with the same pages. In a batch they form a family, whose rows are stacked
 * in one panel and go through those pages together. Then each fork takes its rows' state, and goes
 * on alone. No bit changes, since on the integer path a row is the same in any block. */
#pragma once

#include "attention/panel.h"

enum { FAMILY_PANELS = 2 }; /* the stack, and one fork */

/* Links the plans of each family. Its first gets a task for each KV head, and the others none.
 * False if memory ran out. */
bool find_families(const attention_job *job, sequence_plan *plans, size_t workers);
sequence_plan plan_for_stack(const sequence_plan *first);
void attend_family(const attention_job *job, const sequence_plan *first, size_t kv_head,
                   panel panels[FAMILY_PANELS]);
