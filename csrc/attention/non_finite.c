/* Keeps the NaNs and infinities of float keys and values from the rows that they are hidden from.
 */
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

void add_non_finite(const panel *p, size_t origin, const key_tile *located) {
    const kernel_table *table = p->job->table;
    size_t dim = p->job->source->value_dim;
    float *value = p->buffers.packed_values;
    for (size_t key = located->first; key < located->end; key++) {
        matrix original = submatrix(&located->values, key, 0);
        table->f32->read(&original, 1, dim, value, 0);
        if (table->attention->largest(value, 1, dim, 0) < INFINITY)
            continue;
        for (size_t row = 0; row < p->rows; row++) {
            bool seen = row_sees(p, row, origin + key);
            for (size_t i = 0; seen && i < dim; i++)
                if (!isfinite(value[i])) /* No weight would change it. */
                    p->state.accumulator[accumulator_index(p, row, i)] += value[i];
        }
    }
}

float bound_float_keys(panel *p, size_t origin, size_t first, size_t end) {
    const attention_job *job = p->job;
    size_t key_dim = job->source->key_dim, value_dim = job->source->value_dim;
    key_tile tile;
    locate_tile(p, origin, first, end, &tile);
    matrix k = pack_rows(p, &p->k, &tile.keys, &tile, key_dim, p->buffers.packed_keys);
    matrix v = pack_rows(p, &p->v, &tile.values, &tile, value_dim, p->buffers.packed_values);
    const attention_kernels *kernels = job->table->attention;
    if (kernels->largest((float *)matrix_row(&v, tile.first), end - first, value_dim,
                         job->value_pitch) == INFINITY)
        return INFINITY;
    return kernels->largest((float *)matrix_row(&k, tile.first), end - first, key_dim,
                            job->key_pitch);
}
