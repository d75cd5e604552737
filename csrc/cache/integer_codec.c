/* Pages of int16 or int8. page_format.h has their parts, and quantise.h draws their words. */
#include "cache/codec.h"
#include "cache/page.h"

static page_format page_layout(ps_precision precision, size_t key_dim, size_t value_dim,
                               size_t room, bool is_first_page) {
    return integer_format(traits_of(precision)->integer_bytes, key_dim, value_dim, room,
                          is_first_page ? FIRST_PAGE : LATER_PAGE);
}

/* If the outliers begin only in the last third of the samples, those would pass for odd ones. Then
 * the latest tokens alone tell of the change, and save a page of outliers. */
static size_t sample_spacing(page_head from, kv_side side, size_t end) {
    if (end < SAMPLE_SPACING * CALIBRATION_SAMPLES)
        return 1;
    size_t earlier = outliers_before(from, side, end - CALIBRATION_SAMPLES - SAMPLE_SPACING);
    size_t latest = outliers_before(from, side, end) - earlier;
    return latest > 2 * CALIBRATION_SAMPLES / 3 && earlier < SAMPLE_SPACING ? 1 : SAMPLE_SPACING;
}

/* A calibration is learnt from the tokens just before it, as the cache holds them. So it is the
 * same however those were appended, and after any rewind. */
static void learn_calibration(const arrival *a, page_head from, size_t end, page_head earlier) {
    const side_kernels *kernels = &a->table->integer->of[a->side];
    size_t spacing = from.data ? sample_spacing(from, a->side, end) : 0, rounded = 0;
    for (size_t i = 0; from.data && i < CALIBRATION_SAMPLES; i++) {
        size_t slot = end - 1 - i * spacing;
        kernels->read(from, slot, a->spare + i * a->pitch);
        rounded += slot >= from.format->exact && !is_outlier(from, a->side, slot);
    }
    kernels->fit_calibration(a->head, earlier, (uint32_t)(a->first / PAGE_TOKENS + 1),
                             from.data ? a->spare : NULL, a->pitch,
                             rounded > CALIBRATION_SAMPLES / 2);
    if (!from.data || a->side == VALUES)
        return;
    /* The latest keys may already show a channel fading under the new calibration. */
    size_t first = a->head.format->exact;
    for (size_t i = 0; i < KEYS_RETRIED; i++)
        kernels->read(from, end - KEYS_RETRIED + i, a->spare + i * a->pitch);
    kernels->find_outliers(a->head, first, KEYS_RETRIED, a->spare, a->pitch, NULL);
    key_calibration_of(a->head)->fading_before = fadings_of(a->head)[first + KEYS_RETRIED - 1];
}

static size_t outlier_buffer_bytes(page_head head, kv_side side, size_t tokens) {
    return outliers_before(head, side, tokens) * outlier_bytes(head.format, side);
}

bool hold_as_outlier(char *page, size_t kv_head, page_head head, kv_side side, size_t slot,
                     const float *row) {
    char *outlier_buffer = page_outlier_buffer(page, kv_head, side,
                                               outlier_buffer_bytes(head, side, slot) +
                                                   outlier_bytes(head.format, side));
    if (outlier_buffer) {
        set_outlier_buffer(head, side, outlier_buffer);
        add_outlier(head, side, slot, row);
    }
    return outlier_buffer;
}

static bool store(const arrival *a) {
    const side_kernels *kernels = &a->table->integer->of[a->side];
    size_t slot = a->first % PAGE_TOKENS, exact = a->side == KEYS ? a->head.format->exact : 0;
    if (slot < exact) {
        *key_calibration_of(a->head) = (key_calibration){0};
        for (size_t i = 0; i < a->count; i++)
            copy_key(exact_key(a->head, slot + i), WORDS_PER_LINE, a->rows + i * a->pitch,
                     a->head.format->key_dim);
        return true;
    }
    if (slot == 0)
        learn_calibration(a, a->page_before, PAGE_TOKENS, a->page_before);
    else if (slot == exact)
        learn_calibration(a, a->head, EXACT_KEYS, (page_head){0});
    for (uint32_t bits =
             kernels->find_outliers(a->head, slot, a->count, a->rows, a->pitch, a->spare);
         bits; bits &= bits - 1)
        if (!hold_as_outlier(a->page, a->kv_head, a->head, a->side, slot + lowest_bit(bits),
                             a->rows + lowest_bit(bits) * a->pitch))
            return false;
    kernels->store(a->head, slot, a->count, a->rows, a->pitch);
    return true;
}

