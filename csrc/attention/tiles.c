/* Takes a panel through its keys, a tile at a time. */
#include "attention/job.h"

enum { TILE_OFFSETS = KEY_TILE + LOOKAHEAD + TILE_OVERSHOOT };

/* Keys [first, end) of the tile that starts at key `origin`, and where K and V hold them. */
typedef struct {
    size_t origin;
    key_tile tile;
    ptrdiff_t key_offsets[TILE_OFFSETS], value_offsets[TILE_OFFSETS];
} located_tile;

/* Offsets of keys [first, end), counted from the tile's start. The rest repeat the nearest. */
static matrix locate_rows(const attention_job *job, const panel *p, const ps_array *cache,
                          const char *head, size_t first, size_t end, ptrdiff_t *offsets) {
    ptrdiff_t stride = axis_stride(cache, -2), page_stride = axis_stride(cache, -4);
    size_t page_size = job->block_table.dtype ? axis_size(cache, -2) : SIZE_MAX;
    row_view pages = {(char *)p->pages, job->block_table.dtype, axis_stride(&job->block_table, -1),
                      0};
    size_t page = pages.dtype ? first / page_size : 0, slot = first - page * page_size;
    size_t start = first % KEY_TILE, stop = min_size(start + (end - first), TILE_OFFSETS);
    for (size_t i = start; i < stop; page++, slot = 0) {
        ptrdiff_t offset = (ptrdiff_t)slot * stride;
        if (pages.dtype)
            offset += (ptrdiff_t)integer_at(&pages, page) * page_stride;
        for (size_t page_end = i + min_size(stop - i, page_size - slot); i < page_end; i++) {
            offsets[i] = offset;
            offset += stride;
        }
    }
    for (size_t i = 0; i < start; i++)
        offsets[i] = offsets[start];
    for (size_t i = stop; i < TILE_OFFSETS; i++)
        offsets[i] = offsets[stop - 1];
    return (matrix){(char *)head, cache->dtype, 0, axis_stride(cache, -1), offsets};
}

/* Finds the first tile of keys [first, end). */
static void locate(const attention_job *job, const panel *p, size_t first, size_t end,
                   located_tile *at) {
    at->origin = first / KEY_TILE * KEY_TILE;
    at->tile.first = first - at->origin;
    at->tile.end = min_size(end - at->origin, KEY_TILE);
    at->tile.keys = locate_rows(job, p, &job->k, p->k, first, end, at->key_offsets);
    const ps_array *k = &job->k, *v = &job->v;
    if (axis_stride(v, -2) == axis_stride(k, -2) && axis_stride(v, -4) == axis_stride(k, -4))
        at->tile.values = (matrix){(char *)p->v, v->dtype, 0, axis_stride(v, -1), at->key_offsets};
    else if (v->dtype)
        at->tile.values = locate_rows(job, p, v, p->v, first, end, at->value_offsets);
}

/* Moves on to the next tile of the keys before `end`. False if there is none. */
static bool advance(const attention_job *job, const panel *p, size_t end, located_tile *at) {
    size_t first = at->origin + KEY_TILE;
    if (first >= end)
        return false;
    /* Without pages, whole tiles differ only in where they start. */
    if (job->block_table.dtype || at->tile.first || end - first < KEY_TILE) {
        locate(job, p, first, end, at);
        return true;
    }
    at->origin = first;
    at->tile.keys.data += KEY_TILE * axis_stride(&job->k, -2);
    at->tile.values.data += KEY_TILE * axis_stride(&job->v, -2);
    return true;
}

static bool narrow_can_read(const attention_job *job, const matrix *m, size_t dim) {
    return m->dtype != PS_F64 && m->column_stride == dtype_size(m->dtype) &&
           dim >= job->kernels->lanes;
}

