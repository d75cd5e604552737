/* Vectors without intrinsics, for any CPU. This header also defines what each operation means.
 *
 * `real` is double if PS_DOUBLE is defined, else float. Loads and stores need no alignment. */
#ifdef PS_DOUBLE
typedef double real;
typedef uint64_t real_bits;
typedef int64_t real_integer;
#define LANES 2
#define IN_EACH_LANE(x) x, x
#else
typedef float real;
typedef uint32_t real_bits;
typedef int32_t real_integer;
#define LANES 4
#define IN_EACH_LANE(x) x, x, x, x
#endif

/* Whether vfma rounds once. */
#define FUSED_FMA 0
/* Attention's register tiles: PREFILL_VECTORS x PREFILL_ROWS sums for many queries, and DECODE_ROWS
 * x 4 for few. They should fill the registers and leave room for the operands. */
#define PREFILL_VECTORS 2
#define PREFILL_ROWS 4
#define DECODE_ROWS 2

#define EACH_LANE(field, value)                                                                    \
    vec result;                                                                                    \
    for (int i = 0; i < LANES; i++)                                                                \
        result.field[i] = (value);                                                                 \
    return result

/* The compiler's own vectors, where it has them, compile and run in half the time of loops. */
#if defined(__GNUC__) && !defined(PS_NO_TEMPLATES)
#define VECTOR(name) name __attribute__((vector_size(16)))
#define COMBINE(field, a, op, b)                                                                   \
    return (vec) { .field = a.field op b.field }
#define COMPARE(a, op, b)                                                                          \
    return (vec) { .bits = (__typeof__(a.bits))(a.lane op b.lane) }
#else
#define VECTOR(name) name[LANES]
#define COMBINE(field, a, op, b) EACH_LANE(field, a.field[i] op b.field[i])
#define COMPARE(a, op, b) EACH_LANE(bits, 0 - (real_bits)(a.lane[i] op b.lane[i]))
#endif

typedef union {
    real VECTOR(lane);
    real_bits VECTOR(bits);
    real_integer VECTOR(integer);
} vec, vmask;

TEMPLATE vec vsplat(real x) { return (vec){{IN_EACH_LANE(x)}}; }
TEMPLATE vec vadd(vec a, vec b) { COMBINE(lane, a, +, b); }
TEMPLATE vec vsub(vec a, vec b) { COMBINE(lane, a, -, b); }
TEMPLATE vec vmul(vec a, vec b) { COMBINE(lane, a, *, b); }
TEMPLATE vec vdiv(vec a, vec b) { COMBINE(lane, a, /, b); }
TEMPLATE vec vfma(vec a, vec b, vec c) { return vadd(vmul(a, b), c); }
TEMPLATE vec bits_and(vec a, vec b) { COMBINE(bits, a, &, b); }
TEMPLATE vec bits_or(vec a, vec b) { COMBINE(bits, a, |, b); }

/* Comparisons with NaN are false. */
TEMPLATE vmask vless(vec a, vec b) { COMPARE(a, <, b); }
TEMPLATE vmask vat_least(vec a, vec b) { COMPARE(a, >=, b); }
TEMPLATE vmask vequal(vec a, vec b) { COMPARE(a, ==, b); }
TEMPLATE vec vzero_where(vmask m, vec a) { COMBINE(bits, a, &~, m); }
TEMPLATE vec vselect(vmask m, vec yes, vec no) {
    return bits_or(bits_and(m, yes), vzero_where(m, no));
}
TEMPLATE vec vabs(vec a) { return vzero_where(vsplat(-0.0f), a); }
/* NaN if b is NaN; either operand if a is. */
TEMPLATE vec vmax(vec a, vec b) { return vselect(vless(b, a), a, b); }
TEMPLATE vec vmin(vec a, vec b) { return vselect(vless(a, b), a, b); }
/* Moves the lowest bits into the exponent field. */
TEMPLATE vec vshift_to_exponent(vec a) { EACH_LANE(bits, a.bits[i] << (LANES == 2 ? 52 : 23)); }
TEMPLATE bool vany(vmask m) {
    real_bits any = 0;
    for (int i = 0; i < LANES; i++)
        any |= m.bits[i];
    return any != 0;
}

TEMPLATE vec vload(const void *from) {
    vec result;
    memcpy(&result, from, sizeof result);
    return result;
}
TEMPLATE void vstore(void *to, vec a) { memcpy(to, &a, sizeof a); }
/* A hint to keep a loaded vector in a register. */
TEMPLATE vec vhold(vec a) { return a; }
/* Stores to aligned addresses that may bypass the cache. Other threads see them after the fence. */
TEMPLATE void vstream(void *to, vec a) { vstore(to, a); }
TEMPLATE void vstream_one(real *to, real x) { *to = x; }
TEMPLATE void vstream_fence(void) {}
/* These two touch only count < LANES elements. The lanes not loaded are zero. */
TEMPLATE vec vload_first(const void *from, size_t count) {
    vec result = vsplat(0);
    for (size_t i = 0; i < LANES - 1; i++)
        if (i < count)
            memcpy((real *)&result + i, (const char *)from + i * sizeof(real), sizeof(real));
    return result;
}
TEMPLATE void vstore_first(void *to, vec a, size_t count) {
    for (size_t i = 0; i < LANES - 1; i++)
        if (i < count)
            memcpy((char *)to + i * sizeof(real), &(real){a.lane[i]}, sizeof(real));
}

