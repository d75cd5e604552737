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
        *frame = (key_frame){.exact = a->first == 0 ? EXACT_KEYS : 0, .second = NO_SLOT};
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

/* Format 2: the parts that are in use, each as it lies in the page. */

static void transfer_floats(stored_cursor *c, page_head head, size_t part, size_t first,
                            size_t end) {
    transfer(c, floats_at(head, part) + first, (end - first) * sizeof(float));
}

/* Kernels read whole vectors of these, so what fills up the last one must be harmless. */
static void transfer_channels(stored_cursor *c, page_head head, size_t part, float padding) {
    transfer_floats(c, head, part, 0, head.format->key_dim);
    for (size_t i = head.format->key_dim; c->loading && i % GROUP; i++)
        floats_at(head, part)[i] = padding;
}

/* For groups of 16 tokens, each of so many lines. The last group may be partly used. */
static void transfer_groups(stored_cursor *c, char *groups, size_t lines, size_t tokens) {
    size_t whole = tokens / GROUP * lines * CACHE_LINE;
    transfer(c, groups, whole);
    for (size_t line = 0; tokens % GROUP && line < lines; line++)
        transfer(c, groups + whole + line * CACHE_LINE, tokens % GROUP * WORD_BYTES);
}

static void transfer_rounded_keys(stored_cursor *c, page_head head, key_frame frame,
                                  size_t tokens) {
    const page_format *f = head.format;
    transfer_channels(c, head, f->channel_factors, 1);
    for (int which = 0; which < (frame.second < tokens ? 2 : 1); which++) {
        transfer_channels(c, head, f->directions[which], 0);
        transfer_floats(c, head, f->coefficients[which], frame.exact, tokens);
    }
    for (size_t run = 0; run < runs_in(f->key_dim); run++)
        transfer_floats(c, head, f->key_scales, run * PAGE_TOKENS + frame.exact,
                        run * PAGE_TOKENS + tokens);
    transfer_groups(c, key_words(head, frame.exact), key_group_bytes(f) / CACHE_LINE,
                    tokens - frame.exact);
}

static void transfer_values(stored_cursor *c, page_head head, size_t tokens) {
    const page_format *f = head.format;
    size_t in_word = WORD_BYTES / f->number_bytes, lines = tokens / in_word;
    for (size_t run = 0; run < runs_in(f->value_dim); run++)
        transfer_floats(c, head, f->value_scales, run * PAGE_TOKENS, run * PAGE_TOKENS + tokens);
    for (size_t dim = 0; dim < f->value_dim; dim += GROUP) {
        transfer(c, value_number(head, 0, dim), lines * CACHE_LINE);
        for (size_t i = 0; tokens % in_word && i < GROUP; i++)
            transfer(c, value_number(head, lines * in_word, dim + i),
                     tokens % in_word * f->number_bytes);
    }
}

static void transfer_head(stored_cursor *c, page_head head, size_t tokens, bool is_first_page) {
    /* What rewound tokens have left in the frame is not saved. */
    key_frame frame = c->loading ? (key_frame){0} : *frame_of(head);
    if (tokens <= frame.exact)
        frame = (key_frame){.exact = frame.exact, .second = NO_SLOT};
    frame.second = frame.second < tokens ? frame.second : NO_SLOT;
    transfer(c, &frame, sizeof frame);
    if (c->loading) {
        c->damaged |= (frame.exact && !(frame.exact == EXACT_KEYS && is_first_page)) ||
                      frame.second < frame.exact ||
                      (frame.second >= tokens && frame.second != NO_SLOT);
        if (c->damaged)
            return;
        *frame_of(head) = frame;
    }
    transfer_groups(c, (char *)exact_key(head, 0), head.format->key_dim,
                    min_size(tokens, frame.exact));
    if (tokens > frame.exact)
        transfer_rounded_keys(c, head, frame, tokens);
    transfer_values(c, head, tokens);
}

/* Format 1 had no frames. A token was its key and then its value, each as a float32 scale for every
 * run and then signed numbers. They keep their worth in a frame that changes nothing. */

static void load_old_scales(stored_cursor *c, page_head head, size_t part, size_t dim,
                            size_t slot) {
    for (size_t run = 0; run < runs_in(dim); run++)
        transfer_floats(c, head, part, run * PAGE_TOKENS + slot, run * PAGE_TOKENS + slot + 1);
}

static void load_old_token(stored_cursor *c, page_head head, size_t slot) {
    const page_format *f = head.format;
    size_t bytes = f->number_bytes;
    if (slot == 0) {
        memset(head.data, 0, f->head_bytes);
        current_kernels()->integer->fit_frame(head, (page_head){0}, 0, NULL, 0);
    }
    load_old_scales(c, head, f->key_scales, f->key_dim, slot);
    for (size_t byte = 0; byte < words_in(f->key_dim, bytes) * WORD_BYTES; byte++) {
        uint8_t *in_page =
            (uint8_t *)key_words(head, slot) + byte / WORD_BYTES * CACHE_LINE + byte % WORD_BYTES;
        transfer(c, in_page, byte < f->key_dim * bytes);
        *in_page ^= bytes == 1 ? KEY_BIAS : 0;
    }
    load_old_scales(c, head, f->value_scales, f->value_dim, slot);
    for (size_t dim = 0; dim < f->value_dim; dim++)
        transfer(c, value_number(head, slot, dim), bytes);
}

const page_codec integer_codec = {integer_format, store_keys,     store_values,       read_token,
                                  transfer_head,  load_old_token, &integer_cache_path};