/* Copies a tile's rows of K or V to a buffer, as floats. */
static matrix pack(const attention_job *job, const matrix *from, const key_tile *tile, size_t dim,
                   float *buffer, ptrdiff_t offsets[TILE_OFFSETS]) {
    size_t pitch = padded_pitch(dim + TILE_OVERSHOOT);
    matrix rows = submatrix(from, tile->first, 0);
    job->real->read(&rows, tile->end - tile->first, dim, buffer + tile->first * pitch, pitch);
    ptrdiff_t stride = (ptrdiff_t)(pitch * sizeof(float));
    for (int i = 0; i < TILE_OFFSETS && !job->wide; i++)
        offsets[i] = (i < KEY_TILE ? i : 0) * stride;
    return (matrix){(char *)buffer, PS_F32, stride, sizeof(float), job->wide ? NULL : offsets};
}

static float *total_at(const attention_job *job, const attention_workspace *w, size_t row,
                       size_t dim) {
    if (!job->wide)
        return w->state.totals + row * job->value_pitch + dim;
    size_t lane = row % job->block_rows;
    return w->kernel_totals + (row - lane) * job->value_pitch + dim * job->block_rows + lane;
}

/* A hidden key has weight 0, but 0 * NaN is NaN. So where a tile hides keys, values that are not
 * finite are cleared from the packed copy, and later added to only the rows that see them. */
static bool clear_non_finite(const attention_job *job, const key_tile *tile) {
    float *values = (float *)matrix_row(&tile->values, tile->first);
    size_t keys = tile->end - tile->first;
    if (job->kernels->all_finite(values, keys, job->value_dim, job->value_pitch))
        return false;
    for (; keys--; values += job->value_pitch)
        for (size_t dim = 0; dim < job->value_dim; dim++)
            values[dim] = isfinite(values[dim]) ? values[dim] : 0;
    return true;
}

static void add_non_finite(const attention_job *job, const panel *p, const located_tile *at,
                           const attention_workspace *w) {
    float *value = w->packed_values;
    for (size_t key = at->tile.first; key < at->tile.end; key++) {
        matrix original = submatrix(&at->tile.values, key, 0);
        job->real->read(&original, 1, job->value_dim, value, 0);
        if (job->kernels->all_finite(value, 1, job->value_dim, 0))
            continue;
        for (size_t row = 0; row < p->rows; row++) {
            bool seen = row_sees(p, w, row, at->origin + key);
            for (size_t dim = 0; seen && dim < job->value_dim; dim++)
                if (!isfinite(value[dim])) /* No weight would change it. */
                    *total_at(job, w, row, dim) += value[dim];
        }
    }
}

static query_block block_at(const attention_job *job, const panel *p, size_t row,
                            const attention_workspace *w) {
    return (query_block){.rows = min_size(job->block_rows, p->rows - row),
                         .key_dim = job->key_dim,
                         .value_dim = job->value_dim,
                         .query_pitch = job->key_pitch,
                         .total_pitch = job->value_pitch,
                         .queries = w->queries + row * job->key_pitch,
                         .scores = w->scores,
                         .max = w->state.max + row,
                         .sum = w->state.sum + row,
                         .totals = (job->wide ? w->kernel_totals : w->state.totals) +
                                   row * job->value_pitch,
                         .tile_totals = w->kernel_totals};
}

