/* Cuts a sequence's work into tasks, and into rounds whose shared memory stays within a bound.
 *
 * Rows are cut between blocks, and keys between segments, which are always merged in order. So
 * nothing that is decided here changes a bit. */
#pragma once

#include "attention/panel.h"

/* What the tasks of one KV head share in a round. */
typedef struct {
    page_store pages;
    atomic_uint *tile_bounds;
    char *states; /* [panel][saved state] */
} head_memory;

static inline size_t round_budget(size_t workers) {
    return ROUND_BYTES + workers * ROUND_BYTES_PER_WORKER;
}

/* `share` is the sequence's part of the job's time. The plan is left at its first round. */
void choose_tiling(const attention_job *job, sequence_plan *plan, size_t workers, double share);
bool needs_several_rounds(const attention_job *job, const sequence_plan *plan);
/* Moves the plan on to its next round, if it has one. */
bool next_round(const attention_job *job, sequence_plan *plan);

/* The keys of these segments in the sequence's windows. */
range keys_of_segments(const sequence_plan *plan, range segments);
/* Both are for the round at hand. */
head_memory memory_of_head(const attention_job *job, const sequence_plan *plan, size_t kv_head);
online_softmax saved_state(const panel *p, size_t index);

online_softmax allocate_state(const attention_job *job, size_t rows, arena *a);
