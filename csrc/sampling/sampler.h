/* A sampler: settings, a history, and a stretch of its stream of uniform numbers. */
#ifndef PS_SAMPLER_H
#define PS_SAMPLER_H

#include "runtime/guard.h"
#include "sampling/penalties.h"

struct ps_sampler {
    guard guard;
    sampler_settings *settings;
    history history;
    penalties penalties;
    double drawn_logprob; /* within a step */
    /* A step uses a number and adds a token as one act, so the two never disagree. */
    double lent; /* from a generator that others use too, or NaN */
    int64_t numbers_used, first_number, number_count;
    double numbers[PS_SUPPLY];
};

#endif
