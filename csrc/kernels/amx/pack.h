/* Splits numbers into bfloat16 parts, and lays those out as slabs, in a single pass. */
#pragma once

#include "kernels/vector.h"

/* Calls function(parts, ...) with a constant count of parts. */
#define WITH_PARTS(parts, function, ...)                                                           \
    ((parts) == 1   ? function(1, __VA_ARGS__)                                                     \
     : (parts) == 2 ? function(2, __VA_ARGS__)                                                     \
                    : function(3, __VA_ARGS__))

/* Stores a vector of words in each part's slab, at the same place as `to` is in the first. They
 * pair neighbours within each vector if `in_order`, and otherwise the lanes of the two. */
TEMPLATE void store_parts(int parts, bool rounds, bool in_order, vec a, vec b, uint32_t *to) {
    EACH(part, parts) {
        vec of_a = rounds ? vround_to_bf16(a) : a, of_b = rounds ? vround_to_bf16(b) : b;
        vstore(to + (size_t)part * SLAB_WORDS,
               in_order ? vpack_bf16(of_a, of_b) : vpair_bf16(of_a, of_b));
        a = vsub(a, rounds ? of_a : vtruncate_to_bf16(a));
        b = vsub(b, rounds ? of_b : vtruncate_to_bf16(b));
    }
}

/* A row is read as words, each a float or two bfloat16. */
typedef struct {
    size_t words;
    vec largest; /* of the words' halves so far */
} row_reader;

/* 0 times infinity is NaN, so past a row's end both sides of a product get zeros. */
TEMPLATE vec read_words(row_reader *r, bool is_inside, const char *row, size_t word) {
    vec words = is_inside ? vload(row + word * sizeof(float))
                : word < r->words
                    ? vload_up_to(row + word * sizeof(float), r->words - word, vzero())
                    : vzero();
    r->largest = vlargest_bf16(r->largest, words);
    return words;
}

/* Dims [first, first + SLAB) of queries or keys. The rows past `count` keep what they held, since
 * no result depends on them. */
TEMPLATE void pack_rows(int parts, bool is_bf16, bool is_inside, row_reader *r, matrix m,
                        size_t count, size_t first, slab *to) {
    uint32_t *line = (uint32_t *)to;
    UNROLL_BY(2)
    for (size_t row = 0; row < count; row++, line += REGISTER_ROWS) {
        const char *from = matrix_row(&m, row);
        for (size_t word = 0; word < REGISTER_ROWS; word += LANES) {
            if (is_bf16) {
                vstore(line + word, read_words(r, is_inside, from, first / 2 + word));
                continue;
            }
            vec a = read_words(r, is_inside, from, first + 2 * word);
            vec b = read_words(r, is_inside, from, first + 2 * word + LANES);
            store_parts(parts, true, true, a, b, line + word);
        }
    }
}

/* The same for values. Those past `count` get a weight of 0, and so must be finite: they repeat the
 * last. */
TEMPLATE void pack_values(int parts, bool is_bf16, bool is_inside, row_reader *r, matrix m,
                          size_t count, size_t first, slab *to) {
    for (size_t key = 0; key < REGISTER_ROWS; key++) {
        const char *low = matrix_row(&m, min_size(key, count - 1));
        const char *high = matrix_row(&m, min_size(key + REGISTER_ROWS, count - 1));
        EACH(j, SLAB / LANES >> is_bf16) {
            size_t word = (is_bf16 ? first / 2 : first) + (size_t)j * LANES;
            vec a = read_words(r, is_inside, low, word), b = read_words(r, is_inside, high, word);
            EACH(half, 1 + is_bf16) {
                int dim = (is_bf16 ? 2 * j + half : j) * LANES;
                uint32_t *words = &to->half[dim / REGISTER_ROWS][key][dim % REGISTER_ROWS];
                if (is_bf16)
                    vstore(words, vzip_bf16(a, b, half));
                else
                    store_parts(parts, true, false, a, b, words);
            }
        }
    }
}

/* Most values show in their first vector that they are not tiny. */
TEMPLATE bool may_be_tiny(const row_reader *r, matrix m, size_t count) {
    for (size_t row = 0; r->words && row < count; row++) {
        vec first = vload_up_to(matrix_row(&m, row), r->words, vzero());
        if (!vany(vat_least(vabs(first), vsplat(TINY_FOR_AMX))))
            return true;
    }
    return false;
}

/* The lower half of a float is not a number of its own. */
TEMPLATE bool any_is_huge(const row_reader *r, bool is_bf16) {
    uint32_t words[LANES], limit = bits_of_float(HUGE_FOR_AMX), any = 0;
    vstore(words, r->largest);
    for (int i = 0; i < LANES; i++)
        any |= (words[i] >= limit) | (is_bf16 && words[i] << 16 >= limit);
    return any;
}

TEMPLATE bool pack_as(int parts, bool is_bf16, slab_role role, matrix m, size_t count, size_t dim,
                      slab *to) {
    row_reader r = {is_bf16 ? dim / 2 : dim, vzero()};
    for (size_t first = 0; first < dim; first += SLAB, to += parts) {
        bool is_inside = first + SLAB <= dim;
        if (role == AS_VALUES && is_inside)
            pack_values(parts, is_bf16, true, &r, m, count, first, to);
        else if (role == AS_VALUES)
            pack_values(parts, is_bf16, false, &r, m, count, first, to);
        else if (is_inside)
            pack_rows(parts, is_bf16, true, &r, m, count, first, to);
        else
            pack_rows(parts, is_bf16, false, &r, m, count, first, to);
    }
    return !any_is_huge(&r, is_bf16) && !(role == AS_VALUES && may_be_tiny(&r, m, count));
}

static void transpose_register(uint32_t words[REGISTER_ROWS][REGISTER_ROWS]) {
    enum { SQUARES = REGISTER_ROWS / LANES };
    vec squares[SQUARES][SQUARES][LANES];
    EACH(i, REGISTER_ROWS)
        EACH(j, SQUARES)
            squares[i / LANES][j][i % LANES] = vload(&words[i][j * LANES]);
    EACH(i, SQUARES * SQUARES)
        vtranspose(squares[i / SQUARES][i % SQUARES]);
    EACH(i, REGISTER_ROWS)
        EACH(j, SQUARES)
            vstore(&words[i][j * LANES], squares[j][i / LANES][i % LANES]);
}

static bool pack(slab_role role, int parts, const matrix *rows, size_t count, size_t dim,
                 slab *to) {
    assert(0 < count && count <= SLAB && rows->column_stride == dtype_size(rows->dtype));
    assert(rows->dtype == PS_F32 || (rows->dtype == PS_BF16 && dim % 2 == 0 && parts == 1));
    bool is_ordinary = rows->dtype == PS_BF16
                           ? pack_as(1, true, role, *rows, count, dim, to)
                           : WITH_PARTS(parts, pack_as, false, role, *rows, count, dim, to);
    for (size_t i = 0; role == AS_KEYS && i < slabs_along(dim, parts); i++)
        for (size_t half = 0; half * REGISTER_ROWS < count; half++)
            transpose_register(to[i].half[half]);
    return is_ordinary;
}
