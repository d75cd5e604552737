/* The stages of sampling, and the one pipeline that runs them. */
#ifndef PS_STAGES_H
#define PS_STAGES_H

#include "sampling/candidates.h"

typedef struct {
    /* Runs only if its setting is not `off`, and keeps at least one token. */
    void (*apply)(candidates *c, double setting, const double *all_settings);
    double off;
    /* The setting is the chance that the stage runs, and the result is the mixture. If the stage
     * changes logits, the pipeline makes that mixture, by running again without it. */
    bool by_chance;
} stage;

extern const stage stages[PS_STAGES];

typedef struct {
    double settings[PS_SETTINGS];
    int order[PS_STAGES];
    size_t order_length;
} recipe;

/* Patches the logits before the stages see them. */
typedef void adjuster(void *context, candidates *c);

/* Leaves the final distribution in the candidate set. The adjuster may be null. */
ps_status run_pipeline(candidates *c, const kernel_table *table, const recipe *r,
                       const row_view *logits, const row_view *allowed, adjuster *adjust,
                       void *context);

void write_probabilities(candidates *c, float *probs);

#endif
