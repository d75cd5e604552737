/* How a page holds the keys and values of one head. Stored caches depend on all that is here.
 *
 * A page of floats is K [token][dim] and then V [token][dim]. A page of integers has these parts:
 *
 *     the frame            a key_frame
 *     first direction      float [dim]
 *     its coefficients     float [token]
 *     key scales           float [run][token]
 *     value scales         float [run][token]
 *     exact keys           float [EXACT_KEYS / 16][dim][16 tokens], only in a cache's first page.
 *                          K then starts further back, so that their slots in it take no space.
 *     K and V              words, which quantise.h draws
 *     second direction     float [dim]      \
 *     its coefficients     float [token]     > Attention seldom reads these, so they come last.
 *     channel factors      float [dim]      /
 *
 * Real keys have channels with a large offset or gain, which would use up the integers' range. So a
 * key is held as
 *
 *     coefficient * direction (for each direction)  +  scale * integers / channel factor
 *
 * The first direction is that of the recent keys' mean, and the factors even out the channels'
 * spread. The first key that these don't fit, as after padding, gives the second direction. A key
 * that the factors would ruin, as when a quiet channel wakes or a loud one dies down, is held
 * without them, which a negative scale marks. All of it follows from earlier tokens, so appending
 * never changes a token that is already there. */
#ifndef PS_KERNELS_INTEGER_PAGE_FORMAT_H
#define PS_KERNELS_INTEGER_PAGE_FORMAT_H

#include "runtime/arena.h"

enum {
    PAGE_TOKENS = 128,
    /* Each run of a head's dimensions has its own scale, so a wide head is as precise as any. */
    SCALE_RUN = 128,
    /* A word is the numbers that one lane multiplies at once, and this many words fill a line. */
    GROUP = 16,
    WORD_BYTES = 4,
    /* A cache keeps its first keys as floats, since there is nothing yet to learn a frame from. */
    EXACT_KEYS = 32,
    FRAME_SAMPLES = 27,
    KEY_ZERO_POINT = 128, /* what is added to an int8 key, to make it unsigned */
    NO_SLOT = PAGE_TOKENS
};

typedef struct {
    uint32_t exact;  /* how many of the page's first keys are floats: EXACT_KEYS or 0 */
    uint32_t second; /* the slot whose key gave the second direction, or NO_SLOT */
    uint32_t plain;  /* the first slot whose key is held without the factors, or NO_SLOT */
    uint32_t epoch;  /* Pages of one head with the same epoch have the same channel factors. */
    /* A key fits within these squared lengths: of what the first direction leaves, and of it all.
     */
    float most_left, least_whole;
    float mean_square, mean_inverse_square; /* of the channel factors */
} key_frame;

typedef struct {
    size_t number_bytes, key_dim, value_dim;
    size_t room; /* for tokens: PAGE_TOKENS, or less in the first page of a short cache */
    bool has_exact_keys;
    /* Offsets in bytes. */
    size_t exact_keys, directions[2], coefficients[2], key_scales, value_scales, keys, values;
    size_t channel_factors, head_bytes;
} page_format;

/* One head's part of a page. */
typedef struct {
    const page_format *format;
    char *data;
} page_head;

static inline size_t runs_in(size_t dim) { return dim ? ceil_div(dim, SCALE_RUN) : 1; }
static inline size_t run_length(size_t dim, size_t run) {
    return min_size(dim - run * SCALE_RUN, SCALE_RUN);
}

static inline size_t words_in(size_t numbers, size_t number_bytes) {
    return (numbers * number_bytes + WORD_BYTES - 1) / WORD_BYTES;
}
/* From one group of 16 tokens to the next in K, and from one of 16 dimensions to the next in V. */
static inline size_t key_group_bytes(const page_format *f) {
    return words_in(f->key_dim, f->number_bytes) * CACHE_LINE;
}
static inline size_t value_group_bytes(const page_format *f) {
    return words_in(f->room, f->number_bytes) * CACHE_LINE;
}

static inline key_frame *frame_of(page_head head) { return (key_frame *)head.data; }
/* Forgets what rewound keys, from this slot on, have left in a frame. */
static inline void forget_from(key_frame *frame, size_t slot) {
    frame->second = frame->second < slot ? frame->second : NO_SLOT;
    frame->plain = frame->plain < slot ? frame->plain : NO_SLOT;
}

static inline float *floats_at(page_head head, size_t offset) {
    return (float *)(head.data + offset);
}

static inline float *key_scales(page_head head, size_t run) {
    return floats_at(head, head.format->key_scales) + run * head.format->room;
}
static inline float *value_scales(page_head head, size_t run) {
    return floats_at(head, head.format->value_scales) + run * head.format->room;
}

/* A token's first word of K, or first exact number. The others follow a line apart. */
static inline char *key_words(page_head head, size_t slot) {
    return head.data + head.format->keys + slot / GROUP * key_group_bytes(head.format) +
           slot % GROUP * WORD_BYTES;
}
static inline float *exact_key(page_head head, size_t slot) {
    return floats_at(head, head.format->exact_keys) + slot / GROUP * GROUP * head.format->key_dim +
           slot % GROUP;
}

static inline char *value_number(page_head head, size_t slot, size_t dim) {
    size_t byte = slot * head.format->number_bytes;
    return head.data + head.format->values + dim / GROUP * value_group_bytes(head.format) +
           byte / WORD_BYTES * CACHE_LINE + dim % GROUP * WORD_BYTES + byte % WORD_BYTES;
}

static inline size_t take_part(arena *a, size_t count, size_t item_size) {
    size_t offset = a->used;
    arena_take(a, count, item_size);
    return offset;
}

static inline page_format integer_format(ps_precision precision, size_t key_dim, size_t value_dim,
                                         size_t room, bool has_exact_keys) {
    page_format f = {.number_bytes = precision == PS_INT8 ? 1 : 2,
                     .key_dim = key_dim,
                     .value_dim = value_dim,
                     .room = room,
                     .has_exact_keys = has_exact_keys};
    /* With room only for exact keys, the parts for rounded ones are empty. */
    size_t exact = has_exact_keys ? min_size(room, EXACT_KEYS) : 0;
    size_t channels = room > exact ? key_dim : 0, slots = room > exact ? room : 0;
    arena a = {0};
    take_part(&a, 1, sizeof(key_frame));
    f.directions[0] = take_part(&a, channels, sizeof(float));
    f.coefficients[0] = take_part(&a, slots, sizeof(float));
    f.key_scales = take_part(&a, runs_in(key_dim), slots * sizeof(float));
    f.value_scales = take_part(&a, runs_in(value_dim), room * sizeof(float));
    f.exact_keys = take_part(&a, key_dim, exact * sizeof(float));
    f.keys = take_part(&a, (room - exact) / GROUP, key_group_bytes(&f)) -
             exact / GROUP * key_group_bytes(&f);
    f.values = take_part(&a, ceil_div(value_dim, GROUP), value_group_bytes(&f));
    f.directions[1] = take_part(&a, channels, sizeof(float));
    f.coefficients[1] = take_part(&a, slots, sizeof(float));
    f.channel_factors = take_part(&a, channels, sizeof(float));
    f.head_bytes = a.used;
    return f;
}

#endif
