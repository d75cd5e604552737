/* One function and one table row for each stage. */
#include "sampling/stages.h"

/* The logit whose weight, relative to the best token's, is `weight`. */
static double logit_of_weight(const candidates *c, double weight) {
    return c->max + c->temperature.value * log(weight);
}

static void keep_weights_from(candidates *c, double weight) {
    if (weight > 1)
        keep_best(c);
    else
        keep_at_least(c, logit_of_weight(c, weight));
}

static void set_temperature(candidates *c, double value, const double *settings) {
    (void)settings;
    if (!(value > 0)) {
        keep_best(c);
        return;
    }
    c->temperature = make_temperature(value);
    c->weights = NULL;
}

static void top_k(candidates *c, double k, const double *settings) {
    (void)settings;
    size_t blocks = ceil_div(c->count, SURVEY_BLOCK);
    if (!(k < (double)c->count))
        return;
    /* The k-th largest block maximum is at most the k-th largest logit. */
    double bound = -INFINITY;
    if (k >= 1 && k < (double)blocks) {
        survey(c);
        bound = find_cut(c, c->block_max, NULL, blocks, (double)blocks, k).pivot;
    }
    keep_at_least(c, bound);
    if (k < (double)c->count)
        keep_mass(c, c->logits, NULL, (double)c->count, k);
}

/* Tokens under this weight could not fill the share beyond p even if all were that heavy. */
static double negligible_weight(const candidates *c, double p, double total) {
    return 0.999 * (1 - p) * total / (double)c->count;
}

static void top_p(candidates *c, double p, const double *settings) {
    (void)settings;
    double total = exact_total_weight(c);
    keep_weights_from(c, negligible_weight(c, p, total));
    double mass = total_weight(c);
    keep_mass(c, c->logits, c->weights, mass, p * total);
}

static void min_p(candidates *c, double p, const double *settings) {
    (void)settings;
    keep_weights_from(c, p);
}

static void typical_p(candidates *c, double p, const double *settings) {
    (void)settings;
    double mean = mean_log_weight(c), total = total_weight(c);
    /* Negligible tokens go, unless the best token lies further from the mean than they do. */
    keep_weights_from(c, fmin(negligible_weight(c, p, total), exp(2.001 * mean)));
    /* |-log p - entropy| is, but for a factor, a logit's distance from the expected logit. Logits
     * are halved, so that no difference overflows. */
    float center = (float)(mean * c->temperature.value / 2), half_max = c->max / 2;
    const float *logits = c->logits;
    float *keys = c->keys;
    for (size_t i = 0; i < c->count; i++)
        keys[i] = -fabsf((logits[i] / 2 - half_max) - center);
    keep_mass(c, keys, c->weights, total_weight(c), p * total);
    float old_max = c->max;
    survey(c);
    if (c->max != old_max)
        c->weights = NULL;
}

static void epsilon_cutoff(candidates *c, double epsilon, const double *settings) {
    (void)settings;
    keep_weights_from(c, epsilon * total_weight(c));
}

static void eta_cutoff(candidates *c, double eta, const double *settings) {
    (void)settings;
    /* exp(-entropy) is exp(mean log weight) / total. */
    double by_entropy = sqrt(eta) * exp(mean_log_weight(c));
    keep_weights_from(c, fmin(eta * total_weight(c), by_entropy));
}

static void top_n_sigma(candidates *c, double n, const double *settings) {
    (void)settings;
    settle(c);
    moments m = c->kernels->finite_moments(c->logits, c->count, c->max);
    double mean = m.sum / m.count, variance = fmax(m.squares / m.count - mean * mean, 0);
    keep_at_least(c, c->max - fabs(n) * sqrt(variance));
}

static void exclude_top_choices(candidates *c, double chance, const double *settings) {
    double threshold = settings[PS_XTC_THRESHOLD], total = exact_total_weight(c), kept = total;
    if (threshold * total > 1) /* No token passes, though as a logit it may round to the maximum. */
        return;
    float below = nextafterf(float_at_least(logit_of_weight(c, threshold * total)), -INFINITY);
    uint32_t *excluded = (uint32_t *)c->keys;
    size_t count = 0, least = SIZE_MAX, n = c->count;
    for (size_t i = 0; (i += c->real->find_above(c->logits + i, n - i, below)) < n; i++) {
        size_t likelier = i;
        if (least == SIZE_MAX || c->logits[i] <= c->logits[least]) {
            likelier = least;
            least = i;
        }
        if (likelier != SIZE_MAX) {
            excluded[count++] = (uint32_t)likelier;
            kept -= c->weights[likelier];
        }
    }
    if (count == 0)
        return;
    /* The mixture only makes the excluded tokens lighter, if what is kept is not lost in rounding.
     */
    if (c->at_last_stage && kept > 1e-4 * total) {
        float factor = (float)((1 - chance) * kept / (chance * total + (1 - chance) * kept));
        while (count--)
            c->weights[excluded[count]] *= factor;
        c->summed = false;
        return;
    }
    for (float *logits = own_logits(c); count--;)
        logits[excluded[count]] = -INFINITY;
    logits_changed(c);
}

const stage stages[PS_STAGES] = {
    [PS_TEMPERATURE] = {set_temperature, 1, false},
    [PS_TOP_K] = {top_k, 0, false},
    [PS_TOP_P] = {top_p, 1, false},
    [PS_MIN_P] = {min_p, 0, false},
    [PS_TYPICAL_P] = {typical_p, 1, false},
    [PS_EPSILON_CUTOFF] = {epsilon_cutoff, 0, false},
    [PS_ETA_CUTOFF] = {eta_cutoff, 0, false},
    [PS_TOP_N_SIGMA] = {top_n_sigma, 0, false},
    [PS_XTC_PROBABILITY] = {exclude_top_choices, 0, true},
};
