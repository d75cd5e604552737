/* The best id of each row. */
#include "kernels/table.h"
#include "runtime/parallel.h"
#include "sampling/rows.h"

enum { PIECE = 2048 };

typedef struct {
    const kernel_table *table;
    ps_array logits;
    batch_shape batch;
    int64_t *ids;
} greedy_job;

static int64_t best_id(const kernel_table *table, const row_view *row) {
    float buffer[PIECE], bucket_max[PIECE / BUCKET], best = -INFINITY;
    int64_t id = PS_NO_CANDIDATE;
    for (size_t first = 0; first < row->length; first += PIECE) {
        size_t n = min_size(row->length - first, PIECE);
        matrix piece = row_from(row, first);
        const float *logits = is_plain(&piece, 0, PS_F32) ? (const float *)piece.data : buffer;
        if (logits == buffer)
            table->f32->read(&piece, 1, n, buffer, 0);
        float max = table->sampling->bucket_maxima(logits, n, bucket_max);
        if (isnan(max))
            return PS_NAN_LOGITS;
        if (max > best) {
            best = max;
            id = (int64_t)(first + table->sampling->find_equal(logits, n - 1, max));
        }
    }
    return id;
}

static int64_t best_id_of_doubles(const row_view *row) {
    double best = -INFINITY;
    int64_t id = PS_NO_CANDIDATE;
    for (size_t i = 0; i < row->length; i++) {
        double logit = read_real(PS_F64, row->data + (ptrdiff_t)i * row->stride);
        if (logit <= best)
            continue;
        if (isnan(logit))
            return PS_NAN_LOGITS;
        best = logit;
        id = (int64_t)i;
    }
    return id;
}

static void greedy_rows(const void *context, size_t first, size_t end, arena scratch) {
    (void)scratch;
    const greedy_job *job = context;
    for (size_t index = first; index < end; index++) {
        row_view row = batch_row(&job->batch, index, &job->logits);
        job->ids[index] =
            row.dtype == PS_F64 ? best_id_of_doubles(&row) : best_id(job->table, &row);
    }
}

int ps_greedy(ps_array logits, ps_array ids) {
    greedy_job job = {current_kernels(), logits, batch_of(&logits, 1), ids.data};
    size_t rows = job.batch.count;
    double time = (double)rows * (20 + 0.1 * (double)axis_size(&logits, -1));
    ps_status status = parallel_for(greedy_rows, &job, rows, time, 0, FP_IEEE);
    return status == PS_OK ? first_failure(job.ids, rows, 1) : status;
}
