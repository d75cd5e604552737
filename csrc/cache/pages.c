/* Who holds which page. */
#include <stdatomic.h>

#include "cache/cache.h"
#include "runtime/arena.h"

static const page_codec *const codecs[PS_PRECISIONS] = {
    [PS_FLOAT32] = &float_codec, [PS_INT16] = &integer_codec, [PS_INT8] = &integer_codec};

/* It lies just before the page, which is aligned to a line. */
typedef struct {
    atomic_size_t holders;
    void *allocation;
} page_header;

static page_header *header_of(char *page) { return (page_header *)page - 1; }
static size_t page_bytes(const ps_cache *c, size_t page) {
    return size_product(c->kv_heads, c->formats[page > 0].head_bytes);
}

static char *new_page(size_t bytes) {
    page_header *allocation =
        bytes < TOO_LARGE ? malloc(sizeof *allocation + CACHE_LINE + bytes) : NULL;
    if (!allocation)
        return NULL;
    char *page = align_to_line(allocation + 1);
    atomic_init(&header_of(page)->holders, 1);
    header_of(page)->allocation = allocation;
    return page;
}

static void release(char *page) {
    if (atomic_fetch_sub(&header_of(page)->holders, 1) == 1)
        free(header_of(page)->allocation);
}

static void keep_pages_up_to(ps_cache *c, size_t length) {
    while (c->page_count && c->first_page + c->page_count > ceil_div(length, PAGE_TOKENS))
        release(c->pages[--c->page_count]);
}

static ps_cache_change begin_change(ps_cache *c) {
    return (ps_cache_change){.cache = c,
                             .version = ++c->version,
                             .length = c->length,
                             .kv_heads = c->newly_shaped ? 0 : c->kv_heads,
                             .first_page = c->first_page};
}

/* Moves some pages of the table, from the `first` on, to a change. False if memory ran out. */
static bool hand_over_pages(ps_cache *c, size_t first, size_t count, ps_cache_change *change) {
    if (!count)
        return true;
    if (!(change->pages = malloc(count * sizeof *c->pages)))
        return false;
    memcpy(change->pages, c->pages + first, count * sizeof *c->pages);
    change->page_count = count;
    c->page_count -= count;
    memmove(c->pages + first, c->pages + first + count, (c->page_count - first) * sizeof *c->pages);
    return true;
}

void ps_cache_undo(ps_cache_change *change) {
    ps_cache *c = change->cache;
    if (!c)
        return;
    guard_one(c);
    if (c->version == change->version) {
        /* A window lets go of the first pages, and a rewind of the last. */
        size_t count = change->page_count;
        size_t place = c->first_page > change->first_page ? 0 : c->page_count;
        if (count) {
            memmove(c->pages + place + count, c->pages + place,
                    (c->page_count - place) * sizeof *c->pages);
            memcpy(c->pages + place, change->pages, count * sizeof *c->pages);
        }
        c->page_count += count;
        change->page_count = 0;
        c->first_page = change->first_page;
        c->kv_heads = change->kv_heads;
        keep_pages_up_to(c, c->length = change->length);
    }
    unguard_one(c);
    change->cache = NULL;
}

void ps_cache_close(ps_cache_change *change) {
    for (size_t i = 0; i < change->page_count; i++)
        release(change->pages[i]);
    free(change->pages);
}

static bool grow_table(ps_cache *c, size_t pages) {
    if (pages <= c->table_size)
        return true;
    size_t size = max_size(pages, 2 * c->table_size + 8);
    char **table = malloc(size_product(size, sizeof *table));
    if (!table)
        return false;
    if (c->page_count)
        memcpy(table, c->pages, c->page_count * sizeof *table);
    free(c->pages);
    c->pages = table;
    c->table_size = size;
    return true;
}

ps_status cache_shape(ps_cache *c, size_t kv_heads, size_t key_dim, size_t value_dim) {
    if (!c->kv_heads && kv_heads) {
        c->newly_shaped = true;
        c->kv_heads = kv_heads;
        for (size_t page = 0; page < 2; page++)
            c->formats[page] = c->codec->lay_out(c->precision, key_dim, value_dim, page == 0);
    }
    bool same = c->kv_heads == kv_heads && c->formats->key_dim == key_dim &&
                c->formats->value_dim == value_dim;
    return same && kv_heads ? PS_OK : PS_BAD_SHAPE;
}

