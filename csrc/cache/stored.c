/* Saves and loads a cache's tokens. All is little-endian, as every supported CPU is.
 *
 * Format 4 is the pages that the cache holds, in order and as they lie in memory, with zeros where
 * no token is, and then their outlier buffers. So a loaded cache can read them in place. The first
 * page has the least room that will do. */
#include "cache/cache.h"

size_t ps_cache_save(const ps_cache *c, char *records) {
    if (!c->page_count)
        return 0;
    const page_format formats[2] = {first_page_format(c, c->length), c->formats[1]};
    size_t used = 0, end = c->kv_heads * formats[page_at_entry(c, 0) > 0].head_bytes +
                           (c->page_count - 1) * page_bytes(c, 1);
    for (size_t entry = 0; entry < c->page_count; entry++) {
        size_t page = page_at_entry(c, entry), tokens = tokens_in(page, c->length);
        const page_format *format = &formats[page > 0];
        for (size_t kv_head = 0; kv_head < c->kv_heads; kv_head++, used += format->head_bytes) {
            page_head head = head_of(c, page, kv_head);
            size_t of_keys = outlier_buffer_bytes_of(c, head, KEYS, tokens);
            if (records)
                c->codec->copy((page_head){format, memset(records + used, 0, format->head_bytes)},
                               (char *[]){records + end, records + end + of_keys}, head, tokens);
            end += of_keys + outlier_buffer_bytes_of(c, head, VALUES, tokens);
        }
    }
    return end;
}

/* Whether the records are the pages and then their outlier buffers, each where its head says. */
static bool is_whole(const ps_cache *c, char *records, size_t bytes) {
    size_t entries = entries_for(c, c->length), end = bytes_of_entries(c, entries);
    for (size_t entry = 0; end <= bytes && entry < entries; entry++) {
        size_t page = page_at_entry(c, entry);
        for (size_t kv_head = 0; kv_head < c->kv_heads; kv_head++) {
            page_head head =
                head_in(records + bytes_of_entries(c, entry), &c->formats[page > 0], kv_head);
            if (!page && !c->formats->element && value_calibration_of(head)->epoch)
                return false; /* It has no room for units. */
            for (kv_side side = KEYS; side < SIDES; side++) {
                size_t outlier_buffer =
                    outlier_buffer_bytes_of(c, head, side, tokens_in(page, c->length));
                if (outlier_buffer &&
                    (uintptr_t)outlier_at(head, side, 0) != (uintptr_t)records + end)
                    return false;
                end += outlier_buffer;
            }
        }
    }
    return end == bytes;
}

static ps_status load_pages(ps_cache *c, char *records, size_t bytes, bool borrows) {
    size_t entries = entries_for(c, c->length);
    c->formats[0] = first_page_format(c, c->length);
    if (!is_whole(c, records, bytes))
        return PS_BAD_COUNT;
    if (!grow_table(c, entries))
        return PS_NO_MEMORY;
    c->borrowed = (uintptr_t)records;
    c->borrowed_bytes = borrows ? bytes : 0;
    for (; c->page_count < entries; c->page_count++) {
        size_t page = page_at_entry(c, c->page_count);
        char *stored = records + bytes_of_entries(c, c->page_count);
        c->pages[c->page_count] =
            borrows ? stored : clone_page(c, page, stored, &c->formats[page > 0]);
        if (!c->pages[c->page_count])
            return PS_NO_MEMORY;
    }
    return PS_OK;
}

int ps_cache_load(ps_cache *c, int format, const ps_cache_counts *n, const char *records,
                  size_t bytes, bool *borrows) {
    const int64_t most = (int64_t)TOO_LARGE / 8;
    size_t gap_end = (size_t)n->first / PAGE_TOKENS;
    bool is_current = format == 4 || (format > 1 && c->codec == &float_codec);
    *borrows = is_current && bytes >= LEAST_BORROWED_BYTES;
    if (n->kv_heads < 0 || n->key_dim < 0 || n->value_dim < 0 || n->first < 0 ||
        n->first > n->length || (n->kv_heads | n->key_dim | n->value_dim | n->length) > most ||
        n->first % PAGE_TOKENS || (size_t)n->first > window_first(c, (size_t)n->length) ||
        (gap_end && gap_end <= c->gap.first) || (format < 3 && c->precision > PS_INT8))
        return PS_BAD_COUNT;
    if (!n->kv_heads)
        return n->length || bytes ? PS_BAD_COUNT : PS_OK;
    cache_shape(c, (size_t)n->kv_heads, (size_t)n->key_dim, (size_t)n->value_dim);
    c->newly_shaped = false;
    c->length = (size_t)n->length;
    c->gap.count = gap_end ? gap_end - c->gap.first : 0;
    return is_current ? load_pages(c, (char *)records, bytes, *borrows)
                      : load_old_format(c, format, records, bytes);
}
