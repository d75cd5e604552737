#include "cases.h"

enum { MAX_VOCABULARY = 6000 };

typedef struct {
    double logit;
    size_t id;
} token;

static int best_first(const void *a, const void *b) {
    const token *x = a, *y = b;
    return x->logit != y->logit ? (x->logit < y->logit) - (x->logit > y->logit)
                                : (x->id > y->id) - (x->id < y->id);
}

static ps_array any_allowed(size_t n) {
    return pick(2)   ? (ps_array){0}
           : pick(2) ? filled(any_array(PS_BOOL, SHAPE(n)), -1, 3)
                     : filled(any_array(PS_I32, SHAPE(pick(n / 32 + 3))), -0x1p31, 0x1p31);
}

static bool is_allowed(const ps_array *allowed, size_t id) {
    if (allowed->dtype != PS_I32)
        return !allowed->dtype || get(allowed, id) == 0;
    return id / 32 < axis_size(allowed, -1) &&
           (uint64_t)(int64_t)get(allowed, id / 32) >> id % 32 & 1;
}

/* How many of the ranked tokens the settings keep, with each threshold moved by a factor. */
static size_t count_kept(const token *ranked, size_t n, const double *settings, double slack) {
    double total = 0, mass = 0;
    n = settings[PS_TOP_K] ? min_size(n, (size_t)settings[PS_TOP_K]) : n;
    for (size_t i = 0; i < n; i++)
        total += exp((ranked[i].logit - ranked[0].logit) / settings[PS_TEMPERATURE]);
    for (size_t i = 0; i < n; i++) {
        double weight = exp((ranked[i].logit - ranked[0].logit) / settings[PS_TEMPERATURE]);
        if (weight * slack < settings[PS_MIN_P] ||
            (settings[PS_TOP_P] < 1 && mass >= settings[PS_TOP_P] * total * slack))
            return i;
        mass += weight;
    }
    return n;
}

static void check_draw(const ps_array *probs, size_t id, double u) {
    double before = 0;
    for (size_t i = 0; i < id; i++)
        before += get(probs, i);
    CHECK(get(probs, id) > 0 && before - 1e-6 <= u && u <= before + get(probs, id) + 1e-6);
}

static void check_probs(const token *ranked, size_t n, const double *settings,
                        const ps_array *probs) {
    size_t kept = 0;
    double total = 0;
    for (size_t id = 0; id < axis_size(probs, -1); id++)
        kept += get(probs, id) != 0;
    CHECK(count_kept(ranked, n, settings, 1 - 1e-6) <= kept &&
          kept <= count_kept(ranked, n, settings, 1 + 1e-6));
    for (size_t i = 0; i < kept; i++)
        total += exp(ranked[i].logit / settings[PS_TEMPERATURE]);
    for (size_t i = 0; i < kept; i++)
        CHECK(is_close(get(probs, ranked[i].id),
                       exp(ranked[i].logit / settings[PS_TEMPERATURE]) / total, 4e-6, 0));
}

static int short_rows_case(void) {
    size_t rows = any_size(300), n = any_size(70);
    ps_array logits = filled(any_array(any_float(), SHAPE(rows, n)), -4, 4), none = {0};
    ps_array u = filled(plain_array(PS_F64, SHAPE(rows)), 0, 1),
             ids = plain_array(PS_I64, SHAPE(rows));
    ps_array logprobs = plain_array(PS_F64, SHAPE(rows));
    double settings[PS_ROW_STAGES] = {setting(ONE_OF(1, 0.7)), 0, 1, 0};
    ps_sampling_options options = {.allowed = wild ? any_allowed(n) : none};
    for (size_t i = 0; i < PS_ROW_STAGES; i++)
        options.settings[i] = (ps_array){.data = &settings[i], .dtype = PS_F64};
    int status = ps_sample(logits, &options, u, ids, logprobs, none);
    ps_array best = plain_array(PS_I64, SHAPE(rows));
    status = status && !wild ? status : ps_greedy(logits, options.allowed, best);
    for (size_t row = 0; row < rows && !wild && !status; row++) {
        size_t id = (size_t)get(&ids, row);
        double before = 0, total = 0, p = exp(get(&logprobs, row));
        for (size_t i = 0; i < n; i++) {
            CHECK(get(&logits, row * n + i) <= get(&logits, row * n + (size_t)get(&best, row)));
            before = i == id ? total : before;
            total += exp(get(&logits, row * n + i) / settings[PS_TEMPERATURE]);
        }
        CHECK(is_close(p * total, exp(get(&logits, row * n + id) / settings[PS_TEMPERATURE]), 4e-6,
                       0));
        CHECK(before / total - 1e-6 <= get(&u, row) && get(&u, row) <= before / total + p + 1e-6);
    }
    return status;
}

