#include "sampling/candidates.h"

static size_t count_buckets(size_t count) { return ceil_div(count, BUCKET); }

void candidates_allocate(candidates *c, const kernel_table *table, const ps_array *logits,
                         arena *a) {
    c->table = table;
    c->vocabulary = axis_size(logits, -1);
    size_t room = c->vocabulary + MAX_LANES;
    c->cache.bucket_max = arena_take(a, count_buckets(room), sizeof(float));
    c->cache.penalised = arena_take(a, count_buckets(room), sizeof(bool));
    c->cache.cumulative = arena_take(a, count_chunks(room), sizeof(double));
    c->cache.own.logits = arena_take(a, room, sizeof(float));
    c->cache.own.weights = arena_take(a, room, sizeof(float));
    c->cache.own.ids = arena_take(a, room, sizeof(int32_t));
    c->cache.own.first_id = 0;
    c->cache.selector.kernels = table->sampling;
    c->cache.selector.keys = arena_take(a, room, sizeof(float));
    c->cache.selector.weights = arena_take(a, room, sizeof(float));
    c->spare = arena_take(a, room, sizeof(float));
    c->mixture = arena_take(a, room, sizeof(float));
    c->cache.doubles = arena_take(a, logits->dtype == PS_F64 ? room : 0, sizeof(double));
}

/* Logits, with their penalties */

static float *own_logits(candidates *c) {
    if (c->cache.logits != c->cache.own.logits)
        c->cache.logits = memcpy(c->cache.own.logits, c->cache.logits, c->count * sizeof(float));
    if (c->cache.pending)
        penalise_floats(c->cache.pending, c->cache.own.logits);
    c->cache.pending = NULL;
    return c->cache.own.logits;
}

const float *candidates_logits(candidates *c) {
    return c->cache.pending ? own_logits(c) : c->cache.logits;
}

exact_logits candidates_exact_logits(candidates *c) {
    const double *doubles = c->cache.exact;
    return (exact_logits){doubles, candidates_logits(c), c->cache.ids,
                          doubles ? c->table->f64->maximum(doubles, c->vocabulary) : c->max,
                          c->temperature.value / c->unit};
}

static void find_maxima(candidates *c) {
    if (c->cache.maxima != EXACT_MAXIMA)
        c->max =
            c->table->sampling->bucket_maxima(candidates_logits(c), c->count, c->cache.bucket_max);
    c->cache.maxima = EXACT_MAXIMA;
}

/* Penalises one bucket of the caller's row, which makes its maximum exact. */
static const float *bucket_logits(candidates *c, size_t bucket) {
    size_t first = bucket * BUCKET, n = min_size(c->count - first, BUCKET);
    if (!c->cache.pending || !penalties_touch(c->cache.pending, bucket))
        return c->cache.logits + first;
    float *own = c->cache.own.logits + first;
    if (!c->cache.penalised[bucket]) {
        if (n == BUCKET)
            memcpy(own, c->cache.logits + first, BUCKET * sizeof(float));
        else
            memcpy(own, c->cache.logits + first, n * sizeof(float));
        penalise_bucket(c->cache.pending, bucket, c->cache.own.logits);
        c->cache.bucket_max[bucket] = (float)c->table->f32->maximum(own, n);
        c->cache.penalised[bucket] = true;
    }
    return own;
}

/* The first bucket from `bucket` on whose maximum is above the floor, or else their number. */
static size_t next_bucket(const candidates *c, size_t bucket, float floor) {
    return bucket + c->table->f32->find_above(c->cache.bucket_max + bucket,
                                              count_buckets(c->count) - bucket, floor);
}

/* Makes exact the maxima that reach the bound. Returns whether they all still do. */
static bool tighten_maxima(candidates *c, float bound) {
    float floor = nextafterf(bound, -INFINITY);
    bool all_reach = true;
    for (size_t bucket = 0; (bucket = next_bucket(c, bucket, floor)) < count_buckets(c->count);
         bucket++) {
        bucket_logits(c, bucket);
        all_reach &= c->cache.bucket_max[bucket] >= bound;
    }
    return all_reach;
}

