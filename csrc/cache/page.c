#include "cache/page.h"

#include <stdatomic.h>

#include "runtime/arena.h"
#include "runtime/os.h"
#include "tuning.h"

typedef struct {
    char *data;
    size_t bytes;
} annex;

/* It lies just before the page. The allocation starts with its annexes. */
typedef struct {
    atomic_size_t holders, annex_bytes;
    size_t annex_count, bytes;
    annex *annexes;
} page_header;

static page_header *header_of(char *page) { return (page_header *)page - 1; }

/* malloc can't give back what lies between living pages, but it uses that again. This is about how
 * much it has been left. */
static atomic_size_t idle_bytes;

char *page_new(size_t heads, size_t head_bytes) {
    size_t bytes = size_product(heads, head_bytes),
           before = SIDES * heads * sizeof(annex) + sizeof(page_header);
    annex *annexes = bytes < TOO_LARGE ? malloc(before + CACHE_LINE + bytes) : NULL;
    if (!annexes)
        return NULL;
    size_t idle = idle_bytes;
    while (!atomic_compare_exchange_weak(&idle_bytes, &idle, idle - min_size(idle, bytes)))
        continue;
    char *page = align_to_line((char *)annexes + before);
    page_header *header = header_of(page);
    atomic_init(&header->holders, 1);
    atomic_init(&header->annex_bytes, 0);
    header->annex_count = SIDES * heads;
    header->bytes = bytes;
    header->annexes = memset(annexes, 0, SIDES * heads * sizeof(annex));
    return page;
}

char *page_annex(char *page, size_t head, kv_side side, size_t bytes) {
    annex *old = &header_of(page)->annexes[SIDES * head + side];
    if (bytes <= old->bytes)
        return old->data;
    bytes = max_size(bytes, old->bytes + old->bytes / 4);
    char *data = malloc(bytes);
    if (!data)
        return NULL;
    if (old->data)
        memcpy(data, old->data, old->bytes);
    free(old->data);
    header_of(page)->annex_bytes += bytes - old->bytes;
    *old = (annex){data, bytes};
    return data;
}

size_t page_annex_bytes(char *page) { return header_of(page)->annex_bytes; }

void page_hold(char *page) { header_of(page)->holders++; }

void page_release(char *page) {
    page_header *header = header_of(page);
    if (atomic_fetch_sub(&header->holders, 1) > 1)
        return;
    if (idle_bytes < MOST_IDLE_PAGE_BYTES)
        idle_bytes += header->bytes;
    else
        os_discard(page, header->bytes);
    for (size_t i = 0; header->annex_bytes && i < header->annex_count; i++)
        free(header->annexes[i].data);
    free(header->annexes);
}

bool page_is_shared(char *page) { return header_of(page)->holders > 1; }
