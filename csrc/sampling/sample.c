/* Samples each row of a batch, with no history. */
#include "runtime/parallel.h"
#include "sampling/cdf.h"
#include "sampling/rows.h"
#include "sampling/stages.h"

typedef struct {
    const kernel_table *table;
    ps_array logits;
    const ps_sampling_options *options;
    batch_shape batch;
    size_t draws;
    bool many_draws; /* enough to repay a CDF */
    const double *u;
    int64_t *ids;
    double *logprobs;
    ps_array probs;
} sample_job;

typedef struct {
    candidates candidates;
    double *cdf;
    uint32_t *guide;
} sample_workspace;

static void lay_out(const sample_job *job, sample_workspace *w, arena *a) {
    candidates_lay_out(&w->candidates, job->table, &job->logits, a);
    size_t n = job->many_draws ? w->candidates.vocabulary : 0;
    w->cdf = arena_take(a, n, sizeof *w->cdf);
    w->guide = arena_take(a, 2 * min_size(n, job->draws) + 1, sizeof *w->guide);
}

static double setting_of(const sample_job *job, size_t row, ps_setting which) {
    const ps_array *setting = &job->options->settings[which];
    return number_in(setting->dtype, batch_item(&job->batch, row, setting, 0));
}

static void draw(const sample_job *job, const distribution *d, size_t first,
                 const sample_workspace *w) {
    int64_t *ids = job->ids + first;
    if (job->many_draws)
        draw_many(w->cdf, distribution_cdf(d, job->table->f64, w->cdf), w->guide,
                  guide_size(d->count, job->draws), job->u + first, job->draws, ids);
    for (size_t i = 0; (!job->many_draws || d->ids || job->logprobs) && i < job->draws; i++) {
        size_t place = job->many_draws ? (size_t)ids[i] : distribution_draw(d, job->u[first + i]);
        ids[i] = id_at(d, place);
        if (job->logprobs)
            job->logprobs[first + i] = log_probability_at(d, place);
    }
}

/* Sums a short row as draw_in_lanes does, so that it draws the same alone as in a batch. */
static void sum_in_order(const distribution *d) {
    double total = 0;
    for (size_t i = 0; i < d->count; i++)
        total += d->weights[i];
    d->cumulative[0] = total;
}

static void sample_rows(const void *context, size_t first_row, size_t end, arena scratch) {
    const sample_job *job = context;
    sample_workspace w;
    lay_out(job, &w, &scratch);
    recipe r = default_recipe;
    for (; r.order_length < PS_ROW_STAGES; r.order_length++)
        r.order[r.order_length] = (int)r.order_length;

    for (size_t row = first_row; row < end; row++) {
        for (int i = 0; i < PS_ROW_STAGES; i++)
            if (row == first_row || job->options->settings[i].ndim)
                r.settings[i] = setting_of(job, row, (ps_setting)i);
        logits_source source = {batch_row(&job->batch, row, &job->logits),
                                batch_row(&job->batch, row, &job->options->allowed), NULL};
        distribution d;
        if ((job->ids[row * job->draws] = run_pipeline(&w.candidates, &r, &source, &d)) != PS_OK)
            continue;
        if (w.candidates.vocabulary <= SHORT_ROW)
            sum_in_order(&d);
        if (job->probs.dtype)
            distribution_write(&d, batch_row(&job->batch, row, &job->probs));
        else
            draw(job, &d, row * job->draws, &w);
    }
}

/* Short rows with no stage but one temperature, as a policy's actions are, lie one to a lane. */
static bool can_use_lanes(const sample_job *job) {
    bool possible = job->draws == 1 && job->batch.count >= LEAST_LANES &&
                    axis_size(&job->logits, -1) <= SHORT_ROW &&
                    job->options->allowed.dtype != PS_I32;
    for (int i = 0; possible && i < PS_ROW_STAGES; i++) {
        double value = setting_of(job, 0, (ps_setting)i);
        possible = !job->options->settings[i].ndim &&
                   (i == PS_TEMPERATURE ? value > 0 && !is_extreme_temperature(value)
                                        : value == default_recipe.settings[i]);
    }
    return possible;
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

/* The loops run over the rows, which compilers vectorise. */
static void draw_in_lanes(const sample_job *job, const float *weights, const double *totals,
                          size_t first, size_t rows) {
    size_t n = axis_size(&job->logits, -1);
    double sums[SHORT_BATCH] = {0}, targets[SHORT_BATCH], places[SHORT_BATCH] = {0};
    for (size_t row = 0; row < rows; row++)
        targets[row] = job->u[first + row] * totals[row];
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
        job->ids[first + row] = totals[row] > 0 ? (int64_t)id : status_of(totals[row]);
        if (job->logprobs && totals[row] > 0)
            job->logprobs[first + row] = log(weights[id * LANE_PITCH + row] / totals[row]);
    }
}

