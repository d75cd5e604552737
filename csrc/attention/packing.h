/* Keeps the pages that a path packs from float keys and values, be it for AMX or as integers.
 *
 * A page is packed when it is first read, so keys that no row sees cost nothing. If several tasks
 * need a head, its pages lie in the team's memory and whoever comes first packs one for all.
 * Otherwise they lie in the worker's own, which holds the whole head, or for a lone panel only the
 * chain at hand. */
#pragma once

#include "attention/path.h"

typedef struct {
    range held;
    atomic_int *surveyed, *packed; /* how far each page has come; all zero at first */
    char *pages;
} page_store;

typedef struct {
    char *memory;
    const sequence_plan *plan; /* These two say whose pages the store holds. */
    size_t kv_head;
    page_store store;
} worker_pages;

/* The pages with any of these keys, from the start of a chain. */
range pages_of(const sequence_plan *plan, range keys);
/* How many pages all of a head's rows read between them. */
size_t pages_of_head(const sequence_plan *plan);

page_store allocate_store(const sequence_plan *plan, size_t pages, arena *a);
void empty_store(page_store *store, size_t first_page, size_t pages);

/* Both may wait for another worker that is doing the same. */
void survey_page(const panel *p, size_t page);
char *packed_page(const panel *p, size_t page);
/* Whether a packed page is still there after later ones of the segment have been read. */
bool page_stays(const panel *p, size_t page);
