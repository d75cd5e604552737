/* Which pages a cache holds, as it grows, forks and goes back. */
#include "cache/cache.h"

#include "cache/page.h"

static void release(const ps_cache *c, char *page) {
    if (!is_borrowed(c, page))
        page_release(page);
}

static void keep_entries(ps_cache *c, size_t count) {
    while (c->page_count > count)
        release(c, c->pages[--c->page_count]);
}

bool grow_table(ps_cache *c, size_t entries) {
    if (entries <= c->table_size)
        return true;
    size_t size = max_size(entries, 2 * c->table_size + 8);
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

/* Making and freeing */

ps_cache *ps_cache_new(ps_precision precision, int64_t window, size_t keep_first) {
    ps_cache *c = guards_ready() ? malloc(sizeof *c) : NULL;
    if (c)
        *c = (ps_cache){.window = window,
                        .keep_first = keep_first,
                        .precision = precision,
                        .codec = traits_of(precision)->element ? &float_codec : &integer_codec,
                        .gap.first = ceil_div(keep_first, PAGE_TOKENS)};
    return c;
}

void ps_cache_free(ps_cache *c) {
    keep_entries(c, 0);
    free(c->pages);
    free(c);
}

ps_cache *ps_cache_fork(ps_cache *c) {
    ps_cache *fork = ps_cache_new(c->precision, c->window, c->keep_first);
    if (!fork)
        return NULL;
    guard_one(c);
    fork->kv_heads = c->kv_heads;
    memcpy(fork->formats, c->formats, sizeof c->formats);
    fork->length = c->length;
    fork->gap = c->gap;
    fork->borrowed = c->borrowed;
    fork->borrowed_bytes = c->borrowed_bytes;
    bool has_table = grow_table(fork, c->page_count);
    for (; has_table && fork->page_count < c->page_count; fork->page_count++)
        if (!is_borrowed(c, fork->pages[fork->page_count] = c->pages[fork->page_count]))
            page_hold(c->pages[fork->page_count]);
    unguard_one(c);
    if (has_table)
        return fork;
    free(fork);
    return NULL;
}

/* Changes that can be undone */

static ps_cache_change begin_change(ps_cache *c) {
    return (ps_cache_change){.cache = c,
                             .version = ++c->version,
                             .length = c->length,
                             .kv_heads = c->newly_shaped ? 0 : c->kv_heads,
                             .freed_pages = c->gap.count};
}

/* Moves some entries of the table to a change. False if memory ran out. */
static bool hand_over_pages(ps_cache *c, size_t first, size_t count, ps_cache_change *change) {
    if (!count)
        return true;
    if (!(change->pages = malloc(count * sizeof *c->pages)))
        return false;
    memcpy(change->pages, c->pages + first, count * sizeof *c->pages);
    change->first_entry = first;
    change->page_count = count;
    c->page_count -= count;
    memmove(c->pages + first, c->pages + first + count, (c->page_count - first) * sizeof *c->pages);
    return true;
}

static void take_back_pages(ps_cache *c, ps_cache_change *change) {
    size_t first = change->first_entry, count = change->page_count;
    if (!count)
        return;
    memmove(c->pages + first + count, c->pages + first, (c->page_count - first) * sizeof *c->pages);
    memcpy(c->pages + first, change->pages, count * sizeof *c->pages);
    c->page_count += count;
    change->page_count = 0;
}

void ps_cache_undo(ps_cache_change *change) {
    ps_cache *c = change->cache;
    if (!c)
        return;
    guard_one(c);
    if (c->version == change->version) {
        c->version++; /* A change is undone only once. */
        take_back_pages(c, change);
        c->gap.count = change->freed_pages;
        c->kv_heads = change->kv_heads;
        keep_entries(c, entries_for(c, c->length = change->length));
    }
    unguard_one(c);
}

void ps_cache_close(ps_cache_change *change) {
    for (size_t i = 0; i < change->page_count; i++)
        release(change->cache, change->pages[i]);
    free(change->pages);
}

/* Growing */

ps_status cache_shape(ps_cache *c, size_t kv_heads, size_t key_dim, size_t value_dim) {
    if (!c->kv_heads && kv_heads) {
        c->newly_shaped = true;
        c->kv_heads = kv_heads;
        for (size_t page = 0; page < 2; page++)
            c->formats[page] =
                c->codec->page_layout(c->precision, key_dim, value_dim, PAGE_TOKENS, page == 0);
    }
    bool same = c->kv_heads == kv_heads && c->formats->key_dim == key_dim &&
                c->formats->value_dim == value_dim;
    return same && kv_heads ? PS_OK : PS_BAD_SHAPE;
}

page_format first_page_format(const ps_cache *c, size_t least_tokens) {
    size_t room = c->codec->least_room;
    while (room < min_size(least_tokens, PAGE_TOKENS))
        room *= 2;
    return c->codec->page_layout(c->precision, c->formats->key_dim, c->formats->value_dim, room,
                                 true);
}

bool copy_head(const ps_cache *c, char *page, const page_format *format, size_t kv_head,
               page_head from, size_t tokens) {
    char *outlier_buffers[SIDES];
    for (kv_side side = KEYS; side < SIDES; side++) {
        size_t bytes = outlier_buffer_bytes_of(c, from, side, tokens);
        if (!(outlier_buffers[side] = page_outlier_buffer(page, kv_head, side, bytes)) && bytes)
            return false;
    }
    c->codec->copy(head_in(page, format, kv_head), outlier_buffers, from, tokens);
    return true;
}

char *clone_page(const ps_cache *c, size_t page, char *from, const page_format *format) {
    char *clone = page_new(c->kv_heads, format->head_bytes);
    for (size_t kv_head = 0; clone && kv_head < c->kv_heads; kv_head++) {
        page_head head = head_in(from, &c->formats[page > 0], kv_head);
        if (!copy_head(c, clone, format, kv_head, head, tokens_in(page, c->length))) {
            page_release(clone);
            return NULL;
        }
    }
    return clone;
}

/* Replaces the last page by a copy if others hold it too, or if it is a first page that is too
 * small. */
static bool own_last_page(ps_cache *c, size_t new_length) {
    size_t page = (c->length - 1) / PAGE_TOKENS;
    char **last = &c->pages[c->page_count - 1];
    page_format format = c->formats[page > 0];
    bool grows = page == 0 && format.room < min_size(new_length, PAGE_TOKENS);
    if (!grows && !is_borrowed(c, *last) && !page_is_shared(*last))
        return true;
    if (grows)
        format = first_page_format(c, new_length);
    char *copy = clone_page(c, page, *last, &format);
    if (!copy)
        return false;
    release(c, *last);
    *last = copy;
    c->formats[page > 0] = format;
    return true;
}

char *add_page(ps_cache *c) {
    char *page = page_new(c->kv_heads, c->formats[page_at_entry(c, c->page_count) > 0].head_bytes);
    if (page)
        c->pages[c->page_count++] = page;
    return page;
}

ps_status cache_reserve(ps_cache *c) {
    if (!c->arriving)
        return PS_OK;
    size_t length = c->length + c->arriving, entries = entries_for(c, length);
    if (!grow_table(c, entries) || (c->length % PAGE_TOKENS && !own_last_page(c, length)))
        return PS_NO_MEMORY;
    if (!c->length)
        c->formats[0] = first_page_format(c, length);
    while (c->page_count < entries)
        if (!add_page(c))
            return PS_NO_MEMORY;
    return PS_OK;
}

/* The first page that a window needs at this length: the last token must be able to attend again,
 * and the next page's calibration is learnt from that token's page. */
static size_t first_needed(const ps_cache *c, size_t length) {
    return length ? window_first(c, length - 1) / PAGE_TOKENS : 0;
}

void cache_commit(ps_cache *c, ps_cache_change *change) {
    *change = begin_change(c);
    c->length += c->arriving;
    size_t needed = first_needed(c, c->length - min_size(c->length, REWINDABLE_TOKENS));
    size_t gap_end = c->gap.first + c->gap.count;
    if (needed > gap_end && hand_over_pages(c, c->gap.first, needed - gap_end, change))
        c->gap.count = needed - c->gap.first;
    c->arriving = 0;
    c->newly_shaped = false;
}

void cache_abandon(ps_cache *c) {
    c->version++; /* It may have written over tokens that undoing a rewind would bring back. */
    keep_entries(c, entries_for(c, c->length));
    c->kv_heads = c->newly_shaped ? 0 : c->kv_heads;
    c->arriving = 0;
    c->newly_shaped = false;
}

/* Going back */

static ps_status rewind_to(ps_cache *c, size_t length, ps_cache_change *change) {
    bool closes_gap = length <= c->gap.first * PAGE_TOKENS;
    /* The next page's calibration would be learnt from the last token's page. */
    bool loses_last_page = length == first_token(c) && length < c->length;
    if (!closes_gap && (window_first(c, length) < first_token(c) || loses_last_page))
        return PS_FREED;
    size_t entries = closes_gap ? ceil_div(length, PAGE_TOKENS) : entries_for(c, length);
    *change = begin_change(c);
    if (!hand_over_pages(c, entries, c->page_count - entries, change))
        return PS_NO_MEMORY;
    c->gap.count = closes_gap ? 0 : c->gap.count;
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
