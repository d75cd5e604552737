#include "cache/page.h"

#include <stdatomic.h>

#include "runtime/arena.h"
#include "runtime/os.h"
#include "tuning.h"

typedef struct {
    char *data;
    size_t bytes;
} outlier_buffer;

/* It lies just before the page. The allocation starts with its outlier buffers. */
typedef struct {
    atomic_size_t holders, outlier_buffer_bytes;
    size_t outlier_buffer_count, bytes;
    outlier_buffer *outlier_buffers;
} page_header;

static page_header *header_of(char *page) { return (page_header *)page - 1; }

/* malloc can't give back what lies between living pages, but it uses that again. This is about how
 * much it has been left. */
static atomic_size_t idle_bytes;

char *page_new(size_t heads, size_t head_bytes) {
    size_t bytes = size_product(heads, head_bytes),
           before = SIDES * heads * sizeof(outlier_buffer) + sizeof(page_header);
    outlier_buffer *outlier_buffers =
        bytes < TOO_LARGE ? malloc(before + CACHE_LINE + bytes) : NULL;
    if (!outlier_buffers)
        return NULL;
    size_t idle = idle_bytes;
    while (!atomic_compare_exchange_weak(&idle_bytes, &idle, idle - min_size(idle, bytes)))
        continue;
    char *page = align_to_line((char *)outlier_buffers + before);
    page_header *header = header_of(page);
    atomic_init(&header->holders, 1);
    atomic_init(&header->outlier_buffer_bytes, 0);
    header->outlier_buffer_count = SIDES * heads;
    header->bytes = bytes;
    header->outlier_buffers = memset(outlier_buffers, 0, SIDES * heads * sizeof(outlier_buffer));
    return page;
}

char *page_outlier_buffer(char *page, size_t head, kv_side side, size_t bytes) {
    outlier_buffer *old = &header_of(page)->outlier_buffers[SIDES * head + side];
    if (bytes <= old->bytes)
        return old->data;
    bytes = max_size(bytes, old->bytes + old->bytes / 4);
    char *data = malloc(bytes);
    if (!data)
        return NULL;
    if (old->data)
        memcpy(data, old->data, old->bytes);
    free(old->data);
    header_of(page)->outlier_buffer_bytes += bytes - old->bytes;
    *old = (outlier_buffer){data, bytes};
    return data;
}

size_t page_outlier_buffer_bytes(char *page) { return header_of(page)->outlier_buffer_bytes; }

void page_hold(char *page) { header_of(page)->holders++; }

void page_release(char *page) {
    page_header *header = header_of(page);
    if (atomic_fetch_sub(&header->holders, 1) > 1)
        return;
    if (idle_bytes < MOST_IDLE_PAGE_BYTES)
        idle_bytes += header->bytes;
    else
        os_discard(page, header->bytes);
    for (size_t i = 0; header->outlier_buffer_bytes && i < header->outlier_buffer_count; i++)
        free(header->outlier_buffers[i].data);
    free(header->outlier_buffers);
}

bool page_is_shared(char *page) { return header_of(page)->holders > 1; }
