/* The public C API of pysoftmax.h. It checks its arguments, and describes them to the core. */
#include "sampling/candidates.h"
#include "sampling/cdf.h"
#include "softmax/job.h"

#define MOST_ELEMENTS ((size_t)1 << 40)

const char *ps_status_text(int status) {
    static const char *const texts[] = {
        [-PS_OK] = "no error",
        [-PS_NO_MEMORY] = "pysoftmax could not allocate its scratch memory",
        [-PS_NAN_LOGITS] = "the logits hold a NaN",
        [-PS_NO_CANDIDATE] = "the logits have no candidate left: every token is -inf",
        [-PS_BAD_WEIGHTS] = "weights must be finite and not negative, and not all zero",
        [-PS_BAD_SHAPE] = "a size is past its limit, or the sizes don't fit together",
        [-PS_BAD_POINTER] = "an array is null, or an output overlaps an input",
        [-PS_BAD_SETTING] = "a setting is NaN or out of its range"};
    return status <= PS_OK && status >= PS_BAD_SETTING ? texts[-status] : "unknown status";
}

/* Every array here is contiguous, and has three axes. */
TEMPLATE ps_status check(const void *data, size_t outer, size_t rows, size_t n) {
    if (max_size(rows, n) > MOST_ELEMENTS ||
        size_product(size_product(rows, n), max_size(outer, 1)) > MOST_ELEMENTS)
        return PS_BAD_SHAPE;
    return outer && rows && n && !data ? PS_BAD_POINTER : PS_OK;
}

/* The description lasts until the end of the block. */
#define DESCRIBE(data, dtype, outer, rows, n)                                                      \
    ((ps_array){(void *)(data), dtype, 3, (intptr_t[]){outer, rows, n},                            \
                (intptr_t[]){(rows) * (n) * dtype_size(dtype), (n) * dtype_size(dtype),            \
                             dtype_size(dtype)}})

TEMPLATE bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    uintptr_t first = (uintptr_t)a, second = (uintptr_t)b;
    return a_bytes && b_bytes && first < second + b_bytes && second < first + a_bytes;
}

/* Softmax */

static const temperature one = TEMPERATURE_ONE;

/* Apart, so that no other call has its buffer on the stack. */
static NOINLINE void run_medium_row(const real_kernels *k, ps_softmax_op op, const void *x,
                                    void *out, size_t n, double *results) {
    double kept[MEDIUM_ROW / 2];
    ptrdiff_t size = dtype_size(k->dtype);
    matrix from = {(char *)x, k->dtype, 0, size, NULL}, to = {out, k->dtype, 0, size, NULL};
    k->medium_rows(op, &(medium_job){from, to, 1, &n, kept, 0, false}, &one, results);
}

/* A loop that calls us for each row has no time for the planning of a job. */
TEMPLATE void run_one_row(ps_softmax_op op, ps_dtype dtype, const void *x, void *out, size_t n) {
    const real_kernels *k = dtype == PS_F64 ? current_kernels()->f64 : current_kernels()->f32;
    double results[ROW_RESULTS];
    size_t size = (size_t)dtype_size(dtype);
    uint64_t callers_mode = fp_mode_enter(fp_mode_for(op, dtype));
    if (n <= SHORT_ROW)
        k->short_row(op, x, n, &one, out, results, 0);
    else
        run_medium_row(k, op, x, out, n, results);
    fp_mode_restore(callers_mode);
    if (op == PS_LOGSUMEXP)
        memcpy(out, (char *)results + REDUCED * size, size);
}

TEMPLATE int run_rows(ps_softmax_op op, ps_dtype dtype, const void *x, void *out, size_t rows,
                      size_t n, double divisor) {
    size_t size = (size_t)dtype_size(dtype), width = op == PS_LOGSUMEXP ? 1 : n;
    ps_status status = check(x, 1, rows, n);
    if (status || (status = check(out, 1, rows, width)))
        return status;
    if (overlap(x, rows * n * size, out, rows * width * size) && (op == PS_LOGSUMEXP || x != out))
        return PS_BAD_POINTER;
    if (rows == 1 && n && divisor == 1 && n <= longest_medium_row(dtype) &&
        ((uintptr_t)x | (uintptr_t)out) % size == 0) {
        run_one_row(op, dtype, x, out, n);
        return PS_OK;
    }
    const ps_softmax_options last_axis = {.axes = 1, .temperature = divisor};
    uint64_t callers_mode = fp_mode_get();
    status = ps_softmax(op, DESCRIBE(x, dtype, 1, rows, n), &last_axis,
                        DESCRIBE(out, dtype, 1, rows, width), (ps_array){0});
    fp_mode_restore(callers_mode);
    return status;
}

#define DEFINE_ROWS(function, op, real, dtype)                                                     \
    int function(const real *x, real *out, size_t rows, size_t n) {                                \
        return run_rows(op, dtype, x, out, rows, n, 1);                                            \
    }
