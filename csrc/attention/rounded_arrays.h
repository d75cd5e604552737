/* Rounds one head of the caller's K and V into pages of integers, in a worker's scratch. A page is
 * filled when it is first read, so keys that are hidden from every row cost next to nothing. */
#pragma once

#include "attention/panel.h"

typedef struct {
    page_format format;
    const sequence_plan *plan; /* These two say whose pages it holds. */
    size_t kv_head;
    key_span reach;
    size_t framed; /* how many pages have their frames */
    bool *filled;
    char *pages, *annexes;
    float *rows;
} rounded_arrays;

rounded_arrays *lay_out_rounded_arrays(const attention_job *job, const sequence_plan *largest,
                                       arena *a);
page_head rounded_page(rounded_arrays *r, const panel *p, size_t page);
