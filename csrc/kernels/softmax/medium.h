/* The softmax of rows that stay in the cache, with lanes along a row. Four rows are in flight:
 *
 *     row + 1      its maximum is found
 *     row          its exponentials are taken, and kept
 *     row - 1      they are summed
 *     row - lag    its results are written
 *
 * One loop does all four, so memory is never idle, and no step waits for another. */
#pragma once

#include "kernels/softmax/short.h"

enum { PAIR = 2 * LANES };

/* The sum by halves, which is the order that lanes.h imitates. */
TEMPLATE real sum_by_halves(vec a) {
    real lanes[LANES];
#ifdef PS_DOUBLE
    vstore(lanes, a);
    EACH(stage, 3)
        EACH(i, LANES / 2)
            if (i < LANES / 2 >> stage)
                lanes[i] += lanes[i + (LANES / 2 >> stage)];
#else
    EACH(stage, 4)
        if (LANES / 2 >> stage)
            a = vadd(a, vswap_lanes(a, LANES / 2 >> stage));
    vstore(lanes, a);
#endif
    return lanes[0];
}

typedef enum {
    FIND_MAX = 1,
    EXPONENTIATE = 2,
    SUM = 4,
    WRITE = 8,
    ALL_STEPS = 15,
    STREAMING = 16
} row_steps;

/* What to fetch: the input into the L2 cache and then into the L1, and the results' lines. */
typedef struct {
    uintptr_t x_to_l2, x, to;
} lookahead;

/* The distance to what is used about `bytes` later, which skips the gaps between a slice's rows. */
TEMPLATE uintptr_t distance_ahead(const matrix *m, size_t row_bytes, size_t bytes) {
    bool has_gaps = !m->row_offsets && m->row_stride && (size_t)m->row_stride != row_bytes;
    return has_gaps && row_bytes <= bytes ? bytes / row_bytes * (uintptr_t)m->row_stride : bytes;
}

TEMPLATE void fetch_pair(row_steps steps, bool stores, const lookahead *ahead, size_t i) {
    for (size_t byte = 0; byte < 2 * sizeof(vec); byte += CACHE_LINE) {
        if (steps & FIND_MAX)
            PREFETCH_TO_L2(ahead->x_to_l2 + i * sizeof(real) + byte);
        if (steps & EXPONENTIATE)
            PREFETCH(ahead->x + i * sizeof(real) + byte);
        if (stores)
            PREFETCH(ahead->to + i * sizeof(real) + byte);
    }
}

/* What is known about each row. A row's exponentials are kept in one of MEDIUM_LINES lines. */
typedef struct {
    const medium_job *job;
    const temperature *t;
    lookahead distance;
    real max[SHORT_BATCH], high[SHORT_BATCH], low[SHORT_BATCH], side_sum[SHORT_BATCH];
    real *results;
} row_pipeline;

/* A log is found for a vector of rows at once, so its rows wait longer. */
TEMPLATE size_t lag_of(ps_softmax_op op) {
    return is_softmax(op) ? 2 : op == PS_LOG_SOFTMAX ? LANES + 1 : 1;
}

TEMPLATE real *kept_line(const row_pipeline *f, size_t row) {
    return (real *)f->job->kept + row % MEDIUM_LINES * f->job->pitch;
}

TEMPLATE vec max_of_pair(const real *x) { return vmax(vload(x), vload(x + LANES)); }

/* Takes one or two vectors, the last of which has `last` elements, and keeps a whole pair. */
TEMPLATE void exp_step(ps_softmax_op op, bool simple, int vectors, size_t last, const real *x,
                       const shifter *s, real *kept, vec *side_sum) {
    vec d[2], e[2] = {vzero(), vzero()};
    EACH(j, vectors)
        e[j] = d[j] = shifted(
            s, vload_up_to(x + j * LANES, j + 1 < vectors ? LANES : last, vminus_inf()), simple);
    vexp_each(vectors, e);
    EACH(j, 2) {
        vstore(kept + j * LANES, e[j]);
        if (op == PS_ENTROPY && j < vectors)
            *side_sum = vadd(*side_sum, entropy_term(d[j], e[j]));
    }
}

/* A softmax adds its terms in pairs, but a log must not lose a tiny term beside the maximum's 1. */
TEMPLATE void sum_step(ps_softmax_op op, const real *kept, exact_sum *paired, exact_sum *single) {
    exact_add(paired, vadd(vload(kept), vload(kept + LANES)));
    if (op != PS_SOFTMAX)
        EACH(j, 2)
            exact_add(single, vload(kept + j * LANES));
}

