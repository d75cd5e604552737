/* Turns queries, keys and values into integers, and packs them into a page.
 *
 * A word of 4 bytes holds the numbers that one lane multiplies and adds at once: two int16 or four
 * int8. K has tokens across the lanes and V has dimensions, so that no product needs a sum across
 * lanes, and nothing is packed at run time. With int16, a line of 16 words holds:
 *
 *     K, tokens 0-15:    | t0: d0 d1 | t1: d0 d1 | ... | t15: d0 d1 |
 *                        | t0: d2 d3 | t1: d2 d3 | ... | t15: d2 d3 |   and so on to the last dim;
 *        tokens 16-31:   | t16: d0 d1 | ...
 *
 *     V, dims 0-15:      | d0: t0 t1 | d1: t0 t1 | ... | d15: t0 t1 |
 *                        | d0: t2 t3 | d1: t2 t3 | ... | d15: t2 t3 |   and so on to token 127;
 *        dims 16-31:     | d16: t0 t1 | ...
 *
 * x86 multiplies unsigned bytes by signed ones. So an int8 key has KEY_ZERO_POINT added and meets a
 * signed query, and a value stays signed and meets an unsigned weight. */
#pragma once

#include "kernels/integer/key_calibration.h"
#include "kernels/integer/outlier_keys.h"
#include "kernels/integer/rotate.h"
#include "kernels/integer/value_calibration.h"

/* No int32 sum can overflow. By Cauchy and Schwarz, a group's dot product is at most the product of
 * two 2-norms, to each of which rounding adds under 6. A sum of values is at most the largest of
 * them times the sum of the weights, to which rounding adds under 128. */
#define LARGEST_INT16 32767.0f
#define LARGEST_INT8 127.0f
#define LARGEST_UINT8 255.0f
#define LARGEST_NORM 46300.0f
#define LARGEST_VALUE 8191.0f
#define LARGEST_WEIGHT_SUM 262000.0f
/* The factor that scales anything smaller would overflow. */
#define LEAST_SCALED 0x1p-110f

/* Rounds a group of each of up to four rows, so that no number passes `most`, nor with `by_norm`
 * their 2-norm LARGEST_NORM. A row's scale is NaN if one of its numbers is not finite. */
TEMPLATE void quantise_four(const float *rows, size_t count, size_t pitch, size_t n, float most,
                            bool by_norm, int16_t to[4][SCALE_GROUP], float scales[4]) {
    vec maxima[4] = FOUR_OF(vzero()), squares[4] = FOUR_OF(vzero());
    float peaks[4], factors[4], norms[4];
    for (size_t row = 0; row < count; row++) {
        vec max = vsplat(LEAST_SCALED), poison = vzero(); /* x * 0 is NaN unless x is finite */
        for (size_t i = 0; i < n; i += LANES) {
            max = vmax(max, vabs(vload(rows + row * pitch + i)));
            poison = vfma(vload(rows + row * pitch + i), vzero(), poison);
        }
        maxima[row] = vselect(vequal(poison, vzero()), max, vsplat(INFINITY));
    }
    vmax_four(peaks, maxima);
    for (size_t row = 0; row < count; row++) {
        factors[row] = most / peaks[row];
        vec sum = vzero();
        for (size_t i = 0; by_norm && i < n; i += LANES) {
            vec scaled = vmul(vload(rows + row * pitch + i), vsplat(factors[row]));
            sum = vfma(scaled, scaled, sum);
        }
        squares[row] = sum;
    }
    vsum_four(norms, squares);
    for (size_t row = 0; row < count; row++) {
        if (by_norm)
            factors[row] *= LARGEST_NORM / sqrtf(norms[row] > LARGEST_NORM * LARGEST_NORM
                                                     ? norms[row]
                                                     : LARGEST_NORM * LARGEST_NORM);
        bool finite = peaks[row] < INFINITY;
        for (size_t i = 0; i < n; i += LANES)
            vstore_i16(to[row] + i, vmul(vload(rows + row * pitch + i), vsplat(factors[row])));
        if (!finite)
            memset(to[row], 0, sizeof to[row]);
        scales[row] = finite ? 1 / factors[row] : NAN;
    }
}

/* Puts one group of a token's integers into K. */
TEMPLATE void pack_key(size_t bytes, const int16_t *numbers, size_t n, char *to) {
    uint8_t shifted[SCALE_GROUP];
    for (size_t i = 0; bytes == 1 && i < round_up(n, WORD_BYTES); i++)
        shifted[i] = (uint8_t)(numbers[i] + KEY_ZERO_POINT);
    const char *words = bytes == 1 ? (const char *)shifted : (const char *)numbers;
    for (size_t word = 0; word < words_in(n, bytes); word++)
        memcpy(to + word * CACHE_LINE, words + word * WORD_BYTES, WORD_BYTES);
}

