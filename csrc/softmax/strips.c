#include "softmax/strips.h"

#include "runtime/threads.h"
#include "softmax/stream.h"

/* An operand's stride along an axis of x. A reduced result lacks the axes that a row spans, so
 * there the axis is number `row_axis`. */
static ptrdiff_t stride_along(const softmax_job *job, operand which, int axis, bool in_row,
                              int row_axis) {
    const ps_array *a = &job->arrays[which];
    int ndim = job->arrays[X].ndim;
    if (!a->dtype)
        return 0;
    if (which < OUT || (job->result != AT_TOP && a->ndim == ndim))
        return axis_stride(a, axis - ndim);
    return in_row ? 0 : a->strides[row_axis];
}

void split_axes(softmax_job *job, uint64_t axes) {
    const ps_array *x = &job->arrays[X];
    ptrdiff_t strides[MAX_AXES][OPERANDS];
    int row_axes[MAX_AXES], count = 0;
    walk_start(&job->rows);
    walk_start(&job->elements);
    for (int axis = 0; axis < x->ndim; axis++) {
        bool in_row = axes >> (x->ndim - 1 - axis) & 1;
        for (operand i = 0; i < OPERANDS; i++)
            strides[axis][i] = stride_along(job, i, axis, in_row, count);

        /* The axes that a row spans keep their order, because rounding depends on it. */
        if (in_row) {
            walk_add_axis(&job->elements, (size_t)x->shape[axis], strides[axis]);
            continue;
        }
        /* The others are sorted by falling stride, so that rows are visited as they lie in memory.
         * No axis moves past one that broadcasts. */
        int place = count++;
        for (; place > 0; place--) {
            ptrdiff_t before = strides[row_axes[place - 1]][X];
            if (before == 0 || llabs(before) >= llabs(strides[axis][X]))
                break;
            row_axes[place] = row_axes[place - 1];
        }
        row_axes[place] = axis;
    }
    for (int i = 0; i < count; i++)
        walk_add_axis(&job->rows, (size_t)x->shape[row_axes[i]], strides[row_axes[i]]);
}

/* Whether neighbouring rows are adjacent, so that a vector loads one element of each. */
static bool lies_in_lanes(const softmax_job *job, operand which) {
    return job->follows_runs &&
           job->rows.run_strides[which] == dtype_size(job->arrays[which].dtype);
}

/* Whether kernels can use an operand where it lies. */
static bool is_direct(const softmax_job *job, operand which) {
    /* It must have their type, and each row must be a single run. */
    const ps_array *a = &job->arrays[which];
    if (a->dtype != job->kernels->dtype || job->elements.ndim)
        return false;

    /* What goes into one vector must be adjacent. */
    ptrdiff_t size = (ptrdiff_t)element_size(job), step = job->elements.run_strides[which];
    if (job->in_lanes ? !lies_in_lanes(job, which) : step != size)
        return false;

    /* Every element must be aligned, so the start and all the strides must be. */
    uintptr_t bits = (uintptr_t)a->data | (uintptr_t)step | (uintptr_t)job->rows.run_strides[which];
    for (int axis = 0; axis < job->rows.ndim; axis++)
        bits |= (uintptr_t)job->rows.strides[axis][which];
    return (bits & (uintptr_t)(size - 1)) == 0;
}

void find_direct_operands(softmax_job *job) {
    job->direct_in = !job->arrays[WHERE].dtype && is_direct(job, X); /* Hiding needs a copy. */
    job->direct_second = !job->arrays[WHERE].dtype && is_direct(job, SECOND);
    job->direct_out = job->result == EVERY_ELEMENT && is_direct(job, OUT);
}

/* Chooses how kernels reach the rows, if runs of at least `least_run` rows are worth following. */
static void plan_access(softmax_job *job, size_t least_run) {
    const walk *rows = &job->rows;
    job->follows_runs = rows->ndim == 0 || rows->run >= least_run;

    /* Short rows are worth transposing into lanes. Medium ones must lie that way already, unless
     * each would otherwise be a call of its own. */
    if (has_short_rows(job) ||
        (has_temperatures(job) && job->elements.count <= 2 * SHORT_ROW && !has_second(job)))
        job->in_lanes = rows->count >= LEAST_TRANSPOSED;
    else
        job->in_lanes = job->elements.count <= LONGEST_IN_LANES && !has_second(job) &&
                        rows->run >= MAX_LANES && lies_in_lanes(job, X);
    find_direct_operands(job);
}

