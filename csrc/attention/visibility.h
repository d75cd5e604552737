/* Which keys each row sees, and the rule that turns its dot products into scores. */
#pragma once

#include "attention/panel.h"

/* What positions, the window and the length allow, which is the same for all heads. */
key_span reach_of_sequence(const attention_job *job, const sequence_plan *plan);
size_t pages_in_reach(const attention_job *job, const sequence_plan *plan);
void find_reach(panel *p, key_stretch stretch);
/* Each is called after find_reach, but ALiBi's only for the window. */
void start_viewing(panel *p);
void find_alibi(panel *p);
/* Sets the spans and `resume` for keys [first, end), which lie in one tile. */
void view_tile(panel *p, size_t first, size_t end);
/* Narrows keys [*first, *end) of a tile to those that a block sees. False if there are none. */
bool make_rule(const panel *p, size_t first_row, size_t origin, size_t *first, size_t *end,
               score_rule *rule);
bool row_sees(const panel *p, size_t row, size_t key);
