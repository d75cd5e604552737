/* Gives a cache's tokens back as floats: those that it keeps first, and those after any gap. */
#include "cache/cache.h"
#include "runtime/parallel.h"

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
            size_t token = i < c->keep_first ? i : c->length - (axis_size(&job->k, -2) - i);
            c->codec->read(job->table, head_of(c, token / PAGE_TOKENS, kv_head),
                           token % PAGE_TOKENS, key, value);
            write_row(job, &job->k, kv_head, i, key);
            write_row(job, &job->v, kv_head, i, value);
        }
    }
}

int ps_cache_read(const ps_cache *c, ps_array k, ps_array v) {
    size_t tokens = axis_size(&k, -2), dims = c->formats->key_dim + c->formats->value_dim;
    read_job job = {current_kernels(), c, k, v, padded_pitch(dims + MAX_LANES)};
    return parallel_for(read_tokens, &job, tokens, (double)(tokens * c->kv_heads * dims),
                        size_product(job.pitch, 2 * sizeof(float)), FP_IEEE);
}
