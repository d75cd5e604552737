/* Every kernel, and the tables that expose them. Include after one simd header, with ISA(name)
 * defined. Each instruction set is compiled twice: as is, and with PS_DOUBLE. */
#include "kernels/move.h"
#include "kernels/softmax/lanes.h"
#include "kernels/softmax/medium.h"
#include "kernels/softmax/rows.h"
#include "kernels/softmax/short.h"
#include "kernels/softmax/sort.h"

#ifdef PS_DOUBLE
#include "kernels/softmax/divergence.h"
#include "kernels/softmax/weighted.h"
#define REAL_KERNELS ISA(f64)
#else
#define REAL_KERNELS ISA(f32)
#endif

const real_kernels REAL_KERNELS = {
    .dtype = REAL_DTYPE,
    .fused_fma = FUSED_FMA,
    .read = read_rows,
    .read_transposed = read_transposed,
    .write = write_rows,
    .write_transposed = write_transposed,
    .hide = hide,
    .maximum = row_max,
    .exp_sum = exp_sum,
    .exp_sum_streaming = exp_sum_streaming,
    .fence = fence,
    .scale = scale,
    .log_probs = log_probs,
    .divide = divide,
    .sort_best = sort_best,
    .find_above = find_above,
    .short_argmax = short_argmax,
    .rows_in_lanes = rows_in_lanes,
    .short_row = short_row,
    .medium_rows = medium_rows,
#ifdef PS_DOUBLE
    .weigh_in_lanes = weigh_in_lanes,
    .weigh_chunk = weigh_chunk,
    .weighted_logs = weighted_logs,
    .diverge_in_lanes = diverge_in_lanes,
    .diverge_chunk = diverge_chunk,
#endif
};

moments ISA(moments_from)(const float *x, size_t n, float floor, double origin);
void ISA(narrow_logits)(const double *x, size_t n, double origin, double unit, float *to);
void ISA(narrow_lanes)(const double *x, size_t rows, size_t n, float *to);
void ISA(cut_lanes)(const float *x, const double *exact, size_t rows, size_t n,
                    const lane_cuts *cuts, float *weights, void *work);
void ISA(draw_lanes)(const float *weights, size_t rows, size_t n, const double *u, double *totals,
                     double *places);

#ifdef PS_DOUBLE
#include "kernels/sampling/doubles.h"
#else
#include "kernels/attention/decode.h"
#include "kernels/attention/output.h"
#include "kernels/attention/peak.h"
#include "kernels/attention/prefill.h"
#include "kernels/integer/attend.h"
#include "kernels/sampling/floats.h"

const attention_kernels ISA(attention) = {
    .lanes = LANES,
    .prefill_rows = PREFILL_BLOCK,
    .prefill_tile = prefill_tile,
    .decode_scores = decode_scores,
    .decode_weights = decode_weights,
    .decode_values = decode_values,
    .decode_add_tile = decode_add_tile,
    .merge_rows = merge_rows,
    .merge_lanes = merge_lanes,
    .write_scaled = write_scaled,
    .scale_lanes = scale_lanes,
    .largest = largest,
    .peak_flops = peak_flops,
};

const sampling_kernels ISA(sampling) = {
    .bucket_maxima = bucket_maxima,
    .ban = ban,
    .sum = sum_weights,
    .keep = keep,
    .find_equal = find_equal,
    .split_mass = split_mass,
    .keep_side = keep_side,
    .narrow_lanes = ISA(narrow_lanes),
    .short_weights = short_weights,
    .draw_lanes = ISA(draw_lanes),
    .short_row_weights = short_row_weights,
    .cut_lanes = ISA(cut_lanes),
    .split_logits = split_logits,
    .race_margins = race_margins,
    .moments_from = ISA(moments_from),
    .narrow_logits = ISA(narrow_logits),
};
#endif
