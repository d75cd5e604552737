/* The public C API of pysoftmax.h. It checks its arguments, and describes them to the core. */
#include "kernels/table.h"
#include "runtime/arena.h"
#include "runtime/fp_mode.h"
#include "sampling/settings.h"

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

/* A contiguous array of three axes, with room for its own sizes. */
typedef struct {
    ps_array array;
    intptr_t shape[3], strides[3];
    size_t bytes;
} block;

static ps_status describe(block *b, const void *data, ps_dtype dtype, size_t outer, size_t rows,
                          size_t n) {
    size_t size = (size_t)dtype_size(dtype), sheet = size_product(rows, n);
    size_t count = size_product(outer, sheet);
    if (max_size(max_size(rows, n), max_size(sheet, count)) > MOST_ELEMENTS)
        return PS_BAD_SHAPE;
    *b = (block){{(void *)data, dtype, 3, b->shape, b->strides},
                 {(intptr_t)outer, (intptr_t)rows, (intptr_t)n},
                 {(intptr_t)(sheet * size), (intptr_t)(n * size), (intptr_t)size},
                 count * size};
    return count && !data ? PS_BAD_POINTER : PS_OK;
}

static bool overlap(const block *a, const block *b) {
    uintptr_t first = (uintptr_t)a->array.data, second = (uintptr_t)b->array.data;
    return a->bytes && b->bytes && first < second + b->bytes && second < first + a->bytes;
}

/* Softmax */

/* A loop that calls us for each short row has no time for the planning of a job. */
TEMPLATE void run_short_row(ps_softmax_op op, ps_dtype dtype, const void *x, void *out, size_t n) {
    static const temperature one = TEMPERATURE_ONE;
    const kernel_table *table = current_kernels();
    double results[ROW_RESULTS];
    size_t size = (size_t)dtype_size(dtype);
    uint64_t callers_mode = fp_mode_enter(fp_mode_for(op, dtype));
    (dtype == PS_F64 ? table->f64 : table->f32)->short_row(op, x, n, &one, out, results, 0);
    fp_mode_leave(callers_mode);
    if (op == PS_LOGSUMEXP)
        memcpy(out, (char *)results + REDUCED * size, size);
}

TEMPLATE int run_rows(ps_softmax_op op, ps_dtype dtype, const void *x, void *out, size_t rows,
                      size_t n) {
    bool reduces = op == PS_LOGSUMEXP;
    block from, to;
    ps_status status = describe(&from, x, dtype, 1, rows, n);
    if (status || (status = describe(&to, out, dtype, 1, rows, reduces ? 1 : n)))
        return status;
    if (overlap(&from, &to) && (reduces || x != out))
        return PS_BAD_POINTER;
    if (rows == 1 && n && n <= SHORT_ROW) {
        run_short_row(op, dtype, x, out, n);
        return PS_OK;
    }
    static const ps_softmax_options last_axis = {.axes = 1, .temperature = 1};
    return ps_softmax(op, from.array, &last_axis, to.array, (ps_array){0});
}

#define DEFINE_ROWS(function, op, real, dtype)                                                     \
    int function(const real *x, real *out, size_t rows, size_t n) {                                \
        return run_rows(op, dtype, x, out, rows, n);                                               \
    }
DEFINE_ROWS(ps_softmax_f32, PS_SOFTMAX, float, PS_F32)
DEFINE_ROWS(ps_softmax_f64, PS_SOFTMAX, double, PS_F64)
DEFINE_ROWS(ps_log_softmax_f32, PS_LOG_SOFTMAX, float, PS_F32)
DEFINE_ROWS(ps_log_softmax_f64, PS_LOG_SOFTMAX, double, PS_F64)
DEFINE_ROWS(ps_logsumexp_f32, PS_LOGSUMEXP, float, PS_F32)
DEFINE_ROWS(ps_logsumexp_f64, PS_LOGSUMEXP, double, PS_F64)

/* Draws */

/* From logits with these settings, or from weights if there are none. */
static int64_t draw(ps_dtype dtype, const void *x, size_t n, double *settings, double u) {
    block row;
    ps_status status = describe(&row, x, dtype, 1, 1, n);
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
    ps_array number = {.data = &u, .dtype = PS_F64}, ids = {.data = &id, .dtype = PS_I64};
    status = settings ? ps_sample(row.array, &options, number, ids, (ps_array){0}, (ps_array){0})
                      : ps_categorical(row.array, number, PS_WITH_REPLACEMENT, ids);
    return status ? status : id;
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

/* Attention */

int ps_attention_f32(const float *q, const float *k, const float *v, float *out, size_t heads,
                     size_t kv_heads, size_t queries, size_t keys, size_t dim, double scale,
                     int causal) {
    if (max_size(max_size(heads, kv_heads), dim) > PS_MOST_HEADS ||
        max_size(queries, keys) > PS_MOST_TOKENS || (kv_heads ? heads % kv_heads : heads))
        return PS_BAD_SHAPE;
    enum { Q, OUT, K, V, ARRAYS };
    const float *data[ARRAYS] = {q, out, k, v};
    block b[ARRAYS];
    for (int i = 0; i < ARRAYS; i++) {
        ps_status status =
            describe(&b[i], data[i], PS_F32, i < K ? heads : kv_heads, i < K ? queries : keys, dim);
        if (status)
            return status;
    }
    if (overlap(&b[OUT], &b[Q]) || overlap(&b[OUT], &b[K]) || overlap(&b[OUT], &b[V]))
        return PS_BAD_POINTER;
    if (!isfinite(scale))
        return PS_BAD_SETTING;
    ps_attention_options options = {.scale = scale, .left = -1, .right = causal ? 0 : -1};
    return ps_attention(b[Q].array, b[K].array, b[V].array, &options, b[OUT].array, (ps_array){0});
}