ps_status cache_reserve(ps_cache *c) {
    if (!c->arriving)
        return PS_OK;
    size_t pages = ceil_div(c->length + c->arriving, PAGE_TOKENS) - c->first_page;
    if (!grow_table(c, pages))
        return PS_NO_MEMORY;
    char **last = c->length % PAGE_TOKENS ? &c->pages[c->page_count - 1] : NULL;
    if (last && header_of(*last)->holders > 1) {
        size_t bytes = page_bytes(c, c->length / PAGE_TOKENS);
        char *copy = new_page(bytes);
        if (!copy)
            return PS_NO_MEMORY;
        memcpy(copy, *last, bytes);
        release(*last);
        *last = copy;
    }
    for (; c->page_count < pages; c->page_count++)
        if (!(c->pages[c->page_count] = new_page(page_bytes(c, c->first_page + c->page_count))))
            return PS_NO_MEMORY;
    return PS_OK;
}

/* The first key that a cache needs at this length: its last token must be able to attend again, and
 * the next page's frame is learnt from that token's page. */
static size_t first_needed(const ps_cache *c, size_t length) {
    return length ? window_first(c, length - 1) : 0;
}

void cache_commit(ps_cache *c, ps_cache_change *change) {
    *change = begin_change(c);
    /* These tokens can be rewound, and so can a page's worth however they came. */
    size_t rewindable = max_size(c->arriving, PAGE_TOKENS), length = c->length + c->arriving;
    size_t needed =
        c->arriving ? first_needed(c, length - min_size(length, rewindable)) / PAGE_TOKENS : 0;
    if (needed > c->first_page && hand_over_pages(c, 0, needed - c->first_page, change))
        c->first_page = needed;
    c->length += c->arriving;
    c->arriving = 0;
    c->newly_shaped = false;
}

void cache_abandon(ps_cache *c) {
    c->version++; /* It may have written over tokens that undoing a rewind would bring back. */
    keep_pages_up_to(c, c->length);
    c->kv_heads = c->newly_shaped ? 0 : c->kv_heads;
    c->arriving = 0;
    c->newly_shaped = false;
}

ps_cache *ps_cache_new(ps_precision precision, int64_t window) {
    ps_cache *c = guards_ready() ? malloc(sizeof *c) : NULL;
    if (c)
        *c = (ps_cache){.window = window, .precision = precision, .codec = codecs[precision]};
    return c;
}

void ps_cache_free(ps_cache *c) {
    keep_pages_up_to(c, 0);
    free(c->pages);
    free(c);
}

ps_cache *ps_cache_fork(ps_cache *c) {
    ps_cache *fork = malloc(sizeof *fork);
    if (!fork)
        return NULL;
    guard_one(c);
    *fork = (ps_cache){.window = c->window,
                       .kv_heads = c->kv_heads,
                       .precision = c->precision,
                       .codec = c->codec,
                       .formats = {c->formats[0], c->formats[1]},
                       .length = c->length,
                       .first_page = c->first_page};
    bool has_table = grow_table(fork, c->page_count);
    for (; has_table && fork->page_count < c->page_count; fork->page_count++)
        header_of(fork->pages[fork->page_count] = c->pages[fork->page_count])->holders++;
    unguard_one(c);
    if (has_table)
        return fork;
    free(fork);
    return NULL;
}

ps_cache_counts ps_cache_count(ps_cache *c) {
    guard_one(c);
    ps_cache_counts counts = {0};
    if (c->kv_heads) {
        size_t bytes = c->page_count
                           ? page_bytes(c, c->first_page) + (c->page_count - 1) * page_bytes(c, 1)
                           : 0;
        counts = (ps_cache_counts){(int64_t)c->kv_heads,           (int64_t)c->formats->key_dim,
                                   (int64_t)c->formats->value_dim, (int64_t)c->length,
                                   (int64_t)first_token(c),        (int64_t)bytes};
    }
    unguard_one(c);
    return counts;
}

static ps_status rewind_to(ps_cache *c, size_t length, ps_cache_change *change) {
    bool loses_last_page = length && length == first_token(c) && length < c->length;
    if (window_first(c, length) < first_token(c) || loses_last_page)
        return PS_FREED;
    size_t kept = ceil_div(length, PAGE_TOKENS) - c->first_page;
    *change = begin_change(c);
    if (!hand_over_pages(c, kept, c->page_count - kept, change))
        return PS_NO_MEMORY;
    c->length = length;
    return PS_OK;
}

int ps_cache_rewind(ps_cache *c, int64_t count, ps_cache_change *change) {
    guard_one(c);
    ps_status status = (uint64_t)count > c->length
                           ? PS_BAD_COUNT
                           : rewind_to(c, c->length - (size_t)count, change);
    unguard_one(c);
    return status;
}
