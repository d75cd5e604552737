/* Pages of float32: K [token][dim], and then V [token][dim]. Format 2 stores the rows that are in
 * use of each. Format 1 stored a token's key and then its value. */
#include "cache/codec.h"

static page_format lay_out(ps_precision precision, size_t key_dim, size_t value_dim,
                           bool is_first_page) {
    (void)precision;
    (void)is_first_page;
    page_format f = {.number_bytes = sizeof(float), .key_dim = key_dim, .value_dim = value_dim};
    arena a = {0};
    f.keys = take_part(&a, key_dim, PAGE_TOKENS * sizeof(float));
    f.values = take_part(&a, value_dim, PAGE_TOKENS * sizeof(float));
    f.head_bytes = a.used;
    return f;
}

static float *key_at(page_head head, size_t slot) {
    return floats_at(head, head.format->keys) + slot * head.format->key_dim;
}

static float *value_at(page_head head, size_t slot) {
    return floats_at(head, head.format->values) + slot * head.format->value_dim;
}

static void store_keys(const arrival *a) {
    for (size_t i = 0; i < a->count; i++)
        copy_key(key_at(a->head, a->first % PAGE_TOKENS + i), 1, a->rows + i * a->pitch,
                 a->head.format->key_dim);
}

static void store_values(const arrival *a) {
    for (size_t i = 0; i < a->count; i++)
        memcpy(value_at(a->head, a->first % PAGE_TOKENS + i), a->rows + i * a->pitch,
               a->head.format->value_dim * sizeof(float));
}

static void read_token(const kernel_table *table, page_head head, size_t slot, float *key,
                       float *value) {
    (void)table;
    memcpy(key, key_at(head, slot), head.format->key_dim * sizeof(float));
    memcpy(value, value_at(head, slot), head.format->value_dim * sizeof(float));
}

static void transfer_tokens(stored_cursor *c, page_head head, size_t slot, size_t tokens) {
    transfer(c, key_at(head, slot), tokens * head.format->key_dim * sizeof(float));
    transfer(c, value_at(head, slot), tokens * head.format->value_dim * sizeof(float));
}

static void transfer_head(stored_cursor *c, page_head head, size_t tokens, bool is_first_page) {
    (void)is_first_page;
    transfer_tokens(c, head, 0, tokens);
}

static void load_old_token(stored_cursor *c, page_head head, size_t slot) {
    transfer_tokens(c, head, slot, 1);
}

const page_codec float_codec = {lay_out,       store_keys,     store_values, read_token,
                                transfer_head, load_old_token, NULL};