DEFINE_ROWS(ps_softmax_f32, PS_SOFTMAX, float, PS_F32)
DEFINE_ROWS(ps_softmax_f64, PS_SOFTMAX, double, PS_F64)
DEFINE_ROWS(ps_log_softmax_f32, PS_LOG_SOFTMAX, float, PS_F32)
DEFINE_ROWS(ps_log_softmax_f64, PS_LOG_SOFTMAX, double, PS_F64)
DEFINE_ROWS(ps_logsumexp_f32, PS_LOGSUMEXP, float, PS_F32)
DEFINE_ROWS(ps_logsumexp_f64, PS_LOGSUMEXP, double, PS_F64)

int ps_softmax_for_numba(int op, int bits, const void *x, void *out, size_t rows, size_t n,
                         double divisor) {
    static const ps_softmax_op ops[] = {PS_SOFTMAX, PS_LOG_SOFTMAX, PS_LOGSUMEXP};
    if (!(divisor > 0 && divisor < INFINITY))
        return PS_BAD_SETTING;
    return bits == 64 ? run_rows(ops[op], PS_F64, x, out, rows, n, divisor)
                      : run_rows(ops[op], PS_F32, x, out, rows, n, divisor);
}

/* Draws. A loop that calls us for each has no time for the planning of a job, so a usual row takes
 * a shortcut to the same id. Any other gets this from it. */
enum { UNUSUAL = -1, MOST_WEIGHTS_ON_STACK = 2048 };

static double lesser(double a, double b) { return a < b ? a : b; }

/* Negative if the number has a sign. */
TEMPLATE int64_t bits_at(const row_view *row, size_t i) {
    return read_integer(row->dtype == PS_F32 ? PS_I32 : PS_I64,
                        row->data + (ptrdiff_t)i * row->stride);
}

/* Sums in order would each wait for the last, so these are by fours. They round differently, which
 * can't matter unless the target is next to one of them. */
TEMPLATE int64_t draw_from_weights(ps_dtype dtype, const void *weights, size_t n, double u) {
    if (n > MOST_WEIGHTS_ON_STACK)
        return UNUSUAL;
    row_view row = {(char *)weights, dtype, dtype_size(dtype), n};
    double before[MOST_WEIGHTS_ON_STACK / 4 + 1], total = 0;
    int64_t signs = 0;
    size_t fours = n / 4;
    for (size_t i = 0; i < fours; i++) {
        double a = real_at(&row, 4 * i), b = real_at(&row, 4 * i + 1), c = real_at(&row, 4 * i + 2),
               d = real_at(&row, 4 * i + 3);
        before[i] = total;
        total += (a + b) + (c + d);
        EACH(j, 4)
            signs |= bits_at(&row, 4 * i + (size_t)j);
    }
    before[fours] = total;
    for (size_t i = 4 * fours; i < n; i++) {
        total += real_at(&row, i);
        signs |= bits_at(&row, i);
    }
    double target = u * total;
    size_t four = count_up_to(before + 1, (n - 1) / 4, target), id = 4 * four;
    double sum = before[four], nearest = four ? target - sum : INFINITY;
    EACH(j, 4) {
        sum += 4 * four + j < n ? real_at(&row, 4 * four + j) : 0;
        id += sum <= target;
        nearest = lesser(nearest, fabs(sum - target));
    }
    bool is_usual = signs >= 0 && total > 0x1p-900 && total < 0x1p1000;
    return is_usual && nearest > 0x1p-40 * total && id < n ? (int64_t)id : UNUSUAL;
}

TEMPLATE int64_t draw_from_logits(ps_dtype dtype, const void *logits, size_t n,
                                  const double *settings, double u) {
    double divisor = settings[PS_TEMPERATURE], count = settings[PS_TOP_K];
    bool cuts =
        (count != 0 && count < (double)n) || settings[PS_TOP_P] != 1 || settings[PS_MIN_P] != 0;
    if (n > LONGEST_SAMPLED_IN_LANES || cuts || !(divisor > 0) || is_extreme_temperature(divisor) ||
        (uintptr_t)logits % (size_t)dtype_size(dtype))
        return UNUSUAL;
    const kernel_table *table = current_kernels();
    float weights[LONGEST_SAMPLED_IN_LANES];
    if (dtype == PS_F64) {
        double max = table->f64->maximum(logits, n);
        table->sampling->narrow_logits(logits, n, fabs(max) < INFINITY ? max : 0, 1, weights);
    }
    temperature t = divisor == 1 ? one : make_temperature(divisor);
    table->sampling->short_row_weights(dtype == PS_F64 ? weights : logits, n, &t, weights);
    double sums[LONGEST_SAMPLED_IN_LANES], total = 0;
    for (size_t i = 0; i < n; i++)
        sums[i] = total += weights[i];
    size_t id = count_up_to(sums, n, u * total);
    return total > 0 && id < n ? (int64_t)id : UNUSUAL;
}

