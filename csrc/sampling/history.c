#include "sampling/history.h"

bool history_reserve(history *h, size_t length) {
    if (length <= h->capacity)
        return true;
    size_t capacity = max_size(2 * length, 256);
    int32_t *tokens = length <= INT32_MAX / 2 ? malloc(capacity * sizeof *tokens) : NULL;
    if (!tokens)
        return false;
    if (h->length)
        memcpy(tokens, h->tokens, h->length * sizeof *tokens);
    free(h->tokens);
    h->tokens = tokens;
    h->capacity = capacity;
    return true;
}

bool history_copy(history *to, const history *from) {
    *to = *from;
    to->capacity = 0;
    if (!from->length) {
        to->tokens = NULL;
        return true;
    }
    to->tokens = malloc(from->length * sizeof *to->tokens);
    if (to->tokens)
        memcpy(to->tokens, from->tokens, from->length * sizeof *to->tokens);
    return to->tokens != NULL;
}

void history_free(history *h) { free(h->tokens); }

/* The Z algorithm, run backwards. Earlier matches spare comparisons, so it is linear. */
void history_matches(const history *h, size_t n, uint32_t *matches) {
    for (size_t i = 1, known_start = 0, known_end = 0; i < n; i++) {
        const int32_t *last = h->tokens + h->length - 1;
        size_t length = i < known_end ? min_size(matches[i - known_start], known_end - i) : 0;
        while (i + length < n && *(last - length) == *(last - i - length))
            length++;
        matches[i] = (uint32_t)length;
        if (length && i + length > known_end) {
            known_start = i;
            known_end = i + length;
        }
    }
}
