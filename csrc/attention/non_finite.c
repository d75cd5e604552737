/* Keeps the NaNs and infinities of float keys and values from rows that they are hidden from. */
#include "attention/float_tiles.h"
#include "attention/visibility.h"

bool clear_non_finite(const panel *p, const key_tile *tile) {
    size_t keys = tile->end - tile->first, dim = p->job->source->value_dim,
           pitch = p->job->value_pitch;
    float *values = p->buffers.packed_values + tile->first * pitch;
    if (p->job->table->attention->largest(values, keys, dim, pitch) < INFINITY)
        return false;
    for (; keys--; values += pitch)
        for (size_t i = 0; i < dim; i++)
            values[i] = isfinite(values[i]) ? values[i] : 0;
    return true;
}

void add_non_finite(const panel *p, size_t first_row, size_t first, size_t end) {
    size_t dim = p->job->source->value_dim;
    float *value = p->buffers.packed_values;
    for (size_t key = first; key < end; key++) {
        read_tokens(p, &p->v, key, 1, dim, value, 0);
        if (p->job->table->attention->largest(value, 1, dim, 0) < INFINITY)
            continue;
        for (size_t row = first_row; row < first_row + rows_of_block(p, first_row); row++) {
            bool seen = row_sees(p, row, key);
            for (size_t i = 0; seen && i < dim; i++)
                if (!isfinite(value[i])) /* No weight would change it. */
                    p->state.accumulator[accumulator_index(p, row, i)] += value[i];
        }
    }
}

static float largest_in(const panel *p, const kv_rows *source, size_t first, size_t end,
                        size_t dim) {
    matrix packed = pack_tile(p, source, first, first, end);
    return p->job->table->attention->largest((float *)packed.data, end - first, dim,
                                             (size_t)packed.row_stride / sizeof(float));
}

float bound_float_keys(panel *p, size_t first, size_t end) {
    return largest_in(p, &p->v, first, end, p->job->source->value_dim) == INFINITY
               ? INFINITY
               : largest_in(p, &p->k, first, end, p->job->source->key_dim);
}
