/* Appends and attends as one act: the new tokens count only once everything has succeeded. */
#include "cache/cache.h"

typedef struct {
    kv_source source;
    ps_cache *const *caches;
} cache_source;

static ps_status measure(const attention_job *job, const sequence_plan *before,
                         sequence_plan *plan) {
    (void)before;
    const ps_cache *c = ((const cache_source *)job->source)->caches[plan->sequence];
    plan->keys = c->length + c->arriving;
    plan->left = c->window;
    plan->precision = c->precision;
    plan->kept_keys = min_size(c->keep_first, plan->keys);
    plan->key_dtype = plan->value_dtype = plan->keys ? traits_of(c->precision)->element : PS_F32;
    plan->pages = plan->key_dtype == PS_ABSENT && c->window < 0 ? c->pages : NULL;
    size_t mask_keys = axis_size(&job->options->mask, -1);
    if (mask_keys != 1 && mask_keys < plan->keys)
        return PS_BAD_COUNT;
    size_t oldest_query = plan->keys - min_size(plan->queries, plan->keys);
    return window_first(c, oldest_query) < first_token(c) ? PS_FREED : PS_OK;
}

/* Float paths read the pages as a pool with a block table. The path for integers uses cached_page.
 */
static kv_rows rows_at(const ps_cache *c, size_t kv_head, size_t offset, size_t dim) {
    ptrdiff_t size = (ptrdiff_t)c->formats->number_bytes;
    ps_dtype address = sizeof *c->pages == 8 ? PS_I64 : PS_I32;
    return (kv_rows){.rows = {c->pages[0] + kv_head * c->formats->head_bytes + offset,
                              c->formats->element, (ptrdiff_t)dim * size, size, NULL},
                     .pages = {(char *)c->pages, address, sizeof *c->pages, c->page_count},
                     .page_size = PAGE_TOKENS,
                     .gap = c->gap,
                     .page_origin = (intptr_t)c->pages[0],
                     .page_stride = 1,
                     .head_stride = (ptrdiff_t)c->formats->head_bytes,
                     .formats = c->formats};
}

static void find(const attention_job *job, const sequence_plan *plan, size_t kv_head, kv_rows *k,
                 kv_rows *v) {
    const ps_cache *c = ((const cache_source *)job->source)->caches[plan->sequence];
    if (!c->page_count)
        return; /* It has no keys to find. */
    *k = rows_at(c, kv_head, c->formats->keys, c->formats->key_dim);
    *v = rows_at(c, kv_head, c->formats->values, c->formats->value_dim);
}

static ps_status append(ps_cache *const *caches, size_t count, const ps_array *k, const ps_array *v,
                        const ps_array *q_lengths) {
    row_view lengths = only_row(q_lengths);
    size_t tokens = axis_size(k, -2);
    for (size_t i = 0, first = 0; i < count; i++) {
        ps_cache *c = caches[i];
        uint64_t arriving = lengths.dtype ? (uint64_t)integer_at(&lengths, i) : tokens;
        if (arriving > tokens - first)
            return PS_BAD_COUNT;
        c->arriving = (size_t)arriving;
        c->first_arrival = first;
        first += lengths.dtype ? c->arriving : 0;
        ps_status status = cache_shape(c, axis_size(k, -3), axis_size(k, -1), axis_size(v, -1));
        if (status != PS_OK || (status = cache_reserve(c)) != PS_OK)
            return status;
    }
    return write_arrivals(caches, count, k, v);
}

static ps_status attend(ps_cache *const *caches, size_t count, ps_array q,
                        const ps_attention_options *options, ps_array out, ps_array lse) {
    kv_source source = {.key_dim = axis_size(&q, -1),
                        .value_dim = axis_size(&out, -1),
                        .measure = measure,
                        .find = find};
    for (size_t i = 0; i < count; i++) {
        ps_cache *c = caches[i];
        source.kv_heads = source.kv_heads ? source.kv_heads : c->kv_heads;
        if (c->kv_heads && cache_shape(c, source.kv_heads, source.key_dim, source.value_dim))
            return PS_BAD_SHAPE;
    }
    if (!source.kv_heads || axis_size(&out, -3) % source.kv_heads)
        return count ? PS_BAD_SHAPE : PS_OK;
    return attend_source(q, &(cache_source){source, caches}.source, options, out, lse, false);
}

int ps_cache_attend(ps_cache *const *caches, size_t count, ps_array q, ps_array k, ps_array v,
                    const ps_attention_options *options, ps_array out, ps_array lse,
                    ps_cache_change *changes) {
    guard_all(caches, count);
    ps_status status = k.dtype ? append(caches, count, &k, &v, &options->q_lengths) : PS_OK;
    if (status == PS_OK && q.dtype)
        status = attend(caches, count, q, options, out, lse);
    for (size_t i = 0; k.dtype && i < count; i++) {
        if (status == PS_OK)
            cache_commit(caches[i], &changes[i]);
        else
            cache_abandon(caches[i]);
    }
    unguard_all(caches, count);
    return status;
}
