/* Cuts arrays of any layout into strips of rows, and moves them to and from the kernels. */
#include "softmax/job.h"

/* Rows that interleave in memory are taken together, so that whole cache lines get used. */
enum { INTERLEAVED_STRIP = 64, STRIP_ELEMENTS = 2048 };
/* Fewer short rows than this are not worth transposing. */
enum { LEAST_TRANSPOSED = 8 };

/* A row's elements keep their order, which rounding can see. Rows are taken in memory's order. */
void split_axes(softmax_job *job, uint64_t axes) {
    const ps_array *x = &job->arrays[X];
    bool axes_kept = job->result != AT_TOP && job->arrays[OUT].ndim == x->ndim;
    ptrdiff_t strides[MAX_AXES][OPERANDS];
    int row_axes[MAX_AXES], count = 0;
    walk_start(&job->rows);
    walk_start(&job->elements);
    for (int axis = 0; axis < x->ndim; axis++) {
        bool in_row = axes >> (x->ndim - 1 - axis) & 1;
        for (operand i = 0; i < OPERANDS; i++) {
            const ps_array *a = &job->arrays[i];
            strides[axis][i] = !a->dtype              ? 0
                               : i < OUT || axes_kept ? axis_stride(a, axis - x->ndim)
                               : in_row               ? 0
                                                      : a->strides[count];
        }
        if (in_row) {
            walk_add_axis(&job->elements, (size_t)x->shape[axis], strides[axis]);
            continue;
        }
        int place = count++;
        for (; place && strides[row_axes[place - 1]][X] &&
               llabs(strides[row_axes[place - 1]][X]) < llabs(strides[axis][X]);
             place--)
            row_axes[place] = row_axes[place - 1];
        row_axes[place] = axis;
    }
    for (int i = 0; i < count; i++)
        walk_add_axis(&job->rows, (size_t)x->shape[row_axes[i]], strides[row_axes[i]]);
}

static bool lies_in_lanes(const softmax_job *job, operand which) {
    return job->rows.run_strides[which] == dtype_size(job->arrays[which].dtype) &&
           job->follows_runs;
}

static bool is_direct(const softmax_job *job, operand which) {
    const ps_array *a = &job->arrays[which];
    ptrdiff_t size = (ptrdiff_t)element_size(job);
    uintptr_t address_bits = (uintptr_t)a->data | (uintptr_t)job->rows.run_strides[which];
    for (int axis = 0; axis < job->rows.ndim; axis++)
        address_bits |= (uintptr_t)job->rows.strides[axis][which];
    address_bits |= (uintptr_t)job->elements.run_strides[which];
    return a->dtype == job->kernels->dtype && job->elements.ndim == 0 &&
           (job->in_lanes ? lies_in_lanes(job, which) : job->elements.run_strides[which] == size) &&
           (address_bits & (uintptr_t)(size - 1)) == 0;
}

static bool interleaves(const softmax_job *job, operand which) {
    return llabs(job->rows.run_strides[which]) < llabs(job->elements.run_strides[which]);
}

static void find_direct_operands(softmax_job *job) {
    bool changed = job->arrays[WHERE].dtype || job->result == WEIGHTED;
    job->direct_in = is_direct(job, X) && !changed;
    job->direct_out = is_direct(job, OUT) && job->result == EVERY_ELEMENT;
}

void plan_single_rows(softmax_job *job) {
    job->in_lanes = job->streams = false;
    job->strip_rows = 1;
    job->pitch = padded_pitch(min_size(job->elements.count, CHUNK));
    find_direct_operands(job);
}

static bool needs_no_buffer(const softmax_job *job) {
    return job->in_lanes && job->direct_in && job->direct_out;
}

/* A strip stays within runs of at least `least_run` rows. */
static void plan_access(softmax_job *job, size_t least_run) {
    const walk *rows = &job->rows;
    job->follows_runs = rows->ndim == 0 || rows->run >= least_run;
    bool suits_lanes = has_short_rows(job) ? rows->count >= LEAST_TRANSPOSED
                                           : job->elements.count <= MEDIUM_ROW &&
                                                 rows->run >= MAX_LANES && lies_in_lanes(job, X);
    job->in_lanes = suits_lanes && job->result != WEIGHTED;
    find_direct_operands(job);
}

