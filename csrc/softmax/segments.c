/* Rows that are cut into segments, or that each have a temperature, which makes each one segment.
 *
 * A segment gets the bits that it would in a call of its own: short ones share the lanes, filled up
 * with -inf, plain medium ones share a kernel call, and the others go one by one. So do the rows
 * with temperatures of their own that can't share the lanes. */
#include "runtime/parallel.h"
#include "softmax/passes.h"
#include "softmax/strips.h"
#include "softmax/workspace.h"

typedef struct {
    const softmax_job *job;
    const size_t *starts; /* and the last one's end */
    size_t segments;
} segment_job;

/* Segments that wait to be worked on together. */
typedef struct {
    size_t count, longest, lengths[SHORT_BATCH];
    char *starts[OPERANDS][SHORT_BATCH];
} segment_batch;

TEMPLATE char *start_of(const segment_job *s, operand which, size_t row, size_t segment) {
    const softmax_job *job = s->job;
    size_t place = which < OUT || (which == OUT && job->result == EVERY_ELEMENT)
                       ? s->starts[segment]
                       : segment;
    return (char *)job->arrays[which].data + walk_offset(&job->rows, row, which) +
           (ptrdiff_t)place * job->elements.run_strides[which];
}

/* The batch's segments in one operand, as the rows of a matrix. */
static matrix rows_of(const softmax_job *job, const segment_batch *b, operand which,
                      ptrdiff_t offsets[SHORT_BATCH]) {
    for (size_t i = 0; i < b->count; i++)
        offsets[i] = b->starts[which][i] - b->starts[which][0];
    return (matrix){b->starts[which][0], job->arrays[which].dtype, 0, (ptrdiff_t)element_size(job),
                    offsets};
}

static void finish_batch(const softmax_job *job, segment_batch *b, const softmax_workspace *w) {
    if (has_row_results(job)) {
        ptrdiff_t offsets[SHORT_BATCH];
        matrix to = rows_of(job, b, has_lse(job) ? EXTRA : OUT, offsets);
        write_whole_row_results(job, &to, b->count, w);
    }
    b->count = b->longest = 0;
}

TEMPLATE void run_lanes_as(ps_dtype real, ps_dtype in, ps_dtype out, const softmax_job *job,
                           const segment_batch *b, char *columns, const softmax_workspace *w) {
    size_t size = (size_t)dtype_size(real), pitch = LANE_PITCH * size;
    ptrdiff_t step = job->elements.run_strides[X], out_step = job->elements.run_strides[OUT];
    for (size_t i = 0; i < b->longest; i++)
        for (size_t lane = 0, lanes = round_up(b->count, MAX_LANES); lane < lanes; lane++)
            write_real(real, columns + i * pitch + lane * size, -INFINITY);
    for (size_t lane = 0; lane < b->count; lane++) {
        const char *x = b->starts[X][lane];
        for (size_t i = 0, n = b->lengths[lane]; i < n; i++)
            write_real(real, columns + i * pitch + lane * size,
                       read_real(in, x + (ptrdiff_t)i * step));
        for (size_t i = 0; job->arrays[WHERE].dtype && i < b->lengths[lane]; i++)
            if (!b->starts[WHERE][lane][(ptrdiff_t)i * job->elements.run_strides[WHERE]])
                write_real(real, columns + i * pitch + lane * size, -INFINITY);
    }
    lane_array lanes = {columns, (ptrdiff_t)pitch, 0};
    job->kernels->rows_in_lanes(job->op, &(lane_rows){lanes, lanes, 1, b->count, b->longest, NULL},
                                &job->temperature, NULL,
                                has_row_results(job) ? w->row_results : NULL);
    for (size_t lane = 0; job->result == EVERY_ELEMENT && lane < b->count; lane++) {
        char *to = b->starts[OUT][lane];
        for (size_t i = 0, n = b->lengths[lane]; i < n; i++)
            write_real(out, to + (ptrdiff_t)i * out_step,
                       read_real(real, columns + i * pitch + lane * size));
    }
}

