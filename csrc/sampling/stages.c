/* One function and one table row for each stage. */
#include "sampling/stages.h"

/* The logit whose weight, relative to the best token's, is `weight`. */
static double logit_of_weight(const candidates *c, double weight) {
    return c->max + c->temperature.value * log(weight);
}

static void keep_weights_from(candidates *c, double weight) {
    if (weight > 1)
        candidates_keep_best(c);
    else
        candidates_keep_at_least(c, logit_of_weight(c, weight));
}

/* Going down from the best logit, the bans begin at the first drop that is both deeper than
 * BAN_DROP and deeper than the whole range above it. A handful of logits say little about the row's
 * scale, so below those the drop must also leave no weight at the highest temperature that may be
 * used. */
logit_split find_unbanned(candidates *c, const double *settings) {
    enum { BAN_DROP = 50, HANDFUL = 16 };
    double hottest = fmax(settings[PS_TEMPERATURE] + settings[PS_DYNATEMP_RANGE], 1);
    double least_drop = BAN_DROP * c->unit;
    const float *logits = candidates_logits(c);
    for (double reached = c->max;;) {
        /* No drop within this stretch can be deep enough, so one pass takes all of it. */
        double floor = reached - fmax(c->max - reached, least_drop);
        logit_split s = c->table->sampling->split_logits(logits, c->count, float_at_least(floor));
        double drop = (double)s.least - s.next, range = (double)c->max - s.least;
        if (s.next == -INFINITY ||
            drop > fmax(range, least_drop * (s.count < HANDFUL ? hottest : 1)))
            return s;
        reached = s.next;
    }
}

/* The flatter the candidates are, the higher the temperature is. */
static double dynamic_temperature(candidates *c, double middle, const double *settings) {
    double mean = candidates_mean_log_weight(c), entropy = log(candidates_total(c)) - mean;
    double count = (double)find_unbanned(c, settings).count;
    double low = fmax(middle - settings[PS_DYNATEMP_RANGE], 0),
           high = fmin(middle + settings[PS_DYNATEMP_RANGE], DBL_MAX);
    double flatness = count > 1 ? fmin(fmax(entropy / log(count), 0), 1) : 0;
    return low + (high - low) * pow(flatness, settings[PS_DYNATEMP_EXPONENT]);
}

static void set_temperature(candidates *c, double value, const double *settings) {
    if (settings[PS_DYNATEMP_RANGE] > 0)
        value = dynamic_temperature(c, value, settings);
    if (value > 0)
        candidates_set_temperature(c, value);
    else
        candidates_keep_best(c);
}

static void top_k(candidates *c, double k, const double *settings) {
    (void)settings;
    candidates_keep_count(c, k);
}

/* Tokens under this weight could not fill the share beyond p even if all were that heavy. */
static double negligible_weight(const candidates *c, double p, double total) {
    return 0.999 * (1 - p) * total / (double)c->count;
}

static void top_p(candidates *c, double p, const double *settings) {
    (void)settings;
    double total = candidates_exact_total(c);
    keep_weights_from(c, negligible_weight(c, p, total));
    candidates_keep_weight(c, p * total);
}

static void min_p(candidates *c, double p, const double *settings) {
    (void)settings;
    keep_weights_from(c, p);
}

static void typical_p(candidates *c, double p, const double *settings) {
    (void)settings;
    double mean = candidates_mean_log_weight(c), total = candidates_total(c);
    /* Negligible tokens go, unless the best token lies further from the mean than they do. */
    keep_weights_from(c, fmin(negligible_weight(c, p, total), exp(2.001 * mean)));
    /* |-log p - entropy| is, but for a factor, a logit's distance from the expected logit. Logits
     * are halved, so that no difference overflows. */
    float center = (float)(mean * c->temperature.value / 2), half_max = c->max / 2;
    const float *logits = candidates_logits(c);
    float *keys = c->spare;
    for (size_t i = 0; i < c->count; i++)
        keys[i] = -fabsf((logits[i] / 2 - half_max) - center);
    candidates_keep_weight_by_spare(c, p * total);
}

static void epsilon_cutoff(candidates *c, double epsilon, const double *settings) {
    (void)settings;
    keep_weights_from(c, epsilon * candidates_total(c));
}

static void eta_cutoff(candidates *c, double eta, const double *settings) {
    (void)settings;
    /* exp(-entropy) is exp(mean log weight) / total. */
    double by_entropy = sqrt(eta) * exp(candidates_mean_log_weight(c));
    keep_weights_from(c, fmin(eta * candidates_total(c), by_entropy));
}

