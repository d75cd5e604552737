/* The ways in which paths cut a sequence's rows and keys. */
#pragma once

#include "attention/panel.h"
#include "runtime/threads.h"

/* The most keys that one query can see. */
static inline size_t keys_in_window(const attention_job *job, const sequence_plan *plan) {
    int64_t left = plan->left, right = job->options->right;
    bool narrower = left >= 0 && right >= 0 && (uint64_t)left + (uint64_t)right < plan->keys;
    return narrower ? (size_t)(left + right + 1) : plan->keys;
}

/* Cuts the rows into equal panels of whole blocks. */
static inline void cut_panels(const attention_job *job, sequence_plan *plan, size_t block_rows) {
    size_t row_bytes = max_size(job->source->key_dim + job->source->value_dim, 1) * sizeof(float);
    size_t most =
        (size_t)clamp((int64_t)(PANEL_BYTES / row_bytes), LEAST_PANEL_ROWS, MOST_PANEL_ROWS);
    plan->block_rows = block_rows;
    plan->panel_rows = round_up(ceil_div(plan->rows, ceil_div(plan->rows, most)), plan->block_rows);
}

/* Into how many tasks to cut each head, so that the threads get the same number, or else so many
 * each that the odd one matters little. */
static inline size_t shares_for_threads(size_t heads, size_t many) {
    size_t threads = threads_allowed(), shares = 1;
    while (heads * shares % threads && heads * shares < many * threads)
        shares++;
    return shares;
}

/* With one panel to a head there may be too few tasks, so a long sequence of floats is split. */
static inline size_t split_keys(const sequence_plan *plan) {
    size_t least = max_size(LEAST_SPLIT_KEYS, LEAST_SPLIT_KEYS_PER_ROW * plan->rows);
    size_t splits = min_size(plan->keys / least, MOST_SPLITS);
    if (plan->rows > plan->panel_rows || splits < 2)
        return SIZE_MAX;
    return round_up(ceil_div(plan->keys, splits), plan->path->tile_keys);
}
