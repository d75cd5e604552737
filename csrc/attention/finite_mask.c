/* A finite mask, such as -1e9, is only added: it hides nothing from a NaN, from a huge score or
 * from a row that has no better key. But where none of those is at hand, skipping its keys changes
 * no bit.
 *
 * The proof: each row has a key whose mask is at least LEAST_CLEAR, and no score is further than
 * `spread` from 0. So a key whose mask is lower by 2 * spread + UNDERFLOW_GAP has a weight of
 * exactly 0, which adds nothing as long as its value is finite. */

#include "attention/mask.h"
#include "attention/visibility.h"

#define LEAST_CLEAR -1000
#define UNDERFLOW_GAP 200

/* Every panel of a head would read the same keys, so the team remembers each tile's bound. */
static float bound_of_tile(panel *p, size_t first, size_t end) {
    const sequence_plan *plan = p->plan;
    size_t size = plan->path->tile_keys, tile = first / size;
    if (!plan->bounded_tiles || p->region != WINDOW)
        return plan->path->bound_keys(p, first, end);
    atomic_uint *known = &p->tile_bounds[tile - plan->window_keys.first / size];
    if (!*known) {
        float bound = plan->path->bound_keys(p, max_size(tile * size, plan->window_keys.first),
                                             min_size((tile + 1) * size, plan->window_keys.end));
        *known = bits_of_float(fmaxf(bound, FLT_MIN));
    }
    return float_of_bits(*known);
}

static void look_at_keys(panel *p, size_t first, size_t end) {
    for (size_t stop; first < end; first = stop) {
        stop = min_size(round_up(first + 1, p->plan->path->tile_keys), end);
        p->bound.largest_key = fmax(p->bound.largest_key, bound_of_tile(p, first, stop));
    }
}

/* A bound on the sum of a query's magnitudes. */
static double query_norm(const panel *p) {
    size_t dim = p->job->source->key_dim, pitch = p->job->key_pitch;
    float *numbers = p->buffers.packed_keys, largest = 0;
    for (size_t row = 0; row < p->rows; row += p->plan->block_rows) {
        matrix q = submatrix(&p->q, row, 0);
        p->job->table->f32->read(&q, rows_of_block(p, row), dim, numbers, pitch);
        largest = fmaxf(
            largest, p->job->table->attention->largest(numbers, rows_of_block(p, row), dim, pitch));
    }
    return (double)dim * largest;
}

static bool start_proof(panel *p, size_t key) {
    if (p->rows < p->plan->path->rows_for_bound)
        return false;
    score_bound *b = &p->bound;
    *b = (score_bound){STARTED, key, key, query_norm(p), 0, 0};
    for (size_t row = 0, clear = SIZE_MAX; row < p->rows; row++) {
        range window_keys = window_keys_of_row(p, row);
        if (window_keys.first >= window_keys.end)
            continue;
        double slope = p->job->options->alibi_slopes.dtype ? p->row[row].slope : 0;
        if (!isfinite(slope))
            return false;
        b->alibi_range = fmax(b->alibi_range, 2 * fabs(slope) * (double)p->plan->keys);
        row_view mask = mask_row(p, row);
        if (window_keys.first <= clear && clear < window_keys.end &&
            mask_value(&mask, clear) > LEAST_CLEAR)
            continue; /* The key of the row before will do. */
        if ((clear = first_above(p, row, LEAST_CLEAR, window_keys.first, window_keys.end)) ==
            window_keys.end)
            return false;
        look_at_keys(p, clear, clear + 1);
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
    /* The 1 makes the spread infinite for a scaled query that overflows, even beside keys of zeros.
     * Three times the spread, and not twice, leaves room for rounding. */
    double spread =
        fabs(p->job->options->scale) * b->query_norm * (b->largest_key + 1) + b->alibi_range;
    if (spread < 0x1p100 && bias < LEAST_CLEAR - 3 * spread - UNDERFLOW_GAP) {
        trace(TRACE_SKIPPED_FINITE_MASK);
        return true;
    }
    b->stage = IMPOSSIBLE;
    return false;
}