TEMPLATE real vmax_across(vec a) {
    real max = a.lane[0];
    for (int i = 1; i < LANES; i++)
        max = a.lane[i] > max ? a.lane[i] : max;
    return max;
}
/* Adds in double precision. */
TEMPLATE double vsum_across(vec a) {
    double sum = a.lane[0];
    for (int i = 1; i < LANES; i++)
        sum += a.lane[i];
    return sum;
}

TEMPLATE void vtranspose(vec rows[LANES]) {
    for (int i = 0; i < LANES; i++)
        for (int j = 0; j < i; j++) {
            real held = rows[i].lane[j];
            rows[i].lane[j] = rows[j].lane[i];
            rows[j].lane[i] = held;
        }
}

#ifndef PS_DOUBLE
TEMPLATE vec vload_f16(const char *from) { EACH_LANE(lane, (real)read_real(PS_F16, from + 2 * i)); }
TEMPLATE vec vload_bf16(const char *from) {
    EACH_LANE(lane, (real)read_real(PS_BF16, from + 2 * i));
}
/* 0 for a true byte, -inf for a false one. */
TEMPLATE vec vload_bool(const char *from) { EACH_LANE(lane, from[i] ? 0.0f : -INFINITY); }
TEMPLATE void vstore_f16(char *to, vec a) {
    for (int i = 0; i < LANES; i++)
        write_real(PS_F16, to + 2 * i, a.lane[i]);
}

/* sums[i] = the sum of the lanes of a[i]. Its stages add lanes that lie this far apart. Each header
 * must state its own order, which the kernel for a transposed K repeats to get the same bits. */
#define SUM_FOUR_DISTANCES {2, 1}
TEMPLATE void vsum_four(float sums[4], const vec a[4]) {
    for (int i = 0; i < 4; i++)
        sums[i] = (a[i].lane[0] + a[i].lane[2]) + (a[i].lane[1] + a[i].lane[3]);
}

/* The bits of the integers first, first + 1, ... */
TEMPLATE vec vcount_from(uint32_t first) { EACH_LANE(bits, first + (uint32_t)i); }
/* True where the lane's bit is clear. */
TEMPLATE vmask vclear_bits(uint32_t bits) { EACH_LANE(bits, (bits >> i & 1) - 1); }

/* Stores the chosen lanes side by side and counts them. It may write a whole vector. */
TEMPLATE size_t vstore_chosen(void *to, vmask chosen, vec a) {
    size_t count = 0;
    for (int i = 0; i < LANES; i++) {
        memcpy((char *)to + 4 * count, &(real_bits){a.bits[i]}, 4);
        count += chosen.bits[i] & 1;
    }
    return count;
}

/* maxima[i] = the largest lane of a[i]. */
TEMPLATE void vmax_four(float maxima[4], const vec a[4]) {
    for (int i = 0; i < 4; i++)
        maxima[i] = vmax_across(a[i]);
}
/* Lane i gets lane i ^ distance, which is a constant power of two below LANES. */
TEMPLATE vec vswap_lanes(vec a, int distance) { EACH_LANE(lane, a.lane[i ^ distance]); }
/* Rounds to the nearest int16. What is out of range, or NaN, gives any. */
TEMPLATE void vstore_i16(int16_t *to, vec a) {
    for (int i = 0; i < LANES; i++)
        to[i] = (int16_t)lrintf(a.lane[i]);
}

/* For the AMX kernel, which only this header and avx512.h serve. The first two keep a float's upper
 * half, which is a bfloat16, and the third puts those of `low` and `high` in one word. */