int sampling_case(void) {
    if (pick(6) == 5)
        return short_rows_case();
    size_t n = any_size(MAX_VOCABULARY), count = 0, draws = pick(2) ? 3 : 40;
    ps_array logits = filled(any_array(any_float(), SHAPE(n)), ONE_OF(-8, 3.9, 4), 4);
    ps_array allowed = any_allowed(n), none = {0};
    ps_sampling_options options = {.allowed = allowed};
    double settings[4] = {ONE_OF(1, 0.7, 2), ONE_OF(0, 0, 1, 7, 60, 900), ONE_OF(1, 0.3, 0.95),
                          ONE_OF(0, 0, 0.05)};
    for (size_t i = 0; i < PS_ROW_STAGES; i++) {
        options.settings[i] = any_array(PS_F64, 0, NULL);
        set(&options.settings[i], 0, setting(settings[i]));
    }
    ps_array u = filled(plain_array(PS_F64, SHAPE(draws)), 0, 1),
             ids = plain_array(PS_I64, SHAPE(draws));
    ps_array probs = plain_array(PS_F32, SHAPE(n)), best = plain_array(PS_I64, 0, NULL);
    int status = ps_sample(logits, &options, none, best, none, probs);
    status = status ? status : ps_sample(logits, &options, u, ids, none, none);
    status = status ? status : ps_greedy(logits, allowed, best);
    for (size_t i = 0; i < draws && !status; i++)
        CHECK(get(&ids, i) >= 0 && get(&ids, i) < (double)n);
    if (wild || status == PS_NO_MEMORY)
        return status;

    static token ranked[MAX_VOCABULARY];
    for (size_t id = 0; id < n; id++)
        if (is_allowed(&allowed, id))
            ranked[count++] = (token){get(&logits, id), id};
    CHECK(status == (count ? PS_OK : PS_NO_CANDIDATE));
    if (count == 0)
        return PS_OK;
    qsort(ranked, count, sizeof *ranked, best_first);
    check_probs(ranked, count, settings, &probs);
    for (size_t i = 0; i < draws; i++)
        check_draw(&probs, (size_t)get(&ids, i), get(&u, i));
    CHECK(get(&best, 0) == (double)ranked[0].id);
    return PS_OK;
}

static bool gumbel;

