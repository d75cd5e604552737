/* Takes a panel through its keys, a tile at a time, on any path. */
#pragma once

#include "attention/panel.h"

/* Points a panel that has its buffers at some rows. */
void panel_open(panel *p, const attention_job *job, const sequence_plan *plan, size_t kv_head,
                size_t index);
/* Leaves in each panel's state the softmax of its rows over one split of the keys. The panels are
 * the same rows of different KV heads. */
void panels_attend(panel *panels, size_t count, size_t split);

/* Its three steps. The second takes keys [first, end), and may be repeated with later ones. */
void panel_start(panel *p);
void panels_advance(panel *panels, size_t count, size_t first, size_t end);
void panel_finish(panel *p);
