/* Folds online softmaxes, and turns them into outputs. */
#include "attention/panel.h"

void fold_state(const panel *p, const online_softmax *into, const online_softmax *part) {
    size_t dim = p->job->source->value_dim, pitch = p->job->value_pitch;
    for (size_t row = 0; row < p->rows; row++) {
        float max = part->max[row] > into->max[row] ? part->max[row] : into->max[row];
        float keep = (float)weight_of(into->max[row], max),
              add = (float)weight_of(part->max[row], max);
        into->max[row] = max;
        into->sum[row] = into->sum[row] * keep + part->sum[row] * add;
        float *accumulator = into->accumulator + row * pitch;
        const float *more = part->accumulator + row * pitch;
        for (size_t i = 0; i < dim; i++)
            accumulator[i] = accumulator[i] * keep + more[i] * add;
    }
}

/* The factor that normalises a row's weights, and its log-sum-exp if that is asked for. */
TEMPLATE double normaliser(const panel *p, size_t row, double max, double sum, double *lse) {
    const query_row *r = &p->row[row];
    const ps_array *all_sinks = &p->job->options->sinks;
    double share = 1;
    max -= r->nearest && max > -INFINITY ? r->slope * (double)r->nearest : 0;
    if (all_sinks->dtype) {
        row_view sinks = batch_row(&p->job->batch, p->plan->sequence, all_sinks);
        double sink = real_at(&sinks, r->head), top = sink > max ? sink : max;
        share = weight_of(max, top);
        sum = sum * share + weight_of(sink, top);
        max = top;
    }
    if (lse)
        *lse = sum == 0 ? -INFINITY : max + log(sum);
    return sum == 0 ? 0 : share / sum;
}

void write_output(const panel *p) {
    const real_kernels *real = p->job->table->f32;
    size_t dim = p->job->source->value_dim, pitch = p->job->value_pitch;
    float *factors = p->state.max;
    for (size_t row = 0; row < p->rows; row++) {
        float *accumulator = p->state.accumulator + row * pitch;
        double lse;
        factors[row] = (float)normaliser(p, row, p->state.max[row], p->state.sum[row],
                                         p->lse.dtype ? &lse : NULL);
        if (p->plan->path->restore)
            p->plan->path->restore(p, accumulator);
        if (p->state.sum[row] == 0)
            memset(accumulator, 0, dim * sizeof(float));
        if (p->lse.dtype)
            write_real(PS_F32, matrix_row(&p->lse, row), lse);
    }
    p->job->table->attention->scale_rows(p->state.accumulator, p->rows, dim, pitch, factors);
    real->write(&p->out, p->rows, dim, p->state.accumulator, pitch);
}

void write_weights(const panel *p) {
    const real_kernels *real = p->job->table->f32;
    const temperature one = TEMPERATURE_ONE;
    size_t keys = p->job->source->most_keys, pitch = padded_pitch(keys);
    for (size_t row = 0; row < p->rows; row++) {
        float *weights = p->buffers.weights + row * pitch;
        size_t end = p->row[row].reach.end, first = min_size(p->row[row].reach.first, end);
        while (first < end && weights[first] == -INFINITY)
            first++;
        float *seen = weights + first;
        size_t n = end - first;
        exp_sums sums =
            real->exp_sum(EXP_STORE, seen, n, real->max(seen, n), &one, seen, seen, NULL);
        double sum = sums.max == INFINITY ? NAN : sums.high + sums.low;
        memset(weights, 0, first * sizeof(float));
        memset(weights + end, 0, (keys - end) * sizeof(float));
        real->scale(weights, keys, normaliser(p, row, sums.max, sum, NULL));
    }
    real->write(&p->out, p->rows, keys, p->buffers.weights, pitch);
}
