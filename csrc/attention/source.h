/* Where the keys and values are: in arrays, whole or in pages, or in KV caches. */
#pragma once

#include "attention/job.h"

/* The pages that a table leaves out. */
typedef struct {
    size_t first, count;
} page_gap;

static inline size_t entry_of(page_gap gap, size_t page) {
    return page < gap.first ? page : page - gap.count;
}

/* The rows of K or V, for one KV head of one sequence. A page starts at
 * rows.data + (its entry in `pages` - page_origin) * page_stride. */
typedef struct {
    matrix rows;
    row_view pages; /* absent if all rows are in one piece */
    size_t page_size;
    page_gap gap;
    int64_t page_origin;
    ptrdiff_t page_stride, head_stride;
    const page_format *formats; /* only in a KV cache: of its first page, and of the others */
} kv_rows;

struct kv_source {
    size_t kv_heads, key_dim, value_dim;
    size_t most_keys;  /* that a sequence can have */
    size_t head_bytes; /* of one token's K and V */
    bool interleaved;  /* the heads of a token, or of a small page, lie side by side */
    /* Sets the plan's keys, and may set what else a source knows of it. `before` is the plan of the
     * sequence before, or zeros. */
    ps_status (*measure)(const attention_job *job, const sequence_plan *before,
                         sequence_plan *plan);
    void (*find)(const attention_job *job, const sequence_plan *plan, size_t kv_head, kv_rows *k,
                 kv_rows *v);
};

typedef struct {
    kv_source source;
    ps_array k, v;
    bool end_to_end;
} array_source;

array_source source_of_arrays(ps_array k, ps_array v, const ps_attention_options *options);

static inline ptrdiff_t page_offset(const kv_rows *r, size_t page) {
    return (ptrdiff_t)(integer_at(&r->pages, entry_of(r->gap, page)) - r->page_origin) *
           r->page_stride;
}

/* The offsets of keys [first, end), plus `shift`. */
static inline void find_offsets(const kv_rows *r, size_t first, size_t end, ptrdiff_t shift,
                                ptrdiff_t *offsets) {
    bool paged = r->pages.dtype;
    size_t page_size = paged ? r->page_size : SIZE_MAX, page = paged ? first / page_size : 0;
    ptrdiff_t stride = r->rows.row_stride;
    for (size_t slot = paged ? first % page_size : first; first < end; page++, slot = 0) {
        ptrdiff_t offset = shift + (ptrdiff_t)slot * stride + (paged ? page_offset(r, page) : 0);
        size_t count = min_size(end - first, page_size - slot);
        for (size_t i = 0; i < count; i++, offset += stride)
            *offsets++ = offset;
        first += count;
    }
}

static inline page_head cached_page(const kv_rows *r, size_t kv_head, size_t page) {
    const page_format *format = &r->formats[page > 0];
    char *const *table = (char *const *)r->pages.data;
    return (page_head){format, table[entry_of(r->gap, page)] + kv_head * format->head_bytes};
}
