/* A path is a kernel with its layout and its packing. plan.c has the table of them all. */
#pragma once

#include "attention/source.h"
#include "attention/trace.h"

typedef struct panel panel;

/* The sizes of one KV head's work, from which the paths estimate their time. */
typedef struct {
    double rows, keys;
    double keys_of_a_row; /* on average */
    size_t key_dim, value_dim, lanes;
} workload;

/* What a kernel pays for if it takes rows or keys by `step`. */
static inline double whole_steps(double count, size_t step) {
    return (double)(((int64_t)count + (int64_t)step - 1) / (int64_t)step * (int64_t)step);
}

/* Where the rows see different keys, a block of them has about a step more than a row. */
static inline double keys_of_a_block(const workload *w, size_t step) {
    double ragged = w->keys_of_a_row + (double)step;
    return ragged < w->keys ? ragged : w->keys;
}

/* Turns pages of float keys and values into the form that a path's kernel reads. packing.h says
 * when, and where they are kept. Pages count from the sequence's start. */
typedef struct {
    size_t (*page_bytes)(const attention_job *job, const sequence_plan *plan);
    /* If pages depend on earlier ones, this goes through a chain of them before any is packed.
     * Chains start at multiples of their length. It may be null, and the length 1. */
    void (*survey)(const panel *p, range pages, char *memory);
    size_t chain_pages;
    void (*pack)(const panel *p, size_t page, char *memory);
} page_packer;

struct attention_path {
    trace_name name;
    bool (*supports)(const attention_job *job, const sequence_plan *plan);
    bool (*is_allowed)(const attention_job *job); /* by the OS; null if it need not be asked */
    /* A KV head's time, on one thread of a server's core. */
    double (*nanoseconds)(const attention_job *job, const sequence_plan *plan, const workload *w);

    /* Its geometry. */
    size_t (*block_rows)(const attention_job *job, const sequence_plan *plan);
    size_t most_panel_rows; /* which may be less than a block's */
    size_t tile_keys;
    size_t key_step; /* Its kernel takes keys by this power of two. The rule hides the rest. */
    /* Sums restart with each segment and are then merged, which bounds their rounding. */
    size_t least_segment_keys, most_segment_keys;
    bool rows_in_lanes; /* a block's scores are [key][row], and its accumulator [dim][row] */
    /* Whether attend_tile may put its work off until close_segment. Then the path loads a rule's
     * bias itself, and needs no cleared state, since close_segment writes all of it. */
    bool defers_tiles;
    const page_packer *packer; /* or null */

    /* Takes scratch of its own, given the most that any of its sequences needs. May be null. */
    void *(*allocate_scratch)(const attention_job *job, const sequence_plan *largest, arena *a);
    /* Called with that scratch around each batch of a worker's tasks. May be null. */
    void (*enter)(const attention_job *, void *path_scratch),
        (*leave)(const attention_job *, void *path_scratch);
    void (*load_queries)(panel *p);
    /* Takes keys [first, end), of the tile at `origin`. Only decode gets more than one panel. */
    void (*attend_tile)(panel *panels, size_t count, size_t origin, size_t first, size_t end);
    /* Brings the state up to date at the end of a segment, and starts the next. May be null. */
    void (*close_segment)(panel *p);
    /* A bound on the elements of keys [first, end) of a tile, or inf if they or their values are
     * not all finite. Worth calling for a panel of at least `rows_for_bound` rows. */
    float (*bound_keys)(panel *p, size_t first, size_t end);
    size_t rows_for_bound;
};

extern const attention_path weights_path, decode_path, prefill_path, integer_cache_path,
    integer_array_path, amx_path;
enum { PATHS = 6 };

static inline bool attends_to_floats(const attention_job *job, const sequence_plan *plan) {
    return !job->weights_only && plan->key_dtype != PS_ABSENT;
}