/* Likewise into V, where a token has a part of each word in its lines. */
TEMPLATE void pack_value(size_t bytes, int16_t *numbers, size_t n, size_t slot, char *to,
                         size_t band_bytes) {
    uint32_t shift = (uint32_t)(slot * bytes % WORD_BYTES * 8), own = (bytes == 1 ? 0xffu : 0xffffu)
                                                                      << shift;
    for (size_t i = n; i % WORDS_PER_LINE; i++)
        numbers[i] = 0;
    to += slot * bytes / WORD_BYTES * CACHE_LINE;
    for (size_t first = 0; first < n; first += WORDS_PER_LINE, to += band_bytes) {
        uint32_t words[WORDS_PER_LINE];
        memcpy(words, to, sizeof words);
        for (size_t i = 0; i < WORDS_PER_LINE; i++)
            words[i] = (words[i] & ~own) | ((uint32_t)numbers[first + i] << shift & own);
        memcpy(to, words, sizeof words);
    }
}

TEMPLATE void store_rows(size_t bytes, bool are_keys, page_head head, size_t slot, size_t count,
                         float *rows, size_t pitch) {
    const page_format *f = head.format;
    size_t dim = are_keys ? f->key_dim : f->value_dim;
    float most = bytes == 1 ? LARGEST_INT8 : are_keys ? LARGEST_INT16 : LARGEST_VALUE;
    for (size_t i = 0; (are_keys ? bytes == 1 : f->rotates_values) && i < count; i++)
        rotate(rows + i * pitch, dim);
    for (size_t first = 0; first < count; first += 4) {
        for (size_t group = 0; group < scale_groups_in(dim); group++) {
            int16_t numbers[4][SCALE_GROUP];
            size_t n = scale_group_length(dim, group), together = min_size(count - first, 4);
            float *scales = are_keys ? key_scales(head, group) : value_scales(head, group);
            quantise_four(rows + first * pitch + group * SCALE_GROUP, together, pitch, n, most,
                          are_keys && bytes == 2, numbers, scales + slot + first);
            for (size_t i = 0; i < together; i++) {
                if (are_keys)
                    pack_key(bytes, numbers[i], n,
                             key_words(head, slot + first + i) +
                                 words_in(group * SCALE_GROUP, bytes) * CACHE_LINE);
                else
                    pack_value(bytes, numbers[i], n, slot + first + i,
                               head.data + f->values +
                                   group * (SCALE_GROUP / WORDS_PER_LINE) * value_band_bytes(f),
                               value_band_bytes(f));
            }
        }
    }
}

static void store_keys(page_head head, size_t slot, size_t count, float *keys, size_t pitch) {
    for (size_t i = 0; i < count; i++)
        calibrate(head, slot + i, keys + i * pitch);
    if (head.format->number_bytes == 1)
        store_rows(1, true, head, slot, count, keys, pitch);
    else
        store_rows(2, true, head, slot, count, keys, pitch);
}

static void store_values(page_head head, size_t slot, size_t count, float *values, size_t pitch) {
    assert(slot + count <= head.format->room && (uintptr_t)head.data % CACHE_LINE == 0);
    for (size_t i = 0; i < count; i++)
        enter_units(head, slot + i, values + i * pitch);
    if (head.format->number_bytes == 1)
        store_rows(1, false, head, slot, count, values, pitch);
    else
        store_rows(2, false, head, slot, count, values, pitch);
}

/* Reading back */

static bool read_outlier(page_head head, kv_side side, size_t slot, float *to) {
    if (!is_outlier(head, side, slot))
        return false;
    memcpy(to, outlier_at(head, side, outliers_before(head, side, slot)),
           dim_of(head.format, side) * sizeof(float));
    return true;
}

TEMPLATE void read_key_as(size_t bytes, page_head head, size_t slot, float *key) {
    size_t dim = head.format->key_dim;
    const char *words = key_words(head, slot);
    for (size_t group = 0; group < scale_groups_in(dim); group++) {
        union {
            uint8_t shifted[SCALE_GROUP];
            int16_t wide[SCALE_GROUP];
        } numbers;
        size_t n = scale_group_length(dim, group);
        for (size_t word = 0; word < words_in(n, bytes); word++, words += CACHE_LINE)
            memcpy((char *)&numbers + word * WORD_BYTES, words, WORD_BYTES);
        float scale = key_scales(head, group)[slot];
        for (size_t i = 0; i < n; i++)
            key[group * SCALE_GROUP + i] =
                scale * (float)(bytes == 1 ? numbers.shifted[i] - KEY_ZERO_POINT : numbers.wide[i]);
    }
}

static void read_key(page_head head, size_t slot, float *key) {
    size_t dim = head.format->key_dim;
    vstore(key + dim / LANES * LANES, vzero());
    if (read_outlier(head, KEYS, slot, key))
        return;
    if (slot < head.format->exact) {
        for (size_t i = 0; i < dim; i++)
            key[i] = exact_key(head, slot)[i * WORDS_PER_LINE];
        return;
    }
    if (head.format->number_bytes == 1) {
        read_key_as(1, head, slot, key);
        unrotate(key, dim);
    } else {
        read_key_as(2, head, slot, key);
    }
    undo_calibration(head, slot, key);
}

