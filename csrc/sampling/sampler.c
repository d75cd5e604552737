/* A sampler: settings, a history, and the penalties that follow from the two. */
#include "runtime/fp_mode.h"
#include "runtime/pool.h"
#include "sampling/history.h"
#include "sampling/rows.h"
#include "sampling/stages.h"

struct ps_sampler {
    recipe recipe;
    history history;
    candidates candidates;
    scratch memory; /* for one size of vocabulary; kept between steps */
    size_t named_count;
    tally named[]; /* the tokens that have a bias or break a DRY match */
};

ps_sampler *ps_sampler_new(ps_array settings, ps_array order, ps_array bias_ids, ps_array biases,
                           ps_array breakers) {
    row_view values = only_row(&settings), stage_numbers = only_row(&order);
    row_view ids = only_row(&bias_ids), amounts = only_row(&biases), breaking = only_row(&breakers);
    size_t bytes = sizeof(ps_sampler) + size_product(ids.length + breaking.length, sizeof(tally));
    ps_sampler *s = malloc(bytes);
    if (!s)
        return NULL;
    memset(s, 0, sizeof *s);
    for (size_t i = 0; i < PS_SETTINGS; i++)
        s->recipe.settings[i] = real_at(&values, i);
    s->recipe.order_length = min_size(stage_numbers.length, PS_STAGES);
    for (size_t i = 0; i < s->recipe.order_length; i++)
        s->recipe.order[i] = (int)clamp(integer_at(&stage_numbers, i), 0, PS_STAGES - 1);
    for (size_t i = 0; i < ids.length; i++)
        s->named[s->named_count++] =
            (tally){.id = (int32_t)integer_at(&ids, i), .bias = real_at(&amounts, i)};
    for (size_t i = 0; i < breaking.length; i++)
        s->named[s->named_count++] =
            (tally){.id = (int32_t)integer_at(&breaking, i), .breaker = true};
    return s;
}

void ps_sampler_free(ps_sampler *s) {
    history_free(&s->history);
    scratch_free(&s->memory);
    free(s);
}

int ps_sampler_reset(ps_sampler *s, ps_array prompt) {
    history *h = &s->history;
    row_view tokens = only_row(&prompt);
    if (!history_reserve(h, tokens.length))
        return PS_NO_MEMORY;
    history_truncate(h, 0);
    for (size_t i = 0; i < tokens.length; i++)
        h->tokens[i] = (int32_t)clamp(integer_at(&tokens, i), INT32_MIN, INT32_MAX);
    h->length = h->prompt_length = tokens.length;
    return PS_OK;
}

int ps_sampler_accept(ps_sampler *s, int32_t token) {
    if (!history_reserve(&s->history, s->history.length + 1))
        return PS_NO_MEMORY;
    s->history.tokens[s->history.length++] = token;
    return PS_OK;
}

void ps_sampler_rewind(ps_sampler *s, int64_t count) {
    history *h = &s->history;
    history_truncate(h,
                     h->length - (size_t)clamp(count, 0, (int64_t)(h->length - h->prompt_length)));
}

int64_t ps_sampler_history(const ps_sampler *s, ps_array tokens) {
    if (tokens.dtype && s->history.length)
        memcpy(tokens.data, s->history.tokens,
               min_size(s->history.length, axis_size(&tokens, -1)) * sizeof(int32_t));
    return (int64_t)s->history.length;
}

static bool needs_matches(const double *settings) {
    return settings[PS_DRY_MULTIPLIER] != 0 || settings[PS_NO_REPEAT_NGRAM_SIZE] != 0;
}

static bool needs_tally(const double *settings) {
    return settings[PS_REPETITION_PENALTY] != 1 || settings[PS_FREQUENCY_PENALTY] != 0 ||
           settings[PS_PRESENCE_PENALTY] != 0 || needs_matches(settings);
}

/* A penalty, however large, bans nothing, and forces nothing. */
static double saturated(double logit) {
    return logit > FLT_MAX ? FLT_MAX : logit > -FLT_MAX ? logit : -FLT_MAX;
}

static float adjusted(float logit, const tally *t, const double *settings, size_t unbroken) {
    double ngram = settings[PS_NO_REPEAT_NGRAM_SIZE];
    if (t->bias == -INFINITY || (ngram != 0 && t->count && t->longest_match + 1.0 >= ngram))
        return -INFINITY;
    if (!isfinite(logit))
        return logit;
    if (t->bias == INFINITY)
        return INFINITY;
    /* Signs and counts are as good as random, so these are looked up and not branched on. */
    double z = logit + t->bias, repetition = t->count ? settings[PS_REPETITION_PENALTY] : 1;
    double repeated[2] = {z * repetition, z / repetition},
           presence[2] = {0, settings[PS_PRESENCE_PENALTY]};
    z = repeated[z > 0] -
        (t->generated * settings[PS_FREQUENCY_PENALTY] + presence[t->generated > 0]);
    if (settings[PS_DRY_MULTIPLIER] != 0 && t->count && !t->breaker) {
        double excess =
            (double)min_size(t->longest_match, unbroken) - settings[PS_DRY_ALLOWED_LENGTH];
        if (excess >= 0)
            z -= settings[PS_DRY_MULTIPLIER] * pow(settings[PS_DRY_BASE], excess);
    }
    return (float)saturated(z);
}

