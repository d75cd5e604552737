#include "sampling/logits.h"

bool logits_are_ready(const logits_source *source) {
    matrix row = row_from(&source->logits, 0);
    return is_c_array(&row, 0, PS_F32) && !source->allowed.dtype;
}

/* Words past the end of a bitmask ban their tokens. */
static void read_bits(const row_view *bitmask, size_t first, uint32_t bits[LOGITS_PIECE / 32]) {
    for (size_t i = 0, word = first / 32; i < LOGITS_PIECE / 32; i++, word++)
        bits[i] = word < bitmask->length ? (uint32_t)integer_at(bitmask, word) : 0;
}

void read_allowed_piece(const kernel_table *table, const real_kernels *real,
                        const logits_source *source, size_t first, size_t n, void *to) {
    const row_view *allowed = &source->allowed;
    matrix piece = row_from(&source->logits, first);
    real->read(&piece, 1, n, to, 0);
    if (allowed->dtype == PS_BOOL) {
        double biases[LOGITS_PIECE];
        matrix flags = row_from(allowed, first);
        real->read(&flags, 1, n, biases, 0);
        real->hide(to, biases, n);
    } else if (allowed->dtype) {
        uint32_t bits[LOGITS_PIECE / 32];
        read_bits(allowed, first, bits);
        if (real->dtype == PS_F32)
            table->sampling->ban(to, n, bits);
        for (size_t i = 0; real->dtype == PS_F64 && i < n; i++)
            ((double *)to)[i] = bits[i / 32] >> i % 32 & 1 ? ((double *)to)[i] : -INFINITY;
    }
}

static void read_allowed_row(const kernel_table *table, const real_kernels *real,
                             const logits_source *source, void *to) {
    size_t length = source->logits.length, size = (size_t)dtype_size(real->dtype);
    for (size_t first = 0; first < length; first += LOGITS_PIECE)
        read_allowed_piece(table, real, source, first, min_size(length - first, LOGITS_PIECE),
                           (char *)to + first * size);
}

void load_logits(const kernel_table *table, const logits_source *source, float *to) {
    read_allowed_row(table, table->f32, source, to);
    if (source->penalties)
        penalise_floats(source->penalties, to);
}

void load_double_logits(const kernel_table *table, const logits_source *source, double unit,
                        double *exact, float *to) {
    size_t n = source->logits.length;
    read_allowed_row(table, table->f64, source, exact);
    if (source->penalties)
        penalise_doubles(source->penalties, exact);
    double max = table->f64->maximum(exact, n);
    table->sampling->narrow_logits(exact, n, isfinite(max) ? max : 0, unit, to);
}
