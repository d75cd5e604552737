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

static lane_scratch allocate_scratch(const sample_job *job, arena *a) {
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
    allocate_scratch(job, &measured);
    return measured.used;
}

bool can_use_lanes(const sample_job *job) {
    size_t n = axis_size(&job->logits, -1);
    return !job->many_draws && job->draws <= MOST_DRAWS_IN_LANES &&
           job->batch.count >= LEAST_LANES && n > 0 && n <= LONGEST_SAMPLED_IN_LANES;
}

static void read_setting(const sample_job *job, ps_setting which, size_t first, size_t rows,
                         double to[SHORT_BATCH]) {
    const ps_array *all = &job->options->settings[which];
    size_t own = all->ndim ? rows : 1;
    if (job->batch.ndim == 1 && all->dtype == PS_F64 && axis_stride(all, -1) == sizeof(double))
        memcpy(to, (char *)all->data + first * sizeof(double), own * sizeof(double));
    else
        for (size_t row = 0; row < own; row++)
            to[row] = setting_of(job, first + row, which);
    for (size_t row = own; row < SHORT_BATCH; row++)
        to[row] = to[0];
}

static void read_cuts(const sample_job *job, lane_cuts *cuts, size_t first, size_t rows,
                      const double *temperatures) {
    double n = (double)axis_size(&job->logits, -1), last_p = 0, log_of_p = -INFINITY;
    read_setting(job, PS_TOP_K, first, rows, cuts->count);
    read_setting(job, PS_TOP_P, first, rows, cuts->mass);
    read_setting(job, PS_MIN_P, first, rows, cuts->drop);
    cuts->by_rank = cuts->by_drop = false;
    for (size_t row = 0; row < SHORT_BATCH; row++) {
        double count = cuts->count[row], p = cuts->drop[row];
        cuts->count[row] = temperatures[row] == 0 ? 1 : count == 0 ? n : count;
        log_of_p = p == last_p ? log_of_p : log(p);
        last_p = p;
        cuts->drop[row] = temperatures[row] == 0 ? -INFINITY : temperatures[row] * log_of_p;
        cuts->by_rank |= cuts->count[row] < n || cuts->mass[row] < 1;
        cuts->by_drop |= p > 0;
    }
}

/* A temperature of 0 is a top-k of 1. Returns whether any is extreme. Those count as 1 here, and
 * their rows are left to the pipeline. */
static bool read_settings(const sample_job *job, const lane_scratch *s, size_t first, size_t rows,
                          bool has_cuts) {
    read_setting(job, PS_TEMPERATURE, first, rows, s->temperatures);
    double unusual = 0;
    for (size_t row = 0; row < SHORT_BATCH; row++) { /* Compilers vectorise this. */
        double t = s->temperatures[row];
        unusual = ((t == 0) | is_extreme_temperature(t)) ? 1 : unusual;
    }
    s->cuts->by_rank = s->cuts->by_drop = false;
    if (has_cuts || unusual)
        read_cuts(job, s->cuts, first, rows, s->temperatures);
    bool any_extreme = false;
    for (size_t row = 0; unusual && row < SHORT_BATCH; row++) {
        any_extreme |= is_extreme_temperature(s->temperatures[row]);
        if (s->temperatures[row] == 0 || is_extreme_temperature(s->temperatures[row]))
            s->temperatures[row] = 1;
    }
    return any_extreme;
}

static ps_status status_of(double total) {
    return total > 0 ? PS_OK : total == 0 ? PS_NO_CANDIDATE : PS_NAN_LOGITS;
}