static bool needs_no_buffer(const softmax_job *job) {
    return job->in_lanes && job->direct_in && job->direct_out && !has_lse(job) &&
           !has_temperatures(job);
}

/* Whether the next row is nearer in memory than the next element. */
static bool interleaves(const softmax_job *job, operand which) {
    return llabs(job->rows.run_strides[which]) < llabs(job->elements.run_strides[which]);
}

bool pipelines_in_place(const softmax_job *job) {
    return !job->in_lanes && !has_second(job) && job->direct_in &&
           (job->direct_out || job->result == PER_ROW);
}

static size_t rows_wanted(const softmax_job *job) {
    /* With no buffer to fill, a strip can be larger. It holds whole groups of vectors. */
    size_t n = job->elements.count;
    if (needs_no_buffer(job))
        return round_up(ceil_div(2 * STRIP_ELEMENTS, max_size(n, 1)), LANE_GROUP);

    /* Short rows come in a batch or half of one, and medium ones in whole vectors of rows. */
    size_t wanted;
    if (has_short_rows(job))
        wanted = n <= SHORT_ROW / 2 ? MAX_STRIP : MAX_STRIP / 2;
    else if (!has_long_rows(job) && pipelines_in_place(job))
        wanted = min_size(PIPELINED_ELEMENTS / n, MAX_STRIP);
    else if (n <= LONGEST_IN_LANES)
        wanted = round_up(ceil_div(STRIP_ELEMENTS, n), MAX_LANES);
    else if (!has_long_rows(job))
        wanted = LEAST_PIPELINED_ROWS;
    else
        wanted = ceil_div(STRIP_ELEMENTS, n);
    if (!interleaves(job, X) && !interleaves(job, OUT))
        return wanted;
    /* Many threads need more tasks, for which strips narrow down to one line of floats. */
    size_t step = INTERLEAVED_STRIP, tasks = (threads_allowed() - 1) * LEAST_TASKS_PER_THREAD;
    while (step > MAX_LANES && ceil_div(job->rows.count, step) * job->chunks < tasks)
        step /= 2;
    return round_up(wanted, step);
}

/* Rows with several axes form sheets, each a grid of runs by rows. Strips that follow the runs are
 * tiles of that grid, and are numbered along a run first:
 *
 *              <- strip_rows ->
 *     run 0   |    strip 0     |    strip 1     | 2 |     here strip_runs is 2
 *     run 1   |                |                |   |
 *     run 2   |    strip 3     |    strip 4     | 5 |
 */
static bool is_tiled(const softmax_job *job) { return job->follows_runs && job->rows.ndim; }

static size_t strips_along_run(const softmax_job *job) {
    return ceil_div(job->rows.run, job->strip_rows);
}

static size_t strips_across_runs(const softmax_job *job) {
    return ceil_div(walk_runs(&job->rows), job->strip_runs);
}

/* A row of several runs needs a spare vector in its line of a buffer, because reading pads the end
 * of each run, wherever in the line that falls. */
static size_t pitch_of(const softmax_job *job) {
    size_t spare = job->elements.ndim ? MAX_LANES : 0;
    return padded_pitch(job->in_lanes ? job->strip_rows
                                      : min_size(job->elements.count, CHUNK) + spare);
}

void plan_strips(softmax_job *job) {
    size_t n = job->elements.count;
    const walk *rows = &job->rows;
    job->chunks = ceil_div(n, CHUNK);

    /* First try to work in place, where a run of half a cache line is worth following. Through a
     * buffer a strip can't span runs, so they must be longer. */
    plan_access(job, CACHE_LINE / 2 / element_size(job));
    if (rows->ndim && !needs_no_buffer(job))
        plan_access(job, MAX_LANES);
    job->streams = should_stream(job);

    /* Size the strips. In place, several short runs make up the rows that are wanted. */
    size_t wanted = rows_wanted(job), available = job->follows_runs ? rows->run : rows->count;
    job->strip_rows = max_size(min_size(wanted, available), 1);
    job->strip_runs = 1;
    if (needs_no_buffer(job))
        job->strip_runs = max_size(min_size(wanted / job->strip_rows, walk_runs(rows)), 1);

    job->pitch = pitch_of(job);

    /* Count the strips. */
    if (is_tiled(job) && rows->count) {
        size_t sheets = rows->count / (rows->run * walk_runs(rows));
        job->strips = sheets * strips_across_runs(job) * strips_along_run(job);
    } else {
        job->strips = ceil_div(rows->count, job->strip_rows);
    }
}

