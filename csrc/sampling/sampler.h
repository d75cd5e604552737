/* A sampler: settings, a history, and a stream of uniform numbers. */
#pragma once

#include "runtime/guard.h"
#include "sampling/penalties.h"

struct ps_sampler {
    guard guard;
    uint64_t version; /* counts the changes to the history */
    sampler_settings *settings;
    history history;
    penalties penalties;
    /* What a step has found, until it has succeeded for every row. */
    double drawn_logprob;
    stage_states next_states;

    /* A step uses a number and adds a token as one act, so the two never disagree. A stream can't
     * go back, so the numbers of steps that failed or were undone wait here, the next one last. */
    ps_stream stream;
    int64_t numbers_used;
    double *unused;
    size_t unused_count, unused_room;
};

/* Makes sure that one more number fits in `unused`. */
bool reserve_number(ps_sampler *s);

/* Call just before the history changes. */
static inline ps_sampler_change begin_change(ps_sampler *s) {
    return (ps_sampler_change){.sampler = s, .version = ++s->version, .length = s->history.length};
}