/* As in a row on its own, float64 logits become floats only once their maximum is subtracted. */
static void narrow_lanes(const real_kernels *f64, const double *logits, size_t rows, size_t n,
                         float *to) {
    double maxima[SHORT_BATCH], places[SHORT_BATCH];
    f64->short_argmax(logits, LANE_PITCH, rows, n, maxima, places);
    /* An infinite maximum is not subtracted from itself, which would give NaN. */
    for (size_t i = 0; i < n; i++, logits += LANE_PITCH, to += LANE_PITCH) {
        for (size_t row = 0; row < rows; row++) {
            double x = logits[row], max = maxima[row];
            to[row] = (float)(((x == max) & (fabs(max) > DBL_MAX)) ? x : x - max);
        }
        memset(to + rows, 0, (round_up(rows, MAX_LANES) - rows) * sizeof *to);
    }
}

static void sample_lanes(const void *context, size_t first_row, size_t end, arena scratch) {
    const sample_job *job = context;
    size_t n = axis_size(&job->logits, -1);
    bool doubles = job->logits.dtype == PS_F64;
    double *exact = (double *)scratch.base, *biases = exact + n * LANE_PITCH;
    float *weights = (float *)(biases + n * LANE_PITCH);
    temperature t = make_temperature(setting_of(job, 0, PS_TEMPERATURE));
    for (size_t first = first_row; first < end; first += SHORT_BATCH) {
        size_t rows = min_size(end - first, SHORT_BATCH);
        read_allowed_lanes(doubles ? job->table->f64 : job->table->f32, &job->batch, &job->logits,
                           &job->options->allowed, first, rows, doubles ? (void *)exact : weights,
                           biases);
        if (doubles)
            narrow_lanes(job->table->f64, exact, rows, n, weights);
        job->table->sampling->short_weights(weights, LANE_PITCH, rows, n, &t);
        double totals[SHORT_BATCH] = {0};
        for (size_t i = 0; i < n; i++)
            for (size_t row = 0; row < rows; row++)
                totals[row] += weights[i * LANE_PITCH + row];
        if (job->probs.dtype)
            write_lanes(job, weights, totals, exact, first, rows);
        else
            draw_in_lanes(job, weights, totals, first, rows);
    }
}

int ps_sample(ps_array logits, const ps_sampling_options *options, ps_array u, ps_array ids,
              ps_array logprobs, ps_array probs) {
    sample_job job = {.table = current_kernels(),
                      .logits = logits,
                      .options = options,
                      .batch = batch_of(&logits, 1),
                      .u = u.data,
                      .ids = ids.data,
                      .logprobs = logprobs.data,
                      .probs = probs};
    size_t results = batch_of(&ids, 0).count, rows = job.batch.count, n = axis_size(&logits, -1);
    if (results == 0)
        return PS_OK;
    job.draws = results / rows;
    job.many_draws = job.draws > 4 + 4 * n / WEIGHT_CHUNK;
    ps_status status;
    if (can_use_lanes(&job)) {
        status = parallel_for(sample_lanes, &job, rows, (double)(rows * (n + 4)),
                              n * LANE_PITCH * (2 * sizeof(double) + sizeof(float)), FP_IEEE);
    } else {
        sample_workspace w;
        arena measured = {0};
        lay_out(&job, &w, &measured);
        status = parallel_for(sample_rows, &job, rows,
                              sampling_nanoseconds(rows, n) + 5 * (double)results, measured.used,
                              FP_IEEE);
    }
    return status == PS_OK ? first_failure(job.ids, results, job.draws) : status;
}