static void attend_tile(const attention_job *job, const panel *p, const located_tile *at,
                        const attention_workspace *w) {
    key_tile tile = at->tile;
    size_t origin = at->origin, first = origin + tile.first, end = origin + tile.end;
    bool hides = p->span.masked || first < p->span.plain_first || end > p->span.plain_end;
    ptrdiff_t offsets[2][TILE_OFFSETS];
    if (job->wide || !narrow_can_read(job, &tile.keys, job->key_dim))
        tile.keys = pack(job, &tile.keys, &tile, job->key_dim, w->packed_keys, offsets[0]);
    if (job->wide || hides || !narrow_can_read(job, &tile.values, job->value_dim))
        tile.values = pack(job, &tile.values, &tile, job->value_dim, w->packed_values, offsets[1]);
    bool cleared = hides && clear_non_finite(job, &tile);

    for (size_t row = 0, index = 0; row < p->rows; row += job->block_rows, index++) {
        const joint_span *span = &w->block_spans[index];
        if (span->first >= end || span->end <= first)
            continue;
        tile.first = max_size(first, span->first) - origin;
        tile.end = min_size(end, span->end) - origin;
        score_rule rule;
        make_rule(job, p, index, origin, &tile, w, &rule);
        query_block block = block_at(job, p, row, w);
        (job->wide ? job->kernels->wide_tile : job->kernels->narrow_tile)(&block, &tile, &rule);
    }
    if (cleared)
        add_non_finite(job, p, at, w);
}

/* Loads the queries, times the scale. */
static void load_queries(const attention_job *job, const panel *p, const attention_workspace *w) {
    for (size_t row = 0; row < p->rows; row += job->block_rows) {
        size_t rows = min_size(job->block_rows, p->rows - row);
        matrix q = submatrix(&p->q, row, 0);
        float *queries = w->queries + row * job->key_pitch;
        if (job->wide) {
            job->real->read_transposed(&q, rows, job->key_dim, queries, job->block_rows);
            job->real->scale(queries, job->key_dim * job->block_rows, job->scale);
        } else {
            job->real->read(&q, rows, job->key_dim, queries, job->key_pitch);
            for (size_t i = 0; i < rows; i++)
                job->real->scale(queries + i * job->key_pitch, job->key_dim, job->scale);
        }
    }
}

void attend(const attention_job *job, const panel *p, size_t first, size_t end,
            const attention_workspace *w) {
    size_t rows = round_up(p->rows, job->block_rows);
    for (size_t row = 0; row < rows; row++) {
        w->state.max[row] = -INFINITY;
        w->state.sum[row] = 0;
    }
    size_t bytes = rows * job->value_pitch * sizeof(float);
    memset(w->kernel_totals, 0, bytes);
    if (!job->wide)
        memset(w->state.totals, 0, bytes);
    first = max_size(first, p->span.first);
    end = min_size(end, p->span.end);
    if (first < end) {
        load_queries(job, p, w);
        located_tile at;
        locate(job, p, first, end, &at);
        do
            attend_tile(job, p, &at, w);
        while (advance(job, p, end, &at));
    }
    for (size_t row = 0; row < p->rows && job->wide; row += job->block_rows) {
        matrix totals = {(char *)(w->state.totals + row * job->value_pitch), PS_F32,
                         (ptrdiff_t)(job->value_pitch * sizeof(float)), sizeof(float), NULL};
        job->real->write_transposed(&totals, job->block_rows, job->value_dim,
                                    w->kernel_totals + row * job->value_pitch, job->block_rows);
    }
}

void score_all_keys(const attention_job *job, const panel *p, const attention_workspace *w) {
    load_queries(job, p, w);
    query_block block = block_at(job, p, 0, w);
    located_tile at;
    for (size_t first = p->span.first; first < p->span.end; first = at.origin + KEY_TILE) {
        locate(job, p, first, p->span.end, &at);
        key_tile tile = at.tile;
        ptrdiff_t offsets[TILE_OFFSETS];
        if (!narrow_can_read(job, &tile.keys, job->key_dim))
            tile.keys = pack(job, &tile.keys, &tile, job->key_dim, w->packed_keys, offsets);
        score_rule rule;
        make_rule(job, p, 0, at.origin, &tile, w, &rule);
        job->kernels->narrow_scores(&block, &tile, &rule);
        for (size_t row = 0; row < p->rows; row++)
            memcpy(w->weights + row * padded_pitch(job->keys) + first,
                   w->scores + row * KEY_TILE + tile.first,
                   (tile.end - tile.first) * sizeof(float));
    }
}