/* Penalties mostly lower logits, so the row's own maxima are upper bounds, and only the buckets
 * that a stage goes on to read need their penalties. */
static void defer_penalties(candidates *c, const penalties *p) {
    size_t buckets = count_buckets(c->count);
    c->cache.pending = p;
    c->cache.maxima = UPPER_BOUNDS;
    if (isnan(c->max) || penalties_can_reward(p)) { /* A ban may hide the NaN. */
        find_maxima(c);
        return;
    }
    memset(c->cache.penalised, 0, buckets);
    for (size_t i = 0; i < p->settings->named_count; i++)
        if (!(p->settings->named[i].bias <= 0))
            bucket_logits(c, (size_t)p->settings->named[i].id / BUCKET);
    float *maxima = c->cache.bucket_max, top = (float)c->table->f32->maximum(maxima, buckets);
    size_t best = c->table->sampling->find_equal(maxima, buckets - 1, top);
    bucket_logits(c, best);
    if (maxima[best] < top)
        tighten_maxima(c, maxima[best]);
    c->max = (float)c->table->f32->maximum(maxima, buckets);
}

static void logits_changed(candidates *c) {
    c->cache.weighed = false;
    c->cache.maxima = NO_MAXIMA;
    find_maxima(c);
}

/* A power of two that brings an extreme temperature near 1. */
static double unit_for(double value) {
    return is_extreme_temperature(value) ? ldexp(1, -(int)clamp(ilogb(value), -1000, 1000)) : 1;
}

ps_status candidates_load(candidates *c, const logits_source *source, double first_temperature) {
    bool in_place = logits_are_ready(source), doubles = source->logits.dtype == PS_F64;
    c->count = c->vocabulary;
    c->bans = 0;
    c->temperature = (temperature)TEMPERATURE_ONE;
    c->cache.ids = NULL;
    c->cache.pending = NULL;
    c->cache.exact = doubles ? c->cache.doubles : NULL;
    c->unit = doubles ? unit_for(first_temperature) : 1;
    c->cache.logits = in_place ? (const float *)source->logits.data : c->cache.own.logits;
    if (doubles)
        load_double_logits(c->table, source, c->unit, c->cache.doubles, c->cache.own.logits);
    else if (!in_place)
        load_logits(c->table, source, c->cache.own.logits);
    logits_changed(c);
    if (in_place && source->penalties)
        defer_penalties(c, source->penalties);

    if (isnan(c->max))
        return PS_NAN_LOGITS;
    if (c->max == -INFINITY)
        return PS_NO_CANDIDATE;
    if (c->max == INFINITY) {
        candidates_keep_at_least(c, INFINITY);
        memset(c->cache.own.logits, 0, c->count * sizeof(float));
        c->cache.exact = NULL;
        logits_changed(c);
    }
    return PS_OK;
}

void candidates_ban(candidates *c, const uint32_t *places, size_t count) {
    for (float *logits = own_logits(c); count--;)
        logits[places[count]] = -INFINITY;
    c->bans++;
    logits_changed(c);
}

/* Weights */

void candidates_set_temperature(candidates *c, double value) {
    c->temperature = make_temperature(value * c->unit);
    c->cache.weighed = false;
}

static exp_sums weigh_chunk(candidates *c, exp_mode mode, size_t chunk) {
    const real_kernels *real = c->table->f32;
    const float *logits = c->cache.logits + chunk * WEIGHT_CHUNK;
    float *weights = c->cache.own.weights + chunk * WEIGHT_CHUNK;
    size_t n = length_of_chunk(c->count, chunk);
    if (c->temperature.value >= LEAST_FLOAT_TEMPERATURE)
        return real->exp_sum(mode, logits, n, c->max, &c->temperature, weights, logits + n, NULL);
    for (size_t i = 0; i < n; i++)
        weights[i] = (float)tempered(logits[i], c->max, &c->temperature);
    return real->exp_sum(mode, weights, n, 0, &(temperature)TEMPERATURE_ONE, weights, weights,
                         NULL);
}

