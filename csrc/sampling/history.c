#include "sampling/history.h"

bool history_reserve(history *h, size_t length) {
    if (length <= h->capacity)
        return true;
    size_t capacity = max_size(2 * length, 4096);
    /* One allocation holds the tokens and then the match lengths. */
    int32_t *tokens = length <= INT32_MAX ? malloc(size_product(capacity, 8)) : NULL;
    if (!tokens)
        return false;
    if (h->length)
        memcpy(tokens, h->tokens, h->length * sizeof(int32_t));
    free(h->tokens);
    h->tokens = tokens;
    h->match_lengths = (uint32_t *)(tokens + capacity);
    h->capacity = capacity;
    return true;
}

void history_free(history *h) { free(h->tokens); }

void lay_out_tallies(history *h, size_t vocabulary, arena *a) {
    h->tallies = arena_take(a, vocabulary, sizeof(tally));
    h->slots = arena_take(a, vocabulary, sizeof(uint32_t));
    h->vocabulary = vocabulary;
    h->first = h->end = h->tally_count = 0;
    if (h->slots)
        memset(h->slots, 0, vocabulary * sizeof(uint32_t));
}

tally *tally_of(history *h, int32_t id) {
    if (!h->slots[id]) {
        h->tallies[h->tally_count++] = (tally){.id = id};
        h->slots[id] = (uint32_t)h->tally_count;
    }
    return &h->tallies[h->slots[id] - 1];
}

/* A prompt may hold other ids, such as placeholders for images. */
static bool in_vocabulary(const history *h, int32_t id) { return (uint32_t)id < h->vocabulary; }

static bool count_in(history *h, size_t place) {
    if (!in_vocabulary(h, h->tokens[place]))
        return place < h->prompt_length;
    tally *t = tally_of(h, h->tokens[place]);
    t->count++;
    t->generated += place >= h->prompt_length;
    return true;
}

static void count_out(history *h, size_t place) {
    int32_t id = h->tokens[place];
    if (!in_vocabulary(h, id))
        return;
    tally *t = tally_of(h, id);
    t->generated -= place >= h->prompt_length;
    if (--t->count || t->pinned)
        return;
    *t = h->tallies[--h->tally_count];
    h->slots[t->id] = h->slots[id];
    h->slots[id] = 0;
}

void history_truncate(history *h, size_t length) {
    while (h->end > max_size(length, h->first))
        count_out(h, --h->end);
    if (h->first > length)
        h->first = h->end = length;
    h->length = length;
}

bool tally_window(history *h, double window) {
    size_t first = window >= 0 && window < (double)h->length ? h->length - (size_t)window : 0;
    while (h->first < min_size(first, h->end))
        count_out(h, h->first++);
    if (h->first == h->end)
        h->first = h->end = first;
    for (; h->first > first; h->first--)
        if (!count_in(h, h->first - 1))
            return false;
    for (; h->end < h->length; h->end++)
        if (!count_in(h, h->end))
            return false;
    return true;
}

static bool is_breaker(history *h, int32_t id) {
    return in_vocabulary(h, id) && tally_of(h, id)->breaker;
}

/* The Z algorithm, run backwards: z[i] is how many tokens, going back from i places before the
 * last, equal those going back from the last. Earlier matches spare comparisons, so it is linear.
 */
size_t find_matches(history *h) {
    for (size_t i = 0; i < h->tally_count; i++)
        h->tallies[i].longest_match = 0;
    size_t n = h->end - h->first;
    if (n == 0)
        return 0;
    const int32_t *last = h->tokens + h->end - 1;
    uint32_t *z = h->match_lengths;
    for (size_t i = 1, known_start = 0, known_end = 0; i < n; i++) {
        size_t length = i < known_end ? min_size(z[i - known_start], known_end - i) : 0;
        while (i + length < n && *(last - length) == *(last - i - length))
            length++;
        z[i] = (uint32_t)length;
        if (length == 0)
            continue;
        if (i + length > known_end) {
            known_start = i;
            known_end = i + length;
        }
        if (!in_vocabulary(h, *(last - i + 1)))
            continue;
        tally *follower = tally_of(h, *(last - i + 1));
        follower->longest_match = (uint32_t)max_size(follower->longest_match, length);
    }
    size_t longest = 0, unbroken = 0;
    for (size_t i = 0; i < h->tally_count; i++)
        longest = max_size(longest, h->tallies[i].longest_match);
    while (unbroken < longest && !is_breaker(h, *(last - unbroken)))
        unbroken++;
    return unbroken;
}