static void run_lanes(const softmax_job *job, segment_batch *b, char *columns,
                      const softmax_workspace *w) {
    ps_dtype real = job->kernels->dtype, in = job->arrays[X].dtype, out = job->arrays[OUT].dtype;
    if (real == PS_F32 && in == real && out == real)
        run_lanes_as(PS_F32, PS_F32, PS_F32, job, b, columns, w);
    else if (real == PS_F64 && in == real && out == real)
        run_lanes_as(PS_F64, PS_F64, PS_F64, job, b, columns, w);
    else
        run_lanes_as(real, in, out, job, b, columns, w);
    finish_batch(job, b, w);
}

static void run_medium(const softmax_job *job, segment_batch *b, const softmax_workspace *w) {
    ptrdiff_t offsets[2][SHORT_BATCH];
    matrix x = rows_of(job, b, X, offsets[0]), out = rows_of(job, b, OUT, offsets[1]);
    medium_job rows = {x, out, b->count, b->lengths, w->kept, kept_pitch(job), false};
    job->kernels->medium_rows(job->op, &rows, &job->temperature, w->row_results);
    finish_batch(job, b, w);
}

static void add_segment(const segment_job *s, size_t row, size_t segment, segment_batch *b) {
    size_t length = s->starts[segment + 1] - s->starts[segment];
    b->starts[X][b->count] = start_of(s, X, row, segment);
    b->starts[OUT][b->count] = start_of(s, OUT, row, segment);
    if (s->job->arrays[WHERE].dtype)
        b->starts[WHERE][b->count] = start_of(s, WHERE, row, segment);
    if (has_lse(s->job))
        b->starts[EXTRA][b->count] = start_of(s, EXTRA, row, segment);
    b->lengths[b->count++] = length;
    b->longest = max_size(b->longest, length);
}

/* `own` is the worker's copy of the job. This changes it, and perhaps the floating-point mode. */
static void run_alone(const segment_job *s, softmax_job *own, strip *one, size_t row,
                      size_t segment, const softmax_workspace *w) {
    EACH(i, OPERANDS)
        if (one->of[i].dtype)
            one->of[i].data = start_of(s, (operand)i, row, segment);
    if (s->segments > 1) {
        own->elements.count = own->elements.run = s->starts[segment + 1] - s->starts[segment];
        own->chunks = ceil_div(own->elements.count, CHUNK);
    }
    if (one->of[TEMPERATURES].dtype) {
        const real_kernels *before = own->kernels;
        set_temperature(own, read_real(one->of[TEMPERATURES].dtype, one->of[TEMPERATURES].data));
        own->temperature = make_temperature(own->temperature.value);
        if (own->kernels != before) {
            find_direct_operands(own);
            fp_mode_enter(mode_of(own));
        }
    }
    run_strip(own, one, w);
}

/* What a worker holds beside its workspace. */
typedef struct {
    softmax_job *own;
    strip *one;
    segment_batch *short_ones, *medium_ones;
    char *columns;
} segment_scratch;

static segment_scratch allocate_worker_scratch(const softmax_job *job, arena *a) {
    segment_scratch s;
    s.own = arena_take(a, 1, sizeof *s.own);
    s.one = arena_take(a, 1, sizeof *s.one);
    s.short_ones = arena_take(a, 1, sizeof *s.short_ones);
    s.medium_ones = arena_take(a, 1, sizeof *s.medium_ones);
    s.columns = arena_take(a, SHORT_ROW * LANE_PITCH, element_size(job));
    return s;
}

