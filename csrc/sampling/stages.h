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

/* The result lives in the candidate set's memory. */
ps_status run_pipeline(candidates *c, const recipe *r, const logits_source *source,
                       distribution *result);
