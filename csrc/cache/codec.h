/* A codec is all that the cache knows about one kind of page. To add a kind, write a codec, list it
 * in pages.c, and give it a name in ps_precision and in Python. */
#ifndef PS_CACHE_CODEC_H
#define PS_CACHE_CODEC_H

#include "attention/paths.h"

/* A place in a stored cache's bytes. Without any bytes, it only counts how many there would be. */
typedef struct {
    bool loading, damaged;
    char *bytes;
    size_t used, size;
} stored_cursor;

/* Copies bytes between a page and its stored form, in the cursor's direction. */
static inline void transfer(stored_cursor *c, void *in_page, size_t bytes) {
    if (c->loading && (c->damaged |= bytes > c->size - c->used))
        return;
    if (c->bytes)
        memcpy(c->loading ? in_page : c->bytes + c->used, c->loading ? c->bytes + c->used : in_page,
               bytes);
    c->used += bytes;
}

/* Up to GROUP tokens on their way into one page, as floats that the codec may overwrite. */
typedef struct {
    const kernel_table *table;
    page_head head, page_before; /* The second has no data if the cache holds no such page. */
    size_t first, count;         /* Tokens count from the cache's start. */
    float *rows, *spare;         /* There are FRAME_SAMPLES spare rows. */
    size_t pitch;
} arrival;

typedef struct {
    page_format (*lay_out)(ps_precision precision, size_t key_dim, size_t value_dim,
                           bool is_first_page);
    /* A head's keys arrive in order. */
    void (*store_keys)(const arrival *a);
    void (*store_values)(const arrival *a);
    /* Each row has room for a whole vector more. */
    void (*read)(const kernel_table *table, page_head head, size_t slot, float *key, float *value);
    /* Saves or loads a page's first tokens in today's format. */
    void (*transfer_head)(stored_cursor *c, page_head head, size_t tokens, bool is_first_page);
    /* Loads one token of format 1. They come in order. */
    void (*load_old_token)(stored_cursor *c, page_head head, size_t slot);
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
