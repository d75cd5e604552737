/* Moves strided data of any type into and out of the plain buffers that kernels work on. */
#pragma once

#include "kernels/vector.h"

/* Calls function(dtype, ...) with a constant dtype. */
#define WITH_DTYPE(dtype, function, ...)                                                           \
    ((dtype) == PS_F32    ? function(PS_F32, __VA_ARGS__)                                          \
     : (dtype) == PS_F64  ? function(PS_F64, __VA_ARGS__)                                          \
     : (dtype) == PS_F16  ? function(PS_F16, __VA_ARGS__)                                          \
     : (dtype) == PS_BF16 ? function(PS_BF16, __VA_ARGS__)                                         \
                          : function(PS_BOOL, __VA_ARGS__))

TEMPLATE void gather_as(ps_dtype dtype, const char *from, ptrdiff_t stride, size_t n, real *to) {
    for (size_t i = 0; i < n; i++)
        to[i] = (real)read_real(dtype, from + (ptrdiff_t)i * stride);
}

TEMPLATE void scatter_as(ps_dtype dtype, char *to, ptrdiff_t stride, size_t n, const real *from) {
    for (size_t i = 0; i < n; i++)
        write_real(dtype, to + (ptrdiff_t)i * stride, from[i]);
}

static NOINLINE void gather(ps_dtype dtype, const char *from, ptrdiff_t stride, size_t n,
                            real *to) {
    if (n % LANES)
        vstore(to + n - n % LANES, vzero());
    WITH_DTYPE(dtype, gather_as, from, stride, n, to);
}

static NOINLINE void scatter(ps_dtype dtype, char *to, ptrdiff_t stride, size_t n,
                             const real *from) {
    WITH_DTYPE(dtype, scatter_as, to, stride, n, from);
}

/* A whole vector of adjacent elements. */
TEMPLATE vec vload_as(ps_dtype dtype, const char *from) {
    if (dtype == REAL_DTYPE)
        return vload(from);
#ifdef HAS_LOAD_FLOATS
    if (dtype == PS_F32)
        return vload_floats(from);
#endif
#ifndef PS_DOUBLE
    if (dtype != PS_F64)
        return dtype == PS_F16    ? vload_f16(from)
               : dtype == PS_BF16 ? vload_bf16(from)
                                  : vload_bool(from);
#endif
    real lanes[LANES];
    gather_as(dtype, from, dtype_size(dtype), LANES, lanes);
    return vload(lanes);
}

TEMPLATE void vstore_as(ps_dtype dtype, char *to, vec a) {
    real lanes[LANES];
    if (dtype == REAL_DTYPE) {
        vstore(to, a);
#ifdef HAS_LOAD_FLOATS
    } else if (dtype == PS_F32) {
        vstore_floats(to, a);
#endif
#ifndef PS_DOUBLE
    } else if (dtype == PS_F16) {
        vstore_f16(to, a);
    } else if (dtype == PS_BF16) {
#ifdef HAS_STORE_BF16
        vstore_bf16(to, a);
#else /* Compilers vectorise this. */
        uint32_t bits[LANES];
        uint16_t halves[LANES];
        vstore(bits, vselect(vequal(a, a), a, vsplat(NAN)));
        for (int i = 0; i < LANES; i++)
            halves[i] = (uint16_t)round_off(bits[i], 16);
        memcpy(to, halves, sizeof halves);
#endif
#endif
    } else {
        vstore(lanes, a);
        scatter_as(dtype, to, dtype_size(dtype), LANES, lanes);
    }
}

TEMPLATE void read_rows_as(ps_dtype dtype, matrix m, size_t rows, size_t columns, real *to,
                           size_t pitch) {
    ptrdiff_t size = dtype_size(dtype);
    for (size_t row = 0; row < rows; row++, to += pitch) {
        const char *from = matrix_row(&m, row);
        if (m.column_stride != size) {
            gather(dtype, from, m.column_stride, columns, to);
            continue;
        }
        size_t i = 0;
        for (; i + LANES <= columns; i += LANES, from += LANES * size)
            vstore(to + i, vload_as(dtype, from));
        if (i < columns && dtype == REAL_DTYPE)
            vstore(to + i, vload_first(from, columns - i));
        else if (i < columns)
            gather(dtype, from, size, columns - i, to + i);
    }
}

