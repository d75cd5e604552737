/* Takes a cache's tokens out of their pages and puts them back.
 *
 * Format 2 has the pages in order, and within each the heads. Format 1 had the tokens in order, and
 * within each the heads. The codecs say the rest. All is little-endian, as every supported CPU is.
 */
#include "cache/cache.h"
#include "runtime/parallel.h"

static size_t tokens_in(size_t page, size_t length) {
    return min_size(length - page * PAGE_TOKENS, PAGE_TOKENS);
}

static void transfer_page(stored_cursor *cursor, const ps_cache *c, size_t page, size_t tokens) {
    for (size_t kv_head = 0; kv_head < c->kv_heads && !cursor->damaged; kv_head++)
        c->codec->transfer_head(cursor, head_of(c, page, kv_head), tokens, page == 0);
}

size_t ps_cache_save(const ps_cache *c, char *records) {
    stored_cursor cursor = {.bytes = records};
    for (size_t page = c->first_page; page < c->first_page + c->page_count; page++)
        transfer_page(&cursor, c, page, tokens_in(page, c->length));
    return cursor.used;
}

static void load_old_page(stored_cursor *cursor, const ps_cache *c, size_t page, size_t tokens) {
    for (size_t slot = 0; slot < tokens; slot++)
        for (size_t kv_head = 0; kv_head < c->kv_heads && !cursor->damaged; kv_head++)
            c->codec->load_old_token(cursor, head_of(c, page, kv_head), slot);
}

int ps_cache_load(ps_cache *c, int format, const ps_cache_counts *n, const char *records,
                  size_t bytes) {
    const int64_t most = (int64_t)TOO_LARGE / 8;
    if (n->kv_heads < 0 || n->key_dim < 0 || n->value_dim < 0 || n->first < 0 ||
        n->first > n->length || (n->kv_heads | n->key_dim | n->value_dim | n->length) > most ||
        n->first % PAGE_TOKENS || (size_t)n->first > window_first(c, (size_t)n->length))
        return PS_BAD_COUNT;
    if (!n->kv_heads)
        return n->length || bytes ? PS_BAD_COUNT : PS_OK;
    cache_shape(c, (size_t)n->kv_heads, (size_t)n->key_dim, (size_t)n->value_dim);
    c->newly_shaped = false;
    c->length = (size_t)n->first;
    c->first_page = c->length / PAGE_TOKENS;

    /* A page at a time, so that a false length costs no more memory than the bytes can fill. */
    stored_cursor cursor = {.loading = true, .bytes = (char *)records, .size = bytes};
    for (size_t page = c->first_page; c->length < (size_t)n->length && !cursor.damaged; page++) {
        c->arriving = tokens_in(page, (size_t)n->length);
        if (cache_reserve(c) != PS_OK)
            return PS_NO_MEMORY;
        (format == 1 ? load_old_page : transfer_page)(&cursor, c, page, c->arriving);
        c->length += c->arriving;
        c->arriving = 0;
    }
    return cursor.damaged || cursor.used != bytes ? PS_BAD_COUNT : PS_OK;
}

typedef struct {
    const kernel_table *table;
    const ps_cache *cache;
    ps_array k, v;
    size_t pitch;
} read_job;

static void write_row(const read_job *job, const ps_array *a, size_t kv_head, size_t token,
                      const float *row) {
    matrix to = {(char *)a->data + (ptrdiff_t)kv_head * axis_stride(a, -3) +
                     (ptrdiff_t)token * axis_stride(a, -2),
                 a->dtype, 0, axis_stride(a, -1), NULL};
    job->table->f32->write(&to, 1, axis_size(a, -1), row, 0);
}

static void read_tokens(const void *context, size_t first, size_t end, arena scratch) {
    const read_job *job = context;
    const ps_cache *c = job->cache;
    float *key = (float *)scratch.base, *value = key + job->pitch;
    for (size_t kv_head = 0; kv_head < c->kv_heads; kv_head++) {
        for (size_t i = first; i < end; i++) {
            c->codec->read(job->table, head_of(c, c->first_page + i / PAGE_TOKENS, kv_head),
                           i % PAGE_TOKENS, key, value);
            write_row(job, &job->k, kv_head, i, key);
            write_row(job, &job->v, kv_head, i, value);
        }
    }
}

int ps_cache_read(const ps_cache *c, ps_array k, ps_array v) {
    size_t tokens = c->length - first_token(c), dims = c->formats->key_dim + c->formats->value_dim;
    read_job job = {current_kernels(), c, k, v, padded_pitch(dims + MAX_LANES)};
    return parallel_for(read_tokens, &job, tokens, (double)(tokens * c->kv_heads * dims),
                        size_product(job.pitch, 2 * sizeof(float)), FP_IEEE);
}