/* A summed row's way out: exp(d) times the sum's inverse, or d minus its log. */
typedef struct {
    const real *from;
    real *to;
    shifter s;
    vec by;
} row_writer;

TEMPLATE row_writer writer_of(ps_softmax_op op, const row_pipeline *f, size_t row) {
    return (row_writer){is_softmax(op) ? kept_line(f, row) : (real *)matrix_row(&f->job->x, row),
                        (real *)matrix_row(&f->job->to, row),
                        make_shifter(vsplat(f->max[row]), f->t),
                        is_softmax(op) ? inverse_of_sum(vsplat(f->high[row]), vsplat(f->low[row]))
                                       : vsplat(f->results[LOG_SUMS + row])};
}

TEMPLATE vec result_at(ps_softmax_op op, bool simple, const row_writer *out, size_t i) {
    vec from = vload(out->from + i);
    return is_softmax(op) ? vmul(from, out->by) : vsub(shifted(&out->s, from, simple), out->by);
}

/* Takes these steps, each on its own row as the table above says. Those rows have n elements. */
TEMPLATE void take_turn(ps_softmax_op op, bool simple, row_steps steps, row_pipeline *f, size_t row,
                        size_t n) {
    bool writes = steps & WRITE && op <= PS_LOG_SOFTMAX;
    bool streams = steps & STREAMING;
    const real *next = steps & FIND_MAX ? (real *)matrix_row(&f->job->x, row + 1) : NULL;
    const real *x = steps & EXPONENTIATE ? (real *)matrix_row(&f->job->x, row) : NULL;
    real *kept = kept_line(f, row), *to_sum = kept_line(f, row + MEDIUM_LINES - 1);
    shifter s = make_shifter(vsplat(steps & EXPONENTIATE ? f->max[row] : 0), f->t);
    row_writer out = writes ? writer_of(op, f, row - lag_of(op)) : (row_writer){0};
    uintptr_t newest = (uintptr_t)(steps & FIND_MAX ? next : x);
    lookahead ahead = {newest + f->distance.x_to_l2, newest + f->distance.x,
                       (uintptr_t)out.to + f->distance.to};

    /* The maximum and the results end with a pair that overlaps the one before it. The maximum's is
     * read last, once it has been fetched. The results' is read first, as they may be in place. */
    size_t end = n - PAIR, i = 0;
    vec max = vminus_inf(), last[2];
    EACH(j, 2)
        last[j] = writes ? result_at(op, simple, &out, end + j * LANES) : vzero();

    streamed_row past_cache =
        streams ? start_streaming(out.from, out.to, n, out.by) : (streamed_row){0};

    exact_sum paired = exact_zero(), single = exact_zero();
    vec side_sum = vzero(), earlier_low = vzero(), earlier_side_sum = vzero();
    for (size_t block_end = op == PS_SOFTMAX ? n : MEDIUM_BLOCK;; block_end += MEDIUM_BLOCK) {
        for (size_t stop = min_size(block_end, end + 1); i < stop; i += PAIR) {
            fetch_pair(steps, writes && !streams, &ahead, i);
            if (steps & FIND_MAX)
                max = vmax(max, max_of_pair(next + i));
            if (steps & EXPONENTIATE)
                exp_step(op, simple, 2, LANES, x + i, &s, kept + i, &side_sum);
            if (steps & SUM)
                sum_step(op, to_sum + i, &paired, &single);
            if (streams && i)
                stream_out(&past_cache, i - PAIR, PAIR);
            EACH(j, 2)
                if (writes && !streams)
                    vstore(out.to + i + j * LANES, result_at(op, simple, &out, i + j * LANES));
        }
        if (i > end)
            break;
        /* Small sums restart with each block, or thousands of tiny terms would all round alike. */
        earlier_low = vadd(earlier_low, single.low);
        earlier_side_sum = vadd(earlier_side_sum, side_sum);
        single.low = side_sum = vzero();
    }
    if (steps & FIND_MAX) {
        /* The loop stops short of a row's end, and in a slice no other row shares those lines. */
        fetch_pair(FIND_MAX, false, &ahead, i);
        f->max[row + 1] = vmax_across(vmax(max, max_of_pair(next + end)));
    }
    if (streams)
        finish_streaming(&past_cache, i - PAIR);
    EACH(j, 2) {
        if (writes && !streams)
            vstore(out.to + end + j * LANES, last[j]);
        if (steps & EXPONENTIATE && ceil_div(n - i, LANES) == (size_t)j + 1)
            exp_step(op, simple, j + 1, n - i - (size_t)j * LANES, x + i, &s, kept + i, &side_sum);
    }
    if (steps & EXPONENTIATE && op != PS_SOFTMAX)
        f->side_sum[row] = op == PS_ENTROPY ? sum_by_halves(vadd(side_sum, earlier_side_sum)) : 0;
    if (steps & SUM) {
        if (i < n)
            sum_step(op, to_sum + i, &paired, &single);
        single.low = vadd(single.low, earlier_low);
        /* The high parts add up exactly while the sum is near 1, where its log needs that. */
        f->high[row - 1] = sum_by_halves(exact_high(is_softmax(op) ? paired : single));
        f->low[row - 1] = sum_by_halves(is_softmax(op) ? paired.low : single.low);
        if (op == PS_SOFTMAX_AND_LSE)
            f->side_sum[row - 1] = sum_by_halves(loss_of(paired, single));
    }
}

