/* Turns running softmaxes into outputs, and merges those over different keys. */
#include "attention/job.h"
#include "runtime/arena.h"
#include "runtime/fp_mode.h"

/* exp(score - max), where a score of -inf has no weight even if it is the maximum. */
static double weight_of(double score, double max) {
    return score == -INFINITY ? 0 : exp(score - max);
}

void fold_state(const attention_job *job, size_t rows, const softmax_state *into,
                const softmax_state *part) {
    for (size_t row = 0; row < rows; row++) {
        float max = part->max[row] > into->max[row] ? part->max[row] : into->max[row];
        float keep = (float)weight_of(into->max[row], max),
              add = (float)weight_of(part->max[row], max);
        into->max[row] = max;
        into->sum[row] = into->sum[row] * keep + part->sum[row] * add;
        float *totals = into->totals + row * job->value_pitch;
        const float *more = part->totals + row * job->value_pitch;
        for (size_t dim = 0; dim < job->value_dim; dim++)
            totals[dim] = totals[dim] * keep + more[dim] * add;
    }
}

/* The factor that normalises a row's weights, and its log-sum-exp if that is asked for. */
static double normaliser(const attention_job *job, const row_span *span, double max, double sum,
                         double *lse) {
    double share = 1;
    max += span->base_score;
    if (job->sinks.dtype) {
        row_view sinks = only_row(&job->sinks);
        double sink = real_at(&sinks, span->head), top = sink > max ? sink : max;
        share = weight_of(max, top);
        sum = sum * share + weight_of(sink, top);
        max = top;
    }
    if (lse)
        *lse = sum == 0 ? -INFINITY : max + log(sum);
    return sum == 0 ? 0 : share / sum;
}

void write_output(const attention_job *job, const panel *p, const attention_workspace *w) {
    for (size_t row = 0; row < p->rows; row++) {
        const row_span *span = &w->spans[row];
        float *totals = w->state.totals + row * job->value_pitch;
        /* A row with an empty span rode along with its block, and holds garbage. */
        bool blind = span->first >= span->end;
        double lse, factor = normaliser(job, span, blind ? -INFINITY : w->state.max[row],
                                        blind ? 0 : w->state.sum[row], p->lse.dtype ? &lse : NULL);
        if (blind || w->state.sum[row] == 0)
            memset(totals, 0, job->value_dim * sizeof(float));
        else
            job->real->scale(totals, job->value_dim, factor);
        if (p->lse.dtype)
            write_real(PS_F32, matrix_row(&p->lse, row), lse);
    }
    job->real->write(&p->out, p->rows, job->value_dim, w->state.totals, job->value_pitch);
}

void write_weights(const attention_job *job, const panel *p, const attention_workspace *w) {
    temperature one = make_temperature(1);
    size_t pitch = padded_pitch(job->keys);
    for (size_t row = 0; row < p->rows; row++) {
        const row_span *span = &w->spans[row];
        float *weights = w->weights + row * pitch;
        size_t first = min_size(span->first, span->end), n = span->end - first;
        float *seen = weights + first;
        exp_sums sums =
            job->real->exp_sum(EXP_STORE, seen, n, job->real->max(seen, n), &one, seen, seen, NULL);
        double sum = sums.max == INFINITY ? NAN : sums.high + sums.low;
        memset(weights, 0, first * sizeof(float));
        memset(seen + n, 0, (job->keys - span->end) * sizeof(float));
        job->real->scale(weights, job->keys, normaliser(job, span, sums.max, sum, NULL));
    }
    job->real->write(&p->out, p->rows, job->keys, w->weights, pitch);
}

static void merge_row(const real_kernels *real, const matrix *outputs, const row_view *lses,
                      size_t dim, float *part, float *merged, char *merged_lse) {
    double max = -INFINITY, sum = 0;
    for (size_t i = 0; i < lses->length; i++)
        max = real_at(lses, i) > max ? real_at(lses, i) : max;
    for (size_t i = 0; i < lses->length; i++)
        sum += weight_of(real_at(lses, i), max);
    write_real(PS_F32, merged_lse, sum == 0 ? -INFINITY : max + log(sum));

    memset(merged, 0, dim * sizeof(float));
    for (size_t i = 0; i < lses->length; i++) {
        if (real_at(lses, i) == -INFINITY)
            continue; /* It saw no key, so its output may hold anything. */
        float share = (float)(weight_of(real_at(lses, i), max) / sum);
        matrix output = submatrix(outputs, i, 0);
        real->read(&output, 1, dim, part, 0);
        for (size_t j = 0; j < dim; j++)
            merged[j] += share * part[j];
    }
}

int ps_merge_attention(ps_array outputs, ps_array lses, ps_array out, ps_array lse) {
    const real_kernels *real = current_kernels()->f32;
    size_t dim = axis_size(&out, -1), pitch = padded_pitch(dim);
    float *buffer = malloc(size_product(2 * pitch, sizeof(float)));
    if (!buffer)
        return PS_NO_MEMORY;
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    for (ptrdiff_t row = 0; row < out.shape[0]; row++) {
        matrix parts = {(char *)outputs.data + row * outputs.strides[1], outputs.dtype,
                        outputs.strides[0], outputs.strides[2], NULL};
        row_view part_lses = {(char *)lses.data + row * lses.strides[1], lses.dtype,
                              lses.strides[0], (size_t)lses.shape[0]};
        merge_row(real, &parts, &part_lses, dim, buffer + pitch, buffer,
                  (char *)lse.data + row * lse.strides[0]);
        matrix merged = {(char *)out.data + row * out.strides[0], out.dtype, 0, out.strides[1],
                         NULL};
        real->write(&merged, 1, dim, buffer, 0);
    }
    fp_mode_set(callers_mode);
    free(buffer);
    return PS_OK;
}