static int configure(ps_sampler *sampler, size_t n) {
    static const double on[PS_SETTINGS] = {[PS_TEMPERATURE] = 0.7,
                                           [PS_TOP_K] = 20,
                                           [PS_TOP_P] = 0.9,
                                           [PS_MIN_P] = 0.1,
                                           [PS_TYPICAL_P] = 0.6,
                                           [PS_EPSILON_CUTOFF] = 0.01,
                                           [PS_ETA_CUTOFF] = 0.02,
                                           [PS_TOP_N_SIGMA] = 1.5,
                                           [PS_TOP_H] = 0.6,
                                           [PS_XTC_PROBABILITY] = 0.5,
                                           [PS_MIROSTAT_TAU] = 3,
                                           [PS_ADAPTIVE_TARGET] = 0.4,
                                           [PS_XTC_THRESHOLD] = 0.01,
                                           [PS_REPETITION_PENALTY] = 1.3,
                                           [PS_FREQUENCY_PENALTY] = 0.1,
                                           [PS_PRESENCE_PENALTY] = 0.5,
                                           [PS_PENALTY_WINDOW] = 9,
                                           [PS_DRY_MULTIPLIER] = 0.8,
                                           [PS_DRY_BASE] = 1.1,
                                           [PS_DRY_ALLOWED_LENGTH] = 1,
                                           [PS_NO_REPEAT_NGRAM_SIZE] = 3,
                                           [PS_DRY_WINDOW] = 20,
                                           [PS_MIN_TOKENS] = 3,
                                           [PS_DYNATEMP_RANGE] = 0.5,
                                           [PS_DYNATEMP_EXPONENT] = 2,
                                           [PS_MIROSTAT_ETA] = 1,
                                           [PS_ADAPTIVE_DECAY] = 0.5,
                                           [PS_GUMBEL] = 1};
#define DEFAULT_OF(NAME, name, initial) initial,
    static const double off[PS_SETTINGS] = {PS_ALL_SETTINGS(DEFAULT_OF)};
    ps_array settings = any_array(PS_F64, SHAPE(PS_SETTINGS)),
             order = any_array(PS_I32, SHAPE(PS_STAGES));
    for (size_t i = 0; i < PS_SETTINGS; i++)
        set(&settings, i, pick(3) == 2 ? setting(on[i]) : off[i]);
    gumbel = get(&settings, PS_GUMBEL) != 0;
    for (size_t i = 0, step = (size_t)ONE_OF(1, 3, 7, 9), first = pick(PS_STAGES); i < PS_STAGES;
         i++)
        set(&order, i, (double)((first + i * step) % PS_STAGES));
    size_t named = pick(3);
    ps_array ids = filled(any_array(PS_I64, SHAPE(named)), 0, (double)n);
    ps_array biases = filled(any_array(PS_F64, SHAPE(named)), -3, 3);
    ps_array breakers = filled(any_array(PS_I32, SHAPE(pick(2))), 0, (double)n);
    ps_array banned = filled(any_array(PS_I32, SHAPE(pick(9))), -1, 3);
    return ps_sampler_configure(sampler, &(ps_sampler_settings){settings, order, ids, biases,
                                                                breakers, ids, banned, breakers});
}

/* A stream that remembers its last number. */
static double next_number(void *last) { return *(double *)last = (double)pick(1000) / 1000; }

static int sampler_step(ps_sampler *sampler, size_t n, ps_sampler_change *change) {
    ps_array logits = filled(any_array(any_float(), SHAPE(1, n)), ONE_OF(-8, 4), 4), none = {0};
    ps_array allowed = wild ? any_allowed(n) : none, probs = plain_array(PS_F32, SHAPE(n));
    ps_array u = filled(plain_array(PS_F64, SHAPE(1)), 0, 1), ids = plain_array(PS_I64, SHAPE(1));
    int status = ps_sampler_probs(sampler, logits, allowed, false, probs);
    double logprob, given = pick(2) ? get(&u, 0) : NAN;
    ps_sampler_start_stream(sampler, (ps_stream){u.data, next_number});
    status = status
                 ? status
                 : ps_sampler_step(&sampler, logits, allowed, &given, ids.data, &logprob, change);
    if (!status)
        CHECK(get(&ids, 0) >= 0 && get(&ids, 0) < (double)n);
    if (!status && !wild)
        CHECK(is_close(exp(logprob), get(&probs, (size_t)get(&ids, 0)), 1e-6, 0));
    if (!status && !wild && !gumbel)
        check_draw(&probs, (size_t)get(&ids, 0), get(&u, 0));
    free_arrays();
    return status;
}

static int replace_by_copy(ps_sampler **sampler) {
    ps_sampler *copy = ps_sampler_copy(*sampler);
    if (!copy)
        return PS_NO_MEMORY;
    ps_sampler_free(*sampler);
    *sampler = copy;
    return PS_OK;
}

