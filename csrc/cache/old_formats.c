/* Opens the caches that earlier releases stored, with the numbers that they held.
 *
 * Formats 2 and 3 were the pages as they lay in memory. Those of floats have not changed, and
 * old_layout has those of integers, whose values had no units and no outliers. Format 3 had the
 * outlier buffers of the keys after all pages. Format 2 had no outlier buffers, another
 * calibration, and these instead:
 *
 *     a second direction and its coefficients   added to the keys from the slot `second` on
 *     a negative scale                          for a key that the channel factors don't divide
 *
 * Format 1 had the tokens in order, and within each the heads. A head was its key and then its
 * value. With integers, each was a float32 scale for every group and then signed numbers. */
#include "cache/cache.h"
#include "runtime/fp_mode.h"

typedef struct {
    uint32_t exact, second, unused, epoch;
    float longest_residual;
} calibration_of_format_2;

/* A stored head, which is read into a workspace. The parts that it lacks follow it there. */
typedef struct {
    page_format parts;
    size_t second_direction, second_coefficients, stored_bytes;
    size_t ones, one_key;
} old_layout;

/* Format 1 is read into the layout of format 2. */
static old_layout page_layout(int format, const page_format *now, bool is_first_page) {
    size_t key_dim = now->key_dim, value_dim = now->value_dim, room = now->room;
    old_layout l = {.parts = {.number_bytes = now->number_bytes,
                              .key_dim = key_dim,
                              .value_dim = value_dim,
                              .room = room,
                              .exact = is_first_page ? 32 : 0}};
    page_format *f = &l.parts;
    size_t exact = min_size(room, f->exact);
    size_t channels = room > exact ? key_dim : 0, slots = room > exact ? room : 0;
    arena a = {0};
    take_part(&a, 1, CACHE_LINE); /* the calibration */
    f->direction = take_part(&a, channels, sizeof(float));
    f->coefficients = take_part(&a, slots, sizeof(float));
    f->key_scales = take_part(&a, scale_groups_in(key_dim), slots * sizeof(float));
    f->value_scales = take_part(&a, scale_groups_in(value_dim), room * sizeof(float));
    f->exact_keys = take_part(&a, key_dim, exact * sizeof(float));
    f->keys = take_part(&a, (room - exact) / WORDS_PER_LINE, key_band_bytes(f)) -
              exact / WORDS_PER_LINE * key_band_bytes(f);
    f->values = take_part(&a, ceil_div(value_dim, WORDS_PER_LINE), value_band_bytes(f));
    l.second_direction = take_part(&a, format < 3 ? channels : 0, sizeof(float));
    l.second_coefficients = take_part(&a, format < 3 ? slots : 0, sizeof(float));
    f->channel_factors = take_part(&a, channels, sizeof(float));
    f->fadings = take_part(&a, slots, sizeof(fading));
    l.stored_bytes = format < 3 ? f->fadings : a.used;
    f->value_calibration = take_part(&a, 1, sizeof(value_calibration));
    l.ones = take_part(&a, key_dim, sizeof(float));
    l.one_key = take_part(&a, key_dim + WORDS_PER_LINE, sizeof(float));
    f->head_bytes = a.used;
    return l;
}

typedef struct {
    ps_cache *cache;
    int format;
    old_layout layouts[2]; /* of the first page, and of the others */
    const char *records, *next_outlier_buffer, *end;
    char *workspace;
} old_reader;

static void lay_out_pages(old_reader *r) {
    for (int page = 0; page < 2; page++)
        r->layouts[page] = page_layout(r->format, &r->cache->formats[page], page == 0);
}

/* Format 1 */

static size_t token_bytes(const page_format *f) {
    size_t scales = f->number_bytes < sizeof(float)
                        ? scale_groups_in(f->key_dim) + scale_groups_in(f->value_dim)
                        : 0;
    return scales * sizeof(float) + (f->key_dim + f->value_dim) * f->number_bytes;
}

