/* NEON on 64-bit Arm, and with PS_BYTE_DOT also its dot products. portable.h says what each
 * operation means. */
#ifdef PS_DOUBLE
typedef double real;
typedef float64x2_t vec;
typedef uint64x2_t vmask;
#define LANES 2
#define OP(name) name##_f64
#define BYTES_OF vreinterpretq_u8_f64
#define FROM_BYTES vreinterpretq_f64_u8
#define MASK_BYTES vreinterpretq_u8_u64
#else
typedef float real;
typedef float32x4_t vec;
typedef uint32x4_t vmask;
#define LANES 4
#define OP(name) name##_f32
#define BYTES_OF vreinterpretq_u8_f32
#define FROM_BYTES vreinterpretq_f32_u8
#define MASK_BYTES vreinterpretq_u8_u32
#endif

#define FUSED_FMA 1
#define PREFILL_VECTORS 4
#define PREFILL_ROWS 4
#define DECODE_ROWS 4

TEMPLATE vec vsplat(real x) { return OP(vdupq_n)(x); }
TEMPLATE vec vadd(vec a, vec b) { return OP(vaddq)(a, b); }
TEMPLATE vec vsub(vec a, vec b) { return OP(vsubq)(a, b); }
TEMPLATE vec vmul(vec a, vec b) { return OP(vmulq)(a, b); }
TEMPLATE vec vdiv(vec a, vec b) { return OP(vdivq)(a, b); }
TEMPLATE vec vfma(vec a, vec b, vec c) { return OP(vfmaq)(c, a, b); }
TEMPLATE vec vabs(vec a) { return OP(vabsq)(a); }
TEMPLATE vec vmax(vec a, vec b) { return OP(vmaxq)(a, b); }
TEMPLATE vec vmin(vec a, vec b) { return OP(vminq)(a, b); }

TEMPLATE vmask vless(vec a, vec b) { return OP(vcltq)(a, b); }
TEMPLATE vmask vat_least(vec a, vec b) { return OP(vcgeq)(a, b); }
TEMPLATE vmask vequal(vec a, vec b) { return OP(vceqq)(a, b); }
TEMPLATE vec vzero_where(vmask m, vec a) {
    return FROM_BYTES(vbicq_u8(BYTES_OF(a), MASK_BYTES(m)));
}
TEMPLATE vec vselect(vmask m, vec yes, vec no) { return OP(vbslq)(m, yes, no); }
TEMPLATE bool vany(vmask m) { return vmaxvq_u32(vreinterpretq_u32_u8(MASK_BYTES(m))) != 0; }

TEMPLATE vec vload(const void *from) { return FROM_BYTES(vld1q_u8(from)); }
TEMPLATE void vstore(void *to, vec a) { vst1q_u8(to, BYTES_OF(a)); }
TEMPLATE vec vhold(vec a) { return a; }
/* Arm cores notice by themselves that whole lines are being overwritten. */
TEMPLATE void vstream(void *to, vec a) { vstore(to, a); }
TEMPLATE void vstream_one(real *to, real x) { *to = x; }
TEMPLATE void vstream_fence(void) {}

TEMPLATE vec vload_first(const void *from, size_t count) {
    size_t bytes = count * sizeof(real);
    uint64_t pair = 0;
    uint32_t single = 0;
    if (bytes & 8)
        memcpy(&pair, from, 8);
    if (bytes & 4)
        memcpy(&single, (const char *)from + (bytes & 8), 4);
    return FROM_BYTES(
        vcombine_u8(vcreate_u8(bytes & 8 ? pair : single), vcreate_u8(bytes & 8 ? single : 0)));
}

TEMPLATE void vstore_first(void *to, vec a, size_t count) {
    size_t bytes = count * sizeof(real);
    uint8x8_t rest = vget_low_u8(BYTES_OF(a));
    if (bytes & 8) {
        vst1_u8(to, rest);
        rest = vget_high_u8(BYTES_OF(a));
    }
    if (bytes & 4)
        memcpy((char *)to + (bytes & 8), &rest, 4);
}

TEMPLATE real vmax_across(vec a) { return OP(vmaxvq)(a); }

#ifdef PS_DOUBLE

TEMPLATE vec vshift_to_exponent(vec a) {
    return vreinterpretq_f64_u64(vshlq_n_u64(vreinterpretq_u64_f64(a), 52));
}
TEMPLATE double vsum_across(vec a) { return vaddvq_f64(a); }

TEMPLATE void vtranspose(vec rows[LANES]) {
    vec first = vzip1q_f64(rows[0], rows[1]);
    rows[1] = vzip2q_f64(rows[0], rows[1]);
    rows[0] = first;
}

#else

TEMPLATE vec vshift_to_exponent(vec a) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23));
}
TEMPLATE double vsum_across(vec a) {
    return vaddvq_f64(vaddq_f64(vcvt_f64_f32(vget_low_f32(a)), vcvt_high_f64_f32(a)));
}

TEMPLATE void vtranspose(vec rows[LANES]) {
    float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
    for (int i = 0; i < 2; i++) {
        rows[2 * i] = vzip1q_f32(even.val[i], odd.val[i]);
        rows[2 * i + 1] = vzip2q_f32(even.val[i], odd.val[i]);
    }
}

TEMPLATE vec vload_f16(const char *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)from)));
}
TEMPLATE vec vload_bf16(const char *from) {
    uint16x4_t halves = vreinterpret_u16_u8(vld1_u8((const uint8_t *)from));
    return vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
}

/* True where `bits` has none of the lane's own. */
TEMPLATE vmask none_of(uint32_t bits, const uint32_t own[4]) {
    return vceqzq_u32(vandq_u32(vdupq_n_u32(bits), vld1q_u32(own)));
}

