/* Converts new keys and values, and writes them to their pages. */
#include "cache/cache.h"
#include "runtime/parallel.h"

/* An item is one head of the tokens that fall in one group of one cache. */
typedef struct {
    const kernel_table *table;
    ps_cache *const *caches;
    const ps_array *k, *v;
    size_t key_pitch, value_pitch;
} append_job;

static size_t groups_of(const ps_cache *c) {
    return c->arriving ? ceil_div(c->length + c->arriving, GROUP) - c->length / GROUP : 0;
}

static void read_tokens(const append_job *job, const ps_array *a, size_t sequence, size_t kv_head,
                        size_t first, size_t count, float *to, size_t pitch) {
    size_t dim = axis_size(a, -1);
    matrix all = {(char *)a->data + (ptrdiff_t)sequence * axis_stride(a, -4) +
                      (ptrdiff_t)kv_head * axis_stride(a, -3),
                  a->dtype, axis_stride(a, -2), axis_stride(a, -1), NULL};
    matrix tokens = submatrix(&all, first, 0);
    for (size_t i = 0; dim % GROUP && i < count; i++)
        memset(to + i * pitch + dim / GROUP * GROUP, 0, GROUP * sizeof(float));
    job->table->f32->read(&tokens, count, dim, to, pitch);
}

static void write_group(const append_job *job, size_t sequence, size_t item, float *keys) {
    const ps_cache *c = job->caches[sequence];
    const page_format *f = &c->format;
    size_t kv_head = item / groups_of(c), group = c->length / GROUP + item % groups_of(c);
    size_t first = max_size(group * GROUP, c->length);
    size_t count = min_size((group + 1) * GROUP, c->length + c->arriving) - first;
    size_t source = c->first_arrival + first - c->length;
    float *values = keys + GROUP * job->key_pitch;
    read_tokens(job, job->k, sequence, kv_head, source, count, keys, job->key_pitch);
    read_tokens(job, job->v, sequence, kv_head, source, count, values, job->value_pitch);
    char *head = head_of(c, first, kv_head);
    for (size_t slot = first % PAGE_TOKENS; count--;
         slot++, keys += job->key_pitch, values += job->value_pitch) {
        if (holds_floats(c)) {
            /* An infinite key might only hide its token, or be capped, and so go unnoticed. */
            for (size_t i = 0; i < f->key_dim; i++)
                ((float *)head)[slot * f->key_dim + i] = fabsf(keys[i]) < INFINITY ? keys[i] : NAN;
            memcpy((float *)(head + f->values) + slot * f->value_dim, values,
                   f->value_dim * sizeof(float));
        } else {
            job->table->integer->store_token(f, keys, values, head, slot);
        }
    }
}

static void write_groups(const void *context, size_t first, size_t end, arena scratch) {
    const append_job *job = context;
    for (size_t sequence = 0, start = 0; start < end; sequence++) {
        size_t items = job->caches[sequence]->kv_heads * groups_of(job->caches[sequence]);
        for (size_t item = max_size(first, start); item < min_size(end, start + items); item++)
            write_group(job, sequence, item - start, (float *)scratch.base);
        start += items;
    }
}

ps_status write_arrivals(ps_cache *const *caches, size_t count, const ps_array *k,
                         const ps_array *v) {
    append_job job = {current_kernels(),
                      caches,
                      k,
                      v,
                      padded_pitch(axis_size(k, -1)),
                      padded_pitch(axis_size(v, -1))};
    size_t items = 0, tokens = 0, pitch = job.key_pitch + job.value_pitch;
    for (size_t i = 0; i < count; i++) {
        items += caches[i]->kv_heads * groups_of(caches[i]);
        tokens += caches[i]->kv_heads * caches[i]->arriving;
    }
    return parallel_for(write_groups, &job, items, 0.7 * (double)tokens * (double)pitch,
                        size_product(pitch, GROUP * sizeof(float)), FP_FLUSH);
}
