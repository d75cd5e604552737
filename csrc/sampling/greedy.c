/* The best id of each row. */
#include "kernels/table.h"
#include "runtime/fp_mode.h"
#include "runtime/pool.h"
#include "sampling/rows.h"

enum { PIECE = 2048 };

typedef struct {
    const kernel_table *table;
    ps_array logits;
    batch_shape batch;
    size_t per_task;
    int64_t *ids;
} greedy_job;

static int64_t best_id(const kernel_table *table, const row_view *row) {
    float buffer[PIECE], block_max[PIECE / SURVEY_BLOCK], best = -INFINITY;
    int64_t id = PS_NO_CANDIDATE;
    for (size_t first = 0; first < row->length; first += PIECE) {
        size_t n = min_size(row->length - first, PIECE);
        matrix piece = row_from(row, first);
        const float *logits = is_plain(&piece, 0, PS_F32) ? (const float *)piece.data : buffer;
        if (logits == buffer)
            table->f32->read(&piece, 1, n, buffer, 0);
        float max = table->sampling->survey(logits, n, block_max);
        if (isnan(max))
            return PS_NAN_LOGITS;
        if (max > best) {
            best = max;
            id = (int64_t)(first + table->sampling->find_equal(logits, n - 1, max));
        }
    }
    return id;
}

static void greedy_rows(const void *context, size_t task, size_t seat) {
    (void)seat;
    const greedy_job *job = context;
    size_t end = min_size((task + 1) * job->per_task, job->batch.count);
    for (size_t index = task * job->per_task; index < end; index++) {
        row_view row = batch_row(&job->batch, index, &job->logits);
        job->ids[index] = best_id(job->table, &row);
    }
}

int ps_greedy(ps_array logits, ps_array ids) {
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    double row_time = 20 + 0.1 * (double)axis_size(&logits, -1);
    greedy_job job = {current_kernels(), logits, batch_of(&logits, 1),
                      pool_items_per_task(row_time), ids.data};
    size_t tasks = ceil_div(job.batch.count, job.per_task);
    pool_run(greedy_rows, &job, tasks, pool_seats(tasks, row_time * (double)job.batch.count));
    fp_mode_set(callers_mode);
    return first_failure(job.ids, job.batch.count, 1);
}
