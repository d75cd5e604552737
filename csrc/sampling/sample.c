/* Samples each row of a batch, with no history. */
#include "runtime/parallel.h"
#include "sampling/cdf.h"
#include "sampling/gumbel.h"
#include "sampling/sample_job.h"
#include "sampling/stages.h"

typedef struct {
    candidates candidates;
    double *cdf;
    uint32_t *guide;
    finisher *heap;
} sample_workspace;

static void allocate_scratch(const sample_job *job, sample_workspace *w, arena *a) {
    candidates_allocate(&w->candidates, job->table, &job->logits, a);
    size_t n = job->many_draws ? w->candidates.vocabulary : 0;
    w->cdf = arena_take(a, n, sizeof *w->cdf);
    w->guide = arena_take(a, 2 * min_size(n, job->draws) + 1, sizeof *w->guide);
    w->heap = arena_take(a, job->options->distinct ? job->draws : 0, sizeof *w->heap);
}

static void draw(const sample_job *job, const distribution *d, size_t first,
                 const sample_workspace *w) {
    int64_t *ids = job->ids + first;
    if (job->many_draws)
        draw_many(w->cdf, distribution_cdf(d, job->table->f64, w->cdf), w->guide,
                  guide_size(d->count, job->draws), job->u + first, job->draws, ids,
                  job->shares_draws);
    for (size_t i = 0; (!job->many_draws || d->ids || job->logprobs) && i < job->draws; i++) {
        size_t place = job->many_draws ? (size_t)ids[i] : distribution_draw(d, job->u[first + i]);
        ids[i] = id_at(d, place);
        if (job->logprobs)
            job->logprobs[first + i] = log_probability_at(d, place);
    }
}

/* Sums a short row as draw_lanes does, so that it draws the same alone as in a batch. */
static void sum_in_order(const distribution *d) {
    double total = 0;
    for (size_t i = 0; i < d->count; i++)
        total += d->weights[i];
    d->cumulative[0] = total;
}

static void draw_in_turn_or_race(const sample_job *job, const distribution *d, size_t first,
                                 sample_workspace *w) {
    size_t heavy = 0;
    for (size_t i = 0; job->draws <= MOST_DRAWS_IN_LANES && heavy < job->draws && i < d->count; i++)
        heavy += d->weights[i] >= LEAST_HEAVY_WEIGHT;
    if (heavy < job->draws) {
        if (!draw_distinct(&w->candidates, job->u[first], job->draws, w->heap, job->ids + first))
            job->ids[first] = PS_BAD_COUNT;
        return;
    }
    for (size_t i = first; i < first + job->draws; i++) {
        if (w->candidates.vocabulary <= LONGEST_SAMPLED_IN_LANES)
            sum_in_order(d);
        else
            distribution_sum(d, job->table->sampling);
        size_t place = distribution_draw(d, job->u[i]);
        job->ids[i] = id_at(d, place);
        d->weights[place] = 0;
    }
}

void sample_rows(const void *context, size_t first_row, size_t end, arena scratch) {
    const sample_job *job = context;
    sample_workspace w;
    allocate_scratch(job, &w, &scratch);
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
        if (job->options->distinct) {
            draw_in_turn_or_race(job, &d, row * job->draws, &w);
            continue;
        }
        if (w.candidates.vocabulary <= LONGEST_SAMPLED_IN_LANES)
            sum_in_order(&d);
        if (job->probs.dtype)
            distribution_write(&d, batch_row(&job->batch, row, &job->probs));
        else
            draw(job, &d, row * job->draws, &w);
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
    job.many_draws = !options->distinct &&
                     job.draws > (n <= LONGEST_SAMPLED_IN_LANES ? MOST_DRAWS_IN_LANES
                                                                : 4 + 4 * n / WEIGHT_CHUNK);
    job.shares_draws = job.many_draws && should_share_draws(rows, n, job.draws);
    if (job.draws == 1 && u.dtype && !logprobs.dtype && !options->settings[PS_TEMPERATURE].ndim &&
        setting_of(&job, 0, PS_TEMPERATURE) == 0)
        return ps_greedy(logits, options->allowed, ids);
    sample_workspace w;
    arena measured = {0};
    allocate_scratch(&job, &w, &measured);
    double time = sampling_nanoseconds(rows, n) + NANOSECONDS_PER_DRAW * (double)results;
    ps_status status = can_use_lanes(&job)
                           ? parallel_for(sample_in_lanes, &job, rows, (double)(results * (n + 4)),
                                          lane_scratch_bytes(&job) + measured.used, FP_IEEE)
                           : parallel_for(sample_rows, &job, rows, job.shares_draws ? 0 : time,
                                          measured.used, FP_IEEE);
    return status == PS_OK ? first_failure(job.ids, results, job.draws) : status;
}