TEMPLATE void write_rows_as(ps_dtype dtype, matrix m, size_t rows, size_t columns, const real *from,
                            size_t pitch) {
    ptrdiff_t size = dtype_size(dtype);
    for (size_t row = 0; row < rows; row++, from += pitch) {
        char *to = matrix_row(&m, row);
        if (m.column_stride != size) {
            scatter(dtype, to, m.column_stride, columns, from);
            continue;
        }
        size_t i = 0;
        for (; i + LANES <= columns; i += LANES, to += LANES * size)
            vstore_as(dtype, to, vload(from + i));
        if (i < columns && dtype == REAL_DTYPE)
            vstore_first(to, vload(from + i), columns - i);
        else if (i < columns)
            scatter(dtype, to, size, columns - i, from + i);
    }
}

static void copy_in(const matrix *from, size_t rows, size_t columns, real *to, size_t pitch) {
    WITH_DTYPE(from->dtype, read_rows_as, *from, rows, columns, to, pitch);
}

static void copy_out(const matrix *to, size_t rows, size_t columns, real *from, size_t pitch) {
    WITH_DTYPE(to->dtype, write_rows_as, *to, rows, columns, from, pitch);
}

/* Transposing goes band by band: up to LANES rows, a square at a time. A type other than `real`
 * can only be read, in whole squares. */
TEMPLATE void move_square(ps_dtype dtype, bool reading, char *const band[LANES], size_t rows,
                          size_t column, size_t columns, real *buffer, size_t pitch) {
    vec square[LANES];
    size_t start = column * (size_t)dtype_size(dtype);
    EACH(i, LANES)
        square[i] = (size_t)i >= (reading ? rows : columns) ? vzero()
                    : !reading                              ? vload(buffer + (column + i) * pitch)
                    : columns < LANES                       ? vload_first(band[i] + start, columns)
                                                            : vload_as(dtype, band[i] + start);
    vtranspose(square);
    EACH(i, LANES) {
        if (reading && (size_t)i < columns)
            vstore(buffer + (column + i) * pitch, square[i]);
        if (!reading && (size_t)i < rows)
            vstore_up_to(band[i] + start, square[i], columns);
    }
}

TEMPLATE void move_band(ps_dtype dtype, bool reading, char *const band[LANES], size_t rows,
                        size_t columns, real *buffer, size_t pitch) {
    /* The last whole square may overlap the one before it, which is cheaper than a partial one. */
    for (size_t next = 0; next < columns; next += LANES) {
        size_t column = columns < LANES ? 0 : min_size(next, columns - LANES);
        if (rows == LANES && columns >= LANES)
            move_square(dtype, reading, band, LANES, column, LANES, buffer, pitch);
        else
            move_square(dtype, reading, band, rows, column, columns - column, buffer, pitch);
    }
}

/* The CPU foresees neither short rows that lie far apart, nor the next batch of adjacent ones. */
TEMPLATE void prefetch_band(const matrix *m, size_t row, size_t rows, size_t columns) {
    size_t bytes = columns * (size_t)m->column_stride;
    if (m->row_offsets || m->column_stride != dtype_size(m->dtype) ||
        bytes > MOST_FETCHED_ROW_BYTES)
        return;
    if ((size_t)m->row_stride == bytes) {
        for (size_t byte = 0; byte < LANES * bytes; byte += CACHE_LINE)
            PREFETCH_TO_L2((uintptr_t)matrix_row(m, row) + rows * bytes + byte);
        return;
    }
    for (size_t i = row + ROWS_AHEAD; i < min_size(row + ROWS_AHEAD + LANES, rows); i++)
        for (size_t byte = 0; byte < bytes + CACHE_LINE - 1; byte += CACHE_LINE)
            PREFETCH_TO_L2((uintptr_t)matrix_row(m, i) + byte);
}

/* Where a square would be mostly empty, or must be gathered first, single elements are quicker. */
TEMPLATE void move_singly(ps_dtype dtype, bool reading, matrix m, size_t rows, size_t columns,
                          real *buffer, size_t pitch) {
    for (size_t column = 0; column < columns;
         column++, buffer += pitch, m.data += m.column_stride) {
        if (reading && rows % LANES)
            vstore(buffer + rows - rows % LANES, vzero());
        UNROLL_BY(4)
        for (size_t row = 0; row < rows; row++) {
            if (reading)
                buffer[row] = (real)read_real(dtype, matrix_row(&m, row));
            else
                write_real(dtype, matrix_row(&m, row), buffer[row]);
        }
    }
}

