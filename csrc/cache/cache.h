/* A KV cache: a table of pages, each of PAGE_TOKENS tokens of every head. Forks share pages, and
 * one is copied before it is written to, unless it has a single holder.
 *
 * A window frees pages, but never those with the first `keep_first` tokens. The table has no
 * entries for the gap:
 *
 *     pages of the sequence    | 0 | 1   2   3 | 4 | 5 |
 *                               kept    freed    window
 *     the table                | 0 | 4 | 5 |
 */
#pragma once

#include "cache/codec.h"
#include "runtime/guard.h"

enum { REWINDABLE_TOKENS = 128 }; /* whatever the window */

struct ps_cache {
    guard guard;
    uint64_t version; /* counts its changes */
    int64_t window;
    size_t keep_first, kv_heads;
    ps_precision precision;
    const page_codec *codec;
    page_format formats[2]; /* of its first page, and of the others */
    size_t length;
    /* Within a call: the tokens on their way in, and whether they gave the cache its shape. */
    size_t arriving, first_arrival;
    bool newly_shaped;
    char **pages;
    size_t page_count, table_size;
    page_gap gap;
    /* Pages within these bytes are those of a stored cache. They are never written or freed. */
    uintptr_t borrowed, borrowed_bytes;
};

static inline size_t page_bytes(const ps_cache *c, size_t page) {
    return size_product(c->kv_heads, c->formats[page > 0].head_bytes);
}

static inline page_head head_in(char *page, const page_format *format, size_t kv_head) {
    return (page_head){format, page + kv_head * format->head_bytes};
}

static inline page_head head_of(const ps_cache *c, size_t page, size_t kv_head) {
    return head_in(c->pages[entry_of(c->gap, page)], &c->formats[page > 0], kv_head);
}

static inline size_t page_at_entry(const ps_cache *c, size_t entry) {
    return entry < c->gap.first ? entry : entry + c->gap.count;
}

static inline size_t entries_for(const ps_cache *c, size_t length) {
    return ceil_div(length, PAGE_TOKENS) - c->gap.count;
}

/* Without their outlier buffers. */
static inline size_t bytes_of_entries(const ps_cache *c, size_t entries) {
    return entries
               ? page_bytes(c, page_at_entry(c, 0)) + size_product(entries - 1, page_bytes(c, 1))
               : 0;
}

static inline size_t tokens_in(size_t page, size_t length) {
    return min_size(length - page * PAGE_TOKENS, PAGE_TOKENS);
}

static inline size_t outlier_buffer_bytes_of(const ps_cache *c, page_head head, kv_side side,
                                             size_t tokens) {
    return c->codec->outlier_buffer_bytes ? c->codec->outlier_buffer_bytes(head, side, tokens) : 0;
}

/* It holds every token from this one on. */
static inline size_t first_token(const ps_cache *c) {
    return c->gap.count ? (c->gap.first + c->gap.count) * PAGE_TOKENS : 0;
}

/* Where the window of the query at a position begins. */
static inline size_t window_first(const ps_cache *c, size_t position) {
    return c->window >= 0 && position > (uint64_t)c->window ? position - (size_t)c->window : 0;
}

static inline bool is_borrowed(const ps_cache *c, const char *page) {
    return (uintptr_t)page - c->borrowed < c->borrowed_bytes;
}

/* cache.c */
/* Gives a cache its shape, or checks the one that it has. */
ps_status cache_shape(ps_cache *c, size_t kv_heads, size_t key_dim, size_t value_dim);
page_format first_page_format(const ps_cache *c, size_t least_tokens);
/* Copies a head's tokens into a page that only the cache holds. False if memory ran out. */
bool copy_head(const ps_cache *c, char *page, const page_format *format, size_t kv_head,
               page_head from, size_t tokens);
/* A copy, in `format`, of the cache's page that lies at `from`. This and the next give NULL if
 * memory ran out. */
char *clone_page(const ps_cache *c, size_t page, char *from, const page_format *format);
/* A blank one, at the end of a table that has room for it. */
char *add_page(ps_cache *c);
bool grow_table(ps_cache *c, size_t entries);
/* Makes the pages for the arriving tokens its own. Follow with one of the next two. */
ps_status cache_reserve(ps_cache *c);
void cache_commit(ps_cache *c, ps_cache_change *change);
void cache_abandon(ps_cache *c);

/* old_formats.c: fills a cache that has its shape and length, but no pages. */
ps_status load_old_format(ps_cache *c, int format, const char *records, size_t bytes);

/* append.c: writes the arriving tokens. */
ps_status write_arrivals(ps_cache *const *caches, size_t count, const ps_array *k,
                         const ps_array *v);
