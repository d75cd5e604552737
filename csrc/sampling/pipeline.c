/* Runs the stages on a row. */
#include "sampling/stages.h"

static bool is_on(const recipe *r, size_t place) {
    int which = r->order[place];
    return r->settings[which] != default_recipe.settings[which] ||
           (which == PS_TEMPERATURE && r->settings[PS_DYNATEMP_RANGE] > 0);
}

/* The temperature at which the row is first weighed. Top-k and top-n-sigma need no weights, so it
 * makes no difference if they run before the temperature is set. */
static double first_temperature(const recipe *r) {
    for (size_t i = 0; i < r->order_length && r->order[i] != PS_TEMPERATURE; i++)
        if (is_on(r, i) && r->order[i] != PS_TOP_K && r->order[i] != PS_TOP_N_SIGMA)
            return 1;
    return r->settings[PS_DYNATEMP_RANGE] > 0 ? 1 : r->settings[PS_TEMPERATURE];
}

/* Returns the chance that the stages run as they just did. */
static double run_stages(candidates *c, const recipe *r, bool take_chances, distribution *result) {
    double chance = 1;
    size_t end = r->order_length;
    while (end && !is_on(r, end - 1))
        end--;
    for (size_t i = 0; i < end; i++) {
        const stage *s = &stages[r->order[i]];
        double setting = r->settings[r->order[i]];
        if (!is_on(r, i) || (s->mix && !take_chances))
            continue;
        if (s->mix && i + 1 == end && s->mix(c, setting, r->settings, result))
            return chance;
        size_t bans = c->bans;
        s->apply(c, setting, r->settings);
        if (s->mix && c->bans != bans)
            chance = setting;
    }
    *result = candidates_distribution(c);
    return chance;
}

ps_status run_pipeline(candidates *c, const recipe *r, const logits_source *source,
                       distribution *result) {
    ps_status status = candidates_load(c, source, first_temperature(r));
    if (status != PS_OK)
        return status;
    double chance = run_stages(c, r, true, result);
    if (!(chance > 0 && chance < 1))
        return PS_OK;

    memset(c->mixture, 0, c->vocabulary * sizeof(float));
    distribution_add(result, chance, c->mixture);
    if ((status = candidates_load(c, source, first_temperature(r))) != PS_OK)
        return status;
    run_stages(c, r, false, result);
    distribution_add(result, 1 - chance, c->mixture);
    *result = (distribution){c->vocabulary, NULL, c->mixture, result->cumulative};
    distribution_sum(result, c->table->sampling);
    return PS_OK;
}
