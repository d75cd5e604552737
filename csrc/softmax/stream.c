#include "softmax/stream.h"

bool should_stream(const softmax_job *job) {
    size_t row_bytes = job->elements.count * element_size(job);
    return job->op == PS_SOFTMAX && job->direct_in && job->direct_out &&
           job->arrays[X].data != job->arrays[OUT].data && job->elements.count > LONGEST_IN_LANES &&
           row_bytes <= MOST_STREAMED_ROW_BYTES &&
           job->rows.count >= LEAST_STREAMED_BYTES / row_bytes;
}

size_t deferred_chunks(const softmax_job *job) {
    return job->streams && has_long_rows(job) ? job->strip_rows * job->chunks : 0;
}

void start_stream(const softmax_job *job, const softmax_workspace *w) {
    for (size_t i = 0; i <= deferred_chunks(job); i++)
        w->deferred[i] = (deferred_write){w->values + i * job->pitch * element_size(job), NULL, 0};
}

exp_sums sum_while_streaming(const softmax_job *job, const void *x, double max, size_t row,
                             size_t chunk, const softmax_workspace *w) {
    deferred_write *own = &w->deferred[row * job->chunks + chunk], earlier = *own;
    deferred_write *spare = &w->deferred[deferred_chunks(job)];
    own->from = spare->from;
    spare->from = earlier.from;
    size_t n = chunk_length(job, chunk);
    return earlier.to
               ? job->kernels->exp_sum_streaming(x, n, max, &job->temperature, own->from, &earlier)
               : job->kernels->exp_sum(EXP_STORE, x, n, max, &job->temperature, own->from, x, NULL);
}

void defer_write(const softmax_job *job, const strip *s, size_t row, size_t chunk, double factor,
                 const softmax_workspace *w) {
    deferred_write *own = &w->deferred[row * job->chunks + chunk];
    own->to = output_chunk(job, s, row, chunk);
    own->factor = factor;
}

void finish_stream(const softmax_job *job, const softmax_workspace *w) {
    for (size_t i = 0; i < deferred_chunks(job); i++) {
        const deferred_write *last = &w->deferred[i];
        if (!last->to)
            continue;
        size_t n = chunk_length(job, i % job->chunks);
        job->kernels->scale(last->from, n, last->factor);
        memcpy(last->to, last->from, n * element_size(job));
    }
}
