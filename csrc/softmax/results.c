/* The results that follow from a row's sums: log-sum-exp, entropy and chosen log-probabilities. */
#include "softmax/job.h"

static row_view logits_of(const softmax_job *job, const strip *s, size_t row) {
    const matrix *x = &s->of[X];
    return (row_view){matrix_row(x, row), x->dtype, x->column_stride, job->elements.count};
}

static uint64_t target_of(const strip *s, size_t row) {
    return (uint64_t)read_integer(s->of[IDS].dtype, matrix_row(&s->of[IDS], row));
}

bool needs_sums(const softmax_job *job, const strip *s) {
    bool needed = job->result != AT_TARGET;
    for (size_t row = 0; row < s->rows && !needed; row++)
        needed = target_of(s, row) < job->elements.count;
    return needed;
}

static bool is_worse(ranked_token a, ranked_token b) {
    return a.logit < b.logit || (a.logit == b.logit && a.id > b.id);
}

/* Puts a token in a heap's vacant slot, or below it. The worst token is at the root. */
static void sift_down(ranked_token *heap, size_t size, size_t slot, ranked_token token) {
    for (size_t child; (child = 2 * slot + 1) < size; slot = child) {
        child += child + 1 < size && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], token))
            break;
        heap[slot] = heap[child];
    }
    heap[slot] = token;
}

/* Leaves the k best tokens in w->best, best first. */
static void find_best(const softmax_job *job, const row_view *logits, size_t k,
                      const softmax_workspace *w) {
    const real_kernels *kernels = job->kernels;
    ranked_token *heap = w->best;
    for (size_t id = k; id-- > 0;)
        sift_down(heap, k, id, (ranked_token){real_at(logits, id), (int64_t)id});
    for (size_t first = k; first < logits->length; first += CHUNK) {
        size_t n = min_size(logits->length - first, CHUNK), size = element_size(job);
        matrix chunk = row_from(logits, first);
        if (!job->direct_in)
            kernels->read(&chunk, 1, n, w->values, 0);
        const char *values = job->direct_in ? chunk.data : w->values;
        for (size_t i = 0; (i += kernels->find_above(values + i * size, n - i, heap->logit)) < n;
             i++)
            sift_down(heap, k, 0, (ranked_token){real_at(logits, first + i), (int64_t)(first + i)});
    }
    for (size_t size = k - 1; size > 0; size--) {
        ranked_token worst = heap[0];
        sift_down(heap, size, 0, heap[size]);
        heap[size] = worst;
    }
}

static void write_top(const softmax_job *job, const strip *s, size_t row,
                      const softmax_workspace *w) {
    const ps_array *out = &job->arrays[OUT];
    size_t k = axis_size(out, -1);
    row_view logits = logits_of(job, s, row);
    find_best(job, &logits, k, w);
    double log_sum = log_of_sum(&w->row_sums[row]);
    for (ptrdiff_t i = 0; i < (ptrdiff_t)k; i++) {
        write_real(out->dtype, matrix_row(&s->of[OUT], row) + i * axis_stride(out, -1),
                   tempered(w->best[i].logit, w->row_sums[row].max, &job->temperature) - log_sum);
        memcpy(matrix_row(&s->of[IDS], row) + i * axis_stride(&job->arrays[IDS], -1),
               &w->best[i].id, sizeof(int64_t));
    }
}

static double row_result(const softmax_job *job, const strip *s, size_t row, const exp_sums *sums) {
    if (job->result == AT_TARGET) {
        row_view logits = logits_of(job, s, row);
        if (target_of(s, row) >= logits.length)
            return 0;
        double logit = real_at(&logits, target_of(s, row));
        return tempered(logit, sums->max, &job->temperature) - log_of_sum(sums);
    }
    if (job->op == PS_LOGSUMEXP)
        return sums->max + log_of_sum(sums);
    double sum = sums->high + sums->low;
    return sum == 0 ? 0 : log_of_sum(sums) - sums->moment / sum;
}

void write_row_results(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    for (size_t row = 0; row < s->rows; row++) {
        if (job->result == AT_TOP)
            write_top(job, s, row, w);
        else
            write_real(s->of[OUT].dtype, matrix_row(&s->of[OUT], row),
                       row_result(job, s, row, &w->row_sums[row]));
    }
}