/* Takes a value, or a sum of values, from the integers' axes and units to the caller's. */
static void leave_units(page_head head, float *value) {
    const page_format *f = head.format;
    if (f->rotates_values)
        unrotate(value, f->value_dim);
    for (size_t i = 0; value_calibration_of(head)->epoch && i < f->value_dim; i += LANES)
        vstore(value + i, vmul(vload(value + i), vload(floats_at(head, f->value_units) + i)));
}

static void read_value(page_head head, size_t slot, float *value) {
    const page_format *f = head.format;
    size_t bits = 8 * f->number_bytes, in_word = 32 / bits;
    vstore(value + f->value_dim / LANES * LANES, vzero());
    if (read_outlier(head, VALUES, slot, value))
        return;
    for (size_t first = 0; first < f->value_dim; first += WORDS_PER_LINE) {
        uint32_t words[WORDS_PER_LINE];
        memcpy(words, value_number(head, slot / in_word * in_word, first), sizeof words);
        float scale = value_scales(head, first / SCALE_GROUP)[slot];
        /* Each number goes to its word's top, for its sign. */
        for (size_t i = 0; i < WORDS_PER_LINE; i++)
            value[first + i] =
                scale *
                (float)((int32_t)(words[i] << (32 - bits - slot % in_word * bits)) >> (32 - bits));
    }
    leave_units(head, value);
}

static void add_rotated_sums(page_head head, size_t rows, size_t pitch, float *rotated, float *to) {
    for (size_t row = 0; row < rows; row++, rotated += pitch, to += pitch) {
        leave_units(head, rotated);
        for (size_t i = 0; i < head.format->value_dim; i += LANES)
            vstore(to + i, vadd(vload(to + i), vload(rotated + i)));
    }
}

/* Queries */

/* Writes a group of a query as it will meet int8 keys. Returns the offset that undoes their zero
 * point. */
TEMPLATE int32_t pack_for_bytes(const int16_t *numbers, size_t n, size_t group, char *row) {
    int32_t sum = 0;
    n = round_up(n, WORD_BYTES);
    for (size_t i = 0; i < n; i++)
        sum += numbers[i];
#if BYTE_PRODUCTS
    for (size_t i = 0; i < n; i++)
        ((int8_t *)row)[group * SCALE_GROUP + i] = (int8_t)numbers[i];
#else
    /* Widening takes a word's even bytes and then its odd ones, so the order is 0, 2, 1, 3. */
    for (size_t i = 0; i < n; i += 4)
        EACH(j, 4)
            ((int16_t *)row)[group * SCALE_GROUP + i + j] =
                numbers[i + (j == 1 || j == 2 ? 3 - j : j)];
#endif
    return FLIPS_BYTES ? 0 : -KEY_ZERO_POINT * sum;
}

TEMPLATE void round_queries_as(size_t bytes, page_head head, const float *queries, size_t count,
                               size_t pitch, float *work, rounded_rows to) {
    size_t dim = head.format->key_dim;
    const float *factors = floats_at(head, head.format->channel_factors);
    for (size_t first = 0; first < count; first += 4) {
        size_t together = min_size(count - first, 4);
        for (size_t j = 0; j < dim; j += LANES) {
            vec undo = vdiv(vsplat(1), vload(factors + j));
            for (size_t i = 0; i < together; i++)
                vstore(work + i * pitch + j, vmul(vload(queries + (first + i) * pitch + j), undo));
        }
        for (size_t i = 0; bytes == 1 && i < together; i++)
            rotate(work + i * pitch, dim);
        for (size_t group = 0; group < scale_groups_in(dim); group++) {
            int16_t numbers[4][SCALE_GROUP];
            size_t n = scale_group_length(dim, group), place = group * to.scale_pitch + first;
            quantise_four(work + group * SCALE_GROUP, together, pitch, n,
                          bytes == 1 && BYTE_PRODUCTS ? LARGEST_INT8 : LARGEST_INT16, bytes == 2,
                          numbers, to.scales + place);
            for (size_t i = 0; i < together; i++) {
                char *row = to.numbers + (first + i) * to.row_bytes;
                if (bytes == 1)
                    to.offsets[place + i] = pack_for_bytes(numbers[i], n, group, row);
                for (size_t j = 0; bytes == 2 && j < n; j += LANES)
                    memcpy(row + 2 * (group * SCALE_GROUP + j), numbers[i] + j, 2 * LANES);
            }
        }
    }
}

static void round_queries(page_head head, const float *queries, size_t count, size_t pitch,
                          float *work, rounded_rows to) {
    assert(to.row_bytes >= 2 * round_up(head.format->key_dim, LANES));
    if (head.format->number_bytes == 1)
        round_queries_as(1, head, queries, count, pitch, work, to);
    else
        round_queries_as(2, head, queries, count, pitch, work, to);
}
