/* The stages of sampling, and the one pipeline that runs them. */
#pragma once

#include "sampling/candidates.h"

typedef struct {
    /* Runs only if its setting is not the default, and keeps at least one token. */
    void (*apply)(candidates *c, double setting, const double *all_settings);
    /* Only for a stage whose setting is the chance that it runs. The result is the mixture, which
     * the pipeline makes by running again without the stage. As the last stage it may spare that,
     * by giving the mixture itself and returning true. */
    bool (*mix)(candidates *c, double chance, const double *all_settings, distribution *mixture);
} stage;

extern const stage stages[PS_STAGES];

/* A stage with a state, which is one number. It comes after all the others, and changes their
 * distribution. The history holds its state after each token, so rewinding and storing need no
 * word of it. */
typedef struct {
    double (*first_state)(const double *settings);
    void (*apply)(candidates *c, distribution *d, double state, const double *settings);
    /* The next state, once the token at this place has been drawn from what `apply` left. */
    double (*after_draw)(const candidates *c, const distribution *d, size_t place, double state,
                         const double *settings);
} steering_stage;

extern const steering_stage mirostat, adaptive_p;
/* In the order of their settings. */
extern const steering_stage *const steering_stages[PS_STEERING_STAGES];

/* The candidates that are not banned, by -inf or by a finite stand-in for it. */
logit_split find_unbanned(candidates *c, const double *settings);

/* The result lives in the candidate set's memory. */
ps_status run_pipeline(candidates *c, const recipe *r, const logits_source *source,
                       distribution *result);