/* Returns the sum of weight * log(weight) if the mode finds it. */
static double weigh(candidates *c, exp_mode mode) {
    candidates_logits(c);
    double total = 0, entropy_sum = 0;
    for (size_t chunk = 0; chunk < count_chunks(c->count); chunk++) {
        exp_sums sums = weigh_chunk(c, mode, chunk);
        c->cache.cumulative[chunk] = total += sums.high + sums.low;
        entropy_sum += sums.side_sum;
    }
    c->cache.weighed = c->cache.summed = true;
    return entropy_sum;
}

distribution candidates_distribution(candidates *c) {
    if (!c->cache.weighed)
        weigh(c, EXP_STORE);
    distribution d = {c->count, c->cache.ids, c->cache.own.weights, c->cache.cumulative};
    if (!c->cache.summed)
        distribution_sum(&d, c->table->sampling);
    c->cache.summed = true;
    return d;
}

double candidates_total(candidates *c) {
    distribution d = candidates_distribution(c);
    return distribution_total(&d);
}

double candidates_exact_total(candidates *c) {
    if (!c->cache.weighed)
        weigh(c, EXP_STORE_EXACT);
    return candidates_total(c);
}

double candidates_mean_log_weight(candidates *c) {
    double entropy_sum = weigh(c, EXP_ENTROPY);
    return entropy_sum / candidates_total(c);
}

/* Thinning */

/* Moves the survivors among `n` candidates, from `first` on, behind those kept so far. */
static size_t keep_range(candidates *c, const float *keys, const float *logits, size_t first,
                         size_t n, float threshold, size_t kept) {
    const token_arrays *own = &c->cache.own;
    token_arrays from = {(float *)logits, c->cache.weighed ? own->weights + first : NULL,
                         c->cache.ids ? own->ids + first : NULL, first};
    token_arrays to = {own->logits + kept, own->weights + kept, own->ids + kept, 0};
    return kept + c->table->sampling->keep(keys, n, threshold, &from, &to);
}

static void adopt_survivors(candidates *c, size_t kept) {
    c->count = kept;
    c->cache.logits = c->cache.own.logits;
    c->cache.ids = c->cache.own.ids;
    c->cache.pending = NULL;
    c->cache.maxima = NO_MAXIMA;
    c->cache.summed = false;
}

/* Only the buckets whose maximum passes are read. */
static size_t keep_by_buckets(candidates *c, float threshold) {
    size_t buckets = count_buckets(c->count), kept = 0;
    float floor = nextafterf(threshold, -INFINITY);
    for (size_t bucket = 0, end; (bucket = next_bucket(c, bucket, floor)) < buckets; bucket = end) {
        end = bucket + 1;
        while (!c->cache.pending && end < buckets && c->cache.bucket_max[end] >= threshold)
            end++;
        size_t first = bucket * BUCKET, n = min_size(end * BUCKET, c->count) - first;
        const float *logits = bucket_logits(c, bucket);
        kept = keep_range(c, logits, logits, first, n, threshold, kept);
    }
    return kept;
}

void candidates_keep_at_least(candidates *c, double logit) {
    float threshold = float_at_least(logit);
    const float *logits = c->cache.logits;
    adopt_survivors(c, c->cache.maxima == NO_MAXIMA
                           ? keep_range(c, logits, logits, 0, c->count, threshold, 0)
                           : keep_by_buckets(c, threshold));
}

/* Keeps keys above the pivot, and those equal to it that come before place `ties_end`. */
static void keep_keys(candidates *c, const float *keys, float pivot, size_t ties_end) {
    /* The kernel stores whole vectors, so in place it can stop only at the end of one. Unwanted
     * ties before that get a key that never passes. */
    size_t split = min_size(round_up(ties_end, MAX_LANES), c->count);
    float *editable = keys == c->spare ? c->spare : ties_end < split ? own_logits(c) : NULL;
    for (size_t i = ties_end; i < split; i++)
        editable[i] = editable[i] == pivot ? NAN : editable[i];
    keys = editable ? editable : keys;
    size_t kept = keep_range(c, keys, c->cache.logits, 0, split, pivot, 0);
    adopt_survivors(c, keep_range(c, keys + split, c->cache.logits + split, split, c->count - split,
                                  nextafterf(pivot, INFINITY), kept));
}

