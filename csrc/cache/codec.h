/* A codec is all that the cache knows about one kind of page. attention/precision.h says which
 * kind each type of cache has. */
#pragma once

#include "attention/source.h"

/* Up to WORDS_PER_LINE keys or values on their way into one page, as floats that the codec may
 * overwrite. */
typedef struct {
    const kernel_table *table;
    page_head head, page_before; /* The second has no data if the cache holds no such page. */
    char *page;                  /* that `head` is part of */
    size_t kv_head;
    kv_side side;
    size_t first, count; /* Tokens count from the cache's start. */
    float *rows, *spare; /* There are CALIBRATION_SAMPLES spare rows. */
    size_t pitch;
} arrival;

typedef struct {
    /* A cache's first page starts with room for this many tokens, and doubles up to PAGE_TOKENS. */
    size_t least_room;
    page_format (*page_layout)(ps_precision precision, size_t key_dim, size_t value_dim,
                               size_t room, bool is_first_page);
    bool needs_order; /* whether a head's keys must arrive in order, and its values too */
    /* False if memory ran out. */
    bool (*store)(const arrival *a);
    /* Each row has room for a whole vector more. */
    void (*read)(const kernel_table *table, page_head head, size_t slot, float *key, float *value);
    /* What a head's first tokens have in an outlier buffer. Null if this kind has none. */
    size_t (*outlier_buffer_bytes)(page_head head, kv_side side, size_t tokens);
    /* Copies those tokens to a page of any room. It writes no byte that they don't need. */
    void (*copy)(page_head to, char *const outlier_buffers[SIDES], page_head from, size_t tokens);
} page_codec;

extern const page_codec float_codec, integer_codec;

/* integer_codec.c. False if memory ran out. */
bool hold_as_outlier(char *page, size_t kv_head, page_head head, kv_side side, size_t slot,
                     const float *row);