/* Rows that are strided, of another type or short of a band pass through a small buffer, a piece at
 * a time. */
TEMPLATE void move_transposed(bool reading, const matrix *m, size_t rows, size_t columns,
                              real *buffer, size_t pitch) {
    enum { PIECE = 64 };
    real staged[LANES][PIECE];
    bool native = m->dtype == REAL_DTYPE && m->column_stride == sizeof(real);
    bool widens =
        reading && sizeof(real) == 8 && m->dtype == PS_F32 && m->column_stride == sizeof(float);
    bool is_narrow = columns <= LANES / 4 || (columns < LANES && widens);
    if (is_narrow || (m->column_stride != dtype_size(m->dtype) && rows >= columns)) {
        WITH_DTYPE(m->dtype, move_singly, reading, *m, rows, columns, buffer, pitch);
        return;
    }
    matrix own = *m;
    for (size_t row = 0; row < rows; row += LANES) {
        size_t height = min_size(rows - row, LANES);
        prefetch_band(&own, row, rows, columns);
        char *band[LANES];
        if ((native || widens) && height == LANES) {
            EACH(i, LANES)
                band[i] = matrix_row(&own, row + i);
            if (native)
                move_band(REAL_DTYPE, reading, band, LANES, columns, buffer + row, pitch);
            else
                move_band(PS_F32, true, band, LANES, columns, buffer + row, pitch);
            continue;
        }
        for (size_t i = 0; i < LANES; i++)
            band[i] = (char *)staged[i];
        for (size_t column = 0; column < columns; column += PIECE) {
            size_t width = min_size(columns - column, PIECE);
            matrix piece = submatrix(m, row, column);
            if (reading)
                copy_in(&piece, height, width, staged[0], PIECE);
            move_band(REAL_DTYPE, reading, band, height, width, buffer + column * pitch + row,
                      pitch);
            if (!reading)
                copy_out(&piece, height, width, staged[0], PIECE);
        }
    }
}

static void transpose_in(const matrix *from, size_t rows, size_t columns, real *to, size_t pitch) {
    move_transposed(true, from, rows, columns, to, pitch);
}

static void transpose_out(const matrix *to, size_t rows, size_t columns, real *from, size_t pitch) {
    move_transposed(false, to, rows, columns, from, pitch);
}

typedef void mover(const matrix *m, size_t rows, size_t columns, real *buffer, size_t pitch);

/* If the elements of a column lie side by side, and not those of a row, the matrix is better moved
 * as its own transpose. Then copying and transposing trade places. */
TEMPLATE void move(mover *as_it_is, mover *flipped, const matrix *m, size_t rows, size_t columns,
                   const void *buffer, size_t pitch) {
    ptrdiff_t size = dtype_size(m->dtype);
    if (!m->row_offsets && rows > 1 && m->row_stride == size && m->column_stride != size)
        flipped(&(matrix){m->data, m->dtype, m->column_stride, size, NULL}, columns, rows,
                (real *)buffer, pitch);
    else
        as_it_is(m, rows, columns, (real *)buffer, pitch);
}

static void read_rows(const matrix *m, size_t rows, size_t columns, void *to, size_t pitch) {
    assert(rows <= 1 || pitch >= round_up(columns, LANES));
    move(copy_in, transpose_in, m, rows, columns, to, pitch);
}

static void read_transposed(const matrix *m, size_t rows, size_t columns, void *to, size_t pitch) {
    assert(columns <= 1 || pitch >= round_up(rows, LANES));
    move(transpose_in, copy_in, m, rows, columns, to, pitch);
}

static void write_rows(const matrix *m, size_t rows, size_t n, const void *from, size_t pitch) {
    move(copy_out, transpose_out, m, rows, n, from, pitch);
}

static void write_transposed(const matrix *m, size_t rows, size_t n, const void *from,
                             size_t pitch) {
    move(transpose_out, copy_out, m, rows, n, from, pitch);
}