static size_t rows_wanted(const softmax_job *job) {
    size_t n = job->elements.count;
    if (needs_no_buffer(job))
        return round_up(ceil_div(2 * STRIP_ELEMENTS, max_size(n, 1)), LANE_GROUP);
    size_t wanted = !has_short_rows(job) ? ceil_div(STRIP_ELEMENTS, n)
                    : n > SHORT_ROW / 2  ? MAX_STRIP / 2
                                         : MAX_STRIP;
    if (n <= MEDIUM_ROW)
        wanted = round_up(wanted, MAX_LANES);
    return interleaves(job, X) || interleaves(job, OUT) ? round_up(wanted, INTERLEAVED_STRIP)
                                                        : wanted;
}

static size_t strips_in_run(const softmax_job *job) {
    return ceil_div(job->rows.run, job->strip_rows);
}

static size_t strips_across_runs(const softmax_job *job) {
    return ceil_div(walk_runs(&job->rows), job->strip_runs);
}

void plan_strips(softmax_job *job) {
    size_t n = job->elements.count;
    const walk *rows = &job->rows;
    job->chunks = ceil_div(n, CHUNK);
    /* In place, half a vector of rows is worth a run. Through the buffer, each run is a strip. */
    plan_access(job, CACHE_LINE / 2 / element_size(job));
    if (rows->ndim && !needs_no_buffer(job))
        plan_access(job, MAX_LANES);
    job->streams = should_stream(job);

    size_t wanted = rows_wanted(job), together = job->follows_runs ? rows->run : rows->count;
    job->strip_rows = max_size(min_size(wanted, together), 1);
    job->strip_runs =
        needs_no_buffer(job) ? max_size(min_size(wanted / job->strip_rows, walk_runs(rows)), 1) : 1;
    /* A run may start anywhere in a line, and reading pads its end to a whole vector. */
    size_t slack = job->elements.ndim ? MAX_LANES : 0;
    job->pitch = padded_pitch(job->in_lanes ? job->strip_rows : min_size(n, CHUNK) + slack);
    job->strips = rows->ndim && rows->count && job->follows_runs
                      ? rows->count / (rows->run * walk_runs(rows)) * strips_across_runs(job) *
                            strips_in_run(job)
                      : ceil_div(rows->count, job->strip_rows);
}

void find_strip(const softmax_job *job, size_t index, strip *s) {
    const walk *rows = &job->rows;
    bool in_run = job->follows_runs;
    size_t first = index * job->strip_rows, end = rows->count;
    s->runs = 1;
    if (in_run && rows->ndim) {
        size_t along = strips_in_run(job), across = strips_across_runs(job);
        size_t run = index / along % across * job->strip_runs;
        s->runs = min_size(job->strip_runs, walk_runs(rows) - run);
        end = (index / along / across * walk_runs(rows) + run + 1) * rows->run;
        first = end - rows->run + index % along * job->strip_rows;
    }
    s->rows = min_size(job->strip_rows, end - first);
    for (operand i = 0; i < OPERANDS; i++) {
        const ps_array *a = &job->arrays[i];
        s->of[i] = (matrix){a->data, a->dtype, rows->run_strides[i], job->elements.run_strides[i],
                            in_run ? NULL : s->offsets[i]};
        if (a->dtype && in_run)
            s->of[i].data += walk_offset(rows, first, i);
        else if (a->dtype && i != X && walk_alike(rows, i, X))
            s->of[i].row_offsets = s->offsets[X];
        else if (a->dtype)
            walk_offsets(rows, first, s->rows, i, s->offsets[i]);
    }
}

void move_elements(const softmax_job *job, const strip *s, operand which, size_t first,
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
    return buffered_rows(job, w);
}

void store_elements(const softmax_job *job, const strip *s, size_t first, size_t count,
                    const softmax_workspace *w) {
    if (!job->direct_out)
        move_elements(job, s, OUT, first, count, w->values);
}