/* Narrowing made ties of float64 logits that differ. Their differences serve as finer keys. */
static void rank_ties_exactly(candidates *c, float pivot) {
    double least = INFINITY, most = -INFINITY;
    for (size_t pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < c->count; i++) {
            float logit = c->cache.logits[i];
            double z = c->cache.exact[c->cache.ids ? (size_t)c->cache.ids[i] : i] / 2;
            if (logit != pivot) {
                c->spare[i] = logit > pivot ? 2 : -1;
            } else if (pass == 0) {
                least = fmin(least, z);
                most = fmax(most, z);
            } else {
                c->spare[i] = most > least ? (float)((z - least) / (most - least)) : 0;
            }
        }
    }
}

static void keep_mass(candidates *c, const float *keys, const float *weights, double mass,
                      double target) {
    target = target > DBL_MIN ? target : DBL_MIN;
    cutoff at = find_cutoff(&c->cache.selector, keys, weights, c->count, mass, target);
    size_t ties_end = c->count;
    if (at.needed < at.tie_mass && c->cache.exact && keys != c->spare) {
        rank_ties_exactly(c, at.pivot);
        keep_mass(c, c->spare, weights, mass, target);
        return;
    }
    if (at.needed < at.tie_mass) {
        double taken = 0;
        for (ties_end = 0; taken < at.needed && ties_end < c->count; ties_end++) {
            if (keys[ties_end] != at.pivot)
                ties_end += c->table->sampling->find_equal(keys + ties_end, c->count - ties_end - 1,
                                                           at.pivot);
            taken += weights ? weights[ties_end] : 1;
        }
    }
    keep_keys(c, keys, at.pivot, ties_end);
}

void candidates_keep_best(candidates *c) {
    candidates_keep_at_least(c, c->max);
    if (c->cache.exact && c->count > 1)
        keep_mass(c, c->cache.logits, NULL, (double)c->count, 1);
    c->count = 1;
}

/* The k-th largest bucket maximum is at most the k-th largest logit. */
static float bound_on_best(candidates *c, double k) {
    size_t buckets = count_buckets(c->count);
    for (int tries = 0;; tries++) {
        if (!c->cache.pending || tries == MOST_BOUND_TRIES)
            find_maxima(c);
        float bound =
            find_cutoff(&c->cache.selector, c->cache.bucket_max, NULL, buckets, (double)buckets, k)
                .pivot;
        if (!c->cache.pending || tighten_maxima(c, bound))
            return bound;
    }
}

void candidates_keep_count(candidates *c, double k) {
    if (!(k < (double)c->count))
        return;
    bool few = k >= 1 && k < (double)count_buckets(c->count);
    candidates_keep_at_least(c, few ? bound_on_best(c, k) : -INFINITY);
    if (k < (double)c->count)
        keep_mass(c, c->cache.logits, NULL, (double)c->count, k);
}

void candidates_keep_weight(candidates *c, double weight) {
    double total = candidates_total(c);
    keep_mass(c, c->cache.logits, c->cache.own.weights, total, weight);
}

void candidates_keep_weight_by_spare(candidates *c, double weight) {
    float old_max = c->max;
    double total = candidates_total(c);
    keep_mass(c, c->spare, c->cache.own.weights, total, weight);
    find_maxima(c);
    c->cache.weighed = c->max == old_max;
}

void candidates_keep_within(candidates *c, double sum, double limit) {
    const float *logits = c->cache.logits;
    cutoff at =
        find_cutoff(&c->cache.selector, logits, c->spare, c->count, sum, fmax(limit, DBL_MIN));
    mass_split counts = c->table->sampling->split_mass(logits, NULL, c->count, at.pivot);
    double ties =
        at.needed < at.tie_mass ? floor(counts.equal * at.needed / at.tie_mass) : counts.equal;
    if (ties == 0 && counts.above > 0)
        candidates_keep_at_least(c, nextafterf(at.pivot, INFINITY));
    else
        candidates_keep_count(c, fmax(counts.above + ties, 1));
}