/* An item is a segment of a row. Of the two, the one that lies closer in memory changes faster. */
static void run_items(const void *context, size_t first, size_t end, arena scratch) {
    const segment_job *s = context;
    const softmax_job *job = s->job;
    softmax_workspace w = allocate_workspace(job, &scratch);
    segment_scratch held = allocate_worker_scratch(job, &scratch);
    *held.own = *job;
    held.one->rows = held.one->runs = 1;
    for (operand i = 0; i < OPERANDS; i++)
        held.one->of[i] =
            (matrix){NULL, job->arrays[i].dtype, 0, job->elements.run_strides[i], NULL};
    segment_batch *short_ones = held.short_ones, *medium_ones = held.medium_ones;
    short_ones->count = short_ones->longest = medium_ones->count = medium_ones->longest = 0;
    bool alone = has_second(job) || job->arrays[TEMPERATURES].dtype;
    bool rows_first = job->rows.count > 1 &&
                      llabs(job->rows.run_strides[X]) < llabs(job->elements.run_strides[X]);
    size_t period = rows_first ? job->rows.count : s->segments, slow = first / period,
           fast = first % period;
    for (size_t item = first; item < end; item++) {
        size_t row = rows_first ? fast : slow, segment = rows_first ? slow : fast;
        size_t length = s->starts[segment + 1] - s->starts[segment];
        if (length <= SHORT_ROW && !alone)
            add_segment(s, row, segment, short_ones);
        else if (length <= longest_medium_row(job->kernels->dtype) && !alone &&
                 pipelines_in_place(job))
            add_segment(s, row, segment, medium_ones);
        else
            run_alone(s, held.own, held.one, row, segment, &w);
        if (short_ones->count == SHORT_BATCH || (short_ones->count && item + 1 == end))
            run_lanes(job, short_ones, held.columns, &w);
        if (medium_ones->count == SHORT_BATCH || (medium_ones->count && item + 1 == end))
            run_medium(job, medium_ones, &w);
        if (++fast == period) {
            fast = 0;
            slow++;
        }
    }
    fp_mode_enter(mode_of(job));
}

static bool find_starts(const row_view *lengths, size_t total, size_t *starts) {
    starts[0] = 0;
    for (size_t i = 0; i < lengths->length; i++) {
        if ((uint64_t)integer_at(lengths, i) > total - starts[i])
            return false;
        starts[i + 1] = starts[i] + (size_t)integer_at(lengths, i);
    }
    return starts[lengths->length] == total;
}

ps_status run_segments(softmax_job *job, uint64_t axes, const ps_array *lengths) {
    /* The walk knows no stride for an axis of size 1, which may yet have many empty segments. */
    for (operand i = OUT; lengths->dtype && i < OPERANDS; i++)
        job->elements.run_strides[i] = axis_stride(&job->arrays[i], -1 - (int)lowest_bit(axes));
    plan_single_rows(job);

    int64_t whole = (int64_t)job->elements.count;
    row_view row = lengths->dtype ? only_row(lengths) : (row_view){(char *)&whole, PS_I64, 0, 1};
    size_t items = size_product(row.length, job->rows.count);
    double time = NANOSECONDS_PER_SEGMENT * (double)items +
                  2 * NANOSECONDS_PER_ELEMENT * (double)(job->rows.count * job->elements.count);
    arena own = {0}, shared = {0};
    allocate_workspace(job, &own);
    allocate_worker_scratch(job, &own);
    arena_take(&shared, row.length + 1, sizeof(size_t));
    team t = {.workers = workers_for(items, time),
              .bytes_each = own.used,
              .shared_bytes = shared.used,
              .mode = mode_of(job)};
    if (!team_start(&t))
        return PS_NO_MEMORY;
    size_t *starts = (size_t *)team_shared(&t).base;
    bool add_up = find_starts(&row, job->elements.count, starts);
    job->temperature = make_temperature(job->temperature.value);
    if (add_up)
        team_for(&t, run_items, &(segment_job){job, starts, row.length}, items, time);
    team_finish(&t);
    return add_up ? PS_OK : PS_BAD_COUNT;
}
