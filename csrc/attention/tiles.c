/* Finds a tile of float keys and values, and copies it where a kernel can't read it in place. */
#include "attention/panel.h"

/* Offsets of keys [first, limit), counted from the tile's start. The rest repeat the nearest. */
static void find_offsets(const kv_rows *r, size_t origin, size_t first, size_t limit, size_t count,
                         ptrdiff_t *offsets) {
    bool paged = r->pages.dtype;
    size_t page_size = paged ? r->page_size : SIZE_MAX, page = paged ? first / page_size : 0;
    size_t start = first - origin, stop = min_size(limit - origin, count);
    ptrdiff_t stride = r->rows.row_stride;
    for (size_t i = start, slot = paged ? first % page_size : start; i < stop; page++, slot = 0) {
        ptrdiff_t offset = (ptrdiff_t)slot * stride + (paged ? page_offset(r, page) : 0);
        for (size_t page_end = i + min_size(stop - i, page_size - slot); i < page_end; i++) {
            offsets[i] = offset;
            offset += stride;
        }
    }
    for (size_t i = 0; i < start; i++)
        offsets[i] = offsets[start];
    for (size_t i = stop; i < count; i++)
        offsets[i] = offsets[stop - 1];
}

static matrix at_offsets(const kv_rows *r, size_t origin, const ptrdiff_t *offsets) {
    char *start = r->pages.dtype || !r->rows.dtype ? r->rows.data : matrix_row(&r->rows, origin);
    return (matrix){start, r->rows.dtype, 0, r->rows.column_stride, offsets};
}

/* The panels of a task share out the next tile in address order, which is token by token. */
static void share_next_tile(const panel *p, const kv_rows *r, const ptrdiff_t *offsets,
                            ptrdiff_t *ahead) {
    size_t key = p->rank * KEY_TILE / p->together, rank = p->rank * KEY_TILE % p->together;
    for (size_t i = 0; i <= KEY_TILE; i++) {
        ahead[i] =
            offsets[KEY_TILE + key] + ((ptrdiff_t)rank - (ptrdiff_t)p->rank) * r->head_stride;
        if (++rank == p->together) {
            rank = 0;
            key++;
        }
    }
}

key_tile locate_tile(panel *p, size_t origin, size_t first, size_t end, size_t limit) {
    const kv_rows *k = &p->k, *v = &p->v;
    bool alike = v->rows.row_stride == k->rows.row_stride && v->page_stride == k->page_stride &&
                 v->head_stride == k->head_stride;
    bool shares = p->together > 1;
    /* Without pages, whole tiles differ only in where they start. */
    bool whole = !k->pages.dtype && end - first == KEY_TILE;
    size_t count = shares ? TILE_OFFSETS : end - origin + LOOKAHEAD + TILE_OVERSHOOT;
    ptrdiff_t *offsets[2] = {p->key_offsets, alike ? p->key_offsets : p->value_offsets};
    ptrdiff_t *ahead[2] = {p->keys_ahead, alike ? p->keys_ahead : p->values_ahead};
    for (int i = 0; !(whole && p->offsets_regular) && i < 2 - (alike || !v->rows.dtype); i++) {
        find_offsets(i ? v : k, origin, first, limit, count, offsets[i]);
        if (shares)
            share_next_tile(p, i ? v : k, offsets[i], ahead[i]);
    }
    p->offsets_regular = whole;
    return (key_tile){.keys = at_offsets(k, origin, offsets[0]),
                      .values = at_offsets(v, origin, offsets[1]),
                      .first = first - origin,
                      .end = end - origin,
                      .keys_ahead = shares ? ahead[0] : offsets[0] + LOOKAHEAD,
                      .values_ahead = shares ? ahead[1] : offsets[1] + LOOKAHEAD};
}

matrix pack_rows(const panel *p, const kv_rows *source, const matrix *located, const key_tile *tile,
                 size_t dim, float *buffer) {
    size_t pitch = padded_pitch(dim + TILE_OVERSHOOT);
    matrix rows = submatrix(located, tile->first, 0);
    if (!source->pages.dtype) /* An even stride lets a transposed array be read along its lines. */
        rows = (matrix){matrix_row(&rows, 0), rows.dtype, source->rows.row_stride,
                        rows.column_stride, NULL};
    p->job->table->f32->read(&rows, tile->end - tile->first, dim, buffer + tile->first * pitch,
                             pitch);
    return (matrix){(char *)buffer, PS_F32, (ptrdiff_t)(pitch * sizeof(float)), sizeof(float),
                    NULL};
}
