/* Divides a worker's scratch memory. An empty arena only measures it. */
#pragma once

#include "softmax/passes.h"
#include "softmax/stream.h"
#include "softmax/strips.h"

static inline void allocate_sums(const softmax_job *job, softmax_workspace *w, arena *a) {
    size_t chunks = size_product(job->strip_rows, job->chunks);
    w->chunk_sums = arena_take(a, chunks, sizeof(exp_sums));
    w->chunk_weights = arena_take(a, chunks, sizeof(double));
    w->chunk_divergences =
        arena_take(a, job->result == DIVERGENCE ? chunks : 0, sizeof(divergence_sums));
    w->row_sums = arena_take(a, job->strip_rows, sizeof(exp_sums));
}

static inline softmax_workspace allocate_workspace(const softmax_job *job, arena *a) {
    size_t size = element_size(job);
    size_t lines = job->in_lanes             ? job->elements.count
                   : pipelines_in_place(job) ? deferred_chunks(job) + 1
                                             : job->strip_rows;
    size_t buffer = max_size(lines * job->pitch, SHORT_ROW);
    softmax_workspace w;
    w.values = arena_take(a, buffer, size);
    w.biases = arena_take(a, job->arrays[WHERE].dtype ? buffer : 0, size);
    w.second = arena_take(a, has_second(job) ? buffer : 0, size);
    size_t kept = job->in_lanes ? job->elements.count * LANE_GROUP : MEDIUM_LINES * kept_pitch(job);
    w.kept = arena_take(a, kept, size);
    w.temperatures = arena_take(a, has_temperatures(job) ? SHORT_BATCH : 0, sizeof(double));
    w.row_results = arena_take(a, ROW_RESULTS, size);
    w.deferred = arena_take(a, deferred_chunks(job) + 1, sizeof(deferred_write));
    allocate_sums(job, &w, a);
    w.top = *a;
    if (job->result == AT_TOP)
        measure_top(job, a);
    return w;
}
