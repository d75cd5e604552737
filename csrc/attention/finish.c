#include "attention/finish.h"

#include "attention/visibility.h"

void copy_state(const panel *p, const online_softmax *to, const online_softmax *from,
                size_t first_row) {
    size_t pitch = p->job->value_pitch, rows = round_up(p->rows, p->plan->block_rows);
    memcpy(to->max, from->max + first_row, p->rows * sizeof(float));
    memcpy(to->sum, from->sum + first_row, p->rows * sizeof(float));
    memcpy(to->accumulator, from->accumulator + first_row * pitch, rows * pitch * sizeof(float));
}

static size_t count_empty_rows(const panel *p, const online_softmax *state) {
    int count = 0;
    for (size_t row = 0; row < p->rows; row++) /* Compilers vectorise this. */
        count += state->sum[row] == 0;
    return (size_t)count;
}

void save_state(const panel *p, const online_softmax *to) {
    if (count_empty_rows(p, &p->state) < p->rows)
        copy_state(p, to, &p->state, 0);
    else
        memset(to->sum, 0, p->rows * sizeof(float));
}

void merge_saved_state(panel *p, const online_softmax *saved) {
    if (count_empty_rows(p, saved) == p->rows)
        return;
    if (p->has_earlier)
        merge_state(p, &p->earlier, saved);
    else
        copy_state(p, &p->earlier, saved, 0);
    p->has_earlier = true;
}

void merge_state(const panel *p, const online_softmax *into, const online_softmax *part) {
    const attention_kernels *kernels = p->job->table->attention;
    size_t dim = p->job->source->value_dim, pitch = p->job->value_pitch;
    for (size_t first = 0; first < p->rows; first += p->plan->block_rows) {
        size_t rows = rows_of_block(p, first), start = first * pitch;
        float keep[MAX_BLOCK_ROWS] = {0}, add[MAX_BLOCK_ROWS] = {0};
        for (size_t i = 0, row = first; i < rows; i++, row++) {
            float max = part->max[row] > into->max[row] ? part->max[row] : into->max[row];
            keep[i] = (float)weight_of(into->max[row], max);
            add[i] = (float)weight_of(part->max[row], max);
            into->max[row] = max;
            into->sum[row] = into->sum[row] * keep[i] + part->sum[row] * add[i];
        }
        float *to = into->accumulator + start, *from = part->accumulator + start;
        if (p->plan->path->rows_in_lanes)
            kernels->merge_lanes(to, keep, from, add, dim);
        else
            kernels->merge_rows(to, keep, from, add, dim, rows, pitch);
    }
}

/* The factor that normalises a row's weights, and its log-sum-exp if that is asked for. */
TEMPLATE double normaliser(const panel *p, size_t row, double max, double sum, double *lse) {
    const query_row *r = &p->row[row];
    const ps_array *all_sinks = &p->job->options->sinks;
    double share = 1;
    if (p->job->options->alibi_slopes.dtype && r->nearest && max > -INFINITY)
        max -= r->slope * (double)r->nearest;
    if (all_sinks->dtype) {
        row_view sinks = batch_row(&p->job->batch, p->plan->sequence, all_sinks);
        double sink = real_at(&sinks, head_of_row(p, row)), top = sink > max ? sink : max;
        share = weight_of(max, top);
        sum = sum * share + weight_of(sink, top);
        max = top;
    }
    if (lse)
        *lse = sum == 0 ? -INFINITY : max + log(sum);
    return sum == 0 ? 0 : share / sum;
}

/* Writes the log-sum-exps, and leaves the rows' normalisers in place of their maxima. */
static const float *find_normalisers(const panel *p) {
    float *max = p->state.max;
    const float *sum = p->state.sum;
    if (!p->lse.dtype && !p->job->options->sinks.dtype) {
        for (size_t row = 0; row < p->rows; row++) /* Compilers vectorise this. */
            max[row] = 1 / (sum[row] + (float)(sum[row] == 0));
        return max;
    }
    for (size_t row = 0; row < p->rows; row++) {
        double lse;
        max[row] = (float)normaliser(p, row, max[row], sum[row], p->lse.dtype ? &lse : NULL);
        if (p->lse.dtype)
            write_real(PS_F32, matrix_row(&p->lse, row), lse);
    }
    return max;
}

void write_output(const panel *p) {
    const kernel_table *table = p->job->table;
    size_t dim = p->job->source->value_dim, pitch = p->job->value_pitch,
           width = p->plan->block_rows;
    float *accumulator = p->state.accumulator;
    const float *factors = find_normalisers(p);
    size_t empty_rows = count_empty_rows(p, &p->state);
    for (size_t row = 0; empty_rows && row < p->rows; row++)
        for (size_t i = 0; p->state.sum[row] == 0 && i < dim; i++)
            accumulator[accumulator_index(p, row, i)] = 0;
    if (!p->plan->path->rows_in_lanes) {
        table->attention->write_scaled(&p->out, p->rows, dim, accumulator, pitch, factors);
        return;
    }
    for (size_t row = 0; row < p->rows; row += width, accumulator += width * pitch) {
        matrix to = submatrix(&p->out, row, 0);
        table->attention->scale_lanes(accumulator, dim, factors + row);
        table->f32->write_transposed(&to, rows_of_block(p, row), dim, accumulator, width);
    }
}

void write_weights(const panel *p) {
    const real_kernels *real = p->job->table->f32;
    const temperature one = TEMPERATURE_ONE;
    size_t keys = p->job->source->most_keys, pitch = padded_pitch(keys);
    for (size_t row = 0; row < p->rows; row++) {
        float *weights = p->buffers.weights + row * pitch;
        size_t first = window_keys_of_row(p, row).first, end = window_keys_of_row(p, row).end;
        while (first < end && weights[first] == -INFINITY)
            first++;
        float *seen = weights + first;
        size_t n = end - first;
        exp_sums sums =
            real->exp_sum(EXP_STORE, seen, n, real->maximum(seen, n), &one, seen, seen, NULL);
        double sum = sums.max == INFINITY ? NAN : sums.high + sums.low;
        memset(weights, 0, first * sizeof(float));
        memset(weights + end, 0, (keys - end) * sizeof(float));
        real->scale(weights, keys, normaliser(p, row, sums.max, sum, NULL));
    }
    real->write(&p->out, p->rows, keys, p->buffers.weights, pitch);
}
