/* Finds a tile of float keys and values, and copies it where a kernel can't read it in place. */
#include "attention/float_tiles.h"

static ptrdiff_t tile_start(const kv_rows *r, size_t origin) {
    return r->pages.dtype ? 0 : (ptrdiff_t)origin * r->rows.row_stride;
}

static size_t lookahead(const panel *p) {
    return min_size(LOOKAHEAD, round_up(p->window_keys.end - p->window_keys.first, 4));
}

/* Lists the rows of keys [first, end) and those that will be read next, which after the last key
 * are the first of the next task's heads. Groups of four are filled up with the nearest key. */
static void list_rows(const panel *p, const kv_rows *r, size_t origin, size_t first, size_t end,
                      ptrdiff_t offsets[TILE_OFFSETS]) {
    size_t count = round_up(end - origin, 4) + lookahead(p), start = first - origin;
    size_t i = min_size(count, p->window_keys.end - origin), step = p->plan->heads_together;
    assert(p->window_keys.first <= first && first < end && end <= p->window_keys.end);
    ptrdiff_t shift = -tile_start(r, origin);
    find_offsets(r, first, origin + i, shift, offsets + start);
    for (size_t before = start / 4 * 4; before < start; before++)
        offsets[before] = offsets[start];
    for (; i % 4; i++)
        offsets[i] = offsets[i - 1];
    if (i < count && (!r->pages.dtype || p->kv_head + step < p->job->source->kv_heads)) {
        size_t more = min_size(count - i, p->window_keys.end - p->window_keys.first);
        find_offsets(r, p->window_keys.first, p->window_keys.first + more,
                     shift + (ptrdiff_t)step * r->head_stride, offsets + i);
        i += more;
    }
    for (; i <= count; i++)
        offsets[i] = offsets[i - 1];
}

static matrix at_offsets(const kv_rows *r, size_t origin, const ptrdiff_t *offsets) {
    char *start = r->rows.dtype ? r->rows.data + tile_start(r, origin) : NULL;
    return (matrix){start, r->rows.dtype, 0, r->rows.column_stride, offsets};
}

void locate_tile(panel *p, size_t origin, size_t first, size_t end, key_tile *tile) {
    const kv_rows *k = &p->k, *v = &p->v;
    bool alike = v->rows.row_stride == k->rows.row_stride && v->page_stride == k->page_stride &&
                 v->head_stride == k->head_stride;
    ptrdiff_t *of_keys = p->key_offsets, *of_values = alike ? of_keys : p->value_offsets;
    /* Without pages, whole tiles differ only in where they start. */
    bool regular =
        !k->pages.dtype && end - first == KEY_TILE && end + LOOKAHEAD <= p->window_keys.end;
    if (!(regular && p->offsets_regular)) {
        list_rows(p, k, origin, first, end, of_keys);
        if (!alike && v->rows.dtype)
            list_rows(p, v, origin, first, end, of_values);
    }
    p->offsets_regular = regular;
    tile->keys = at_offsets(k, origin, of_keys);
    tile->values = at_offsets(v, origin, of_values);
    tile->first = first - origin;
    tile->end = end - origin;
    tile->keys_ahead = of_keys + lookahead(p);
    tile->values_ahead = of_values + lookahead(p);
}

matrix find_tokens(const kv_rows *source, size_t first, size_t count, ptrdiff_t *offsets) {
    if (!source->pages.dtype)
        return submatrix(&source->rows, first, 0);
    matrix rows = source->rows;
    find_offsets(source, first, first + count, 0, offsets);
    rows.row_offsets = offsets;
    return rows;
}

void read_tokens(const panel *p, const kv_rows *source, size_t first, size_t count, size_t dim,
                 float *to, size_t pitch) {
    assert(count <= PAGE_TOKENS);
    ptrdiff_t offsets[PAGE_TOKENS];
    matrix rows = find_tokens(source, first, count, offsets);
    p->job->table->f32->read(&rows, count, dim, to, pitch);
}

matrix pack_tile(const panel *p, const kv_rows *source, size_t origin, size_t first, size_t end) {
    bool are_keys = source == &p->k;
    size_t dim = are_keys ? p->job->source->key_dim : p->job->source->value_dim;
    size_t pitch = are_keys ? p->job->key_pitch : p->job->value_pitch;
    float *buffer = are_keys ? p->buffers.packed_keys : p->buffers.packed_values;
    read_tokens(p, source, first, end - first, dim, buffer + (first - origin) * pitch, pitch);
    return (matrix){(char *)buffer, PS_F32, (ptrdiff_t)(pitch * sizeof(float)), sizeof(float),
                    NULL};
}