/* With the arithmetic of distribution_write. */
static void write_lanes(const sample_job *job, float *weights, double *spare, size_t first,
                        size_t rows) {
    size_t n = axis_size(&job->logits, -1), size = (size_t)dtype_size(job->probs.dtype);
    bool doubles = job->probs.dtype == PS_F64;
    double totals[SHORT_BATCH], unused[SHORT_BATCH];
    job->table->sampling->draw_lanes(weights, rows, n, NULL, totals, unused);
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

/* Makes one draw of each row. Without replacement, the token then loses its weight. */
static void draw_in_lanes(const sample_job *job, float *weights, size_t first, size_t rows,
                          size_t draw) {
    size_t step = job->draws, start = first * step + draw;
    double u[SHORT_BATCH], totals[SHORT_BATCH], places[SHORT_BATCH];
    for (size_t row = 0; row < round_up(rows, MAX_LANES); row++)
        u[row] = row < rows ? job->u[start + row * step] : 0;
    job->table->sampling->draw_lanes(weights, rows, axis_size(&job->logits, -1), u, totals, places);
    int64_t *ids = job->ids + start;
    double *logprobs = job->logprobs ? job->logprobs + start : NULL;
    bool distinct = job->options->distinct;
    for (size_t row = 0; row < rows; row++) {
        size_t id = (size_t)(int)places[row];
        while (weights[id * LANE_PITCH + row] == 0 && id)
            id--;
        ids[row * step] = totals[row] > 0 ? (int64_t)id : status_of(totals[row]);
        if (logprobs && totals[row] > 0)
            logprobs[row * step] = log(weights[id * LANE_PITCH + row] / totals[row]);
        if (distinct)
            weights[id * LANE_PITCH + row] = 0;
    }
}

/* Returns with the weights of one batch of rows, after their cuts. */
static void weigh_lanes(const sample_job *job, const lane_scratch *s, size_t first, size_t rows) {
    const sampling_kernels *kernels = job->table->sampling;
    size_t n = axis_size(&job->logits, -1);
    bool are_doubles = job->logits.dtype == PS_F64;
    read_allowed_lanes(are_doubles ? job->table->f64 : job->table->f32, &job->batch, &job->logits,
                       &job->options->allowed, first, rows,
                       are_doubles ? (void *)s->doubles : s->logits, s->biases);
    if (are_doubles)
        kernels->narrow_lanes(s->doubles, rows, n, s->logits);
    kernels->short_weights(s->logits, rows, n, s->temperatures, s->weights);
    if (s->cuts->by_rank || s->cuts->by_drop)
        kernels->cut_lanes(s->logits, are_doubles ? s->doubles : NULL, rows, n, s->cuts, s->weights,
                           s->biases);
}

void sample_in_lanes(const void *context, size_t first_row, size_t end, arena scratch) {
    const sample_job *job = context;
    lane_scratch s = allocate_scratch(job, &scratch);
    size_t n = axis_size(&job->logits, -1);
    bool differ_by_row = false, has_cuts = false, any_extreme = false,
         distinct = job->options->distinct;
    for (ps_setting i = 0; i < (ps_setting)PS_ROW_STAGES; i++) {
        bool differs = job->options->settings[i].ndim;
        differ_by_row |= differs;
        has_cuts |=
            i != PS_TEMPERATURE && (differs || setting_of(job, 0, i) != default_recipe.settings[i]);
    }
    for (size_t first = first_row; first < end; first += SHORT_BATCH) {
        size_t rows = min_size(end - first, SHORT_BATCH);
        if (differ_by_row || first == first_row)
            any_extreme = read_settings(job, &s, first, rows, has_cuts);
        weigh_lanes(job, &s, first, rows);
        int heavy[SHORT_BATCH] = {0};
        for (size_t i = 0; distinct && i < n; i++)
            for (size_t row = 0; row < rows; row++)
                heavy[row] += s.weights[i * LANE_PITCH + row] >= LEAST_HEAVY_WEIGHT;
        if (job->probs.dtype)
            write_lanes(job, s.weights, s.doubles, first, rows);
        for (size_t draw = 0; !job->probs.dtype && draw < job->draws; draw++)
            draw_in_lanes(job, s.weights, first, rows, draw);
        for (size_t row = first; (distinct || any_extreme) && row < first + rows; row++)
            if ((distinct && heavy[row - first] < (int)job->draws) ||
                (any_extreme && is_extreme_temperature(setting_of(job, row, PS_TEMPERATURE))))
                sample_rows(job, row, row + 1, scratch);
    }
}
