/* The memory of pages. Each counts its holders, and the last one frees it. The keys and the
 * values of each head may have a buffer for their outliers, which lives as long as the
 * page. */
#pragma once

#include "kernels/integer/page_format.h"

/* Aligned to a cache line, with one holder. NULL if memory ran out. */
char *page_new(size_t heads, size_t head_bytes);
/* Grows an outlier buffer to at least this size, keeping what it holds. NULL if memory ran out.
 * Only a page's single holder may call it, but for different outlier buffers at once. */
char *page_outlier_buffer(char *page, size_t head, kv_side side, size_t bytes);
size_t page_outlier_buffer_bytes(char *page);
void page_hold(char *page);
void page_release(char *page);
bool page_is_shared(char *page);
