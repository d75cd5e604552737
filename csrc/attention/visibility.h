/* Which keys each row sees, and the rule that turns its dot products into scores. */
#pragma once

#include "attention/panel.h"

/* What positions, the window and the length allow queries [first, end), in all heads alike. */
range window_keys_of_queries(const attention_job *job, const sequence_plan *plan, size_t first,
                             size_t end);
void start_viewing(panel *p, key_region region);
/* These two come after that, and ALiBi's only for the window. */
range window_keys_of_row(const panel *p, size_t row);
void find_alibi(panel *p);
/* Sets `resume`, and what is visible of keys [first, end), which lie in one tile. */
void view_tile(panel *p, size_t first, size_t end);
/* Narrows keys [*first, *end) of a tile to those that a block sees. False if there are none. */
bool make_rule(const panel *p, size_t first_row, size_t origin, size_t *first, size_t *end,
               score_rule *rule);
bool row_sees(const panel *p, size_t row, size_t key);
