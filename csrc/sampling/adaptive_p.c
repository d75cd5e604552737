/* Adaptive-p favours the tokens whose probability is near an aim. Its state is a running average of
 * the drawn tokens' probabilities, and the aim lies as far on the other side of the target. */
#include "sampling/stages.h"

#define WIDTH 0.3f
#define SHARPNESS 10.0f

static double first_average(const double *settings) { return settings[PS_ADAPTIVE_TARGET]; }

/* It leaves the earlier probabilities in `spare`. A token of no weight may still be a candidate,
 * unless it is banned. XTC's mixture has no logits to tell that by. */
static void favour_the_aim(candidates *c, distribution *d, double average, const double *settings) {
    float aim = (float)fmin(fmax(2 * settings[PS_ADAPTIVE_TARGET] - average, 0), 1);
    float inverse = (float)(1 / distribution_total(d)), *probabilities = c->spare;
    float *weights = d->weights;
    bool is_mixture = settings[PS_XTC_PROBABILITY] > 0;
    float least = is_mixture ? FLT_TRUE_MIN : find_unbanned(c, settings).least;
    const float *keys = is_mixture ? probabilities : candidates_logits(c);
    size_t count = d->count;
    for (size_t i = 0; i < count; i++)
        probabilities[i] = weights[i] * inverse;
    for (size_t i = 0; i < count; i++) {
        float distance = fabsf(probabilities[i] - aim) * (1 / WIDTH);
        float logit = -SHARPNESS * distance * distance / (1 + distance);
        weights[i] = keys[i] >= least ? logit : -INFINITY;
    }
    const real_kernels *real = c->table->f32;
    real->exp_sum(EXP_STORE, weights, count, real->maximum(weights, count),
                  &(temperature)TEMPERATURE_ONE, weights, weights, NULL);
    distribution_sum(d, c->table->sampling);
}

static double next_average(const candidates *c, const distribution *d, size_t place, double average,
                           const double *settings) {
    (void)d;
    double decay = settings[PS_ADAPTIVE_DECAY];
    return decay * average + (1 - decay) * c->spare[place];
}

const steering_stage adaptive_p = {first_average, favour_the_aim, next_average};
