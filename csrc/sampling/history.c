#include "sampling/history.h"

static bool copy_with_room(history *to, const history *from, size_t capacity) {
    stage_states *states =
        capacity <= INT32_MAX ? malloc(capacity * (sizeof *states + sizeof(int32_t)) + 1) : NULL;
    if (!states)
        return false;
    *to = (history){states, (int32_t *)(states + capacity), from->length, from->prompt_length,
                    capacity};
    if (from->length) {
        memcpy(to->states, from->states, from->length * sizeof *to->states);
        memcpy(to->tokens, from->tokens, from->length * sizeof *to->tokens);
    }
    return true;
}

bool history_reserve(history *h, size_t length) {
    history old = *h;
    if (length <= h->capacity)
        return true;
    if (!copy_with_room(h, &old, max_size(2 * length, 256)))
        return false;
    history_free(&old);
    return true;
}

bool history_copy(history *to, const history *from) {
    return copy_with_room(to, from, from->capacity);
}

void history_free(history *h) { free(h->states); }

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
