/* Pages of float32, bfloat16 or float16: K [token][dim], and then V [token][dim]. */
#include "cache/codec.h"

static page_format page_layout(ps_precision precision, size_t key_dim, size_t value_dim,
                               size_t room, bool is_first_page) {
    (void)is_first_page;
    page_format f = {.element = traits_of(precision)->element,
                     .key_dim = key_dim,
                     .value_dim = value_dim,
                     .room = room};
    f.number_bytes = (size_t)dtype_size(f.element);
    arena a = {0};
    f.keys = take_part(&a, key_dim, room * f.number_bytes);
    f.values = take_part(&a, value_dim, room * f.number_bytes);
    f.head_bytes = a.used;
    return f;
}

static matrix rows_at(page_head head, size_t part, size_t dim, size_t slot) {
    size_t size = head.format->number_bytes;
    return (matrix){head.data + part + slot * dim * size, head.format->element,
                    (ptrdiff_t)(dim * size), (ptrdiff_t)size, NULL};
}

static bool store(const arrival *a) {
    const page_format *f = a->head.format;
    size_t dim = dim_of(f, a->side);
    /* As in copy_key, but for all that would round to infinity. */
    float too_large = f->element == PS_F16    ? 65520.0f
                      : f->element == PS_BF16 ? 0x1.ffp127f
                                              : INFINITY;
    for (float *key = a->rows; a->side == KEYS && key < a->rows + a->count * a->pitch;
         key += a->pitch)
        for (size_t i = 0; i < dim; i++)
            key[i] = fabsf(key[i]) < too_large ? key[i] : NAN;
    matrix to =
        rows_at(a->head, a->side == KEYS ? f->keys : f->values, dim, a->first % PAGE_TOKENS);
    a->table->f32->write(&to, a->count, dim, a->rows, a->pitch);
    return true;
}

static void read_token(const kernel_table *table, page_head head, size_t slot, float *key,
                       float *value) {
    const page_format *f = head.format;
    matrix k = rows_at(head, f->keys, f->key_dim, slot),
           v = rows_at(head, f->values, f->value_dim, slot);
    table->f32->read(&k, 1, f->key_dim, key, 0);
    table->f32->read(&v, 1, f->value_dim, value, 0);
}

static void copy(page_head to, char *const outlier_buffers[SIDES], page_head from, size_t tokens) {
    (void)outlier_buffers;
    const page_format *t = to.format, *f = from.format;
    memcpy(to.data + t->keys, from.data + f->keys, tokens * f->key_dim * f->number_bytes);
    memcpy(to.data + t->values, from.data + f->values, tokens * f->value_dim * f->number_bytes);
}

const page_codec float_codec = {
    .least_room = 4, .page_layout = page_layout, .store = store, .read = read_token, .copy = copy};
