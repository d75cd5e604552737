/* Opens the caches that earlier releases stored, with the numbers that they held.
 *
 * Format 2 was the pages as they lay in memory. Those of float32 have not changed. One of integers
 * had no annex, another frame, and these parts after V:
 *
 *     second direction   float [dim]      added to the keys from the frame's `second` on
 *     its coefficients   float [token]
 *     channel factors    float [dim]      not applied to a key whose scale is negative
 *
 * Format 1 had the tokens in order, and within each the heads. A head was its key and then its
 * value. With integers, each was a float32 scale for every run and then signed numbers. */
#include "cache/cache.h"
#include "runtime/fp_mode.h"

typedef struct {
    uint32_t exact, second, unused, epoch;
    float longest_residual;
} old_frame;

static size_t channel_bytes(const page_format *f) { return f->fadings - f->channel_factors; }
static size_t old_head_bytes(const page_format *f) { return f->head_bytes + channel_bytes(f); }

/* Room for one head in format 2, factors of 1, and one key. */
static char *new_workspace(const ps_cache *c) {
    const page_format *f = c->formats;
    size_t head_bytes = max_size(old_head_bytes(&f[0]), old_head_bytes(&f[1]));
    return malloc(head_bytes + 2 * misfit_bytes(f) + 2 * CACHE_LINE);
}

/* A key as it was meant. `old` has the format of today, in which the second direction and its
 * coefficients lie where the factors and the fadings do. */
static void read_old_key(page_head old, size_t slot, bool has_second, float *key) {
    page_format f = *old.format;
    bool has_factors = !(key_scales(old, 0)[slot] < 0);
    for (size_t run = 0; run < runs_in(f.key_dim); run++)
        key_scales(old, run)[slot] = fabsf(key_scales(old, run)[slot]);
    f.exact = 0;
    f.channel_factors = has_factors ? f.head_bytes : old_head_bytes(old.format);
    current_kernels()->integer->read_key((page_head){&f, old.data}, slot, key);
    for (size_t i = 0; has_second && i < f.key_dim; i++)
        key[i] += floats_at(old, old.format->channel_factors)[i] * floats_at(old, f.fadings)[slot];
}

/* Makes a head of the cache from one in format 2, which lies in a workspace. The keys that today's
 * frame can't express become misfits. */
static ps_status upgrade_head(ps_cache *c, size_t page, size_t kv_head, char *workspace) {
    page_head head = head_of(c, page, kv_head), old = {head.format, workspace};
    const page_format *f = head.format;
    old_frame frame = *(old_frame *)workspace;
    if (frame.exact != f->exact && (frame.exact || f->room < PAGE_TOKENS))
        return PS_BAD_COUNT;
    *frame_of(old) = (key_frame){.epoch = frame.epoch, .longest_residual = frame.longest_residual};
    memcpy(memset(head.data, 0, f->head_bytes), workspace, f->channel_factors);
    memcpy(head.data + f->channel_factors, workspace + f->head_bytes, channel_bytes(f));

    float *ones = floats_at(old, old_head_bytes(f)), *key = ones + misfit_pitch(f);
    for (size_t i = 0; i < misfit_pitch(f); i++)
        ones[i] = 1;
    for (size_t slot = frame.exact; slot < tokens_in(page, c->length); slot++) {
        if (slot >= f->exact && slot < frame.second && !(key_scales(old, 0)[slot] < 0))
            continue;
        read_old_key(old, slot, slot >= frame.second, key);
        if (slot < f->exact)
            copy_key(exact_key(head, slot), GROUP, key, f->key_dim);
        else if (f->key_dim &&
                 !hold_as_misfit(c->pages[entry_of(c->gap, page)], kv_head, head, slot, key))
            return PS_NO_MEMORY;
    }
    return PS_OK;
}

/* Puts a head of a page in a workspace, as format 2 had it. Returns where the next one starts. */
typedef const char *head_reader(const ps_cache *c, page_head to, size_t page, size_t kv_head,
                                const char *from);

