#include "attention/rounded_arrays.h"

#include "attention/float_tiles.h"
#include "attention/mask.h"
#include "attention/visibility.h"

/* A page's samples may come from this far beyond it, in case it has few keys that count. */
enum { MARGIN = 32, LEAST_SAMPLES = 16 };

rounded_arrays *lay_out_rounded_arrays(const attention_job *job, const sequence_plan *largest,
                                       arena *a) {
    rounded_arrays *r = arena_take(a, 1, sizeof *r), own = {0};
    size_t pages = largest->own_pages;
    own.format = integer_format(traits_of(largest->precision)->integer_bytes, job->source->key_dim,
                                job->source->value_dim, PAGE_TOKENS, PAGE_OF_ARRAYS);
    own.filled = arena_take(a, pages, sizeof(bool));
    own.pages = arena_take(a, pages, own.format.head_bytes);
    own.annexes = arena_take(a, pages, PAGE_TOKENS * misfit_bytes(&own.format));
    own.rows = arena_take(a, max_size(job->key_pitch, job->value_pitch),
                          (PAGE_TOKENS + 1) * sizeof(float));
    if (r)
        *r = own;
    return r;
}

static page_head page_in(const rounded_arrays *r, size_t index) {
    return (page_head){&r->format, r->pages + index * r->format.head_bytes};
}

static size_t origin_of(const rounded_arrays *r, size_t index) {
    return (r->reach.first / PAGE_TOKENS + index) * PAGE_TOKENS;
}

/* Lists the keys that the mask shows to the query at their own position, or to the last one. The
 * others are most likely padding, which would only mislead the frame. */
static size_t list_real_keys(const panel *p, size_t first, size_t end, size_t *keys) {
    const attention_job *job = p->job;
    const ps_array *mask = &job->options->mask;
    char *top = mask->dtype ? first_row_in(job, p->plan, p->kv_head, mask, 1) : NULL;
    int64_t last_query = (int64_t)p->plan->queries - 1, offset = first_position(job, p->plan);
    size_t count = 0;
    for (size_t key = first; key < end; key++) {
        bool shown = !mask->dtype;
        for (int probe = 0; probe < 2 && !shown; probe++) {
            int64_t query = probe ? last_query : clamp((int64_t)key - offset, 0, last_query);
            row_view row = {top + query * axis_stride(mask, -2), mask->dtype, axis_stride(mask, -1),
                            end};
            shown = mask_value(&row, key) > FAINT;
        }
        keys[count] = key;
        count += shown;
    }
    return count;
}

/* Unlike a cache, this can look at the page's own keys. */
static void fit_next_frame(rounded_arrays *r, const panel *p) {
    size_t index = r->framed++, origin = origin_of(r, index), keys[PAGE_TOKENS + 2 * MARGIN];
    size_t first = max_size(origin, r->reach.first + MARGIN) - MARGIN;
    size_t count =
        list_real_keys(p, first, min_size(origin + PAGE_TOKENS + MARGIN, r->reach.end), keys);
    bool has_samples = count >= LEAST_SAMPLES;
    if (has_samples) {
        ptrdiff_t offsets[FRAME_SAMPLES];
        for (size_t i = 0; i < FRAME_SAMPLES; i++) {
            size_t key = keys[i * count / FRAME_SAMPLES];
            find_offsets(&p->k, key, key + 1, 0, &offsets[i]);
        }
        matrix samples = p->k.rows;
        samples.row_offsets = offsets;
        p->job->table->f32->read(&samples, FRAME_SAMPLES, r->format.key_dim, r->rows,
                                 p->job->key_pitch);
    }
    p->job->table->integer->fit_frame(
        page_in(r, index), index ? page_in(r, index - 1) : (page_head){0}, (uint32_t)index + 1,
        has_samples ? r->rows : NULL, p->job->key_pitch, false);
    set_annex(page_in(r, index), r->annexes + index * PAGE_TOKENS * misfit_bytes(&r->format));
    r->filled[index] = false;
}

/* These two take keys [first, end) of the page at `origin`. */
static void round_keys(const rounded_arrays *r, const panel *p, page_head page, size_t origin,
                       size_t first, size_t end) {
    const integer_kernels *kernels = p->job->table->integer;
    size_t pitch = p->job->key_pitch;
    if (first > origin)
        fadings_of(page)[first - origin - 1] = 0;
    for (size_t count; first < end; first += count) {
        count = min_size(end - first, GROUP);
        read_tokens(p, &p->k, first, count, r->format.key_dim, r->rows, pitch);
        for (uint32_t bits = kernels->find_misfits(page, first - origin, count, r->rows, pitch);
             bits; bits &= bits - 1)
            add_misfit(page, first - origin + lowest_bit(bits), r->rows + lowest_bit(bits) * pitch);
        kernels->store_keys(page, first - origin, count, r->rows, pitch);
    }
}

static void round_values(const rounded_arrays *r, const panel *p, page_head page, size_t origin,
                         size_t first, size_t end) {
    const integer_kernels *kernels = p->job->table->integer;
    size_t pitch = p->job->value_pitch, rows[PAGE_TOKENS],
           real = list_real_keys(p, first, end, rows);
    for (size_t i = 0; i < real; i++)
        rows[i] -= first;
    read_tokens(p, &p->v, first, end - first, r->format.value_dim, r->rows, pitch);
    kernels->fit_value_units(page, r->rows, pitch, rows, real, r->rows + PAGE_TOKENS * pitch);
    for (size_t row = 0; row < end - first; row += GROUP)
        kernels->store_values(page, first - origin + row, min_size(end - first - row, GROUP),
                              r->rows + row * pitch, pitch);
}

static void fill_page(const rounded_arrays *r, const panel *p, size_t index) {
    size_t origin = origin_of(r, index), first = max_size(origin, r->reach.first),
           end = min_size(origin + PAGE_TOKENS, r->reach.end);
    round_keys(r, p, page_in(r, index), origin, first, end);
    round_values(r, p, page_in(r, index), origin, first, end);
    r->filled[index] = true;
}

page_head rounded_page(rounded_arrays *r, const panel *p, size_t page) {
    if (r->plan != p->plan || r->kv_head != p->kv_head) {
        r->plan = p->plan;
        r->kv_head = p->kv_head;
        r->reach = reach_of_sequence(p->job, p->plan);
        r->framed = 0;
    }
    /* A frame follows from the one before, so they are fitted in order whichever pages are read. */
    size_t index = page - r->reach.first / PAGE_TOKENS;
    while (r->framed <= index)
        fit_next_frame(r, p);
    if (!r->filled[index])
        fill_page(r, p, index);
    return page_in(r, index);
}
