/* An attention job, shared by the files that carry it out.
 *
 * The rows of a KV head are its (query, head of the group) pairs, query by query, so a group reads
 * K and V once and neighbouring rows see nearly the same keys. A task takes a panel of rows, in
 * blocks, through the keys, in tiles. All cuts depend on one sequence's own sizes, so its bits are
 * the same in any batch and on any number of threads. */
#ifndef PS_ATTENTION_JOB_H
#define PS_ATTENTION_JOB_H

#include "kernels/table.h"

typedef struct {
    ps_array q, k, v, out, lse, mask, q_offset, kv_lengths, alibi_slopes, sinks, block_table;
    double scale;
    float softcap;
    int64_t left, right;

    const real_kernels *real;
    const attention_kernels *kernels;
    batch_shape batch;
    size_t kv_heads, group, queries, keys, key_dim, value_dim;
    size_t rows, panels, panel_rows, block_rows;
    size_t key_pitch, value_pitch;
    bool wide;
} attention_job;

/* One row sees keys [first, end), less those that its mask hides. */
typedef struct {
    size_t head, first, end;
    bool masked; /* whether the mask is anything but 0 or true in that range */
    /* ALiBi counts from the visible key nearest to the query, to keep scores small and precise.
     * The rest of the distance is the same for every key, and is added at the end. */
    size_t anchor;
    double slope, base_score;
} row_span;

/* What the spans of several rows have in common. Rows that see nothing don't count. */
typedef struct {
    size_t first, end;             /* some row sees into this range */
    size_t plain_first, plain_end; /* every row sees all of this one */
    bool masked;
} joint_span;

typedef struct {
    size_t sequence, kv_head, rows, length;
    joint_span span;
    matrix q, out, lse, mask;
    const char *k, *v, *pages;
} panel;

/* Where a softmax over some keys stands, for each row of a panel. Totals are [row][value_pitch]. */
typedef struct {
    float *max, *sum, *totals;
} softmax_state;

typedef struct {
    row_span *spans;
    joint_span *block_spans;
    ptrdiff_t *q_offsets, *out_offsets, *lse_offsets, *mask_offsets;
    float *kernel_totals; /* a wide panel's totals, or a narrow one's for a tile */
    float *queries, *scores, *bias, *packed_keys, *packed_values, *weights;
    softmax_state state;
} attention_workspace;

/* visibility.c */
size_t sequence_length(const attention_job *job, size_t sequence);
panel find_panel(const attention_job *job, size_t head_index, size_t panel_index,
                 const attention_workspace *w);
void make_rule(const attention_job *job, const panel *p, size_t block, size_t origin,
               const key_tile *tile, const attention_workspace *w, score_rule *rule);
bool row_sees(const panel *p, const attention_workspace *w, size_t row, size_t key);

/* tiles.c */
/* Leaves in w->state the softmax of the panel's rows over keys [first, end). */
void attend(const attention_job *job, const panel *p, size_t first, size_t end,
            const attention_workspace *w);
/* Leaves in w->weights, padded_pitch(job->keys) apart, the scores within each row's span. */
void score_all_keys(const attention_job *job, const panel *p, const attention_workspace *w);

/* finish.c */
void fold_state(const attention_job *job, size_t rows, const softmax_state *into,
                const softmax_state *part);
void write_output(const attention_job *job, const panel *p, const attention_workspace *w);
void write_weights(const attention_job *job, const panel *p, const attention_workspace *w);

#endif
