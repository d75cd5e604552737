/* What an attention call asks for, and the plan for each of its sequences.
 *
 * The rows of a KV head are its (query, head of the group) pairs, query by query, so a group reads
 * K and V once and neighbouring rows see nearly the same keys. A task takes a panel of rows, in
 * blocks, through some segments of keys, in tiles. Every cut that rounding can see depends on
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

typedef struct {
    size_t first, end;
} range;

static inline size_t length_of(range r) { return r.end - r.first; }

/* The part of a sequence's work that one round does. Most sequences need a single round. */
typedef struct {
    range heads, panels, segments;
    range visible_segments; /* of those panels, which further rounds may have to finish */
} round_part;

typedef struct sequence_plan {
    /* What the sequence is. */
    size_t sequence, queries, keys;
    size_t first_query, first_key;   /* where it starts, if sequences lie end to end */
    int64_t position;                /* of its first query */
    int64_t left;                    /* the options', or a cache's window */
    ps_precision precision;          /* the options', or a cache's type */
    ps_dtype key_dtype, value_dtype; /* absent for a cache of integers */
    size_t kept_keys;                /* the first ones, which stay visible beyond the window */
    char *const *pages; /* a cache's, if its rows may be stacked with those of its forks */

    /* What plan.c decides, by the sizes alone, since rounding can see it. */
    const attention_path *path;
    range window_keys; /* the keys that some query's position allows */
    size_t rows, block_rows, segment_keys;
    double nanoseconds;

    /* What tiling.c decides, for the threads at hand. */
    size_t panels, panel_rows;
    size_t heads_together; /* KV heads to a task */
    bool splits;           /* whether each segment is a task of its own */
    bool whole_heads;      /* whether one task takes all the panels of a head */
    /* Pages that the path packs: in each worker's own memory, and for each head in the team's. */
    size_t page_bytes, pages_of_a_worker, shared_pages;
    size_t saved_states;  /* for each panel, in the team's memory */
    size_t bounded_tiles; /* whose bound the team remembers, for skipping a finite mask */
    size_t round_heads, round_panels, round_segments, head_bytes; /* the most that a round takes */

    /* The first fork of a family has the tasks of all. Their rows take the shared keys together. */
    const struct sequence_plan *next_fork;
    size_t shared_keys, family_rows;

    /* The round at hand. */
    round_part part;
    size_t tasks, first_task;
    char *shared_memory;
} sequence_plan;

/* Far beyond any length, and small enough that positions don't overflow. */
#define FAR ((int64_t)1 << 61)

static inline int64_t per_sequence(const attention_job *job, const ps_array *a, size_t sequence) {
    return clamp(read_integer(a->dtype, batch_item(&job->batch, sequence, a, 0)), -FAR, FAR);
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

/* plan.c: measures each sequence, and chooses its path. */
ps_status plan_sequences(const attention_job *job, sequence_plan *plans);

/* schedule.c */
ps_status run_plans(const attention_job *job, sequence_plan *plans);
