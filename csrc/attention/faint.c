/* A finite mask, such as -1e9, is only added: it hides nothing from a NaN, from a huge score or
 * from a row that has no better key. But where none of those is at hand, skipping its keys changes
 * no bit.
 *
 * The proof: each row has a key whose mask is at least LEAST_CLEAR, and no score is further than
 * `range` from 0. So a key whose mask is lower by 2 * range + UNDERFLOW_GAP has a weight of exactly
 * 0, which adds nothing as long as its value is finite. */

#include "attention/mask.h"

#define LEAST_CLEAR -1000
#define UNDERFLOW_GAP 200

static void look_at_keys(panel *p, size_t first, size_t end) {
    const attention_path *path = p->plan->path;
    for (size_t stop; first < end; first = stop) {
        stop = min_size(round_up(first + 1, path->tile_keys), end);
        p->bound.largest_key = fmax(p->bound.largest_key, path->bound_keys(p, first, stop));
    }
}

static double query_norm(const panel *p, size_t row) {
    size_t dim = p->job->source->key_dim;
    matrix q = submatrix(&p->q, row, 0);
    float *numbers = p->buffers.packed_keys;
    p->job->table->f32->read(&q, 1, dim, numbers, 0);
    return (double)dim * p->job->table->attention->largest(numbers, 1, dim, 0);
}

static bool start_proof(panel *p, size_t key) {
    if (p->rows < p->plan->path->rows_for_bound)
        return false;
    score_bound *b = &p->bound;
    *b = (score_bound){STARTED, key, key, 0, 0, 0};
    for (size_t row = 0, last_clear = SIZE_MAX; row < p->rows; row++) {
        const query_row *r = &p->row[row];
        if (r->reach.first >= r->reach.end)
            continue;
        size_t clear = first_above(p, row, LEAST_CLEAR, r->reach.first, r->reach.end);
        double slope = p->job->options->alibi_slopes.dtype ? r->slope : 0;
        if (clear == r->reach.end || !isfinite(slope))
            return false;
        if (clear != last_clear)
            look_at_keys(p, clear, clear + 1);
        last_clear = clear;
        b->query_norm = fmax(b->query_norm, query_norm(p, row));
        b->alibi_range = fmax(b->alibi_range, 2 * fabs(slope) * (double)p->plan->keys);
    }
    return true;
}

bool provably_weightless(panel *p, double bias, size_t first, size_t end) {
    score_bound *b = &p->bound;
    if (b->stage == UNTRIED && !start_proof(p, first))
        b->stage = IMPOSSIBLE;
    if (b->stage == IMPOSSIBLE)
        return false;
    look_at_keys(p, first, b->first);
    look_at_keys(p, b->end, end);
    b->first = min_size(b->first, first);
    b->end = max_size(b->end, end);
    /* The 1 makes the range infinite for a scaled query that overflows, even beside keys of zeros.
     * Three times the range, and not twice, leaves room for rounding. */
    double range =
        fabs(p->job->options->scale) * b->query_norm * (b->largest_key + 1) + b->alibi_range;
    if (range < 0x1p100 && bias < LEAST_CLEAR - 3 * range - UNDERFLOW_GAP)
        return true;
    b->stage = IMPOSSIBLE;
    return false;
}
