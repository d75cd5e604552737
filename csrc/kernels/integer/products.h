/* The matrix product of integer attention. One microkernel gives both the scores and the sums of
 * values: the page's words lie across the lanes, and a word of each row is broadcast. */
#pragma once

#include "kernels/vector.h"

enum { INTEGER_ROWS = 4, MOST_VECTORS = 4 };

/* out[row][column] = base[row][column] * base_factors[row] + scale * (rows[row] . columns[column]),
 * where the scale is the row's times the column's. */
typedef struct {
    rounded_rows rows;
    const char *columns; /* in bands of 16, as K and V are */
    size_t band_bytes, words;
    const float *column_scales, *base, *base_factors;
    float *out;
    size_t base_pitch, out_pitch;
    /* While it reads one part of the page, it fetches the next in address order. */
    uintptr_t ahead, ahead_step;
} product;

/* Without byte products, a row keeps 16 bits, so two of its words meet each word of a page. */
TEMPLATE bool widens(size_t bytes) { return bytes == 1 && !BYTE_PRODUCTS; }
TEMPLATE size_t row_bytes_per_word(size_t bytes) { return (widens(bytes) ? 2 : 1) * WORD_BYTES; }

/* Readies a page's words for the first or second word of a row that they meet. */
TEMPLATE iwords operand(size_t bytes, bool of_keys, iwords stored, int half) {
#if BYTE_PRODUCTS
    (void)half;
    (void)of_keys;
    return bytes == 1 ? iready_bytes(stored) : stored;
#else
    return bytes == 1 ? iwiden_bytes(stored, half, !of_keys) : stored;
#endif
}

TEMPLATE isum multiply_add(size_t bytes, bool of_keys, isum sum, iwords row, iwords column) {
#if BYTE_PRODUCTS
    if (bytes == 1)
        return of_keys ? idot_keys(sum, column, row) : idot_values(sum, column, row);
#endif
    (void)bytes;
    (void)of_keys;
    return idot(sum, row, column);
}

TEMPLATE void multiply_word(size_t bytes, bool of_keys, int rows, int vectors, size_t row_bytes,
                            size_t band_bytes, const char *a, const char *b, int half,
                            isum sums[INTEGER_ROWS][MOST_VECTORS]) {
    iwords columns[MOST_VECTORS];
    EACH(j, vectors) {
        const char *words =
            b + j * LANES / WORDS_PER_LINE * band_bytes + j * LANES % WORDS_PER_LINE * WORD_BYTES;
        columns[j] = operand(bytes, of_keys, iload(words), half);
    }
    EACH(i, rows) {
        iwords word = isplat(a + i * row_bytes);
        EACH(j, vectors)
            sums[i][j] = multiply_add(bytes, of_keys, sums[i][j], word, columns[j]);
    }
}

TEMPLATE void integer_microkernel(size_t bytes, bool of_keys, bool fetches, int rows, int vectors,
                                  product *p, size_t row, size_t column) {
    size_t row_bytes = p->rows.row_bytes, band_bytes = p->band_bytes,
           step = row_bytes_per_word(bytes);
    const char *a = p->rows.numbers + row * row_bytes, *end = a + p->words * step;
    const char *b =
        p->columns + column / WORDS_PER_LINE * band_bytes + column % WORDS_PER_LINE * WORD_BYTES;
    uintptr_t ahead = p->ahead, ahead_step = p->ahead_step * (size_t)vectors;
    bool has_offsets = bytes == 1 && of_keys != FLIPS_BYTES;
    int lines_fetched = fetches ? (vectors * LANES + WORDS_PER_LINE - 1) / WORDS_PER_LINE : 0;
    isum sums[INTEGER_ROWS][MOST_VECTORS];
    EACH(i, rows)
        EACH(j, vectors)
            sums[i][j] = istart(has_offsets ? p->rows.offsets[row + i] : 0);

    /* Two words of each row to a turn. More would not leave AVX2 enough registers. */
    for (; a + WORD_BYTES < end; a += 2 * WORD_BYTES) {
        EACH(half, 2) {
            if (half == 0 || !widens(bytes)) {
                EACH(line, lines_fetched)
                    PREFETCH_TO_L2(ahead + (size_t)line * CACHE_LINE);
                ahead += ahead_step;
            }
            multiply_word(bytes, of_keys, rows, vectors, row_bytes, band_bytes,
                          a + half * WORD_BYTES, b, half, sums);
            b += half == 1 || !widens(bytes) ? CACHE_LINE : 0;
        }
    }
    if (!widens(bytes) && a < end)
        multiply_word(bytes, of_keys, rows, vectors, row_bytes, band_bytes, a, b, 0, sums);
    p->ahead = ahead;

    /* Copies, which the stores can't change. */
    const float *column_scales = p->column_scales + column;
    const float *row_scales = p->rows.scales + row, *base_factors = p->base_factors + row;
    size_t base_pitch = p->base_pitch, out_pitch = p->out_pitch;
    const float *base = p->base + row * base_pitch + column;
    float *out = p->out + row * out_pitch + column;
    EACH(i, rows) {
        vec row_scale = vsplat(row_scales[i]), base_factor = vsplat(base_factors[i]);
        EACH(j, vectors) {
            vec scale = vmul(row_scale, vload(column_scales + j * LANES));
            vec earlier = vmul(vload(base + i * base_pitch + j * LANES), base_factor);
            vstore(out + i * out_pitch + j * LANES, vfma(ito_real(sums[i][j]), scale, earlier));
        }
    }
}

TEMPLATE void multiply_columns(size_t bytes, bool of_keys, int vectors, product *p, size_t rows,
                               size_t column) {
    size_t row = 0;
    for (; row + INTEGER_ROWS <= rows; row += INTEGER_ROWS) {
        if (p->ahead_step)
            integer_microkernel(bytes, of_keys, true, INTEGER_ROWS, vectors, p, row, column);
        else
            integer_microkernel(bytes, of_keys, false, INTEGER_ROWS, vectors, p, row, column);
    }
    if (rows - row == 3)
        integer_microkernel(bytes, of_keys, true, 3, vectors, p, row, column);
    else if (rows - row == 2)
        integer_microkernel(bytes, of_keys, true, 2, vectors, p, row, column);
    else if (rows - row == 1)
        integer_microkernel(bytes, of_keys, true, 1, vectors, p, row, column);
}

TEMPLATE void multiply_as(size_t bytes, bool of_keys, product *p, size_t rows, size_t column,
                          size_t end) {
    size_t width = INTEGER_VECTORS(bytes) * LANES;
    while (column < end) {
        bool wide = column % min_size(width, WORDS_PER_LINE) == 0 && column + width - LANES < end;
        if (wide)
            multiply_columns(bytes, of_keys, INTEGER_VECTORS(bytes), p, rows, column);
        else
            multiply_columns(bytes, of_keys, 1, p, rows, column);
        column += wide ? width : LANES;
    }
}

/* Each takes columns [first, end), in whole vectors. */
static NOINLINE void multiply_keys(size_t bytes, product *p, size_t rows, size_t first,
                                   size_t end) {
    if (bytes == 1)
        multiply_as(1, true, p, rows, first, end);
    else
        multiply_as(2, true, p, rows, first, end);
}

static NOINLINE void multiply_values(size_t bytes, product *p, size_t rows, size_t first,
                                     size_t end) {
    if (bytes == 1)
        multiply_as(1, false, p, rows, first, end);
    else
        multiply_as(2, false, p, rows, first, end);
}
