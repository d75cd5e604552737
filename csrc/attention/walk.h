/* Takes a panel through its keys, a tile at a time, on any path. */
#ifndef PS_ATTENTION_WALK_H
#define PS_ATTENTION_WALK_H

#include "attention/panel.h"

/* Points a panel that has its buffers at some rows. */
void panel_open(panel *p, const attention_job *job, const sequence_plan *plan, size_t kv_head,
                size_t index);
/* Leaves in each panel's state the softmax of its rows over keys [first, end). The panels are the
 * same rows of different KV heads. */
void panels_attend(panel *panels, size_t count, size_t first, size_t end);

#endif
