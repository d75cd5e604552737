/* Pages of float32: K [token][dim], and then V [token][dim]. */
#include "cache/codec.h"

static page_format lay_out(ps_precision precision, size_t key_dim, size_t value_dim, size_t room,
                           bool is_first_page) {
    (void)precision;
    (void)is_first_page;
    page_format f = {
        .number_bytes = sizeof(float), .key_dim = key_dim, .value_dim = value_dim, .room = room};
    arena a = {0};
    f.keys = take_part(&a, key_dim, room * sizeof(float));
    f.values = take_part(&a, value_dim, room * sizeof(float));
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

static void copy(page_head to, page_head from, size_t tokens) {
    memcpy(key_at(to, 0), key_at(from, 0), tokens * to.format->key_dim * sizeof(float));
    memcpy(value_at(to, 0), value_at(from, 0), tokens * to.format->value_dim * sizeof(float));
}

static bool suits(page_head head, const page_format *format) {
    (void)head;
    (void)format;
    return true;
}

/* In format 1, a token was its key and then its value. */
static size_t old_token_bytes(const page_format *f) {
    return (f->key_dim + f->value_dim) * sizeof(float);
}

static void load_old_token(page_head head, size_t slot, const char *bytes) {
    size_t key_bytes = head.format->key_dim * sizeof(float);
    memcpy(key_at(head, slot), bytes, key_bytes);
    memcpy(value_at(head, slot), bytes + key_bytes, head.format->value_dim * sizeof(float));
}

const page_codec float_codec = {.least_room = 4,
                                .lay_out = lay_out,
                                .store_keys = store_keys,
                                .store_values = store_values,
                                .read = read_token,
                                .copy = copy,
                                .suits = suits,
                                .old_token_bytes = old_token_bytes,
                                .load_old_token = load_old_token};