int sampler_case(void) {
    size_t n = any_size(MAX_VOCABULARY) + (wild ? 0 : 30);
    ps_sampler *sampler = ps_sampler_new();
    if (!sampler)
        return PS_NO_MEMORY;
    int status = configure(sampler, n);
    for (size_t step = pick(12); step-- > 0 && (wild || !status);) {
        size_t action = pick(8), length = ps_sampler_view(sampler).length;
        ps_sampler_change change = {0};
        if (action == 0)
            status = ps_sampler_reset(
                sampler,
                filled(any_array(PS_I64, SHAPE(any_size(500))), 0, ONE_OF(3, (double)n / 2)),
                &change);
        else if (action == 1)
            status = ps_sampler_accept(sampler, filled(any_array(PS_I32, SHAPE(1 + pick(3))), 0, 3),
                                       (ps_array){0}, &change);
        else if (action == 2)
            ps_sampler_rewind(sampler, (int64_t)pick(5) - wild, &change);
        else if (action == 3)
            status = pick(2) ? configure(sampler, n) : replace_by_copy(&sampler);
        else
            status =
                sampler_step(sampler, wild && pick(5) == 4 ? any_size(MAX_VOCABULARY) : n, &change);
        if (pick(6) == 5) {
            ps_sampler_undo(&change);
            CHECK(ps_sampler_view(sampler).length == length);
        }
        ps_sampler_close(&change);
    }
    ps_sampler_free(sampler);
    return status;
}

static int distinct_draws(ps_array weights, size_t draws) {
    size_t rows = axis_size(&weights, -2), n = axis_size(&weights, -1);
    ps_array u = filled(plain_array(PS_F64, SHAPE(rows, draws)), 0, 1),
             ids = plain_array(PS_I64, SHAPE(rows, draws));
    bool in_turn = pick(2);
    int status = ps_categorical(weights, u, in_turn ? PS_IN_TURN : PS_IN_ANY_WAY, ids);
    bool drawn[700] = {0};
    for (size_t i = 0; i < draws && !wild && !status; i++) {
        size_t id = (size_t)get(&ids, i);
        double before = 0, total = 0;
        for (size_t j = 0; j < n; j++) {
            before = j == id ? total : before;
            total += drawn[j] ? 0 : get(&weights, j);
        }
        double target = get(&u, i) * total;
        bool follows_u = before - 1e-9 <= target && target <= before + get(&weights, id) + 1e-9;
        CHECK(!drawn[id] && (follows_u || !in_turn));
        drawn[id] = true;
    }
    return status;
}

int weights_case(void) {
    size_t rows = any_size(4), n = any_size(700), draws = any_size(700),
           drafted = rows - (rows > 0);
    ps_array weights = filled(any_array(any_float(), SHAPE(rows, n)), 0.01, 2);
    ps_array cdf = plain_array(PS_F64, SHAPE(rows, n)), per_row = plain_array(PS_I64, SHAPE(rows));
    ps_array u = filled(plain_array(PS_F64, SHAPE(rows, draws)), 0, 1),
             ids = plain_array(PS_I64, SHAPE(rows, draws));
    int status = ps_cdf(weights, cdf, per_row);
    status = status ? status : ps_categorical(weights, u, PS_WITH_REPLACEMENT, ids);
    for (size_t row = 0; row < rows && !wild && !status; row++) {
        double total = 0, sum = 0;
        for (size_t i = row * n; i < (row + 1) * n; i++)
            total += get(&weights, i);
        for (size_t i = row * n; i < (row + 1) * n; i++)
            CHECK(is_close(get(&cdf, i), (sum += get(&weights, i)) / total, 1e-15, 0));
        for (size_t i = row * draws; i < (row + 1) * draws; i++) {
            size_t id = (size_t)get(&ids, i);
            CHECK(get(&cdf, row * n + id) > get(&u, i) &&
                  (id == 0 || get(&cdf, row * n + id - 1) <= get(&u, i)));
        }
    }
    status = status ? status : distinct_draws(weights, min_size(draws, n + wild));
    ps_array tokens = filled(any_array(PS_I32, SHAPE(drafted)), -1, (double)n), draft = {0};
    if (pick(2))
        draft = filled(any_array(any_float(), SHAPE(drafted, n - pick(n / 2 + 1))), 0.01, 2);
    u = filled(plain_array(PS_F64, SHAPE(rows)), 0, 1);
    status = status && !wild ? status : ps_verify_draft(weights, tokens, draft, u, per_row);
    for (size_t i = 0; i < rows && !status; i++) {
        CHECK(get(&per_row, i) >= (i ? -1 : 0) && get(&per_row, i) < (double)n);
        CHECK(i == 0 || get(&per_row, i) < 0 || get(&per_row, i - 1) == get(&tokens, i - 1));
    }
    return status;
}