static void adjust(void *context, candidates *c) {
    ps_sampler *s = context;
    history *h = &s->history;
    size_t unbroken = needs_matches(s->recipe.settings) ? find_matches(h) : 0;
    for (const tally *t = h->tallies; t < h->tallies + h->tally_count; t++)
        patch_token(c, t->id, adjusted(c->logits[t->id], t, s->recipe.settings, unbroken));
}

static ps_status fit_vocabulary(ps_sampler *s, size_t vocabulary) {
    for (size_t i = 0; i < s->named_count; i++)
        if ((uint32_t)s->named[i].id >= vocabulary)
            return PS_BAD_ID;
    scratch_free(&s->memory);
    arena a = {0};
    lay_out_candidates(&s->candidates, vocabulary, &a);
    lay_out_tallies(&s->history, vocabulary, &a);
    if (!scratch_allocate(&s->memory, &a, 1))
        return PS_NO_MEMORY;
    a = scratch_of_seat(&s->memory, 0);
    lay_out_candidates(&s->candidates, vocabulary, &a);
    lay_out_tallies(&s->history, vocabulary, &a);
    for (const tally *named = s->named; named < s->named + s->named_count; named++) {
        tally *t = tally_of(&s->history, named->id);
        t->pinned = true;
        t->breaker |= named->breaker;
        t->bias = named->breaker ? t->bias : named->bias;
    }
    return PS_OK;
}

/* Everything that can fail before the logits are read. Allocates only for a new vocabulary size, or
 * when the history outgrows its room, which then doubles. */
static ps_status prepare(ps_sampler *s, size_t vocabulary) {
    ps_status status = PS_OK;
    if (!s->memory.allocation || s->candidates.vocabulary != vocabulary)
        status = fit_vocabulary(s, vocabulary);
    if (status != PS_OK)
        return status;
    if (!history_reserve(&s->history, s->history.length + 1))
        return PS_NO_MEMORY;
    const double *settings = s->recipe.settings;
    return !needs_tally(settings) || tally_window(&s->history, settings[PS_PENALTY_WINDOW])
               ? PS_OK
               : PS_BAD_ID;
}

static int64_t choose(ps_sampler *s, row_view logits, row_view allowed, double u, float *probs) {
    ps_status status =
        run_pipeline(&s->candidates, current_kernels(), &s->recipe, &logits, &allowed, adjust, s);
    if (status == PS_OK && probs)
        write_probabilities(&s->candidates, probs);
    return status == PS_OK && !probs ? draw(&s->candidates, u) : status;
}

int64_t ps_sampler_step(ps_sampler *s, ps_array logits, ps_array allowed, double u,
                        ps_array probs) {
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    int64_t result = prepare(s, axis_size(&logits, -1));
    if (result == PS_OK)
        result = choose(s, only_row(&logits), only_row(&allowed), u, probs.data);
    if (result >= 0 && !probs.dtype)
        ps_sampler_accept(s, (int32_t)result);
    fp_mode_set(callers_mode);
    return result;
}

typedef struct {
    ps_sampler *const *samplers;
    ps_array logits, allowed;
    const double *u;
    int64_t *ids;
} batch_step;

static void choose_for_row(const void *context, size_t row, size_t seat) {
    (void)seat;
    const batch_step *step = context;
    batch_shape batch = batch_of(&step->logits, 1);
    if (step->ids[row] == PS_OK)
        step->ids[row] = choose(step->samplers[row], batch_row(&batch, row, &step->logits),
                                batch_row(&batch, row, &step->allowed), step->u[row], NULL);
}

int ps_sampler_step_batch(ps_sampler *const *samplers, ps_array logits, ps_array allowed,
                          ps_array u, ps_array ids) {
    batch_step step = {samplers, logits, allowed, u.data, ids.data};
    size_t rows = axis_size(&logits, -2), vocabulary = axis_size(&logits, -1);
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    for (size_t row = 0; row < rows; row++)
        step.ids[row] = prepare(samplers[row], vocabulary);
    pool_run(choose_for_row, &step, rows,
             pool_seats(rows, sampling_nanoseconds(vocabulary) * (double)rows));
    fp_mode_set(callers_mode);
    ps_status status = first_failure(step.ids, rows, 1);
    for (size_t row = 0; status == PS_OK && row < rows; row++)
        ps_sampler_accept(samplers[row], (int32_t)step.ids[row]);
    return status;
}
