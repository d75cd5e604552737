/* A sequence's tokens, and a tally of those in the penalty window.
 *
 * The tally follows the window one token at a time, so a step costs no more for a long history than
 * for its distinct tokens. */
#ifndef PS_HISTORY_H
#define PS_HISTORY_H

#include "runtime/arena.h"

/* A token that is in the window, or that the settings name. */
typedef struct {
    int32_t id;
    uint32_t count, generated;
    uint32_t longest_match; /* the most last tokens of the history that it once followed */
    double bias;
    bool pinned, breaker;
} tally;

typedef struct {
    int32_t *tokens;
    uint32_t *match_lengths;
    size_t length, prompt_length, capacity;

    /* Tokens [first, end) are tallied. */
    size_t first, end, vocabulary, tally_count;
    tally *tallies;
    uint32_t *slots; /* for each id, 1 + its place among the tallies, or 0 */
} history;

bool history_reserve(history *h, size_t length);
void history_truncate(history *h, size_t length);
void history_free(history *h);

/* Starts an empty tally. */
void lay_out_tallies(history *h, size_t vocabulary, arena *a);
tally *tally_of(history *h, int32_t id);
/* Brings the tally up to the last `window` tokens. False if a generated one is outside the
 * vocabulary. */
bool tally_window(history *h, double window);
/* Sets each longest_match. Returns how much of the longest one is free of breakers. */
size_t find_matches(history *h);

#endif
