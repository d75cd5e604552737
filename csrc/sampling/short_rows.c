/* Samples many short rows side by side, with the results that each would have in the pipeline. */
#include "sampling/candidates.h"
#include "sampling/sample_job.h"

/* Each array has a column for each token, LANE_PITCH apart. */
typedef struct {
    lane_cuts *cuts;
    double *temperatures;
    double *doubles, *biases;
    float *logits, *weights;
} lane_scratch;

static lane_scratch lay_out(const sample_job *job, arena *a) {
    size_t numbers = axis_size(&job->logits, -1) * LANE_PITCH;
    lane_scratch s;
    s.cuts = arena_take(a, 1, sizeof *s.cuts);
    s.temperatures = arena_take(a, SHORT_BATCH, sizeof(double));
    s.doubles = arena_take(a, numbers, sizeof(double));
    s.biases = arena_take(a, numbers, sizeof(double));
    s.logits = arena_take(a, numbers, sizeof(float));
    s.weights = arena_take(a, numbers, sizeof(float));
    return s;
}

size_t lane_scratch_bytes(const sample_job *job) {
    arena measured = {0};
    lay_out(job, &measured);
    return measured.used;
}

static bool differs_by_row(const sample_job *job, ps_setting which) {
    return job->options->settings[which].ndim;
}

bool can_use_lanes(const sample_job *job) {
    bool possible = !job->many_draws && !job->options->distinct &&
                    job->batch.count >= LEAST_LANES && axis_size(&job->logits, -1) <= SHORT_ROW;
    size_t rows = differs_by_row(job, PS_TEMPERATURE) ? job->batch.count : 1;
    for (size_t row = 0; possible && row < rows; row++)
        possible = !is_extreme_temperature(setting_of(job, row, PS_TEMPERATURE));
    return possible;
}

static void read_setting(const sample_job *job, ps_setting which, size_t first, size_t rows,
                         double to[SHORT_BATCH]) {
    size_t own = differs_by_row(job, which) ? rows : 1;
    for (size_t row = 0; row < own; row++)
        to[row] = setting_of(job, first + row, which);
    for (size_t row = own; row < SHORT_BATCH; row++)
        to[row] = to[0];
}

/* A temperature of 0 is a top-k of 1. */
static void read_settings(const sample_job *job, const lane_scratch *s, size_t first, size_t rows) {
    lane_cuts *cuts = s->cuts;
    double n = (double)axis_size(&job->logits, -1), last_p = 0, log_of_p = -INFINITY;
    read_setting(job, PS_TEMPERATURE, first, rows, s->temperatures);
    read_setting(job, PS_TOP_K, first, rows, cuts->count);
    read_setting(job, PS_TOP_P, first, rows, cuts->mass);
    read_setting(job, PS_MIN_P, first, rows, cuts->drop);
    cuts->by_rank = cuts->by_drop = false;
    for (size_t row = 0; row < SHORT_BATCH; row++) {
        double *divisor = &s->temperatures[row], count = cuts->count[row], p = cuts->drop[row];
        cuts->count[row] = *divisor == 0 ? 1 : count == 0 ? n : count;
        *divisor = *divisor == 0 ? 1 : *divisor;
        log_of_p = p == last_p ? log_of_p : log(p);
        last_p = p;
        cuts->drop[row] = *divisor * log_of_p;
        cuts->by_rank |= cuts->count[row] < n || cuts->mass[row] < 1;
        cuts->by_drop |= p > 0;
    }
}

static ps_status status_of(double total) {
    return total > 0 ? PS_OK : total == 0 ? PS_NO_CANDIDATE : PS_NAN_LOGITS;
}