TEMPLATE vec vtruncate_to_bf16(vec a) { EACH_LANE(bits, a.bits[i] & 0xffff0000); }
TEMPLATE vec vround_to_bf16(vec a) { EACH_LANE(bits, (a.bits[i] + 0x8000) & 0xffff0000); }
TEMPLATE vec vpair_bf16(vec low, vec high) {
    EACH_LANE(bits, low.bits[i] >> 16 | (high.bits[i] & 0xffff0000));
}
/* The next three see a vector as 2 * LANES bfloat16. This one takes them from two of floats. */
TEMPLATE vec vpack_bf16(vec first, vec second) {
    const vec both[2] = {first, second};
    EACH_LANE(bits, both[2 * i / LANES].bits[2 * i % LANES] >> 16 |
                        (both[2 * i / LANES].bits[2 * i % LANES + 1] & 0xffff0000));
}
/* Pairs those in the first or second half of `low` with those of `high`. */
TEMPLATE vec vzip_bf16(vec low, vec high, int half) {
    EACH_LANE(bits, (low.bits[(half * LANES + i) / 2] >> i % 2 * 16 & 0xffff) |
                        high.bits[(half * LANES + i) / 2] >> i % 2 * 16 << 16);
}
/* The larger magnitudes, where NaN is the largest. Those of `largest` must have no sign. */
TEMPLATE vec vlargest_bf16(vec largest, vec a) {
    EACH_LANE(bits, (uint32_t)(max_size(largest.bits[i] & 0xffff, a.bits[i] & 0x7fff) |
                               max_size(largest.bits[i] & 0xffff0000, a.bits[i] & 0x7fff0000)));
}
/* x - floor(x), which is 0 for an infinity; and a * 2^floor(x). */
TEMPLATE float floor_of(float x) {
    float whole = fabsf(x) < 0x1p23f ? (float)(int32_t)x : x;
    return whole > x ? whole - 1 : whole;
}
TEMPLATE float power_of_two(float n) {
    return n > 127     ? INFINITY
           : n >= -126 ? float_of_bits((uint32_t)(n + 127) << 23)
           : n < 0     ? 0
                       : n;
}
TEMPLATE vec vfraction(vec x) {
    EACH_LANE(lane, isinf(x.lane[i]) ? 0 : x.lane[i] - floor_of(x.lane[i]));
}
TEMPLATE vec vscale_by_floor(vec a, vec x) {
    EACH_LANE(lane, a.lane[i] * power_of_two(floor_of(x.lane[i])));
}

/* The integer microkernel has 4 x INTEGER_VECTORS sums. In each lane an iwords has two int16 or
 * four bytes, and an isum one int32, which wraps. */
#define INTEGER_VECTORS(bytes) 2

typedef vec iwords, isum;

TEMPLATE iwords iload(const char *from) { return vload(from); }
TEMPLATE isum istart(int32_t x) { return (vec){.integer = {IN_EACH_LANE(x)}}; }
TEMPLATE iwords isplat(const char *word) { return istart((int32_t)read_integer(PS_I32, word)); }
TEMPLATE vec ito_real(isum sum) { EACH_LANE(lane, (real)sum.integer[i]); }

TEMPLATE vec bits_add(vec a, vec b) { COMBINE(bits, a, +, b); }
TEMPLATE vec bits_mul(vec a, vec b) { COMBINE(bits, a, *, b); }
TEMPLATE vec shift_left(vec a, vec by) { COMBINE(bits, a, <<, by); }
TEMPLATE vec shift_right(vec a, vec by) { COMBINE(bits, a, >>, by); }
TEMPLATE vec shift_signed(vec a, vec by) { COMBINE(integer, a, >>, by); }

/* The index-th number of each word, where the numbers have `width` bits. */
TEMPLATE isum number_of(iwords words, int index, int width, bool is_signed) {
    vec at_top = shift_left(words, istart(32 - width - index * width)), down = istart(32 - width);
    return is_signed ? shift_signed(at_top, down) : shift_right(at_top, down);
}
TEMPLATE isum add_products(isum sum, iwords a, bool a_is_signed, iwords b, int width) {
    EACH(i, 32 / width)
        sum = bits_add(sum,
                       bits_mul(number_of(a, i, width, a_is_signed), number_of(b, i, width, true)));
    return sum;
}
/* Adds both int16 products of each lane. */
TEMPLATE isum idot(isum sum, iwords a, iwords b) { return add_products(sum, a, true, b, 16); }

/* A header has one of two ways with bytes. Without BYTE_PRODUCTS, it widens them for idot:
 *
 *     iwiden_bytes(words, odd, is_signed)   bytes 0 and 2 of each lane, or 1 and 3, as int16
 *     vswap_middle_lanes(a)                 puts each four lanes in that order: 0, 2, 1, 3
 *
 * With them, it has the operations below. This header has them so that any CPU can test that way.
 * With FLIPS_BYTES, a CPU wants both operands signed or both unsigned, so iready_bytes flips the
 * top bit of a page's bytes. */
#define BYTE_PRODUCTS 1
#define FLIPS_BYTES 0

/* Rounds to the nearest unsigned byte. What is out of range, or NaN, gives any. */
TEMPLATE void vstore_bytes(char *to, vec a) {
    for (int i = 0; i < LANES; i++)
        ((uint8_t *)to)[i] = (uint8_t)lrintf(a.lane[i]);
}
TEMPLATE iwords iready_bytes(iwords stored) { return stored; }
/* Adds the four products of each lane: unsigned keys by a signed query. */
TEMPLATE isum idot_keys(isum sum, iwords keys, iwords query) {
    return add_products(sum, keys, false, query, 8);
}
/* Signed values by unsigned weights. */
TEMPLATE isum idot_values(isum sum, iwords values, iwords weights) {
    return idot_keys(sum, weights, values);
}
#endif
