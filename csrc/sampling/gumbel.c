/* Gumbel-max, as a race: the largest log w + g is the least time / w, where time = exp(-g) is an
 * exponential number, -log(1 - v) of a uniform v. Since time >= v, only the few tokens with
 * v <= w * bound can finish within a bound. A vector pass finds those, and they are timed in
 * double. */
#include "sampling/distribution.h"
#include "sampling/hash.h"

/* Further bits below the hash's 32 give a token of any tiny probability its true chance. */
static double time_of(uint64_t key, uint32_t id) {
    double fraction = ((double)(mixed(key + id) >> 12) + 0.5) * 0x1p-52;
    return fmin(-log1p(-(gumbel_uniform(key, id) + fraction) * 0x1p-32), 40);
}

size_t distribution_race(const distribution *d, const kernel_table *table, double u) {
    uint64_t key = mixed((uint64_t)(element_bits){.f64 = u + 0.0}.i64 + GOLDEN_GAMMA);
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
