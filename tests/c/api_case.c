/* The public API gives the core's bits, and a status for whatever is wrong. */
#include "cases.h"

static bool same_bits(const ps_array *a, const ps_array *b) {
    size_t bytes = batch_of(a, 0).count * (size_t)dtype_size(a->dtype);
    return !bytes || !memcmp(a->data, b->data, bytes);
}

/* Each type of function takes the pointers of its own type. */
#define FOR_TYPE(x, function, ...)                                                                 \
    ((x).dtype == PS_F32 ? function##_f32((x).data, __VA_ARGS__)                                   \
                         : function##_f64((x).data, __VA_ARGS__))

static int on_rows(ps_softmax_op op, ps_array x, void *out, size_t rows, size_t n) {
    return op == PS_SOFTMAX       ? FOR_TYPE(x, ps_softmax, out, rows, n)
           : op == PS_LOG_SOFTMAX ? FOR_TYPE(x, ps_log_softmax, out, rows, n)
                                  : FOR_TYPE(x, ps_logsumexp, out, rows, n);
}

static int rows_case(void) {
    size_t rows = any_size(9), n = any_size(700);
    ps_softmax_op op = (ps_softmax_op)ONE_OF(PS_SOFTMAX, PS_LOG_SOFTMAX, PS_LOGSUMEXP);
    ps_array x = filled(plain_array(pick(2) ? PS_F32 : PS_F64, SHAPE(rows, n)), -6, 6);
    ps_array out = plain_array(x.dtype, SHAPE(rows, op == PS_LOGSUMEXP ? 1 : n));
    ps_array expected = plain_array(x.dtype, SHAPE(rows, op == PS_LOGSUMEXP ? 1 : n));
    CHECK(on_rows(op, x, out.data, SIZE_MAX / 2 + 1, 2) == PS_BAD_SHAPE);
    CHECK(!rows || !n || on_rows(op, x, NULL, rows, n) == PS_BAD_POINTER);
    CHECK(!rows || !n || on_rows(op, x, (char *)x.data + 1, rows, n) == PS_BAD_POINTER);
    int status = on_rows(op, x, out.data, rows, n);
    ps_softmax_options options = {.axes = 1, .temperature = 1};
    status = status ? status : ps_softmax(op, x, &options, expected, (ps_array){0});
    CHECK(status || wild || same_bits(&out, &expected));
    return status;
}

static int draw_case(void) {
    size_t n = any_size(700);
    ps_array x = filled(plain_array(pick(2) ? PS_F32 : PS_F64, SHAPE(n)), 0.01, 6);
    CHECK(FOR_TYPE(x, ps_categorical, n, NAN) == (n ? PS_BAD_SETTING : PS_BAD_SHAPE));
    CHECK(FOR_TYPE(x, ps_sample, (size_t)1 << 31, 1, 0, 1, 0, 0.5) < 0);
    int64_t id = pick(2) ? FOR_TYPE(x, ps_categorical, n, setting(0.5))
                         : FOR_TYPE(x, ps_sample, n, setting(0.8), (int64_t)pick(9) - 1 - wild,
                                    setting(0.9), setting(0.1), setting(0.5));
    CHECK(id < (int64_t)n && strcmp(ps_status_text(id < 0 ? (int)id : 0), ps_status_text(1)));
    return id < 0 ? (int)id : PS_OK;
}

static int attend_case(void) {
    size_t kv_heads = any_size(2), heads = kv_heads * any_size(3), queries = any_size(40),
           keys = any_size(70), dim = any_size(20);
    ps_array q = filled(plain_array(PS_F32, SHAPE(heads, queries, dim)), -1, 1);
    ps_array k = filled(plain_array(PS_F32, SHAPE(kv_heads, keys, dim)), -1, 1);
    ps_array out = plain_array(PS_F32, SHAPE(heads, queries, dim));
    ps_array expected = plain_array(PS_F32, SHAPE(heads, queries, dim));
    int causal = (int)pick(2);
    CHECK(ps_attention_f32(q.data, k.data, k.data, out.data, 3, 2, 1, 1, 1, 1, 0) == PS_BAD_SHAPE);
    int status = ps_attention_f32(q.data, k.data, k.data, out.data, heads, kv_heads, queries, keys,
                                  dim, setting(0.3), causal);
    ps_attention_options options = {.scale = 0.3, .left = -1, .right = causal - 1};
    status = status ? status : ps_attention(q, k, k, &options, expected, (ps_array){0});
    CHECK(status || wild || same_bits(&out, &expected));
    return status;
}

int api_case(void) { return pick(2) ? rows_case() : pick(2) ? draw_case() : attend_case(); }
