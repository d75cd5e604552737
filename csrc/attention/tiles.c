/* Finds a tile of float keys and values, and copies it where a kernel can't read it in place. */
#include "attention/panel.h"

/* Offsets of keys [first, limit), counted from the tile's start. The rest repeat the nearest. */
static void find_offsets(const kv_rows *r, size_t origin, size_t first, size_t limit,
                         ptrdiff_t *offsets) {
    bool paged = r->pages.dtype;
    size_t page_size = paged ? r->page_size : SIZE_MAX, page = paged ? first / page_size : 0;
    size_t start = first - origin, stop = min_size(limit - origin, TILE_OFFSETS);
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
    for (size_t i = stop; i < TILE_OFFSETS; i++)
        offsets[i] = offsets[stop - 1];
}

static matrix at_offsets(const kv_rows *r, size_t origin, const ptrdiff_t *offsets) {
    char *start = r->pages.dtype || !r->rows.dtype ? r->rows.data : matrix_row(&r->rows, origin);
    return (matrix){start, r->rows.dtype, 0, r->rows.column_stride, offsets};
}

key_tile locate_tile(panel *p, size_t origin, size_t first, size_t end, size_t limit) {
    const kv_rows *k = &p->k, *v = &p->v;
    bool alike = v->rows.row_stride == k->rows.row_stride && v->page_stride == k->page_stride;
    /* Without pages, whole tiles differ only in where they start. */
    bool whole = !k->pages.dtype && end - first == KEY_TILE;
    if (!whole || !p->offsets_regular) {
        find_offsets(k, origin, first, limit, p->key_offsets);
        if (!alike && v->rows.dtype)
            find_offsets(v, origin, first, limit, p->value_offsets);
    }
    p->offsets_regular = whole;
    return (key_tile){at_offsets(k, origin, p->key_offsets),
                      at_offsets(v, origin, alike ? p->key_offsets : p->value_offsets),
                      first - origin, end - origin};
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