static void read_floats(page_head head, size_t slot, const char *bytes) {
    const page_format *f = head.format;
    size_t key_bytes = f->key_dim * sizeof(float), value_bytes = f->value_dim * sizeof(float);
    memcpy(head.data + f->keys + slot * key_bytes, bytes, key_bytes);
    memcpy(head.data + f->values + slot * value_bytes, bytes + key_bytes, value_bytes);
}

/* They keep their worth under a calibration that changes nothing. */
static void read_integers(page_head head, size_t slot, const char *bytes) {
    const page_format *f = head.format;
    size_t size = f->number_bytes;
    if (slot == 0) {
        *(calibration_of_format_2 *)head.data = (calibration_of_format_2){.second = PAGE_TOKENS};
        for (size_t i = 0; i < outlier_pitch(f, KEYS); i++)
            floats_at(head, f->channel_factors)[i] = 1;
    }
    for (size_t group = 0; group < scale_groups_in(f->key_dim); group++, bytes += sizeof(float))
        memcpy(key_scales(head, group) + slot, bytes, sizeof(float));
    for (size_t i = 0; i < words_in(f->key_dim, size) * WORD_BYTES; i++) {
        int byte = i < f->key_dim * size ? *bytes++ : 0;
        key_words(head, slot)[i / WORD_BYTES * CACHE_LINE + i % WORD_BYTES] =
            (char)(size == 1 ? byte ^ KEY_ZERO_POINT : byte);
    }
    for (size_t group = 0; group < scale_groups_in(f->value_dim); group++, bytes += sizeof(float))
        memcpy(value_scales(head, group) + slot, bytes, sizeof(float));
    for (size_t dim = 0; dim < f->value_dim; dim++, bytes += size)
        memcpy(value_number(head, slot, dim), bytes, size);
}

static void read_format_1(old_reader *r, page_head to, size_t kv_head, size_t tokens) {
    size_t heads = r->cache->kv_heads, size = token_bytes(to.format);
    for (size_t slot = 0; slot < tokens; slot++)
        (to.format->element ? read_floats : read_integers)(
            to, slot, r->records + (slot * heads + kv_head) * size);
    r->records += kv_head + 1 < heads ? 0 : tokens * heads * size;
}

/* Formats 2 and 3 */

/* A key as it was meant. */
static float *read_key_of_format_2(const old_layout *l, char *workspace, size_t slot,
                                   bool has_second) {
    page_format f = l->parts;
    page_head old = {&f, workspace};
    f.exact = 0;
    f.channel_factors = key_scales(old, 0)[slot] < 0 ? l->ones : f.channel_factors;
    for (size_t group = 0; group < scale_groups_in(f.key_dim); group++)
        key_scales(old, group)[slot] = fabsf(key_scales(old, group)[slot]);
    float *key = floats_at(old, l->one_key);
    current_kernels()->integer->of[KEYS].read(old, slot, key);
    for (size_t i = 0; has_second && i < f.key_dim; i++)
        key[i] +=
            floats_at(old, l->second_direction)[i] * floats_at(old, l->second_coefficients)[slot];
    return key;
}

/* The keys that today's calibration can't express become outliers. */
static ps_status upgrade_format_2(const old_reader *r, size_t page, size_t kv_head, size_t tokens) {
    const ps_cache *c = r->cache;
    const old_layout *l = &r->layouts[page > 0];
    page_head head = head_of(c, page, kv_head), old = {&l->parts, r->workspace};
    const page_format *f = head.format;
    char *memory = c->pages[entry_of(c->gap, page)];
    calibration_of_format_2 calibration = *(calibration_of_format_2 *)old.data;
    if (calibration.exact != f->exact && (calibration.exact || f->room < PAGE_TOKENS))
        return PS_BAD_COUNT;
    *key_calibration_of(old) = (key_calibration){.epoch = calibration.epoch,
                                                 .longest_residual = calibration.longest_residual};
    copy_head(c, memory, f, kv_head, old, tokens); /* It has no outlier buffers that could fail. */

    for (size_t i = 0; i < outlier_pitch(f, KEYS); i++)
        floats_at(old, l->ones)[i] = 1;
    for (size_t slot = calibration.exact; slot < tokens; slot++) {
        if (slot >= f->exact && slot < calibration.second && !(key_scales(old, 0)[slot] < 0))
            continue;
        const float *key = read_key_of_format_2(l, old.data, slot, slot >= calibration.second);
        if (slot < f->exact)
            copy_key(exact_key(head, slot), WORDS_PER_LINE, key, f->key_dim);
        else if (f->key_dim && !hold_as_outlier(memory, kv_head, head, KEYS, slot, key))
            return PS_NO_MEMORY;
    }
    return PS_OK;
}

