/* A sequence's tokens. */
#pragma once

#include "runtime/base.h"

/* For each stage that has a state, or NaN before its first draw. */
typedef struct {
    double of[PS_STEERING_STAGES];
} stage_states;

typedef struct history {
    stage_states *states; /* after each token */
    int32_t *tokens;      /* in the same allocation */
    size_t length, prompt_length, capacity;
} history;

/* Allocates only when the history outgrows its room, which then doubles. */
bool history_reserve(history *h, size_t length);
bool history_copy(history *to, const history *from);
void history_free(history *h);

static inline stage_states last_states(const history *h) {
    stage_states last;
    for (int i = 0; i < PS_STEERING_STAGES; i++)
        last.of[i] = h->length ? h->states[h->length - 1].of[i] : NAN;
    return last;
}

static inline void history_push(history *h, int32_t token, stage_states states) {
    assert(h->length < h->capacity);
    h->tokens[h->length] = token;
    h->states[h->length++] = states;
}

/* Where the last `window` tokens begin. */
static inline size_t window_start(const history *h, double window) {
    return window >= 0 && window < (double)h->length ? h->length - (size_t)window : 0;
}

/* For each i from 1 to n - 1, matches[i] is how many tokens, going back from i places before the
 * last, equal those going back from the last. Only the last n tokens count. */
void history_matches(const history *h, size_t n, uint32_t *matches);
