/* The best id of each row. */
#include "runtime/parallel.h"
#include "sampling/logits.h"
#include "sampling/rows.h"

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

static int64_t id_or_status(choice best) {
    return best.logit > -INFINITY ? best.id : isnan(best.logit) ? PS_NAN_LOGITS : PS_NO_CANDIDATE;
}

static choice best_of_pieces(const kernel_table *table, const logits_source *source) {
    const row_view *row = &source->logits;
    bool in_place = logits_are_ready(source), doubles = row->dtype == PS_F64;
    union {
        float floats[LOGITS_PIECE];
        double doubles[LOGITS_PIECE];
    } buffer;
    float bucket_max[LOGITS_PIECE / BUCKET];
    choice best = {-INFINITY, 0};
    for (size_t first = 0; first < row->length && !isnan(best.logit); first += LOGITS_PIECE) {
        size_t n = min_size(row->length - first, LOGITS_PIECE);
        const float *floats = in_place ? (const float *)row->data + first : buffer.floats;
        if (!in_place)
            read_allowed_piece(table, doubles ? table->f64 : table->f32, source, first, n, &buffer);
        double max = doubles ? table->f64->maximum(buffer.doubles, n)
                             : table->sampling->bucket_maxima(floats, n, bucket_max);
        for (size_t i = 0; doubles && i < n; i++)
            max = isnan(buffer.doubles[i]) ? NAN : max;
        if (max <= best.logit)
            continue;
        size_t place =
            doubles ? table->f64->find_above(buffer.doubles, n - 1, nextafter(max, -INFINITY))
                    : table->sampling->find_equal(floats, n - 1, (float)max);
        best = (choice){max, (int64_t)(first + place)};
    }
    return best;
}

static void greedy_rows(const void *context, size_t first, size_t end, arena scratch) {
    (void)scratch;
    const greedy_job *job = context;
    for (size_t row = first; row < end; row++) {
        logits_source source = {batch_row(&job->batch, row, &job->logits),
                                batch_row(&job->batch, row, &job->allowed), NULL};
        job->ids[row] = id_or_status(best_of_pieces(job->table, &source));
    }
}

static void greedy_lanes(const void *context, size_t first_row, size_t end, arena scratch) {
    const greedy_job *job = context;
    const real_kernels *real = job->logits.dtype == PS_F64 ? job->table->f64 : job->table->f32;
    size_t n = axis_size(&job->logits, -1);
    double *logits = (double *)scratch.base, *biases = logits + n * LANE_PITCH, maxima[SHORT_BATCH],
           places[SHORT_BATCH];
    row_view max_row = {(char *)maxima, real->dtype, dtype_size(real->dtype), SHORT_BATCH},
             place_row = max_row;
    place_row.data = (char *)places;
    for (size_t first = first_row; first < end; first += SHORT_BATCH) {
        size_t rows = min_size(end - first, SHORT_BATCH);
        read_allowed_lanes(real, &job->batch, &job->logits, &job->allowed, first, rows, logits,
                           biases);
        real->short_argmax(logits, LANE_PITCH, rows, n, maxima, places);
        for (size_t row = 0; row < rows; row++)
            job->ids[first + row] =
                id_or_status((choice){real_at(&max_row, row), (int64_t)real_at(&place_row, row)});
    }
}

int ps_greedy(ps_array logits, ps_array allowed, ps_array ids) {
    greedy_job job = {current_kernels(), logits, allowed, batch_of(&logits, 1), ids.data};
    size_t rows = job.batch.count, n = axis_size(&logits, -1);
    bool in_lanes = n <= LONGEST_GREEDY_IN_LANES && rows >= LEAST_LANES;
    ps_status status = parallel_for(in_lanes ? greedy_lanes : greedy_rows, &job, rows,
                                    (double)rows * (5 + 0.1 * (double)n),
                                    in_lanes ? 2 * n * LANE_PITCH * sizeof(double) : 0, FP_IEEE);
    return status == PS_OK ? first_failure(job.ids, rows, 1) : status;
}
