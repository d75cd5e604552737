/* Draws from rows of weights, in double precision: CDFs, searches, and checking a draft. */
#include "kernels/table.h"
#include "runtime/parallel.h"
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

/* Copies a row to `to`, which has room for MAX_LANES more, and returns its sum: 0 for a bad row. */
static double load_weights(const real_kernels *f64, const row_view *row, double *to) {
    matrix weights = row_from(row, 0);
    f64->read(&weights, 1, row->length, to, 0);
    double sum = checked_sum(to, row->length);
    /* Finite weights may add up to infinity, and a subnormal sum has no reciprocal. */
    if (sum > 0x1p900 || sum < 0x1p-900) {
        f64->scale(to, row->length, sum > 1 ? 0x1p-200 : 0x1p200);
        sum = checked_sum(to, row->length);
    }
    return isfinite(sum) ? sum : 0;
}

/* Returns the last id that has any weight. */
static size_t accumulate(const double *weights, size_t n, double *cdf) {
    size_t last = n - 1;
    while (last > 0 && weights[last] == 0)
        last--;
    double total = 0;
    for (size_t i = 0; i < n; i++)
        cdf[i] = total += weights[i];
    for (size_t i = 0; i < n; i++)
        cdf[i] /= total;
    return last;
}

/* The first id in [first, last) whose CDF is above u, or else `last`. */
static size_t search(const double *cdf, size_t first, size_t last, double u) {
    for (size_t n = last - first; n > 0; n /= 2)
        first += cdf[first + n / 2] <= u ? n - n / 2 : 0;
    return first;
}

/* Many draws repay a guide table (Chen and Asau): where each of `size` equal cells of [0, 1) begins
 * in the CDF. `size` is a power of two, so u * size is exact; 0 means no table. */
static size_t guide_size(size_t n, size_t draws) {
    size_t size = draws > n / 16 + 8 && n <= UINT32_MAX;
    while (size && size < min_size(n, draws))
        size *= 2;
    return size;
}

static void draw_many(const double *cdf, size_t last, uint32_t *guide, size_t size, const double *u,
                      size_t draws, int64_t *ids) {
    double cells = (double)size;
    for (size_t cell = 0, id = 0; cell < size; cell++) {
        while (id < last && cdf[id] * cells <= (double)cell)
            id++;
        guide[cell] = (uint32_t)id;
    }
    guide[size] = (uint32_t)last;
    for (size_t i = 0; i < draws; i++) {
        if (!(size && u[i] >= 0 && u[i] < 1)) {
            ids[i] = (int64_t)search(cdf, 0, last, u[i]);
            continue;
        }
        /* A cell seldom holds more than three ids. Steps without branches let draws overlap. */
        size_t cell = (size_t)(int64_t)(u[i] * cells), id = guide[cell];
        id += cdf[id] <= u[i];
        id += cdf[id] <= u[i];
        ids[i] = (int64_t)(cdf[id] > u[i] ? id : search(cdf, id, guide[cell + 1], u[i]));
    }
}

typedef struct weights_job weights_job;

typedef struct {
    double *weights, *draft;
    uint32_t *guide;
} row_workspace;

struct weights_job {
    ps_status (*run_row)(const weights_job *, size_t index, const row_workspace *);
    ps_array weights, tokens, draft;
    batch_shape batch;
    const double *u;
    double *cdf;
    int64_t *ids;

    const real_kernels *f64;
    size_t n, ids_per_row, guide_size;
};

static ps_status draw_from_row(const weights_job *job, size_t index, const row_workspace *w) {
    row_view row = batch_row(&job->batch, index, &job->weights);
    if (load_weights(job->f64, &row, w->weights) == 0)
        return PS_BAD_WEIGHTS;
    size_t first = index * job->ids_per_row;
    size_t last = accumulate(w->weights, job->n, job->cdf ? job->cdf + index * job->n : w->weights);
    job->ids[first] = PS_OK;
    if (job->u)
        draw_many(w->weights, last, w->guide, job->guide_size, job->u + first, job->ids_per_row,
                  job->ids + first);
    return PS_OK;
}

static double load_step(const weights_job *job, const ps_array *a, size_t index, size_t step,
                        double *to) {
    char *start = batch_item(&job->batch, index, a, 2) + (ptrdiff_t)step * axis_stride(a, -2);
    return load_weights(job->f64, &(row_view){start, a->dtype, axis_stride(a, -1), job->n}, to);
}

