/* How a page holds the keys and values of one head. Stored caches depend on all that is here.
 *
 * A page of floats is K [token][dim] and then V [token][dim]. A page of integers has these parts:
 *
 *     calibrations         a key_calibration and a value_calibration, a line each
 *     direction            float [dim]
 *     its coefficients     float [token]
 *     key scales           float [group][token]
 *     value scales         float [group][token]
 *     exact keys           float [EXACT_KEYS / 16][dim][16 tokens], only in a cache's first page.
 *                          K then starts further back, so that their slots in it take no space.
 *     K and V              words, which quantise.h draws
 *     channel factors      float [dim]        \ Attention seldom reads these, so they come
 *     value units          float [dim]        | last. A cache's first page has no units.
 *     fading channels      fading [token]     /
 *
 * Real keys have channels with a large offset or gain, which would use up the integers' range. So a
 * key is held as
 *
 *     coefficient * direction  +  scale * integers / channel factor
 *
 * The direction is that of the recent keys' mean, and the factors even out the channels' spread.
 * Likewise a value is scale * integers * unit, so that a loud channel does not drown the others.
 *
 * A key or a value that is unlike the recent ones, as after padding, is an outlier. It stays in
 * float32, in an outlier buffer outside the page, and the next page learns its calibration from it.
 * All of this follows from earlier tokens, so appending never changes a token that is already
 * there. */
#pragma once

#include "runtime/arena.h"

enum {
    PAGE_TOKENS = 128,
    /* A head's dimensions come in groups. Each has its own scale, so a wide head is as precise as
       any. */
    SCALE_GROUP = 128,
    /* A word is the numbers that one lane multiplies at once, and this many words fill a line. */
    WORDS_PER_LINE = 16,
    WORD_BYTES = 4,
    /* A cache keeps its first keys as floats, since there is nothing yet to learn a calibration
       from. */
    EXACT_KEYS = 32,
    CALIBRATION_SAMPLES = 27,
    KEY_ZERO_POINT = 128 /* what is added to an int8 key, to make it unsigned */
};

/* The channel that has most clearly gone quiet as of one key, times 256, plus the evidence. */
typedef uint32_t fading;

typedef enum { KEYS, VALUES, SIDES } kv_side;

typedef struct {
    uint64_t slots[PAGE_TOKENS / 64]; /* a bit for each */
    /* From this list to the outliers, which are float [outlier][outlier_pitch]. */
    int64_t outlier_buffer;
} outlier_list;

typedef struct {
    outlier_list outliers;
    uint32_t epoch;       /* Pages of one head with the same epoch have the same channel factors. */
    fading fading_before; /* as of the key before the page's first rounded one */
    /* Squared lengths within which a key fits: when calibrated, of what the direction leaves of it;
     * and of the key as it came. */
    float longest_residual, shortest_key;
    float deviation; /* of a typical calibrated channel; 0 if none can be seen to fade */
    uint32_t unused;
} key_calibration;

typedef struct {
    outlier_list outliers;
    uint32_t epoch; /* of the units. In epoch 0 they are all 1, and the page need not hold them. */
    float longest;  /* the squared length, in units, up to which any value fits */
    float shortest; /* the least ratio of its squared length as it came to that in units */
    uint32_t unused;
} value_calibration;

typedef struct {
    ps_dtype element; /* of a page of floats */
    size_t number_bytes, key_dim, value_dim;
    size_t room;  /* for tokens: PAGE_TOKENS, or less in the first page of a short cache */
    size_t exact; /* how many of its first keys are floats: EXACT_KEYS or 0 */
    bool rotates_values;
    /* Offsets in bytes. The key calibration comes first. */
    size_t value_calibration, exact_keys, direction, coefficients, key_scales, value_scales, keys,
        values;
    size_t channel_factors, value_units, fadings, head_bytes;
} page_format;

static_assert(sizeof(key_calibration) == 48 && sizeof(value_calibration) == 40,
              "they are stored as they are");
