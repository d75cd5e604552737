#include "attention/rounded_arrays.h"

#include "attention/float_tiles.h"
#include "attention/mask.h"
#include "attention/visibility.h"

/* A page's samples may come from this far beyond it, in case it has few keys that count. */
enum { MARGIN = 32, LEAST_SAMPLES = 16 };

/* Of a page's sides before this one, if all their tokens were outliers. */
static size_t annex_bytes(const page_format *f, kv_side side) {
    return PAGE_TOKENS *
           ((side > KEYS) * outlier_bytes(f, KEYS) + (side > VALUES) * outlier_bytes(f, VALUES));
}

rounded_arrays *lay_out_rounded_arrays(const attention_job *job, const sequence_plan *largest,
                                       arena *a) {
    rounded_arrays *r = arena_take(a, 1, sizeof *r), own = {0};
    size_t pages = largest->own_pages;
    own.format = integer_format(traits_of(largest->precision)->integer_bytes, job->source->key_dim,
                                job->source->value_dim, PAGE_TOKENS, PAGE_OF_ARRAYS);
    own.filled = arena_take(a, pages, sizeof(bool));
    own.pages = arena_take(a, pages, own.format.head_bytes);
    own.annexes = arena_take(a, pages, annex_bytes(&own.format, SIDES));
    own.rows =
        arena_take(a, max_size(job->key_pitch, job->value_pitch), FRAME_SAMPLES * sizeof(float));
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

static const kv_rows *rows_of(const panel *p, kv_side side) { return side == KEYS ? &p->k : &p->v; }

static size_t pitch_of(const panel *p, kv_side side) {
    return side == KEYS ? p->job->key_pitch : p->job->value_pitch;
}

static void read_samples(const rounded_arrays *r, const panel *p, kv_side side, const size_t *keys,
                         size_t count) {
    ptrdiff_t offsets[FRAME_SAMPLES];
    for (size_t i = 0; i < FRAME_SAMPLES; i++) {
        size_t key = keys[i * count / FRAME_SAMPLES];
        find_offsets(rows_of(p, side), key, key + 1, 0, &offsets[i]);
    }
    matrix samples = rows_of(p, side)->rows;
    samples.row_offsets = offsets;
    p->job->table->f32->read(&samples, FRAME_SAMPLES, dim_of(&r->format, side), r->rows,
                             pitch_of(p, side));
}

/* Unlike a cache, this can look at the page's own tokens. */
static void fit_next_frames(rounded_arrays *r, const panel *p) {
    size_t index = r->framed++, origin = origin_of(r, index), keys[PAGE_TOKENS + 2 * MARGIN];
    size_t first = max_size(origin, r->reach.first + MARGIN) - MARGIN;
    size_t count =
        list_real_keys(p, first, min_size(origin + PAGE_TOKENS + MARGIN, r->reach.end), keys);
    char *annexes = r->annexes + index * annex_bytes(&r->format, SIDES);
    for (kv_side side = KEYS; side < SIDES; side++) {
        if (count >= LEAST_SAMPLES)
            read_samples(r, p, side, keys, count);
        p->job->table->integer->of[side].fit_frame(
            page_in(r, index), index ? page_in(r, index - 1) : (page_head){0}, (uint32_t)index + 1,
            count >= LEAST_SAMPLES ? r->rows : NULL, pitch_of(p, side), false);
        set_annex(page_in(r, index), side, annexes + annex_bytes(&r->format, side));
    }
    r->filled[index] = false;
}

/* Takes tokens [first, end) of the page at `origin`. */
static void round_tokens(const rounded_arrays *r, const panel *p, kv_side side, page_head page,
                         size_t origin, size_t first, size_t end) {
    const side_kernels *kernels = &p->job->table->integer->of[side];
    size_t pitch = pitch_of(p, side);
    for (size_t count; first < end; first += count) {
        size_t slot = first - origin;
        count = min_size(end - first, GROUP);
        read_tokens(p, rows_of(p, side), first, count, dim_of(&r->format, side), r->rows, pitch);
        for (uint32_t bits =
                 kernels->find_outliers(page, slot, count, r->rows, pitch, r->rows + GROUP * pitch);
             bits; bits &= bits - 1)
            add_outlier(page, side, slot + lowest_bit(bits), r->rows + lowest_bit(bits) * pitch);
        kernels->store(page, slot, count, r->rows, pitch);
    }
}

static void fill_page(const rounded_arrays *r, const panel *p, size_t index) {
    size_t origin = origin_of(r, index), first = max_size(origin, r->reach.first),
           end = min_size(origin + PAGE_TOKENS, r->reach.end);
    if (first > origin)
        fadings_of(page_in(r, index))[first - origin - 1] = 0;
    for (kv_side side = KEYS; side < SIDES; side++)
        round_tokens(r, p, side, page_in(r, index), origin, first, end);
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
        fit_next_frames(r, p);
    if (!r->filled[index])
        fill_page(r, p, index);
    return page_in(r, index);
}