/* Its calibration of keys is today's. */
static ps_status upgrade_format_3(old_reader *r, size_t page, size_t kv_head, size_t tokens) {
    const ps_cache *c = r->cache;
    page_head old = {&r->layouts[page > 0].parts, r->workspace};
    size_t outlier_buffer = outlier_buffer_bytes_of(c, old, KEYS, tokens);
    if (outlier_buffer > (size_t)(r->end - r->next_outlier_buffer))
        return PS_BAD_COUNT;
    set_outlier_buffer(old, KEYS, r->next_outlier_buffer);
    r->next_outlier_buffer += outlier_buffer;
    return copy_head(c, c->pages[entry_of(c->gap, page)], &c->formats[page > 0], kv_head, old,
                     tokens)
               ? PS_OK
               : PS_NO_MEMORY;
}

/* All formats */

static ps_status load_head(old_reader *r, size_t page, size_t kv_head) {
    const old_layout *l = &r->layouts[page > 0];
    size_t tokens = tokens_in(page, r->cache->length);
    if (r->cache->formats->element) {
        read_format_1(r, head_of(r->cache, page, kv_head), kv_head, tokens);
        return PS_OK;
    }
    page_head old = {&l->parts, memset(r->workspace, 0, l->parts.head_bytes)};
    if (r->format == 1) {
        read_format_1(r, old, kv_head, tokens);
    } else {
        memcpy(old.data, r->records, l->stored_bytes);
        r->records += l->stored_bytes;
    }
    return r->format == 3 ? upgrade_format_3(r, page, kv_head, tokens)
                          : upgrade_format_2(r, page, kv_head, tokens);
}

/* Without the outlier buffers. */
static size_t stored_bytes(const old_reader *r) {
    const ps_cache *c = r->cache;
    size_t entries = entries_for(c, c->length), first = entries && page_at_entry(c, 0) == 0;
    size_t of_a_head = r->format == 1
                           ? size_product(c->length - first_token(c), token_bytes(c->formats))
                           : size_product(entries - first, r->layouts[1].stored_bytes) +
                                 first * r->layouts[0].stored_bytes;
    return size_product(c->kv_heads, of_a_head);
}

ps_status load_old_format(ps_cache *c, int format, const char *records, size_t bytes) {
    old_reader r = {.cache = c, .format = format, .records = records, .end = records + bytes};
    lay_out_pages(&r);
    /* The first page had the least room that would do, unless format 2 had it from format 1. */
    if (format == 3 || (format == 2 && stored_bytes(&r) != bytes)) {
        c->formats[0] = first_page_format(c, c->length);
        lay_out_pages(&r);
    }
    if (format < 1 || stored_bytes(&r) > bytes || (format == 1 && c->keep_first))
        return PS_BAD_COUNT;
    r.next_outlier_buffer = records + stored_bytes(&r);
    r.workspace = malloc(max_size(r.layouts[0].parts.head_bytes, r.layouts[1].parts.head_bytes));
    ps_status status =
        r.workspace && grow_table(c, entries_for(c, c->length)) ? PS_OK : PS_NO_MEMORY;
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    while (!status && c->page_count < entries_for(c, c->length)) {
        size_t page = page_at_entry(c, c->page_count);
        status = add_page(c) ? PS_OK : PS_NO_MEMORY;
        for (size_t kv_head = 0; !status && kv_head < c->kv_heads; kv_head++)
            status = load_head(&r, page, kv_head);
    }
    fp_mode_restore(callers_mode);
    free(r.workspace);
    return !status && r.next_outlier_buffer != r.end ? PS_BAD_COUNT : status;
}