TEMPLATE vec vload_bool(const char *from) {
    static const uint32_t own_byte[4] = {0xff, 0xff00, 0xff0000, 0xff000000};
    vmask hidden = none_of((uint32_t)read_integer(PS_I32, from), own_byte);
    return vselect(hidden, vsplat(-INFINITY), vsplat(0));
}
TEMPLATE void vstore_f16(char *to, vec a) {
    vst1_u8((uint8_t *)to, vreinterpret_u8_f16(vcvt_f16_f32(a)));
}

#define SUM_FOUR_DISTANCES {1, 2}
TEMPLATE void vsum_four(float sums[4], const vec a[4]) {
    vstore(sums, vpaddq_f32(vpaddq_f32(a[0], a[1]), vpaddq_f32(a[2], a[3])));
}

static const uint32_t lane_numbers[4] = {0, 1, 2, 3}, own_bit[4] = {1, 2, 4, 8};

TEMPLATE vec vcount_from(uint32_t first) {
    return vreinterpretq_f32_u32(vaddq_u32(vdupq_n_u32(first), vld1q_u32(lane_numbers)));
}
TEMPLATE vmask vclear_bits(uint32_t bits) { return none_of(bits, own_bit); }

TEMPLATE size_t vstore_chosen(void *to, vmask chosen, vec a) {
    /* The byte numbers of each lane, and for each mask the lanes that it chooses. */
    enum { A = 0x03020100, B = 0x07060504, C = 0x0b0a0908, D = 0x0f0e0d0c };
    static const uint32_t order[16][4] = {
        {0}, {A},    {B},    {A, B},    {C},    {A, C},    {B, C},    {A, B, C},
        {D}, {A, D}, {B, D}, {A, B, D}, {C, D}, {A, C, D}, {B, C, D}, {A, B, C, D}};
    uint32_t mask = vaddvq_u32(vandq_u32(chosen, vld1q_u32(own_bit)));
    vst1q_u8(to, vqtbl1q_u8(BYTES_OF(a), vreinterpretq_u8_u32(vld1q_u32(order[mask]))));
    return vaddvq_u32(vshrq_n_u32(chosen, 31));
}

TEMPLATE void vmax_four(float maxima[4], const vec a[4]) {
    vstore(maxima, vpmaxq_f32(vpmaxq_f32(a[0], a[1]), vpmaxq_f32(a[2], a[3])));
}
TEMPLATE vec vswap_lanes(vec a, int distance) {
    return distance == 1 ? vrev64q_f32(a) : vextq_f32(a, a, 2);
}
TEMPLATE void vstore_i16(int16_t *to, vec a) { vst1_s16(to, vmovn_s32(vcvtnq_s32_f32(a))); }

#define INTEGER_VECTORS(bytes) ((bytes) == 1 && BYTE_PRODUCTS ? 4 : 2)

typedef int16x8_t iwords;
/* The two int16 products of a lane are kept apart until the end. A kernel uses either those or
 * `bytes`, and the compiler drops the other. */
typedef struct {
    int32x4_t bytes, low, high;
} isum;

TEMPLATE iwords iload(const char *from) {
    return vreinterpretq_s16_s8(vld1q_s8((const int8_t *)from));
}
TEMPLATE iwords isplat(const char *word) {
    return vreinterpretq_s16_s32(vdupq_n_s32((int32_t)read_integer(PS_I32, word)));
}
TEMPLATE isum istart(int32_t x) { return (isum){vdupq_n_s32(x), vdupq_n_s32(0), vdupq_n_s32(0)}; }
TEMPLATE isum idot(isum sum, iwords a, iwords b) {
    return (isum){sum.bytes, vmlal_s16(sum.low, vget_low_s16(a), vget_low_s16(b)),
                  vmlal_high_s16(sum.high, a, b)};
}
TEMPLATE vec ito_real(isum sum) {
    return vcvtq_f32_s32(vaddq_s32(sum.bytes, vpaddq_s32(sum.low, sum.high)));
}

#ifdef PS_BYTE_DOT
#define BYTE_PRODUCTS 1
#define FLIPS_BYTES 1

TEMPLATE void vstore_bytes(char *to, vec a) {
    uint16x4_t halves = vmovn_u32(vcvtnq_u32_f32(a));
    uint32_t word = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
    memcpy(to, &word, sizeof word);
}
TEMPLATE iwords iready_bytes(iwords stored) {
    return veorq_s16(stored, vreinterpretq_s16_u8(vdupq_n_u8(0x80)));
}
TEMPLATE isum idot_keys(isum sum, iwords keys, iwords query) {
    sum.bytes = vdotq_s32(sum.bytes, vreinterpretq_s8_s16(keys), vreinterpretq_s8_s16(query));
    return sum;
}
TEMPLATE isum idot_values(isum sum, iwords values, iwords weights) {
    sum.bytes = vreinterpretq_s32_u32(vdotq_u32(vreinterpretq_u32_s32(sum.bytes),
                                                vreinterpretq_u8_s16(values),
                                                vreinterpretq_u8_s16(weights)));
    return sum;
}

#else
#define BYTE_PRODUCTS 0
#define FLIPS_BYTES 0

TEMPLATE iwords iwiden_bytes(iwords words, bool odd, bool is_signed) {
    if (is_signed)
        return vshrq_n_s16(odd ? words : vshlq_n_s16(words, 8), 8);
    return odd ? vreinterpretq_s16_u16(vshrq_n_u16(vreinterpretq_u16_s16(words), 8))
               : vandq_s16(words, vdupq_n_s16(0xff));
}
TEMPLATE vec vswap_middle_lanes(vec a) {
    return vcombine_f32(vget_low_f32(vuzp1q_f32(a, a)), vget_low_f32(vuzp2q_f32(a, a)));
}
#endif

#endif
