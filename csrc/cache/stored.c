/* Saves and loads a cache's tokens. All is little-endian, as every supported CPU is.
 *
 * Format 2 is the pages that the cache holds, in order and as they lie in memory, with zeros where
 * no token is. So a loaded cache can read them in place. Format 1 had the tokens in order, and
 * within each the heads. */
#include "cache/cache.h"
#include "cache/page.h"

/* A first page is stored with the least room that will do. */
static page_format stored_format(const ps_cache *c, size_t page) {
    if (page > 0)
        return c->formats[1];
    page_format least = first_page_format(c, c->length);
    for (size_t kv_head = 0; kv_head < c->kv_heads; kv_head++)
        if (!c->codec->suits(head_of(c, 0, kv_head), &least))
            return c->formats[0];
    return least;
}

size_t ps_cache_save(const ps_cache *c, char *records) {
    size_t used = 0;
    for (size_t entry = 0; entry < c->page_count; entry++) {
        page_format format = stored_format(c, page_at_entry(c, entry));
        size_t bytes = c->kv_heads * format.head_bytes;
        if (records)
            copy_page(c, page_at_entry(c, entry), memset(records + used, 0, bytes), &format);
        used += bytes;
    }
    return used;
}

static ps_status load_format_1(ps_cache *c, const char *records, size_t bytes) {
    size_t head_bytes = c->codec->old_token_bytes(c->formats), held = c->length - first_token(c);
    if (c->keep_first || bytes != size_product(held, size_product(c->kv_heads, head_bytes)))
        return PS_BAD_COUNT;
    if (!grow_table(c, ceil_div(held, PAGE_TOKENS)))
        return PS_NO_MEMORY;
    for (size_t token = first_token(c); token < c->length; token++) {
        size_t page = token / PAGE_TOKENS, slot = token % PAGE_TOKENS;
        if (slot == 0 && !(c->pages[c->page_count] = page_new(page_bytes(c, page))))
            return PS_NO_MEMORY;
        c->page_count += slot == 0;
        for (size_t kv_head = 0; kv_head < c->kv_heads; kv_head++, records += head_bytes)
            c->codec->load_old_token(head_of(c, page, kv_head), slot, records);
    }
    return PS_OK;
}

static ps_status load_format_2(ps_cache *c, const char *records, size_t bytes, bool borrows) {
    size_t entries = ceil_div(c->length, PAGE_TOKENS) - c->gap.count;
    if (bytes != bytes_of_entries(c, entries))
        c->formats[0] = first_page_format(c, c->length);
    if (bytes != bytes_of_entries(c, entries))
        return PS_BAD_COUNT;
    if (!grow_table(c, entries))
        return PS_NO_MEMORY;
    c->borrowed = (uintptr_t)records;
    c->borrowed_bytes = borrows ? bytes : 0;
    while (c->page_count < entries) {
        size_t page = page_at_entry(c, c->page_count), size = page_bytes(c, page);
        char *own = borrows ? (char *)records : page_new(size);
        if (!own)
            return PS_NO_MEMORY;
        c->pages[c->page_count++] = borrows ? own : memcpy(own, records, size);
        records += size;
        for (size_t kv_head = 0; kv_head < c->kv_heads; kv_head++)
            if (!c->codec->suits(head_of(c, page, kv_head), &c->formats[page > 0]))
                return PS_BAD_COUNT;
    }
    return PS_OK;
}

int ps_cache_load(ps_cache *c, int format, const ps_cache_counts *n, const char *records,
                  size_t bytes, bool *borrows) {
    const int64_t most = (int64_t)TOO_LARGE / 8;
    size_t gap_end = (size_t)n->first / PAGE_TOKENS;
    *borrows = format == 2 && bytes >= LEAST_BORROWED_BYTES;
    if (n->kv_heads < 0 || n->key_dim < 0 || n->value_dim < 0 || n->first < 0 ||
        n->first > n->length || (n->kv_heads | n->key_dim | n->value_dim | n->length) > most ||
        n->first % PAGE_TOKENS || (size_t)n->first > window_first(c, (size_t)n->length) ||
        (gap_end && gap_end <= c->gap.first))
        return PS_BAD_COUNT;
    if (!n->kv_heads)
        return n->length || bytes ? PS_BAD_COUNT : PS_OK;
    cache_shape(c, (size_t)n->kv_heads, (size_t)n->key_dim, (size_t)n->value_dim);
    c->newly_shaped = false;
    c->length = (size_t)n->length;
    c->gap.count = gap_end ? gap_end - c->gap.first : 0;
    return format == 1 ? load_format_1(c, records, bytes)
                       : load_format_2(c, records, bytes, *borrows);
}
