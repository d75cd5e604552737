/* A codec is all that the cache knows about one kind of page. To add a kind, write a codec, list it
 * in cache.c, and give it a name in ps_precision and in Python. */
#ifndef PS_CACHE_CODEC_H
#define PS_CACHE_CODEC_H

#include "attention/paths.h"

/* Up to GROUP tokens on their way into one page, as floats that the codec may overwrite. */
typedef struct {
    const kernel_table *table;
    page_head head, page_before; /* The second has no data if the cache holds no such page. */
    size_t first, count;         /* Tokens count from the cache's start. */
    float *rows, *spare;         /* There are FRAME_SAMPLES spare rows. */
    size_t pitch;
} arrival;

typedef struct {
    /* A cache's first page starts with room for this many tokens, and doubles up to PAGE_TOKENS. */
    size_t least_room;
    page_format (*lay_out)(ps_precision precision, size_t key_dim, size_t value_dim, size_t room,
                           bool is_first_page);
    /* A head's keys arrive in order. */
    void (*store_keys)(const arrival *a);
    void (*store_values)(const arrival *a);
    /* Each row has room for a whole vector more. */
    void (*read)(const kernel_table *table, page_head head, size_t slot, float *key, float *value);
    /* Copies a page's first tokens to a page of any room. It writes no byte that they don't need.
     */
    void (*copy)(page_head to, page_head from, size_t tokens);
    /* Whether it is safe to read what this head says about itself, in a page of that format. */
    bool (*suits)(page_head head, const page_format *format);
    /* The bytes of one head of one token in format 1. Loading takes them in order. */
    size_t (*old_token_bytes)(const page_format *format);
    void (*load_old_token)(page_head head, size_t slot, const char *bytes);
    /* The path that attends to its pages. Null if they are floats, which any float path takes. */
    const attention_path *path;
} page_codec;

/* An infinite key might only hide its token, or be capped, and so go unnoticed. NaN does not. */
static inline void copy_key(float *to, size_t step, const float *key, size_t dim) {
    for (size_t i = 0; i < dim; i++)
        to[i * step] = fabsf(key[i]) < INFINITY ? key[i] : NAN;
}

extern const page_codec float_codec, integer_codec;

#endif