static void top_n_sigma(candidates *c, double n, const double *settings) {
    logit_split unbanned = find_unbanned(c, settings);
    moments m =
        c->table->sampling->moments_from(candidates_logits(c), c->count, unbanned.least, c->max);
    double count = (double)unbanned.count, mean = m.sum / count;
    double sigma = sqrt(fmax(m.squares / count - mean * mean, 0));
    candidates_keep_at_least(c, fmax(c->max - fabs(n) * sigma, unbanned.least));
}

/* Keeps the best tokens while their terms of the entropy add up to at most a share of it. */
static void top_h(candidates *c, double share, const double *settings) {
    enum { MOST_CANDIDATES = 100 };
    (void)settings;
    candidates_keep_count(c, MOST_CANDIDATES);
    if (share >= 1)
        return;
    distribution d = candidates_distribution(c);
    const float *logits = candidates_logits(c);
    double total = distribution_total(&d), log_total = log(total), entropy = 0;
    double per_logit = 1 / c->temperature.value, per_weight = 1 / total;
    for (size_t i = 0; i < d.count; i++) {
        double surprise = log_total - ((double)logits[i] - c->max) * per_logit;
        entropy += c->spare[i] =
            d.weights[i] > 0 ? (float)(d.weights[i] * per_weight * surprise) : 0;
    }
    if (entropy > 0)
        candidates_keep_within(c, entropy, share * entropy);
    else
        candidates_keep_best(c);
}

/* Lists in `spare` the places of the tokens that pass the threshold, but for the least likely. */
static size_t find_top_choices(candidates *c, const double *settings) {
    double weight = settings[PS_XTC_THRESHOLD] * candidates_exact_total(c);
    if (weight > 1) /* No token passes, though as a logit it may round to the maximum. */
        return 0;
    float below = nextafterf(float_at_least(logit_of_weight(c, weight)), -INFINITY);
    const float *logits = candidates_logits(c);
    uint32_t *places = (uint32_t *)c->spare;
    size_t count = 0, least = SIZE_MAX, n = c->count;
    for (size_t i = 0; (i += c->table->f32->find_above(logits + i, n - i, below)) < n; i++) {
        size_t likelier = i;
        if (least == SIZE_MAX || logits[i] <= logits[least]) {
            likelier = least;
            least = i;
        }
        if (likelier != SIZE_MAX)
            places[count++] = (uint32_t)likelier;
    }
    return count;
}

static void exclude_top_choices(candidates *c, double chance, const double *settings) {
    (void)chance;
    size_t count = find_top_choices(c, settings);
    if (count)
        candidates_ban(c, (uint32_t *)c->spare, count);
}

/* Mixing the outcomes with and without the top choices only makes those lighter, so one run is
 * enough. It declines if the other tokens weigh so little that rounding would lose them. */
static bool lighten_top_choices(candidates *c, double chance, const double *settings,
                                distribution *mixture) {
    size_t count = find_top_choices(c, settings);
    const uint32_t *places = (uint32_t *)c->spare;
    *mixture = candidates_distribution(c);
    double total = distribution_total(mixture), kept = total;
    for (size_t i = 0; i < count; i++)
        kept -= mixture->weights[places[i]];
    if (count == 0 || !(kept > 1e-4 * total))
        return count == 0;
    float factor = (float)((1 - chance) * kept / (chance * total + (1 - chance) * kept));
    while (count--)
        mixture->weights[places[count]] *= factor;
    distribution_sum(mixture, c->table->sampling);
    return true;
}

const stage stages[PS_STAGES] = {
    [PS_TEMPERATURE] = {.apply = set_temperature},
    [PS_TOP_K] = {.apply = top_k},
    [PS_TOP_P] = {.apply = top_p},
    [PS_MIN_P] = {.apply = min_p},
    [PS_TYPICAL_P] = {.apply = typical_p},
    [PS_EPSILON_CUTOFF] = {.apply = epsilon_cutoff},
    [PS_ETA_CUTOFF] = {.apply = eta_cutoff},
    [PS_TOP_N_SIGMA] = {.apply = top_n_sigma},
    [PS_TOP_H] = {.apply = top_h},
    [PS_XTC_PROBABILITY] = {.apply = exclude_top_choices, .mix = lighten_top_choices},
};

const steering_stage *const steering_stages[PS_STEERING_STAGES] = {&mirostat, &adaptive_p};
