#include "cache/page.h"

#include <stdatomic.h>

#include "runtime/arena.h"
#include "runtime/os.h"
#include "tuning.h"

/* It lies just before the page. */
typedef struct {
    atomic_size_t holders;
    size_t bytes;
    void *allocation;
} page_header;

static page_header *header_of(char *page) { return (page_header *)page - 1; }

/* malloc can't give back what lies between living pages, but it uses that again. This is about how
 * much it has been left. */
static atomic_size_t idle_bytes;

char *page_new(size_t bytes) {
    page_header *allocation =
        bytes < TOO_LARGE ? malloc(sizeof *allocation + CACHE_LINE + bytes) : NULL;
    if (!allocation)
        return NULL;
    size_t idle = idle_bytes;
    while (!atomic_compare_exchange_weak(&idle_bytes, &idle, idle - min_size(idle, bytes)))
        continue;
    char *page = align_to_line(allocation + 1);
    atomic_init(&header_of(page)->holders, 1);
    header_of(page)->bytes = bytes;
    header_of(page)->allocation = allocation;
    return page;
}

void page_hold(char *page) { header_of(page)->holders++; }

void page_release(char *page) {
    page_header *header = header_of(page);
    if (atomic_fetch_sub(&header->holders, 1) > 1)
        return;
    if (idle_bytes < MOST_IDLE_PAGE_BYTES)
        idle_bytes += header->bytes;
    else
        os_discard(page, header->bytes);
    free(header->allocation);
}

bool page_is_shared(char *page) { return header_of(page)->holders > 1; }
