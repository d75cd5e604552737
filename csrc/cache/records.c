/* Takes tokens out of their pages and puts them back, in a format that outlives the pages' own.
 *
 * Tokens come in order, and within each, heads. A head's record is its key and then its value. Each
 * of those is a float32 scale for each run of 128 dimensions, and then the numbers; a float32 cache
 * has no scales. All are little-endian, as every supported CPU is. */
#include "cache/cache.h"
#include "runtime/parallel.h"

typedef enum { KEY, VALUE } side;

static size_t dim_of(const page_format *f, side s) { return s == KEY ? f->key_dim : f->value_dim; }

static size_t scales_of(const page_format *f, side s) {
    return f->number_bytes == sizeof(float) ? 0 : runs_in(dim_of(f, s));
}

static size_t side_bytes(const page_format *f, side s) {
    return scales_of(f, s) * sizeof(float) + dim_of(f, s) * f->number_bytes;
}

size_t record_bytes(const page_format *f) { return side_bytes(f, KEY) + side_bytes(f, VALUE); }

static char *scale_at(const page_format *f, side s, char *head, size_t slot, size_t run) {
    return head + (s == KEY ? f->key_scales : f->value_scales) +
           (run * PAGE_TOKENS + slot) * sizeof(float);
}

TEMPLATE char *number_at(size_t bytes, const page_format *f, side s, char *head, size_t slot,
                         size_t dim) {
    size_t index = bytes == sizeof(float) ? slot * dim_of(f, s) + dim
                   : s == KEY             ? key_start(f, slot) + key_step(dim)
                                          : value_start(slot) + value_step(dim);
    return head + (s == KEY ? 0 : f->values) + index * bytes;
}

TEMPLATE char *move(bool saving, char *record, char *in_page, size_t bytes) {
    memcpy(saving ? record : in_page, saving ? in_page : record, bytes);
    return record + bytes;
}

TEMPLATE char *move_record(bool saving, size_t bytes, page_format f, char *head, size_t slot,
                           char *record) {
    for (side s = KEY; s <= VALUE; s++) {
        for (size_t run = 0; run < scales_of(&f, s); run++)
            record = move(saving, record, scale_at(&f, s, head, slot, run), sizeof(float));
        for (size_t dim = 0; dim < dim_of(&f, s); dim++)
            record = move(saving, record, number_at(bytes, &f, s, head, slot, dim), bytes);
    }
    return record;
}

TEMPLATE void move_records(bool saving, const ps_cache *c, char *record) {
    size_t bytes = c->format.number_bytes;
    for (size_t token = first_token(c); token < c->length; token++) {
        for (size_t kv_head = 0, slot = token % PAGE_TOKENS; kv_head < c->kv_heads; kv_head++) {
            char *head = head_of(c, token, kv_head);
            record = bytes == 1   ? move_record(saving, 1, c->format, head, slot, record)
                     : bytes == 2 ? move_record(saving, 2, c->format, head, slot, record)
                                  : move_record(saving, 4, c->format, head, slot, record);
        }
    }
}

int ps_cache_save(const ps_cache *c, char *records) {
    move_records(true, c, records);
    return PS_OK;
}

int ps_cache_load(ps_cache *c, const ps_cache_counts *n, const char *records, size_t bytes) {
    const int64_t most = (int64_t)TOO_LARGE / 8;
    if (n->kv_heads < 0 || n->key_dim < 0 || n->value_dim < 0 || n->first < 0 ||
        n->first > n->length || (n->kv_heads | n->key_dim | n->value_dim | n->length) > most ||
        n->first % PAGE_TOKENS || (size_t)n->first > window_first(c, (size_t)n->length))
        return PS_BAD_COUNT;
    if (!n->kv_heads)
        return n->length || bytes ? PS_BAD_COUNT : PS_OK;
    cache_shape(c, (size_t)n->kv_heads, (size_t)n->key_dim, (size_t)n->value_dim);
    c->length = (size_t)n->first;
    c->first_page = c->length / PAGE_TOKENS;
    c->arriving = (size_t)(n->length - n->first);
    if (bytes != size_product(size_product(c->arriving, c->kv_heads), record_bytes(&c->format)))
        return PS_BAD_COUNT;
    if (cache_reserve(c) != PS_OK)
        return PS_NO_MEMORY;
    c->length += c->arriving;
    c->arriving = 0;
    c->newly_shaped = false;
    move_records(false, c, (char *)records);
    return PS_OK;
}

typedef struct {
    const kernel_table *table;
    const ps_cache *cache;
    ps_array to[2];
} read_job;

static void decode(const read_job *job, side s, char *head, size_t slot, float *row) {
    const page_format *f = &job->cache->format;
    for (size_t dim = 0; dim < dim_of(f, s); dim++) {
        const char *number = number_at(f->number_bytes, f, s, head, slot, dim);
        if (f->number_bytes == sizeof(float))
            row[dim] = *(const float *)number;
        else
            row[dim] = *(const float *)scale_at(f, s, head, slot, dim / SCALE_RUN) *
                       (f->number_bytes == 1 ? *(const int8_t *)number : *(const int16_t *)number);
    }
    if (f->number_bytes == 1)
        job->table->integer->unrotate(row, dim_of(f, s));
}

static void read_tokens(const void *context, size_t first, size_t end, arena scratch) {
    const read_job *job = context;
    const ps_cache *c = job->cache;
    for (size_t kv_head = 0; kv_head < c->kv_heads; kv_head++) {
        for (size_t i = first; i < end; i++) {
            for (side s = KEY; s <= VALUE; s++) {
                const ps_array *a = &job->to[s];
                matrix to = {(char *)a->data + (ptrdiff_t)kv_head * axis_stride(a, -3) +
                                 (ptrdiff_t)i * axis_stride(a, -2),
                             a->dtype, 0, axis_stride(a, -1), NULL};
                decode(job, s, head_of(c, first_token(c) + i, kv_head), i % PAGE_TOKENS,
                       (float *)scratch.base);
                job->table->f32->write(&to, 1, dim_of(&c->format, s), scratch.base, 0);
            }
        }
    }
}

int ps_cache_read(const ps_cache *c, ps_array k, ps_array v) {
    size_t tokens = c->length - first_token(c), dims = c->format.key_dim + c->format.value_dim;
    return parallel_for(read_tokens, &(read_job){current_kernels(), c, {k, v}}, tokens,
                        (double)(tokens * c->kv_heads * dims),
                        size_product(padded_pitch(dims), sizeof(float)), FP_IEEE);
}
