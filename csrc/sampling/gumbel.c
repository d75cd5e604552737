/* Gumbel-max, as a race: the largest log w + g is the least time / w, where time = exp(-g) is an
 * exponential number, -log(1 - v) of a uniform v. Since time >= v, only the few tokens with
 * v <= w * bound can finish within a bound. A vector pass finds those, and they are timed in
 * double. */
#include "sampling/gumbel.h"

#include "sampling/hash.h"

static uint64_t key_of(double u) {
    return mixed((uint64_t)(element_bits){.f64 = u + 0.0}.i64 + GOLDEN_GAMMA);
}

/* Further bits below the hash's 32 give a token of any tiny probability its true chance. */
static double time_of(uint64_t key, uint32_t id) {
    double fraction = ((double)(mixed(key + id) >> 12) + 0.5) * 0x1p-52;
    return fmin(-log1p(-(gumbel_uniform(key, id) + fraction) * 0x1p-32), 40);
}

size_t distribution_race(const distribution *d, const kernel_table *table, double u) {
    uint64_t key = key_of(u);
    float margins[WEIGHT_CHUNK];
    size_t winner = 0;
    /* Someone finishes within the first bound but for a chance of exp(-8), and always in the
     * second. */
    double bounds[] = {8 / distribution_total(d), 0x1p100}, best = INFINITY;
    for (int round = 0; round < 2 && !(round && best < bounds[0] * 0.999); round++) {
        for (size_t first = 0; first < d->count; first += WEIGHT_CHUNK) {
            size_t n = min_size(d->count - first, WEIGHT_CHUNK);
            token_arrays chunk = {NULL, d->weights + first,
                                  d->ids ? (int32_t *)d->ids + first : NULL, first};
            table->sampling->race_margins(&chunk, n, key, (float)bounds[round], margins);
            for (size_t i = 0; (i += table->f32->find_above(margins + i, n - i, 0)) < n; i++) {
                double time = time_of(key, (uint32_t)id_at(d, first + i)) / d->weights[first + i];
                winner = time < best ? first + i : winner;
                best = fmin(time, best);
            }
        }
    }
    return winner;
}

/* Beside a huge logit the noise is rounded away, and then decides among equal ones. */
static bool is_behind(finisher a, finisher b) {
    return a.score < b.score || (a.score == b.score && a.noise < b.noise);
}

/* The heap has the one that is furthest behind on top. This replaces that one. */
static void replace_top(finisher *heap, size_t count, finisher next) {
    size_t place = 0;
    for (size_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && is_behind(heap[child + 1], heap[child]);
        if (!is_behind(heap[child], next))
            break;
        heap[place] = heap[child];
    }
    heap[place] = next;
}

/* The noise is at most -log v, which the exponent of v bounds. */
static double most_noise(uint64_t key, uint32_t id) {
    uint32_t v = gumbel_uniform(key, id) >> 8;
    return v ? (127 + 24 - (int)(bits_of_float((float)(int32_t)v) >> 23)) * 0.6932 : INFINITY;
}

bool draw_distinct(candidates *c, double u, size_t count, finisher *heap, int64_t *ids) {
    /* A score is logit / temperature + noise, times a factor that lets neither overflow. */
    exact_logits from = candidates_exact_logits(c);
    double per_logit = fmin(1 / from.temperature, 1) / 4, per_noise = fmin(from.temperature, 1) / 4;
    uint64_t key = key_of(u);
    for (size_t i = 0; i < count; i++)
        heap[i] = (finisher){-INFINITY, 0, -1};
    for (size_t i = 0; i < c->count; i++) {
        uint32_t id = from.ids ? (uint32_t)from.ids[i] : (uint32_t)i;
        double logit = from.doubles ? from.doubles[id] : from.floats[i];
        double score = logit * per_logit - from.max * per_logit;
        if (logit == -INFINITY || score + per_noise * most_noise(key, id) < heap->score)
            continue;
        double noise = -log(time_of(key, id));
        finisher next = {score + per_noise * noise, noise, id};
        if (is_behind(*heap, next))
            replace_top(heap, count, next);
    }
    if (heap->id < 0)
        return false;
    while (count--) {
        ids[count] = heap->id;
        replace_top(heap, count, heap[count]);
    }
    return true;
}
