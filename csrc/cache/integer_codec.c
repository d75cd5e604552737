/* Pages of int16 or int8. page_format.h has their parts, and quantise.h draws their words. */
#include "cache/codec.h"

/* A frame is learnt from the keys just before it, as the cache has rounded them. So it is the same
 * however those were appended, and after any rewind. */
static void learn_frame(const arrival *a, page_head from, size_t end, size_t spacing,
                        page_head earlier) {
    const integer_kernels *kernels = a->table->integer;
    for (size_t i = 0; from.data && i < FRAME_SAMPLES; i++)
        kernels->read_key(from, end - 1 - i * spacing, a->spare + i * a->pitch);
    kernels->fit_frame(a->head, earlier, (uint32_t)(a->first / PAGE_TOKENS + 1),
                       from.data ? a->spare : NULL, a->pitch);
}

static void store_keys(const arrival *a) {
    size_t slot = a->first % PAGE_TOKENS;
    key_frame *frame = frame_of(a->head);
    if (slot == 0)
        *frame = (key_frame){
            .exact = a->first == 0 ? EXACT_KEYS : 0, .second = NO_SLOT, .plain = NO_SLOT};
    if (slot < frame->exact) {
        for (size_t i = 0; i < a->count; i++)
            copy_key(exact_key(a->head, slot + i), GROUP, a->rows + i * a->pitch,
                     a->head.format->key_dim);
        return;
    }
    if (slot == 0)
        learn_frame(a, a->page_before, PAGE_TOKENS, SAMPLE_SPACING, a->page_before);
    else if (slot == frame->exact)
        learn_frame(a, a->head, EXACT_KEYS, 1, (page_head){0});
    a->table->integer->store_keys(a->head, slot, a->count, a->rows, a->pitch);
}

static void store_values(const arrival *a) {
    a->table->integer->store_values(a->head, a->first % PAGE_TOKENS, a->count, a->rows, a->pitch);
}

static void read_token(const kernel_table *table, page_head head, size_t slot, float *key,
                       float *value) {
    table->integer->read_key(head, slot, key);
    table->integer->read_value(head, slot, value);
}

/* Copying */

static void copy_floats(page_head to, size_t to_part, page_head from, size_t from_part,
                        size_t first, size_t end) {
    memcpy(floats_at(to, to_part) + first, floats_at(from, from_part) + first,
           (end - first) * sizeof(float));
}

/* For groups of 16 tokens, each of so many lines. The last group may be partly used. */
static void copy_groups(void *to, const void *from, size_t lines, size_t tokens) {
    size_t whole = tokens / GROUP * lines * CACHE_LINE;
    memcpy(to, from, whole);
    for (size_t at = whole; tokens % GROUP && at < whole + lines * CACHE_LINE; at += CACHE_LINE)
        memcpy((char *)to + at, (const char *)from + at, tokens % GROUP * WORD_BYTES);
}

static void copy_rounded_keys(page_head to, page_head from, size_t tokens) {
    const page_format *t = to.format, *f = from.format;
    size_t first = frame_of(to)->exact, channels = round_up(f->key_dim, GROUP);
    copy_floats(to, t->channel_factors, from, f->channel_factors, 0, channels);
    for (int i = 0; i < (frame_of(to)->second == NO_SLOT ? 1 : 2); i++) {
        copy_floats(to, t->directions[i], from, f->directions[i], 0, channels);
        copy_floats(to, t->coefficients[i], from, f->coefficients[i], first, tokens);
    }
    for (size_t run = 0; run < runs_in(f->key_dim); run++)
        memcpy(key_scales(to, run) + first, key_scales(from, run) + first,
               (tokens - first) * sizeof(float));
    copy_groups(key_words(to, first), key_words(from, first), key_group_bytes(f) / CACHE_LINE,
                tokens - first);
}

static void copy_values(page_head to, page_head from, size_t tokens) {
    const page_format *f = from.format;
    size_t in_word = WORD_BYTES / f->number_bytes, lines = tokens / in_word;
    for (size_t run = 0; run < runs_in(f->value_dim); run++)
        memcpy(value_scales(to, run), value_scales(from, run), tokens * sizeof(float));
    for (size_t dim = 0; dim < f->value_dim; dim += GROUP) {
        memcpy(value_number(to, 0, dim), value_number(from, 0, dim), lines * CACHE_LINE);
        for (size_t i = dim; tokens % in_word && i < dim + GROUP; i++)
            memcpy(value_number(to, lines * in_word, i), value_number(from, lines * in_word, i),
                   tokens % in_word * f->number_bytes);
    }
}

static void copy(page_head to, page_head from, size_t tokens) {
    /* What rewound tokens have left in the frame stays behind. */
    key_frame frame = *frame_of(from);
    if (tokens <= frame.exact)
        frame = (key_frame){.exact = frame.exact, .second = NO_SLOT, .plain = NO_SLOT};
    forget_from(&frame, tokens);
    *frame_of(to) = frame;
    copy_groups(exact_key(to, 0), exact_key(from, 0), to.format->key_dim,
                min_size(tokens, frame.exact));
    if (tokens > frame.exact)
        copy_rounded_keys(to, from, tokens);
    copy_values(to, from, tokens);
}

/* A first page that came from format 1 has no exact keys, and needs a whole page's room. */
static bool suits(page_head head, const page_format *format) {
    const key_frame *frame = frame_of(head);
    return frame->second <= NO_SLOT &&
           (frame->exact ? frame->exact == EXACT_KEYS && format->has_exact_keys
                         : format->room == PAGE_TOKENS);
}

/* Format 1 had no frames. A token was its key and then its value, each as a float32 scale for every
 * run and then signed numbers. They keep their worth in a frame that changes nothing. */

static size_t old_token_bytes(const page_format *f) {
    return (runs_in(f->key_dim) + runs_in(f->value_dim)) * sizeof(float) +
           (f->key_dim + f->value_dim) * f->number_bytes;
}

static void load_old_token(page_head head, size_t slot, const char *bytes) {
    const page_format *f = head.format;
    size_t size = f->number_bytes;
    if (slot == 0) {
        memset(head.data, 0, f->head_bytes);
        current_kernels()->integer->fit_frame(head, (page_head){0}, 0, NULL, 0);
    }
    for (size_t run = 0; run < runs_in(f->key_dim); run++, bytes += sizeof(float))
        memcpy(key_scales(head, run) + slot, bytes, sizeof(float));
    for (size_t i = 0; i < words_in(f->key_dim, size) * WORD_BYTES; i++) {
        int byte = i < f->key_dim * size ? *bytes++ : 0;
        key_words(head, slot)[i / WORD_BYTES * CACHE_LINE + i % WORD_BYTES] =
            (char)(size == 1 ? byte ^ KEY_ZERO_POINT : byte);
    }
    for (size_t run = 0; run < runs_in(f->value_dim); run++, bytes += sizeof(float))
        memcpy(value_scales(head, run) + slot, bytes, sizeof(float));
    for (size_t dim = 0; dim < f->value_dim; dim++, bytes += size)
        memcpy(value_number(head, slot, dim), bytes, size);
}

const page_codec integer_codec = {.least_room = GROUP,
                                  .lay_out = integer_format,
                                  .store_keys = store_keys,
                                  .store_values = store_values,
                                  .read = read_token,
                                  .copy = copy,
                                  .suits = suits,
                                  .old_token_bytes = old_token_bytes,
                                  .load_old_token = load_old_token,
                                  .path = &integer_cache_path};
