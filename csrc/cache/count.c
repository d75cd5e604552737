/* The sizes of caches, and the memory that they hold together. */
#include "cache/cache.h"
#include "cache/page.h"

ps_cache_counts ps_cache_count(ps_cache *c) {
    guard_one(c);
    ps_cache_counts counts = {0};
    if (c->kv_heads)
        counts = (ps_cache_counts){(int64_t)c->kv_heads, (int64_t)c->formats->key_dim,
                                   (int64_t)c->formats->value_dim, (int64_t)c->length,
                                   (int64_t)first_token(c)};
    unguard_one(c);
    return counts;
}

typedef struct {
    uintptr_t address;
    size_t bytes;
} held_page;

static int by_address(const void *a, const void *b) {
    uintptr_t x = ((const held_page *)a)->address, y = ((const held_page *)b)->address;
    return (x > y) - (x < y);
}

static size_t bytes_at_entry(const ps_cache *c, size_t entry) {
    return page_bytes(c, page_at_entry(c, entry)) + page_outlier_buffer_bytes(c->pages[entry]);
}

/* Borrowed bytes are held as a whole, whichever of their pages are still in use. */
static size_t list_pages(const ps_cache *c, held_page *list) {
    size_t listed = 0;
    if (c->borrowed_bytes)
        list[listed++] = (held_page){c->borrowed, c->borrowed_bytes};
    for (size_t i = 0; i < c->page_count; i++)
        if (!is_borrowed(c, c->pages[i]))
            list[listed++] = (held_page){(uintptr_t)c->pages[i], bytes_at_entry(c, i)};
    return listed;
}

static int64_t distinct_bytes(ps_cache *const *caches, size_t count) {
    size_t entries = 1, listed = 0, bytes = 0;
    for (size_t i = 0; i < count; i++)
        entries += caches[i]->page_count + 1;
    held_page *list = malloc(size_product(entries, sizeof *list));
    if (!list)
        return PS_NO_MEMORY;
    for (size_t i = 0; i < count; i++)
        listed += list_pages(caches[i], list + listed);
    if (count > 1)
        qsort(list, listed, sizeof *list, by_address);
    for (size_t i = 0; i < listed; i++)
        bytes += i && list[i].address == list[i - 1].address ? 0 : list[i].bytes;
    free(list);
    return (int64_t)bytes;
}

int64_t ps_cache_bytes(ps_cache *const *caches, size_t count) {
    guard_all(caches, count);
    int64_t bytes = distinct_bytes(caches, count);
    unguard_all(caches, count);
    return bytes;
}