static ps_status load_heads(ps_cache *c, const char *records, head_reader *read_head) {
    char *workspace = new_workspace(c);
    ps_status status = workspace && grow_table(c, entries_for(c, c->length)) ? PS_OK : PS_NO_MEMORY;
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    while (!status && c->page_count < entries_for(c, c->length)) {
        size_t page = page_at_entry(c, c->page_count);
        status = add_page(c) ? PS_OK : PS_NO_MEMORY;
        for (size_t kv_head = 0; !status && kv_head < c->kv_heads; kv_head++) {
            page_head head = head_of(c, page, kv_head);
            if (c->precision == PS_FLOAT32) {
                records = read_head(c, head, page, kv_head, records);
            } else {
                records = read_head(c, (page_head){head.format, workspace}, page, kv_head, records);
                status = upgrade_head(c, page, kv_head, workspace);
            }
        }
    }
    fp_mode_set(callers_mode);
    free(workspace);
    return status;
}

static const char *read_format_2(const ps_cache *c, page_head to, size_t page, size_t kv_head,
                                 const char *from) {
    (void)c, (void)page, (void)kv_head;
    memcpy(to.data, from, old_head_bytes(to.format));
    return from + old_head_bytes(to.format);
}

static size_t bytes_in_format_2(const ps_cache *c) {
    size_t entries = entries_for(c, c->length), first = entries && page_at_entry(c, 0) == 0;
    size_t of_a_head = size_product(entries - first, old_head_bytes(&c->formats[1])) +
                       first * old_head_bytes(&c->formats[0]);
    return size_product(c->kv_heads, of_a_head);
}

/* The first page had the least room that would do, unless it had come from format 1. */
ps_status load_integers_of_format_2(ps_cache *c, const char *records, size_t bytes) {
    if (bytes != bytes_in_format_2(c))
        c->formats[0] = first_page_format(c, c->length);
    return bytes == bytes_in_format_2(c) ? load_heads(c, records, read_format_2) : PS_BAD_COUNT;
}

/* Format 1 */

static size_t token_bytes(const page_format *f) {
    size_t scales =
        f->number_bytes < sizeof(float) ? runs_in(f->key_dim) + runs_in(f->value_dim) : 0;
    return scales * sizeof(float) + (f->key_dim + f->value_dim) * f->number_bytes;
}

static void read_floats(page_head head, size_t slot, const char *bytes) {
    const page_format *f = head.format;
    size_t key_bytes = f->key_dim * sizeof(float), value_bytes = f->value_dim * sizeof(float);
    memcpy(head.data + f->keys + slot * key_bytes, bytes, key_bytes);
    memcpy(head.data + f->values + slot * value_bytes, bytes + key_bytes, value_bytes);
}

/* They keep their worth in a frame that changes nothing. */
static void read_integers(page_head head, size_t slot, const char *bytes) {
    const page_format *f = head.format;
    size_t size = f->number_bytes;
    if (slot == 0) {
        *(old_frame *)memset(head.data, 0, f->head_bytes) = (old_frame){.second = PAGE_TOKENS};
        for (size_t i = 0; i < misfit_pitch(f); i++)
            floats_at(head, f->head_bytes)[i] = 1;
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

static const char *read_format_1(const ps_cache *c, page_head to, size_t page, size_t kv_head,
                                 const char *from) {
    size_t tokens = tokens_in(page, c->length), size = token_bytes(to.format);
    for (size_t slot = 0; slot < tokens; slot++)
        (c->precision == PS_FLOAT32 ? read_floats : read_integers)(
            to, slot, from + (slot * c->kv_heads + kv_head) * size);
    return kv_head + 1 < c->kv_heads ? from : from + tokens * c->kv_heads * size;
}

ps_status load_format_1(ps_cache *c, const char *records, size_t bytes) {
    size_t held = c->length - first_token(c);
    if (c->keep_first ||
        bytes != size_product(held, size_product(c->kv_heads, token_bytes(c->formats))))
        return PS_BAD_COUNT;
    return load_heads(c, records, read_format_1);
}