/* Once a vector of rows has been summed, or the last row. */
static void finish_rows(ps_softmax_op op, const row_pipeline *f, size_t last) {
    size_t first = last / LANES * LANES, count = last + 1 - first;
    finish_vector(op, MEDIUM_ROW, vload_up_to(f->max + first, count, vzero()),
                  vload_up_to(f->high + first, count, vzero()),
                  vload_up_to(f->low + first, count, vzero()),
                  vload_up_to(f->side_sum + first, count, vzero()), f->results + first);
}

TEMPLATE void medium_rows_as(ps_softmax_op op, row_pipeline *f) {
    const size_t *lengths = f->job->lengths, rows = f->job->rows, lag = lag_of(op);
    bool streams = op == PS_SOFTMAX && f->job->streams, has_max = false;
    for (size_t row = 0; row < rows + lag; row++) {
        size_t n = row < rows ? lengths[row] : 0;
        if (row < rows && !has_max)
            f->max[row] = (real)row_max(matrix_row(&f->job->x, row), n);

        /* At both ends, and beside an infinity or another length, the steps are taken in turn. */
        has_max = row >= lag && row + 1 < rows && lengths[row + 1] == n && lengths[row - 1] == n &&
                  lengths[row - lag] == n && f->max[row] < INFINITY &&
                  (op != PS_LOG_SOFTMAX || f->max[row - lag] < INFINITY);
        bool sums = row - 1 < rows;
        if (has_max && streams && f->t->value == 1) {
            take_turn(op, true, ALL_STEPS | STREAMING, f, row, n);
        } else if (has_max && streams) {
            take_turn(op, false, ALL_STEPS | STREAMING, f, row, n);
        } else if (has_max && f->t->value == 1) {
            take_turn(op, true, ALL_STEPS, f, row, n);
        } else if (has_max) {
            take_turn(op, false, ALL_STEPS, f, row, n);
        } else {
            if (row < rows && is_simple(f->t, f->max[row]))
                take_turn(op, true, EXPONENTIATE, f, row, n);
            else if (row < rows)
                take_turn(op, false, EXPONENTIATE, f, row, n);
            if (sums)
                take_turn(op, true, SUM, f, row, lengths[row - 1]);
            if (row >= lag && streams)
                take_turn(op, true, WRITE | STREAMING, f, row, lengths[row - lag]);
            else if (row >= lag && (op != PS_LOG_SOFTMAX || is_simple(f->t, f->max[row - lag])))
                take_turn(op, true, WRITE, f, row, lengths[row - lag]);
            else if (row >= lag)
                take_turn(op, false, WRITE, f, row, lengths[row - lag]);
        }
        if (op != PS_SOFTMAX && sums && (row % LANES == 0 || row == rows))
            finish_rows(op, f, row - 1);
    }
}

static void medium_rows(ps_softmax_op op, const medium_job *job, const temperature *t,
                        void *results) {
    assert(job->rows <= SHORT_BATCH && is_c_array(&job->x, 0, REAL_DTYPE));
    row_pipeline f; /* Its arrays are not worth zeroing. */
    f.job = job;
    f.t = t;
    f.results = results;
    size_t row_bytes = job->lengths[0] * sizeof(real);
    f.distance = (lookahead){distance_ahead(&job->x, row_bytes, MEDIUM_FAR_AHEAD_BYTES),
                             distance_ahead(&job->x, row_bytes, MEDIUM_AHEAD_BYTES),
                             distance_ahead(&job->to, row_bytes, MEDIUM_AHEAD_BYTES)};
    FOR_OP(medium_rows_as, op, &f);
}
