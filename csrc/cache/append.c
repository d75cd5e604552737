/* Converts new keys and values, and hands them to the codec. */
#include <stdatomic.h>

#include "cache/cache.h"
#include "runtime/parallel.h"

/* An item is the keys, or the values, of one head of one cache. Where pages don't depend on each
 * other, it is one of several parts of those. */
typedef struct {
    const kernel_table *table;
    ps_cache *const *caches;
    const ps_array *k, *v;
    size_t pitch, parts;
    atomic_bool *out_of_memory;
} append_job;

static void write_item(const append_job *job, size_t item, float *scratch) {
    size_t part = item % job->parts;
    item /= job->parts;
    kv_side side = (kv_side)(item % SIDES);
    const ps_array *a = side == KEYS ? job->k : job->v;
    size_t kv_head = item / SIDES % axis_size(a, -3), sequence = item / SIDES / axis_size(a, -3);
    const ps_cache *c = job->caches[sequence];
    matrix given = {(char *)a->data + (ptrdiff_t)sequence * axis_stride(a, -4) +
                        (ptrdiff_t)kv_head * axis_stride(a, -3),
                    a->dtype, axis_stride(a, -2), axis_stride(a, -1), NULL};
    arrival next = {.table = job->table,
                    .kv_head = kv_head,
                    .side = side,
                    .rows = scratch,
                    .spare = scratch + WORDS_PER_LINE * job->pitch,
                    .pitch = job->pitch};
    size_t parts = c->codec->needs_order ? 1 : job->parts;
    size_t end = c->length + c->arriving * min_size(part + 1, parts) / parts;
    for (next.first = c->length + c->arriving * part / parts; next.first < end;
         next.first += next.count) {
        size_t page = next.first / PAGE_TOKENS;
        next.count = min_size(WORDS_PER_LINE - next.first % WORDS_PER_LINE, end - next.first);
        next.page = c->pages[entry_of(c->gap, page)];
        next.head = head_of(c, page, kv_head);
        next.page_before =
            page * PAGE_TOKENS > first_token(c) ? head_of(c, page - 1, kv_head) : (page_head){0};
        matrix tokens = submatrix(&given, c->first_arrival + next.first - c->length, 0);
        job->table->f32->read(&tokens, next.count, axis_size(a, -1), next.rows, job->pitch);
        if (!c->codec->store(&next)) {
            *job->out_of_memory = true;
            return;
        }
    }
}

static void write_items(const void *job, size_t first, size_t end, arena scratch) {
    for (size_t item = first; item < end; item++)
        write_item(job, item, (float *)scratch.base);
}

ps_status write_arrivals(ps_cache *const *caches, size_t count, const ps_array *k,
                         const ps_array *v) {
    size_t heads = axis_size(k, -3), key_dim = axis_size(k, -1), value_dim = axis_size(v, -1);
    atomic_bool out_of_memory = false;
    append_job job = {
        current_kernels(), caches, k, v, padded_pitch(max_size(key_dim, value_dim) + MAX_LANES), 1,
        &out_of_memory};
    size_t tokens = 0;
    for (size_t i = 0; i < count; i++) {
        const ps_cache *c = caches[i];
        size_t new_pages =
            ceil_div(c->length + c->arriving, PAGE_TOKENS) - ceil_div(c->length, PAGE_TOKENS);
        tokens += c->arriving + (c->codec->needs_order ? new_pages * CALIBRATION_COST : 0);
        if (!c->codec->needs_order)
            job.parts =
                max_size(job.parts, min_size(new_pages, ceil_div(threads_allowed(), count)));
    }
    double nanoseconds = 0.8 * (double)tokens * (double)heads * (double)(key_dim + value_dim + 32);
    ps_status status = parallel_for(
        write_items, &job, SIDES * heads * count * job.parts, nanoseconds,
        size_product(job.pitch, (WORDS_PER_LINE + CALIBRATION_SAMPLES) * sizeof(float)), FP_FLUSH);
    return out_of_memory ? PS_NO_MEMORY : status;
}