void plan_single_rows(softmax_job *job) {
    job->in_lanes = job->streams = false;
    job->strip_rows = 1;
    job->pitch = pitch_of(job);
    find_direct_operands(job);
}

void find_strip(const softmax_job *job, size_t index, strip *s) {
    /* Find the strip's first row, and the end that it may not pass. */
    const walk *rows = &job->rows;
    size_t first = index * job->strip_rows, end = rows->count;
    s->runs = 1;
    if (is_tiled(job)) {
        size_t along = strips_along_run(job), across = strips_across_runs(job);
        size_t sheet = index / along / across, run = index / along % across * job->strip_runs;
        size_t run_start = (sheet * walk_runs(rows) + run) * rows->run;
        first = run_start + index % along * job->strip_rows;
        end = run_start + rows->run;
        s->runs = min_size(job->strip_runs, walk_runs(rows) - run);
    }
    s->rows = min_size(job->strip_rows, end - first);

    /* Point each operand at those rows: by a start and a stride, or else by a list of offsets. */
    for (operand i = 0; i < OPERANDS; i++) {
        const ps_array *a = &job->arrays[i];
        matrix *m = &s->of[i];
        *m = (matrix){a->data, a->dtype, rows->run_strides[i], job->elements.run_strides[i], NULL};
        if (!a->dtype)
            continue;
        if (job->follows_runs) {
            m->data += walk_offset(rows, first, i);
        } else {
            walk_offsets(rows, first, s->rows, i, s->offsets[i]);
            m->row_offsets = s->offsets[i];
        }
    }
}

/* Copies OUT from the buffer, or another operand into it, one run of elements at a time. */
static void move_elements(const softmax_job *job, const strip *s, operand which, size_t first,
                          size_t count, char *buffer) {
    const real_kernels *k = job->kernels;
    const walk *elements = &job->elements;
    bool as_columns = job->in_lanes;
    size_t element_bytes = element_size(job) * (as_columns ? job->pitch : 1);
    for (size_t done = 0, run; done < count; done += run) {
        run = count - done;
        if (elements->ndim)
            run = min_size(run, elements->run - (first + done) % elements->run);
        matrix part = s->of[which];
        part.data += walk_offset(elements, first + done, which);
        char *at = buffer + done * element_bytes;
        if (which == OUT)
            (as_columns ? k->write_transposed : k->write)(&part, s->rows, run, at, job->pitch);
        else
            (as_columns ? k->read_transposed : k->read)(&part, s->rows, run, at, job->pitch);
    }
}

matrix load_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                     const softmax_workspace *w) {
    if (job->direct_in)
        return submatrix(&s->of[X], 0, first);
    move_elements(job, s, X, first, count, w->values);
    if (s->of[WHERE].dtype) {
        move_elements(job, s, WHERE, first, count, w->biases);
        job->kernels->hide(w->values, w->biases, (job->in_lanes ? count : s->rows) * job->pitch);
    }
    return buffered_rows(job, w->values);
}

matrix load_second(const softmax_job *job, const strip *s, size_t first, size_t count,
                   const softmax_workspace *w) {
    if (job->direct_second)
        return submatrix(&s->of[SECOND], 0, first);
    move_elements(job, s, SECOND, first, count, w->second);
    if (s->of[WHERE].dtype && job->result == DIVERGENCE) /* Loading x has left the biases there. */
        job->kernels->hide(w->second, w->biases, (job->in_lanes ? count : s->rows) * job->pitch);
    return buffered_rows(job, w->second);
}

void store_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                    const softmax_workspace *w) {
    if (!job->direct_out)
        move_elements(job, s, OUT, first, count, w->values);
}