static_assert(WORDS_PER_LINE * WORD_BYTES == CACHE_LINE && EXACT_KEYS % WORDS_PER_LINE == 0,
              "a band fills lines");

/* One head's part of a page. */
typedef struct {
    const page_format *format;
    char *data;
} page_head;

static inline size_t scale_groups_in(size_t dim) { return dim ? ceil_div(dim, SCALE_GROUP) : 1; }
static inline size_t scale_group_length(size_t dim, size_t group) {
    return min_size(dim - group * SCALE_GROUP, SCALE_GROUP);
}

static inline size_t words_in(size_t numbers, size_t number_bytes) {
    return (numbers * number_bytes + WORD_BYTES - 1) / WORD_BYTES;
}
/* From one band of 16 tokens to the next in K, and from one of 16 dimensions to the next in V. */
static inline size_t key_band_bytes(const page_format *f) {
    return words_in(f->key_dim, f->number_bytes) * CACHE_LINE;
}
static inline size_t value_band_bytes(const page_format *f) {
    return words_in(f->room, f->number_bytes) * CACHE_LINE;
}

static inline size_t dim_of(const page_format *f, kv_side side) {
    return side == KEYS ? f->key_dim : f->value_dim;
}

static inline key_calibration *key_calibration_of(page_head head) {
    return (key_calibration *)head.data;
}
static inline value_calibration *value_calibration_of(page_head head) {
    return (value_calibration *)(head.data + head.format->value_calibration);
}
static inline fading *fadings_of(page_head head) {
    return (fading *)(head.data + head.format->fadings);
}

static inline outlier_list *outliers_of(page_head head, kv_side side) {
    return side == KEYS ? &key_calibration_of(head)->outliers
                        : &value_calibration_of(head)->outliers;
}
static inline bool has_outliers(page_head head, kv_side side) {
    return outliers_of(head, side)->slots[0] | outliers_of(head, side)->slots[1];
}
static inline bool is_outlier(page_head head, kv_side side, size_t slot) {
    return outliers_of(head, side)->slots[slot / 64] >> slot % 64 & 1;
}
/* Forgets the outliers among rewound tokens, from this slot on. */
static inline void forget_from(outlier_list *list, size_t slot) {
    for (size_t word = slot / 64; word < PAGE_TOKENS / 64; word++)
        list->slots[word] &= word == slot / 64 ? ((uint64_t)1 << slot % 64) - 1 : 0;
}
static inline size_t outliers_before(page_head head, kv_side side, size_t slot) {
    outlier_list list = *outliers_of(head, side);
    forget_from(&list, slot);
    return count_bits(list.slots[0]) + count_bits(list.slots[1]);
}
/* The first outlier's slot from this one on, or PAGE_TOKENS. */
static inline size_t next_outlier(page_head head, kv_side side, size_t slot) {
    for (; slot < PAGE_TOKENS; slot = (slot | 63) + 1) {
        uint64_t later = outliers_of(head, side)->slots[slot / 64] >> slot % 64;
        if (later)
            return slot + lowest_bit(later);
    }
    return PAGE_TOKENS;
}

static inline size_t outlier_pitch(const page_format *f, kv_side side) {
    return round_up(dim_of(f, side), WORDS_PER_LINE);
}
static inline size_t outlier_bytes(const page_format *f, kv_side side) {
    return outlier_pitch(f, side) * sizeof(float);
}
static inline void set_outlier_buffer(page_head head, kv_side side, const char *outlier_buffer) {
    outlier_list *list = outliers_of(head, side);
    list->outlier_buffer = (int64_t)((uintptr_t)outlier_buffer - (uintptr_t)list);
}
static inline float *outlier_at(page_head head, kv_side side, size_t index) {
    const outlier_list *list = outliers_of(head, side);
    return (float *)((uintptr_t)list + (uintptr_t)list->outlier_buffer) +
           index * outlier_pitch(head.format, side);
}

/* An infinite key might only hide its token, or be capped, and so go unnoticed. NaN does not. */
static inline void copy_key(float *to, size_t step, const float *key, size_t dim) {
    for (size_t i = 0; i < dim; i++)
        to[i * step] = fabsf(key[i]) < INFINITY ? key[i] : NAN;
}

