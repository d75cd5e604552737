/* Draws from a row of weights, of which none may be drawn twice. */
#include "sampling/weights.h"

#include "sampling/cdf.h"
#include "sampling/hash.h"

/* A row's weights are the leaves of a tree of sums, where node i has the children 2i and 2i + 1. */
typedef struct {
    double *tree;
    size_t leaves;
    const double *u;
    int64_t *ids;
    size_t drawn, wanted;
} urn;

static size_t leaves_for(size_t n) {
    size_t leaves = 1;
    while (leaves < n)
        leaves *= 2;
    return leaves;
}

size_t room_without_replacement(size_t n) { return 2 * leaves_for(n); }

/* Round 0 takes the numbers as they are. Each later one hashes them to fresh ones. */
static double number_for(const urn *r, size_t draw, uint64_t round) {
    return round ? scrambled(r->u[draw], round) : r->u[draw];
}

/* A drawn weight leaves its sums by their being added anew: subtracting would lose all that is tiny
 * beside it. False if no weight is left. */
static bool draw_in_turn(urn *r, size_t count, uint64_t round) {
    double *tree = r->tree;
    for (size_t node = r->leaves - 1; node > 0; node--)
        tree[node] = tree[2 * node] + tree[2 * node + 1];
    for (; count && tree[1] > 0; count--, r->drawn++) {
        /* u = 1 goes on past the rounding of the sums, to the last id that has weight. */
        double u = number_for(r, r->drawn, round), rest = u < 1 ? u * tree[1] : INFINITY;
        size_t node = 1;
        while (node < r->leaves) {
            double left = tree[2 * node];
            bool right = (tree[2 * node + 1] > 0) & !(rest < left);
            rest -= (double)right * left;
            node = 2 * node + right;
        }
        r->ids[r->drawn] = (int64_t)(node - r->leaves);
        for (tree[node] = 0; node /= 2;)
            tree[node] = tree[2 * node] + tree[2 * node + 1];
    }
    return !count;
}

/* Draws with replacement, and drops the repeats. What is left is distributed like draws in turn,
 * but none has waited for the one before it. */
static void draw_at_once(const weights_job *job, urn *r, uint64_t round,
                         const weights_workspace *w) {
    double *weights = r->tree + r->leaves, *cdf = w->weights, *numbers = r->tree;
    size_t first = r->drawn, count = r->wanted - first, last = accumulate(weights, job->n, cdf);
    if (cdf[last] == 0)
        return;
    job->f64->divide(cdf, job->n, cdf[last]);
    for (size_t i = 0; i < count; i++)
        numbers[i] = number_for(r, first + i, round);
    draw_many(cdf, last, w->guide, guide_size(job->n, count), numbers, count, r->ids + first,
              false);
    for (size_t i = first; i < r->wanted; i++) {
        int64_t id = r->ids[r->drawn] = r->ids[i];
        r->drawn += weights[id] > 0;
        weights[id] = 0;
    }
}

ps_status draw_without_replacement(const weights_job *job, size_t index,
                                   const weights_workspace *w) {
    row_view row = batch_row(&job->batch, index, &job->weights);
    size_t n = job->n, first = index * job->ids_per_row;
    urn r = {w->spare, leaves_for(n), job->u + first, job->ids + first, 0, job->ids_per_row};
    if (load_weights(job->f64, &row, r.tree + r.leaves) == 0)
        return PS_BAD_WEIGHTS;
    if (r.wanted > n)
        return PS_BAD_COUNT;
    memset(r.tree + r.leaves + n, 0, (r.leaves - n) * sizeof *r.tree);

    /* A round at once passes over all the weights, which takes as long as this many in turn. */
    size_t worth_a_round = max_size(n / WEIGHTS_PER_DRAW_IN_TURN, MOST_ALWAYS_IN_TURN);
    uint64_t round = 0;
    while (job->in_any_way && r.wanted - r.drawn > worth_a_round) {
        size_t before = r.drawn;
        draw_at_once(job, &r, ++round, w);
        /* A few heavy weights have taken most of the draws, and others may do so again. */
        bool stalls = r.drawn - before < (r.wanted - before) / 16;
        if (stalls && !draw_in_turn(&r, min_size(worth_a_round, r.wanted - r.drawn), ++round))
            return PS_BAD_COUNT;
    }
    return draw_in_turn(&r, r.wanted - r.drawn, round ? round + 1 : 0) ? PS_OK : PS_BAD_COUNT;
}
