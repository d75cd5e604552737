/* A KV cache: a table of pages, each of PAGE_TOKENS tokens of every head. Forks share pages, and
 * one is copied before it is written to, unless it has a single holder. */
#ifndef PS_CACHE_H
#define PS_CACHE_H

#include "cache/codec.h"
#include "runtime/guard.h"

struct ps_cache {
    guard guard;
    uint64_t version; /* counts its changes */
    int64_t window;
    size_t kv_heads;
    ps_precision precision;
    const page_codec *codec;
    page_format formats[2]; /* of its first page, and of the others */
    size_t length;
    /* Within a call: the tokens on their way in, and whether they gave the cache its shape. */
    size_t arriving, first_arrival;
    bool newly_shaped;
    char **pages; /* page first_page and those after it */
    size_t first_page, page_count, table_size;
};

static inline size_t first_token(const ps_cache *c) { return c->first_page * PAGE_TOKENS; }

static inline page_head head_of(const ps_cache *c, size_t page, size_t kv_head) {
    const page_format *format = &c->formats[page > 0];
    return (page_head){format, c->pages[page - c->first_page] + kv_head * format->head_bytes};
}

/* The first key that the query at a position sees. */
static inline size_t window_first(const ps_cache *c, size_t position) {
    return c->window >= 0 && position > (uint64_t)c->window ? position - (size_t)c->window : 0;
}

/* pages.c */
/* Gives a cache its shape, or checks the one that it has. */
ps_status cache_shape(ps_cache *c, size_t kv_heads, size_t key_dim, size_t value_dim);
/* Makes the pages for the arriving tokens its own. Follow with one of the next two. */
ps_status cache_reserve(ps_cache *c);
void cache_commit(ps_cache *c, ps_cache_change *change);
void cache_abandon(ps_cache *c);

/* append.c: writes the arriving tokens. */
ps_status write_arrivals(ps_cache *const *caches, size_t count, const ps_array *k,
                         const ps_array *v);

#endif