/* Turns p into max(p - q, 0), unless rounding would leave nothing of it. */
static void subtract_draft(double *p, double p_sum, double *q, double q_sum, size_t n) {
    bool any_left = false;
    for (size_t i = 0; i < n; i++) {
        double rest = p[i] / p_sum - q[i] / q_sum;
        q[i] = rest > 0 ? rest : 0;
        any_left |= rest > 0;
    }
    if (any_left)
        memcpy(p, q, n * sizeof(double));
}

/* Rows after the first rejection are loaded too, so that a bad one is an error whatever u is. */
static ps_status verify_row(const weights_job *job, size_t index, const row_workspace *w) {
    row_view tokens = batch_row(&job->batch, index, &job->tokens);
    const double *u = job->u + index * job->ids_per_row;
    int64_t *ids = job->ids + index * job->ids_per_row;
    double *p = w->weights, *q = w->draft;
    bool done = false;
    for (size_t step = 0; step <= tokens.length; step++) {
        bool drafted = step < tokens.length;
        double p_sum = load_step(job, &job->weights, index, step, p);
        double q_sum =
            drafted && job->draft.dtype ? load_step(job, &job->draft, index, step, q) : 1;
        uint64_t token = drafted ? (uint64_t)integer_at(&tokens, step) : 0;
        if (p_sum == 0 || q_sum == 0)
            return PS_BAD_WEIGHTS;
        if (token >= job->n)
            return PS_BAD_ID;
        ids[step] = done ? -1 : (int64_t)token;
        if (done ||
            (drafted && u[step] * (job->draft.dtype ? q[token] / q_sum : 1) < p[token] / p_sum))
            continue;
        if (drafted && !job->draft.dtype) {
            memset(q, 0, job->n * sizeof(double));
            q[token] = 1;
        }
        if (drafted)
            subtract_draft(p, p_sum, q, q_sum, job->n);
        ids[step] = (int64_t)search(p, 0, accumulate(p, job->n, p), u[tokens.length]);
        done = true;
    }
    return PS_OK;
}

static row_workspace lay_out(const weights_job *job, arena *a) {
    row_workspace w;
    w.weights = arena_take(a, job->n + MAX_LANES, sizeof(double));
    w.draft = arena_take(a, job->tokens.dtype ? job->n + MAX_LANES : 0, sizeof(double));
    w.guide = arena_take(a, job->guide_size + 1, sizeof(uint32_t));
    return w;
}

static void run_rows(const void *context, size_t first, size_t end, arena scratch) {
    const weights_job *job = context;
    row_workspace w = lay_out(job, &scratch);
    for (size_t index = first; index < end; index++) {
        ps_status status = job->run_row(job, index, &w);
        if (status != PS_OK)
            job->ids[index * job->ids_per_row] = status;
    }
}

static int run(weights_job job, const ps_array *ids) {
    size_t results = batch_of(ids, 0).count;
    if (results == 0)
        return PS_OK;
    job.ids = ids->data;
    job.f64 = current_kernels()->f64;
    job.n = axis_size(&job.weights, -1);
    job.ids_per_row = results / job.batch.count;
    job.guide_size = guide_size(job.n, job.ids_per_row);

    double row_time = 2 * (double)job.n + 5 * (double)job.ids_per_row + 30;
    arena measured = {0};
    lay_out(&job, &measured);
    ps_status status = parallel_for(run_rows, &job, job.batch.count,
                                    row_time * (double)job.batch.count, measured.used, FP_IEEE);
    return status == PS_OK ? first_failure(job.ids, results, job.ids_per_row) : status;
}

int ps_cdf(ps_array weights, ps_array out, ps_array ids) {
    return run(
        (weights_job){draw_from_row, weights, .batch = batch_of(&weights, 1), .cdf = out.data},
        &ids);
}

int ps_categorical(ps_array weights, ps_array u, ps_array ids) {
    return run((weights_job){draw_from_row, weights, .batch = batch_of(&weights, 1), .u = u.data},
               &ids);
}

int ps_verify_draft(ps_array target, ps_array tokens, ps_array draft, ps_array u, ps_array ids) {
    return run((weights_job){verify_row, target, tokens, draft, batch_of(&ids, 1), .u = u.data},
               &ids);
}
