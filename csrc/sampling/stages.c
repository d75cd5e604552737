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

static void top_p(candidates *c, double p, const double *settings) {
    (void)settings;
    double total = exact_total_weight(c);
    /* Tokens this light could not fill the dropped share even if all were that heavy. */
    keep_weights_from(c, 0.999 * (1 - p) * total / (double)c->count);
    double mass = total_weight(c);
    keep_mass(c, c->logits, c->weights, mass, p * total);
}

static void min_p(candidates *c, double p, const double *settings) {
    (void)settings;
    keep_weights_from(c, p);
}

static void typical_p(candidates *c, double p, const double *settings) {
    (void)settings;
    /* |-log p - entropy| is, but for a factor, a logit's distance from the expected logit. Logits
     * are halved, so that no difference overflows. */
    float center = (float)(mean_log_weight(c) * c->temperature.value / 2), half_max = c->max / 2;
    const float *logits = c->logits;
    float *keys = c->keys;
    for (size_t i = 0; i < c->count; i++)
        keys[i] = -fabsf((logits[i] / 2 - half_max) - center);
    double total = total_weight(c);
    keep_mass(c, keys, c->weights, total, p * total);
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
    (void)chance;
    double weight = settings[PS_XTC_THRESHOLD] * total_weight(c);
    float below = nextafterf(float_at_least(logit_of_weight(c, weight)), -INFINITY);
    size_t least = SIZE_MAX, n = c->count;
    bool excluded = false;
    for (size_t i = 0; (i += c->real->find_above(c->logits + i, n - i, below)) < n; i++) {
        size_t likelier = i;
        if (least == SIZE_MAX || c->logits[i] <= c->logits[least]) {
            likelier = least;
            least = i;
        }
        if (likelier != SIZE_MAX) {
            own_logits(c)[likelier] = -INFINITY;
            excluded = true;
        }
    }
    if (excluded)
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
