#include "sampling/weights.h"

#include "runtime/parallel.h"
#include "sampling/cdf.h"
#include "sampling/rows.h"

/* The sum, or NaN if a weight is negative. Four sums hide the latency of adding. */
static double checked_sum(const double *weights, size_t n) {
    double sums[4] = {0}, least[4] = {0};
    for (size_t i = 0; i < n; i += 4) {
        for (size_t j = 0; j < 4; j++) {
            double weight = i + j < n ? weights[i + j] : 0;
            sums[j] += weight;
            least[j] = weight < least[j] ? weight : least[j];
        }
    }
    return least[0] + least[1] + least[2] + least[3] < 0
               ? NAN
               : (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

double load_weights(const real_kernels *f64, const row_view *row, double *to) {
    matrix weights = row_from(row, 0);
    f64->read(&weights, 1, row->length, to, 0);
    double sum = checked_sum(to, row->length);
    /* Finite weights may add up to infinity, and a subnormal sum has no reciprocal. */
    if (sum > 0x1p1000 || sum < 0x1p-900) {
        f64->scale(to, row->length, sum > 1 ? 0x1p-64 : 0x1p200);
        sum = checked_sum(to, row->length);
    }
    return isfinite(sum) ? sum : 0;
}

size_t accumulate(const double *weights, size_t n, double *sums) {
    size_t last = n - 1;
    while (last > 0 && weights[last] == 0)
        last--;
    double total = 0;
    for (size_t i = 0; i < n; i++)
        sums[i] = total += weights[i];
    return last;
}

static weights_workspace allocate_scratch(const weights_job *job, arena *a) {
    weights_workspace w;
    w.weights = arena_take(a, job->n + MAX_LANES, sizeof(double));
    w.spare = arena_take(a, job->spare_size + MAX_LANES, sizeof(double));
    w.guide = arena_take(a, job->guide_size + 1, sizeof(uint32_t));
    return w;
}

static void run_rows(const void *context, size_t first, size_t end, arena scratch) {
    const weights_job *job = context;
    weights_workspace w = allocate_scratch(job, &scratch);
    for (size_t index = first; index < end; index++) {
        ps_status status = job->run_row(job, index, &w);
        if (status != PS_OK)
            job->ids[index * job->ids_per_row] = status;
    }
}

int run_weights_job(weights_job job, const ps_array *ids) {
    size_t results = batch_of(ids, 0).count;
    if (results == 0)
        return PS_OK;
    job.ids = ids->data;
    job.f64 = current_kernels()->f64;
    job.n = axis_size(&job.weights, -1);
    job.ids_per_row = results / job.batch.count;
    job.guide_size = guide_size(job.n, job.ids_per_row);

    double row_time = 2 * (double)job.n + NANOSECONDS_PER_DRAW * (double)job.ids_per_row + 30;
    arena measured = {0};
    allocate_scratch(&job, &measured);
    ps_status status = parallel_for(run_rows, &job, job.batch.count,
                                    job.shares_draws ? 0 : row_time * (double)job.batch.count,
                                    measured.used, FP_IEEE);
    return status == PS_OK ? first_failure(job.ids, results, job.ids_per_row) : status;
}
