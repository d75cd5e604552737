/* Takes a panel through its keys, a tile at a time, on any path. */
#pragma once

#include "attention/panel.h"

/* Points a panel that has its buffers at a KV head, which is enough for packing, or at its rows. */
void panel_open_head(panel *p, const attention_job *job, const sequence_plan *plan, size_t kv_head);
void panel_open(panel *p, const attention_job *job, const sequence_plan *plan, size_t kv_head,
                size_t index);

/* These steps leave in a panel's state the softmax of its rows. The third takes keys [first, end)
 * for the same rows of different KV heads, and may be repeated with later keys. */
void panel_start(panel *p);
void attend_kept_keys(panel *p);
void panels_advance(panel *panels, size_t count, size_t first, size_t end);
void panel_finish(panel *p);

/* For a panel that only merges saved states: makes their sum its state. */
void take_earlier_state(panel *p);