/* From logits with these settings, or from weights if there are none. */
static NOINLINE int64_t check_and_draw(ps_dtype dtype, const void *x, size_t n, double *settings,
                                       double u) {
    ps_status status = check(x, 1, 1, n);
    if (status || !n || (settings && n > INT32_MAX))
        return status ? status : PS_BAD_SHAPE;
    if (!(u >= 0 && u <= 1))
        return PS_BAD_SETTING;
    ps_sampling_options options = {0};
    for (ps_setting i = 0; settings && i < (ps_setting)PS_ROW_STAGES; i++) {
        if (!is_row_setting(i, settings[i]))
            return PS_BAD_SETTING;
        options.settings[i] = (ps_array){.data = &settings[i], .dtype = PS_F64};
    }
    int64_t id;
    ps_array row = DESCRIBE(x, dtype, 1, 1, n);
    ps_array number = {.data = &u, .dtype = PS_F64}, ids = {.data = &id, .dtype = PS_I64};
    status = settings ? ps_sample(row, &options, number, ids, (ps_array){0}, (ps_array){0})
                      : ps_categorical(row, number, PS_WITH_REPLACEMENT, ids);
    return status ? status : id;
}

TEMPLATE int64_t draw(ps_dtype dtype, const void *x, size_t n, double *settings, double u) {
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    int64_t id = !(x && n && u >= 0 && u <= 1) ? UNUSUAL
                 : settings                    ? draw_from_logits(dtype, x, n, settings, u)
                                               : draw_from_weights(dtype, x, n, u);
    if (id == UNUSUAL)
        id = check_and_draw(dtype, x, n, settings, u);
    fp_mode_restore(callers_mode);
    return id;
}

#define DEFINE_DRAWS(categorical, sample, real, dtype)                                             \
    int64_t categorical(const real *weights, size_t n, double u) {                                 \
        return draw(dtype, weights, n, NULL, u);                                                   \
    }                                                                                              \
    int64_t sample(const real *logits, size_t n, double divisor, int64_t top_k, double top_p,      \
                   double min_p, double u) {                                                       \
        double count = top_k == -1 ? 0 : (double)top_k;                                            \
        return draw(dtype, logits, n, (double[]){divisor, count, top_p, min_p}, u);                \
    }
DEFINE_DRAWS(ps_categorical_f32, ps_sample_f32, float, PS_F32)
DEFINE_DRAWS(ps_categorical_f64, ps_sample_f64, double, PS_F64)

int ps_categorical_for_numba(int bits, const void *weights, size_t rows, size_t n, const double *u,
                             size_t draws, int64_t *ids) {
    if (!n)
        return rows && draws ? PS_BAD_WEIGHTS : PS_OK;
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    int status = PS_OK;
    for (size_t i = 0; i < rows * draws; i++)
        status = u[i] >= 0 && u[i] <= 1 ? status : PS_BAD_SETTING;
    if (status == PS_OK)
        status = ps_categorical(DESCRIBE(weights, bits == 64 ? PS_F64 : PS_F32, 1, rows, n),
                                DESCRIBE(u, PS_F64, 1, rows, draws), PS_WITH_REPLACEMENT,
                                DESCRIBE(ids, PS_I64, 1, rows, draws));
    fp_mode_restore(callers_mode);
    return status;
}

/* Attention */

int ps_attention_f32(const float *q, const float *k, const float *v, float *out, size_t heads,
                     size_t kv_heads, size_t queries, size_t keys, size_t dim, double scale,
                     int causal) {
    if (max_size(max_size(heads, kv_heads), dim) > PS_MOST_HEADS ||
        max_size(queries, keys) > PS_MOST_TOKENS || (kv_heads ? heads % kv_heads : heads))
        return PS_BAD_SHAPE;
    size_t out_bytes = heads * queries * dim * sizeof *out;
    const float *inputs[] = {q, k, v};
    ps_status status = check(out, heads, queries, dim);
    for (int i = 0; i < 3 && !status; i++) {
        size_t count = i ? kv_heads : heads, tokens = i ? keys : queries;
        status = check(inputs[i], count, tokens, dim);
        if (!status && overlap(out, out_bytes, inputs[i], count * tokens * dim * sizeof *out))
            status = PS_BAD_POINTER;
    }
    if (status)
        return status;
    if (!isfinite(scale))
        return PS_BAD_SETTING;
    ps_attention_options options = {.scale = scale, .left = -1, .right = causal ? 0 : -1};
    uint64_t callers_mode = fp_mode_get();
    status = ps_attention(DESCRIBE(q, PS_F32, heads, queries, dim),
                          DESCRIBE(k, PS_F32, kv_heads, keys, dim),
                          DESCRIBE(v, PS_F32, kv_heads, keys, dim), &options,
                          DESCRIBE(out, PS_F32, heads, queries, dim), (ps_array){0});
    fp_mode_restore(callers_mode);
    return status;
}
