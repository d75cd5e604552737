/* The best id of each row. */
#include "runtime/parallel.h"
#include "sampling/logits.h"
#include "sampling/rows.h"

/* Fewer logits than this are not worth a call of a kernel. */
enum { FEW = 24 };

typedef struct {
    const kernel_table *table;
    ps_array logits, allowed;
    batch_shape batch;
    int64_t *ids;
} greedy_job;

typedef struct {
    double logit;
    int64_t id;
} choice;

/* The logit is NaN if any is. It has no branches, since those would be as good as random. */
TEMPLATE choice best_of(ps_dtype dtype, const char *logits, ptrdiff_t stride, size_t n) {
    choice best = {-INFINITY, 0};
    bool has_nan = false;
    for (int64_t i = 0; i < (int64_t)n; i++) {
        double logit = read_real(dtype, logits + i * stride);
        has_nan |= isnan(logit) != 0;
        best.id += (i - best.id) & -(int64_t)(logit > best.logit);
        best.logit = logit > best.logit ? logit : best.logit;
    }
    best.logit = has_nan ? NAN : best.logit;
    return best;
}

static choice best_of_pieces(const kernel_table *table, const logits_source *source) {
    const row_view *row = &source->logits;
    bool plain = logits_are_plain(source), doubles = row->dtype == PS_F64;
    union {
        float floats[PIECE];
        double doubles[PIECE];
    } buffer;
    float bucket_max[PIECE / BUCKET];
    choice best = {-INFINITY, 0};
    for (size_t first = 0; first < row->length && !isnan(best.logit); first += PIECE) {
        size_t n = min_size(row->length - first, PIECE);
        const float *floats = plain ? (const float *)row->data + first : buffer.floats;
        if (!plain)
            read_allowed_piece(table, doubles ? table->f64 : table->f32, source, first, n, &buffer);
        double max = doubles ? table->f64->max(buffer.doubles, n)
                             : table->sampling->bucket_maxima(floats, n, bucket_max);
        for (size_t i = 0; doubles && i < n; i++)
            max = isnan(buffer.doubles[i]) ? NAN : max;
        if (isnan(max))
            best.logit = max;
        else if (max > best.logit && doubles)
            best =
                (choice){max, (int64_t)(first + table->f64->find_above(buffer.doubles, n - 1,
                                                                       nextafter(max, -INFINITY)))};
        else if (max > best.logit)
            best = (choice){
                max, (int64_t)(first + table->sampling->find_equal(floats, n - 1, (float)max))};
    }
    return best;
}

static void greedy_rows(const void *context, size_t first, size_t end, arena scratch) {
    (void)scratch;
    const greedy_job job = *(const greedy_job *)context;
    row_view row = only_row(&job.logits);
    bool few = row.length < FEW && !job.allowed.dtype;
    for (size_t index = first; index < end; index++) {
        row.data = batch_item(&job.batch, index, &job.logits, 1);
        choice best =
            few && row.dtype == PS_F32 ? best_of(PS_F32, row.data, row.stride, row.length)
            : few && row.dtype == PS_F64
                ? best_of(PS_F64, row.data, row.stride, row.length)
                : best_of_pieces(
                      job.table,
                      &(logits_source){row, batch_row(&job.batch, index, &job.allowed), NULL});
        job.ids[index] = isnan(best.logit)         ? PS_NAN_LOGITS
                         : best.logit == -INFINITY ? PS_NO_CANDIDATE
                                                   : best.id;
    }
}

int ps_greedy(ps_array logits, ps_array allowed, ps_array ids) {
    greedy_job job = {current_kernels(), logits, allowed, batch_of(&logits, 1), ids.data};
    size_t rows = job.batch.count;
    double time = (double)rows * (10 + 0.1 * (double)axis_size(&logits, -1));
    ps_status status = parallel_for(greedy_rows, &job, rows, time, 0, FP_IEEE);
    return status == PS_OK ? first_failure(job.ids, rows, 1) : status;
}
