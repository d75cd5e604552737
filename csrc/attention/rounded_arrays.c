#include "attention/rounded_arrays.h"

#include "attention/float_tiles.h"
#include "attention/mask.h"

/* A page's samples may come from this far beyond it, in case it has few keys that count. */
enum { MARGIN = 32, LEAST_SAMPLES = 16 };

/* Of a page's sides before this one, if all their tokens were outliers. */
static size_t outlier_buffer_bytes(const page_format *f, kv_side side) {
    return PAGE_TOKENS *
           ((side > KEYS) * outlier_bytes(f, KEYS) + (side > VALUES) * outlier_bytes(f, VALUES));
}

page_format rounded_format(const attention_job *job, const sequence_plan *plan) {
    return integer_format(traits_of(plan->precision)->integer_bytes, job->source->key_dim,
                          job->source->value_dim, PAGE_TOKENS, PAGE_OF_ARRAYS);
}

/* Its outlier buffers follow it, and take memory only if they are used. */
static size_t page_bytes(const attention_job *job, const sequence_plan *plan) {
    page_format format = rounded_format(job, plan);
    return format.head_bytes + outlier_buffer_bytes(&format, SIDES);
}

static const kv_rows *rows_of(const panel *p, kv_side side) { return side == KEYS ? &p->k : &p->v; }

static size_t pitch_of(const panel *p, kv_side side) {
    return side == KEYS ? p->job->key_pitch : p->job->value_pitch;
}

static float *buffer_of(const panel *p, kv_side side) {
    return side == KEYS ? p->buffers.packed_keys : p->buffers.packed_values;
}

static void read_samples(const panel *p, kv_side side, size_t dim, const size_t *keys,
                         size_t count) {
    ptrdiff_t offsets[CALIBRATION_SAMPLES];
    for (size_t i = 0; i < CALIBRATION_SAMPLES; i++) {
        size_t key = keys[i * count / CALIBRATION_SAMPLES];
        find_offsets(rows_of(p, side), key, key + 1, 0, &offsets[i]);
    }
    matrix samples = rows_of(p, side)->rows;
    samples.row_offsets = offsets;
    p->job->table->f32->read(&samples, CALIBRATION_SAMPLES, dim, buffer_of(p, side),
                             pitch_of(p, side));
}

/* Unlike a cache, this can look at the page's own tokens. Padding would only mislead it. */
static void fit_calibrations(const panel *p, size_t number, page_head page, page_head earlier) {
    range window_keys = p->plan->window_keys;
    size_t origin = number * PAGE_TOKENS, keys[PAGE_TOKENS + 2 * MARGIN], count = 0;
    size_t end = min_size(origin + PAGE_TOKENS + MARGIN, window_keys.end);
    bool has_mask = p->job->options->mask.dtype;
    for (size_t key = max_size(origin, window_keys.first + MARGIN) - MARGIN; key < end; key++) {
        keys[count] = key;
        count += !has_mask || !is_likely_padding(p, key);
    }
    for (kv_side side = KEYS; side < SIDES; side++) {
        if (count >= LEAST_SAMPLES)
            read_samples(p, side, dim_of(page.format, side), keys, count);
        p->job->table->integer->of[side].fit_calibration(
            page, earlier, (uint32_t)number + 1, count >= LEAST_SAMPLES ? buffer_of(p, side) : NULL,
            pitch_of(p, side), false);
        set_outlier_buffer(page, side,
                           page.data + page.format->head_bytes +
                               outlier_buffer_bytes(page.format, side));
    }
}

/* A page keeps the factors of the one before while they fit, which spares rounding the queries. */
static void fit_chain(const panel *p, range pages, char *memory) {
    page_format format = rounded_format(p->job, p->plan);
    page_head earlier = {0}, page = {&format, memory};
    for (size_t number = pages.first; number < pages.end; number++) {
        fit_calibrations(p, number, page, earlier);
        earlier = page;
        page.data += p->plan->page_bytes;
    }
}

/* Takes tokens [first, end) of the page at `origin`. */
static void round_tokens(const panel *p, kv_side side, page_head page, size_t origin, size_t first,
                         size_t end) {
    const side_kernels *kernels = &p->job->table->integer->of[side];
    size_t pitch = pitch_of(p, side);
    float *rows = buffer_of(p, side);
    for (size_t count; first < end; first += count) {
        size_t slot = first - origin;
        count = min_size(end - first, WORDS_PER_LINE);
        read_tokens(p, rows_of(p, side), first, count, dim_of(page.format, side), rows, pitch);
        for (uint32_t bits = kernels->find_outliers(page, slot, count, rows, pitch,
                                                    rows + WORDS_PER_LINE * pitch);
             bits; bits &= bits - 1)
            add_outlier(page, side, slot + lowest_bit(bits), rows + lowest_bit(bits) * pitch);
        kernels->store(page, slot, count, rows, pitch);
    }
}

static void round_page(const panel *p, size_t number, char *memory) {
    page_format format = rounded_format(p->job, p->plan);
    page_head page = {&format, memory};
    size_t origin = number * PAGE_TOKENS, first = max_size(origin, p->plan->window_keys.first),
           end = min_size(origin + PAGE_TOKENS, p->plan->window_keys.end);
    if (first > origin)
        fadings_of(page)[first - origin - 1] = 0;
    for (kv_side side = KEYS; side < SIDES; side++)
        round_tokens(p, side, page, origin, first, end);
}

const page_packer rounding_packer = {.page_bytes = page_bytes,
                                     .survey = fit_chain,
                                     .chain_pages = SEGMENT_PAGES,
                                     .pack = round_page};