/* Outliers must come in order, and the outlier buffer must have room. */
static inline void add_outlier(page_head head, kv_side side, size_t slot, const float *row) {
    float *to = outlier_at(head, side, outliers_before(head, side, slot));
    copy_key(memset(to, 0, outlier_bytes(head.format, side)), 1, row, dim_of(head.format, side));
    outliers_of(head, side)->slots[slot / 64] |= (uint64_t)1 << slot % 64;
}

static inline float *floats_at(page_head head, size_t offset) {
    return (float *)(head.data + offset);
}

static inline float *key_scales(page_head head, size_t group) {
    return floats_at(head, head.format->key_scales) + group * head.format->room;
}
static inline float *value_scales(page_head head, size_t group) {
    return floats_at(head, head.format->value_scales) + group * head.format->room;
}

/* A token's first word of K, or first exact number. The others follow a line apart. */
static inline char *key_words(page_head head, size_t slot) {
    return head.data + head.format->keys + slot / WORDS_PER_LINE * key_band_bytes(head.format) +
           slot % WORDS_PER_LINE * WORD_BYTES;
}
static inline float *exact_key(page_head head, size_t slot) {
    return floats_at(head, head.format->exact_keys) +
           slot / WORDS_PER_LINE * WORDS_PER_LINE * head.format->key_dim + slot % WORDS_PER_LINE;
}

static inline char *value_number(page_head head, size_t slot, size_t dim) {
    size_t byte = slot * head.format->number_bytes;
    return head.data + head.format->values + dim / WORDS_PER_LINE * value_band_bytes(head.format) +
           byte / WORD_BYTES * CACHE_LINE + dim % WORDS_PER_LINE * WORD_BYTES + byte % WORD_BYTES;
}

static inline size_t take_part(arena *a, size_t count, size_t item_size) {
    size_t offset = a->used;
    arena_take(a, count, item_size);
    return offset;
}

typedef enum { FIRST_PAGE, LATER_PAGE, PAGE_OF_ARRAYS } page_role;

static inline page_format integer_format(size_t number_bytes, size_t key_dim, size_t value_dim,
                                         size_t room, page_role role) {
    page_format f = {.number_bytes = number_bytes,
                     .key_dim = key_dim,
                     .value_dim = value_dim,
                     .room = room,
                     .exact = role == FIRST_PAGE ? EXACT_KEYS : 0,
                     /* On arrays, rotating them would cost more time than it gains in accuracy. */
                     .rotates_values = number_bytes == 1 && role != PAGE_OF_ARRAYS};
    /* With room only for exact keys, the parts for rounded ones are empty. */
    size_t exact = min_size(room, f.exact);
    size_t channels = room > exact ? key_dim : 0, slots = room > exact ? room : 0;
    arena a = {0};
    take_part(&a, 1, sizeof(key_calibration));
    f.value_calibration = take_part(&a, 1, sizeof(value_calibration));
    f.direction = take_part(&a, channels, sizeof(float));
    f.coefficients = take_part(&a, slots, sizeof(float));
    f.key_scales = take_part(&a, scale_groups_in(key_dim), slots * sizeof(float));
    f.value_scales = take_part(&a, scale_groups_in(value_dim), room * sizeof(float));
    f.exact_keys = take_part(&a, key_dim, exact * sizeof(float));
    f.keys = take_part(&a, (room - exact) / WORDS_PER_LINE, key_band_bytes(&f)) -
             exact / WORDS_PER_LINE * key_band_bytes(&f);
    f.values = take_part(&a, ceil_div(value_dim, WORDS_PER_LINE), value_band_bytes(&f));
    f.channel_factors = take_part(&a, channels, sizeof(float));
    f.value_units = take_part(&a, role == FIRST_PAGE ? 0 : value_dim, sizeof(float));
    f.fadings = take_part(&a, slots, sizeof(fading));
    f.head_bytes = a.used;
    return f;
}
