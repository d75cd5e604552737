/* What an attention call asks for, and the plan for each of its sequences.
 *
 * The rows of a KV head are its (query, head of the group) pairs, query by query, so a group reads
 * K and V once and neighbouring rows see nearly the same keys. A task takes a panel of rows, in
 * blocks, through the keys of one KV split, in tiles. Every cut that rounding can see depends on
 * one sequence's own sizes, so its bits are the same in any batch and on any number of threads. */
#pragma once

#include "attention/precision.h"
#include "kernels/table.h"

typedef struct attention_path attention_path;
typedef struct kv_source kv_source;

typedef struct {
    ps_array q, out, lse;
    const ps_attention_options *options;
    const kv_source *source;
    bool weights_only;

    const kernel_table *table;
    batch_shape batch;
    size_t group, key_pitch, value_pitch;
    float softcap;
} attention_job;

typedef struct sequence_plan {
    size_t sequence, queries, keys;
    size_t first_query, first_key; /* where it starts, if sequences lie end to end */
    int64_t left;                  /* the options', or a cache's window */
    ps_precision precision;        /* the options', or a cache's type */
    size_t kept_keys;              /* the first ones, which stay visible beyond the window */
    char *const *pages; /* a cache's, if its rows may be stacked with those of its forks */
    const attention_path *path;
    size_t rows, panels, panel_rows, block_rows;
    size_t splits, split_keys, first_split;
    size_t heads_together; /* KV heads to a task */
    size_t panel_tasks;    /* among which a head's panels are dealt out; by default one for each */
    size_t own_pages;      /* that a task packs from floats, in its path's own form */
    /* The first fork of a family has the tasks of all. Their rows take the shared keys together. */
    const struct sequence_plan *next_fork;
    size_t shared_keys, family_rows;
    size_t tasks, first_task, first_partial;
    double nanoseconds;
} sequence_plan;

/* Far beyond any length, and small enough that positions don't overflow. */
#define FAR ((int64_t)1 << 61)

static inline int64_t per_sequence(const attention_job *job, const ps_array *a, size_t sequence) {
    return clamp(read_integer(a->dtype, batch_item(&job->batch, sequence, a, 0)), -FAR, FAR);
}

/* The position of a sequence's first query. */
static inline int64_t first_position(const attention_job *job, const sequence_plan *plan) {
    const ps_array *offset = &job->options->q_offset;
    return offset->dtype ? per_sequence(job, offset, plan->sequence)
                         : (int64_t)plan->keys - (int64_t)plan->queries;
}

/* A KV head's first row, in an array of shape (..., H, L) and `tail` more axes. */
static inline char *first_row_in(const attention_job *job, const sequence_plan *plan,
                                 size_t kv_head, const ps_array *a, int tail) {
    return batch_item(&job->batch, plan->sequence, a, 2 + tail) +
           (ptrdiff_t)(kv_head * job->group) * axis_stride(a, -2 - tail) +
           (ptrdiff_t)plan->first_query * axis_stride(a, -1 - tail);
}

/* exp(score - max), where a score of -inf has no weight even if it is the maximum. */
static inline double weight_of(double score, double max) {
    return score == -INFINITY ? 0 : score - max == 0 ? 1 : exp(score - max);
}

/* attention.c */
ps_status attend_source(ps_array q, const kv_source *source, const ps_attention_options *options,
                        ps_array out, ps_array lse, bool weights_only);

/* plan.c: fills in a plan for each sequence, up to `tasks`. */
ps_status plan_sequences(const attention_job *job, sequence_plan *plans);

/* schedule.c */
ps_status run_plans(const attention_job *job, sequence_plan *plans);