/* With the arithmetic of distribution_write. */
static void write_lanes(const sample_job *job, float *weights, const double *totals, double *spare,
                        size_t first, size_t rows) {
    size_t n = axis_size(&job->logits, -1), size = (size_t)dtype_size(job->probs.dtype);
    bool doubles = job->probs.dtype == PS_F64;
    for (size_t i = 0; i < n * LANE_PITCH; i += LANE_PITCH) {
        for (size_t row = 0; doubles && row < rows; row++)
            spare[i + row] = weights[i + row] / totals[row];
        for (size_t row = 0; !doubles && row < rows; row++)
            weights[i + row] *= (float)(1 / totals[row]);
    }
    matrix to = {(char *)job->probs.data + first * n * size, job->probs.dtype,
                 (ptrdiff_t)(n * size), (ptrdiff_t)size, NULL};
    (doubles ? job->table->f64 : job->table->f32)
        ->write_transposed(&to, rows, n, doubles ? (void *)spare : weights, LANE_PITCH);
    for (size_t row = 0; row < rows; row++)
        job->ids[first + row] = status_of(totals[row]);
}

/* Makes one draw of each row. The loops run over the rows, which compilers vectorise. */
static void draw_in_lanes(const sample_job *job, const float *weights, const double *totals,
                          size_t first, size_t rows, size_t draw) {
    size_t n = axis_size(&job->logits, -1), step = job->draws, start = first * step + draw;
    double sums[SHORT_BATCH] = {0}, targets[SHORT_BATCH], places[SHORT_BATCH] = {0};
    for (size_t row = 0; row < rows; row++)
        targets[row] = job->u[start + row * step] * totals[row];
    for (size_t i = 0; i + 1 < n; i++) {
        for (size_t row = 0; row < rows; row++) {
            sums[row] += weights[i * LANE_PITCH + row];
            places[row] += sums[row] <= targets[row] ? 1.0 : 0.0;
        }
    }
    for (size_t row = 0; row < rows; row++) {
        size_t id = (size_t)(int)places[row];
        while (id && weights[id * LANE_PITCH + row] == 0)
            id--;
        job->ids[start + row * step] = totals[row] > 0 ? (int64_t)id : status_of(totals[row]);
        if (job->logprobs && totals[row] > 0)
            job->logprobs[start + row * step] = log(weights[id * LANE_PITCH + row] / totals[row]);
    }
}

void sample_in_lanes(const void *context, size_t first_row, size_t end, arena scratch) {
    const sample_job *job = context;
    const sampling_kernels *kernels = job->table->sampling;
    lane_scratch s = lay_out(job, &scratch);
    size_t n = axis_size(&job->logits, -1);
    bool are_doubles = job->logits.dtype == PS_F64, by_row = false;
    for (int i = 0; i < PS_ROW_STAGES; i++)
        by_row |= differs_by_row(job, (ps_setting)i);
    for (size_t first = first_row; first < end; first += SHORT_BATCH) {
        size_t rows = min_size(end - first, SHORT_BATCH);
        if (by_row || first == first_row)
            read_settings(job, &s, first, rows);
        read_allowed_lanes(are_doubles ? job->table->f64 : job->table->f32, &job->batch,
                           &job->logits, &job->options->allowed, first, rows,
                           are_doubles ? (void *)s.doubles : s.logits, s.biases);
        if (are_doubles)
            kernels->narrow_lanes(s.doubles, rows, n, s.logits);
        kernels->short_weights(s.logits, rows, n, s.temperatures, s.weights);
        if (s.cuts->by_rank || s.cuts->by_drop)
            kernels->cut_lanes(s.logits, are_doubles ? s.doubles : NULL, rows, n, s.cuts,
                               s.weights);
        double totals[SHORT_BATCH] = {0};
        for (size_t i = 0; i < n; i++)
            for (size_t row = 0; row < rows; row++)
                totals[row] += s.weights[i * LANE_PITCH + row];
        if (job->probs.dtype)
            write_lanes(job, s.weights, totals, s.doubles, first, rows);
        for (size_t draw = 0; !job->probs.dtype && draw < job->draws; draw++)
            draw_in_lanes(job, s.weights, totals, first, rows, draw);
    }
}
