/* What the softmax kernels and their drivers hand to each other. */
#pragma once

#include "runtime/layout.h"
#include "tuning.h"

/* Kernels find (x - max) / value as (x * shrink - max * shrink) * (high + low). The power of two
 * `shrink` keeps the difference from overflowing, and the split reciprocal adds no error. */
typedef struct {
    double value;
    float shrink, high, low;
} temperature;

/* The float kernels can't take a lower one. */
#define LEAST_FLOAT_TEMPERATURE 0x1p-60

/* What make_temperature(1) gives. */
#define TEMPERATURE_ONE {1, 1, 1 - 0x1p-22f, 0x1p-22f}

static inline temperature make_temperature(double value) {
    temperature t = {value, value > 0x1p60 ? 0x1p-64f : value > 1 ? 0.5f : 1.0f, 0, 0};
    double inverse = 1 / (value * t.shrink);
    /* Both parts stay above zero, so that -inf times either is -inf. */
    inverse = inverse < 0x1p-90 ? 0x1p-90 : inverse;
    t.high = (float)(inverse * (1 - 0x1p-22));
    t.low = (float)(inverse - t.high);
    return t;
}

/* (x - max) / temperature for one element, with the kernels' rules for infinities. */
static inline double tempered(double x, double max, const temperature *t) {
    if (x == max)
        return max == -INFINITY ? max : 0;
    return (x * t->shrink - max * t->shrink) / (t->value * t->shrink);
}

/* With d = (x - max) / temperature: high + low is the sum of exp(d). Beside it, an entropy sums
 * d * exp(d), and a softmax with its log-sum-exp what rounding has taken from the first sum.
 * high is a round number, so (high - 1) + low keeps terms that are tiny beside the maximum's 1. */
typedef struct {
    double max, high, low, side_sum;
} exp_sums;

/* The log of the sum, precise also near 0. It is 0 for a row of -inf, whose d stay -inf. */
static inline double log_of_sum(const exp_sums *sums) {
    return sums->high + sums->low == 0 ? 0 : log1p((sums->high - 1) + sums->low);
}

typedef enum {
    EXP_STORE,          /* store each exp(d); the sum is good to float precision only */
    EXP_STORE_AND_LOSS, /* the same, and find what that sum has lost */
    EXP_STORE_EXACT,    /* store them, and sum with almost no rounding */
    EXP_SUM,            /* only sum them, likewise; a given place is just fetched into the cache */
    EXP_ENTROPY         /* and sum d * exp(d) too; store them if given a place */
} exp_mode;

static inline bool is_softmax(int op) { return op == PS_SOFTMAX || op == PS_SOFTMAX_AND_LSE; }

/* A double's exponential is so long that longer rows do better with four of them interleaved. */
static inline size_t longest_medium_row(ps_dtype real) {
    return real == PS_F32 ? MEDIUM_ROW : LONGEST_IN_LANES;
}

/* Exponentials that wait in a buffer, to be multiplied by a factor on their way out. */
typedef struct {
    void *from, *to;
    double factor;
} deferred_write;

/* Short rows are worked on side by side, one to a lane, at most a batch at a time. So are medium
 * ones, if that is how they lie. A buffer of such rows has its columns LANE_PITCH apart. */
enum { SHORT_BATCH = 128, LANE_PITCH = SHORT_BATCH + MAX_LANES };

/* The most rows that take each step together. */
enum { LANE_GROUP = INTERLEAVED * MAX_LANES };

/* What a kernel finds for rows that it takes whole: three arrays of SHORT_BATCH numbers. The last
 * is the log-sum-exp or the entropy. */
enum {
    MAXIMA = 0,
    LOG_SUMS = SHORT_BATCH,
    REDUCED = 2 * SHORT_BATCH,
    ROW_RESULTS = 3 * SHORT_BATCH
};

typedef struct {
    char *data;
    ptrdiff_t element_stride, run_stride;
} lane_array;

/* Runs of rows that lie side by side, each row of up to LONGEST_IN_LANES elements. */
typedef struct {
    lane_array x, to;
    size_t runs, rows, length;
    const double *temperatures; /* null, or one for each row of one run, in whole vectors */
} lane_rows;

/* Plain rows that are longer than SHORT_ROW, each of its own length. `kept` is scratch: a line for
 * each row, up to MEDIUM_LINES, that lie `pitch` apart and have room for whole pairs of vectors. */
enum { MEDIUM_LINES = 3 };
typedef struct {
    matrix x, to;
    size_t rows;
    const size_t *lengths;
    void *kept;
    size_t pitch;
    bool streams; /* a softmax's results past the cache */
} medium_job;

/* For each row, the sum of b * exp(x - max). `high` has the terms at the maximum and `low` the
 * others. `largest` is the size of the largest term, by which the sum's error is judged. */
