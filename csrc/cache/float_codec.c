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

static bool store_keys(const arrival *a) {
    for (size_t i = 0; i < a->count; i++)
        copy_key(key_at(a->head, a->first % PAGE_TOKENS + i), 1, a->rows + i * a->pitch,
                 a->head.format->key_dim);
    return true;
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

static void copy(page_head to, char *annex, page_head from, size_t tokens) {
    (void)annex;
    memcpy(key_at(to, 0), key_at(from, 0), tokens * to.format->key_dim * sizeof(float));
    memcpy(value_at(to, 0), value_at(from, 0), tokens * to.format->value_dim * sizeof(float));
}

const page_codec float_codec = {.least_room = 4,
                                .lay_out = lay_out,
                                .store_keys = store_keys,
                                .store_values = store_values,
                                .read = read_token,
                                .copy = copy};