static void read_token(const kernel_table *table, page_head head, size_t slot, float *key,
                       float *value) {
    table->integer->of[KEYS].read(head, slot, key);
    table->integer->of[VALUES].read(head, slot, value);
}

/* Copying */

static void copy_floats(page_head to, size_t to_part, page_head from, size_t from_part,
                        size_t first, size_t end) {
    memcpy(floats_at(to, to_part) + first, floats_at(from, from_part) + first,
           (end - first) * sizeof(float));
}

/* For bands of 16 tokens, each of so many lines. The last band may be partly used. */
static void copy_bands(void *to, const void *from, size_t lines, size_t tokens) {
    size_t whole = tokens / WORDS_PER_LINE * lines * CACHE_LINE;
    memcpy(to, from, whole);
    for (size_t at = whole; tokens % WORDS_PER_LINE && at < whole + lines * CACHE_LINE;
         at += CACHE_LINE)
        memcpy((char *)to + at, (const char *)from + at, tokens % WORDS_PER_LINE * WORD_BYTES);
}

static void copy_rounded_keys(page_head to, page_head from, size_t tokens) {
    const page_format *t = to.format, *f = from.format;
    size_t first = f->exact, channels = round_up(f->key_dim, WORDS_PER_LINE);
    copy_floats(to, t->channel_factors, from, f->channel_factors, 0, channels);
    copy_floats(to, t->direction, from, f->direction, 0, channels);
    copy_floats(to, t->coefficients, from, f->coefficients, first, tokens);
    memcpy(fadings_of(to) + first, fadings_of(from) + first, (tokens - first) * sizeof(fading));
    for (size_t group = 0; group < scale_groups_in(f->key_dim); group++)
        memcpy(key_scales(to, group) + first, key_scales(from, group) + first,
               (tokens - first) * sizeof(float));
    copy_bands(key_words(to, first), key_words(from, first), key_band_bytes(f) / CACHE_LINE,
               tokens - first);
}

static void copy_values(page_head to, page_head from, size_t tokens) {
    const page_format *f = from.format;
    size_t in_word = WORD_BYTES / f->number_bytes, lines = tokens / in_word;
    for (size_t group = 0; group < scale_groups_in(f->value_dim); group++)
        memcpy(value_scales(to, group), value_scales(from, group), tokens * sizeof(float));
    if (value_calibration_of(from)->epoch)
        copy_floats(to, to.format->value_units, from, f->value_units, 0,
                    round_up(f->value_dim, WORDS_PER_LINE));
    for (size_t dim = 0; dim < f->value_dim; dim += WORDS_PER_LINE) {
        memcpy(value_number(to, 0, dim), value_number(from, 0, dim), lines * CACHE_LINE);
        for (size_t i = dim; tokens % in_word && i < dim + WORDS_PER_LINE; i++)
            memcpy(value_number(to, lines * in_word, i), value_number(from, lines * in_word, i),
                   tokens % in_word * f->number_bytes);
    }
}

static void copy(page_head to, char *const outlier_buffers[SIDES], page_head from, size_t tokens) {
    /* What rewound tokens have left in the calibrations stays behind. */
    size_t exact = from.format->exact;
    *key_calibration_of(to) = tokens > exact ? *key_calibration_of(from) : (key_calibration){0};
    *value_calibration_of(to) = *value_calibration_of(from);
    for (kv_side side = KEYS; side < SIDES; side++) {
        forget_from(outliers_of(to, side), tokens);
        outliers_of(to, side)->outlier_buffer = 0;
        if (!outlier_buffer_bytes(to, side, tokens))
            continue;
        set_outlier_buffer(to, side, outlier_buffers[side]);
        memcpy(outlier_buffers[side], outlier_at(from, side, 0),
               outlier_buffer_bytes(to, side, tokens));
    }
    copy_bands(exact_key(to, 0), exact_key(from, 0), to.format->key_dim, min_size(tokens, exact));
    if (tokens > exact)
        copy_rounded_keys(to, from, tokens);
    copy_values(to, from, tokens);
}

const page_codec integer_codec = {.least_room = WORDS_PER_LINE,
                                  .needs_order = true,
                                  .page_layout = page_layout,
                                  .store = store,
                                  .read = read_token,
                                  .outlier_buffer_bytes = outlier_buffer_bytes,
                                  .copy = copy};