typedef struct {
    double max[SHORT_BATCH], high[SHORT_BATCH], low[SHORT_BATCH], largest[SHORT_BATCH];
} weighted_sums;

/* With dx = (x - x_max) / temperature and dy likewise: the sums of exp(dx), of exp(dy) and of
 * exp(dx) (dx - dy). */
typedef struct {
    double x_max, y_max, x_sum, y_sum, gap;
} divergence_sums;

typedef struct {
    void *logits;
    int64_t *ids;
} token_list;

/* Each array has an entry for every token, though `starts` needs at most SORT_RANGES. The logits
 * and the moves also have a vector's room before their start and after their end. */
typedef struct {
    token_list spare;
    void *moves;
    int32_t *range_of;
    size_t *starts, *chosen;
} sort_workspace;

/* Kernels that exist for both float and double. Their void pointers are to that type. */
typedef struct {
    ps_dtype dtype;
    bool fused_fma;

    /* Convert between a matrix and a buffer that holds a row, or a column, every `pitch` elements.
     * Reading fills up the last vector of each such line with zeros. */
    void (*read)(const matrix *from, size_t rows, size_t columns, void *to, size_t pitch);
    void (*read_transposed)(const matrix *from, size_t rows, size_t columns, void *to,
                            size_t pitch);
    void (*write)(const matrix *to, size_t rows, size_t columns, const void *from, size_t pitch);
    void (*write_transposed)(const matrix *to, size_t rows, size_t columns, const void *from,
                             size_t pitch);

    /* Sets x to -inf where bias is, in whole vectors. */
    void (*hide)(void *x, const void *bias, size_t n);
    /* May overlook a NaN. */
    double (*maximum)(const void *x, size_t n);
    /* Meanwhile fetches the n elements at `ahead` into the cache. With `next_max`, it also finds
     * the maximum of the n elements after x. */
    exp_sums (*exp_sum)(exp_mode mode, const void *x, size_t n, double max, const temperature *t,
                        void *to, const void *ahead, double *next_max);
    /* EXP_STORE, while n earlier elements stream out past the cache. */
    exp_sums (*exp_sum_streaming)(const void *x, size_t n, double max, const temperature *t,
                                  void *to, const deferred_write *earlier);
    /* Call before another thread reads what was streamed. */
    void (*fence)(void);
    void (*scale)(void *x, size_t n, double factor);
    void (*divide)(void *x, size_t n, double divisor);
    void (*log_probs)(const void *x, size_t n, double max, const temperature *t, double log_sum,
                      void *to);
    /* The first index whose element is above the threshold, or n. */
    size_t (*find_above)(const void *x, size_t n, double threshold);
    /* Puts the k best of n tokens first, in falling order and with ties in their own. No logit is
     * NaN. False, with the list unchanged, if too many lie close together. */
    bool (*sort_best)(token_list list, size_t n, size_t k, const sort_workspace *w);
    /* For rows stored as columns: each one's maximum, or any NaN, and where that first is. */
    void (*short_argmax)(const void *columns, size_t pitch, size_t rows, size_t n, void *maxima,
                         void *places);
    /* Writes the softmax or its log, in place if need be. With `results` to fill, it takes
     * one run of at most SHORT_BATCH rows. `kept` is scratch for length * LANE_GROUP numbers, or
     * null if x is a buffer of whole vectors that may be overwritten. */
    void (*rows_in_lanes)(ps_softmax_op op, const lane_rows *rows, const temperature *t, void *kept,
                          void *results);
    /* The same bits for one plain short row, which is quicker if there are too few to fill the
     * lanes. */
    void (*short_row)(ps_softmax_op op, const void *x, size_t n, const temperature *t, void *to,
                      void *results, size_t row);
    void (*medium_rows)(ps_softmax_op op, const medium_job *job, const temperature *t,
                        void *results);

    /* The rest exist only for double. This one sums short rows that lie side by side. */
    void (*weigh_in_lanes)(const matrix *x, const matrix *b, size_t rows, size_t n,
                           weighted_sums *to);
    /* Adds n terms to the sums of one row, which start at 0 with a maximum of -inf. */
    void (*weigh_chunk)(const double *x, const double *b, size_t n, weighted_sums *to, size_t row);
    /* Each row's max + log |sum| and sign, in whole vectors. The log is NaN if cancellation,
     * underflow or overflow may have spoilt the sum. */
    void (*weighted_logs)(const weighted_sums *sums, size_t rows, double *logs, double *signs);
    /* Only for double too. The first takes one short row, or many that lie in lanes. */
    void (*diverge_in_lanes)(const matrix *x, const matrix *y, size_t rows, size_t n,
                             const temperature *t, double *divergences);
    divergence_sums (*diverge_chunk)(const double *x, const double *y, size_t n,
                                     const temperature *t);
} real_kernels;
