/* Mirostat 2 keeps the tokens whose surprise, in bits, is at most its state mu, and steers the
 * surprise of those that are drawn to tau. */
#include "sampling/stages.h"

static double first_mu(const double *settings) { return 2 * settings[PS_MIROSTAT_TAU]; }

static void keep_unsurprising(candidates *c, distribution *d, double mu, const double *settings) {
    (void)settings;
    distribution_keep(d, c->table, exp2(-mu), (int32_t *)c->spare);
}

static double next_mu(const candidates *c, const distribution *d, size_t place, double mu,
                      const double *settings) {
    (void)c;
    double excess = -log_probability_at(d, place) / log(2) - settings[PS_MIROSTAT_TAU];
    return mu - settings[PS_MIROSTAT_ETA] * excess;
}

const steering_stage mirostat = {first_mu, keep_unsurprising, next_mu};
