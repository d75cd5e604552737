/* The memory of pages. Each counts its holders, and the last one frees it. */
#ifndef PS_CACHE_PAGE_H
#define PS_CACHE_PAGE_H

#include "runtime/base.h"

/* Aligned to a cache line, with one holder. NULL if memory ran out. */
char *page_new(size_t bytes);
void page_hold(char *page);
void page_release(char *page);
bool page_is_shared(char *page);

#endif
