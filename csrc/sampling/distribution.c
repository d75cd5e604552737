/* The candidates as a distribution: their weights, and draws from them. */
#include "sampling/candidates.h"

static size_t count_chunks(const candidates *c) { return ceil_div(c->count, CHUNK); }

static size_t chunk_length(const candidates *c, size_t chunk) {
    return min_size(c->count - chunk * CHUNK, CHUNK);
}

static exp_sums weigh_chunk(candidates *c, exp_mode mode, size_t chunk) {
    const float *logits = c->logits + chunk * CHUNK;
    float *weights = c->weights + chunk * CHUNK;
    size_t n = chunk_length(c, chunk);
    if (c->temperature.value >= LEAST_FLOAT_TEMPERATURE)
        return c->real->exp_sum(mode, logits, n, c->max, &c->temperature, weights, logits + n,
                                NULL);
    for (size_t i = 0; i < n; i++)
        weights[i] = (float)tempered(logits[i], c->max, &c->temperature);
    temperature one = make_temperature(1);
    return c->real->exp_sum(mode, weights, n, 0, &one, weights, weights, NULL);
}

/* Returns the sum of weight * log(weight) if the mode finds it. */
static double weigh(candidates *c, exp_mode mode) {
    settle(c);
    c->weights = c->own.weights;
    double total = 0, moment = 0;
    for (size_t chunk = 0; chunk < count_chunks(c); chunk++) {
        exp_sums sums = weigh_chunk(c, mode, chunk);
        c->cumulative[chunk] = total += sums.high + sums.low;
        moment += sums.moment;
    }
    c->summed = true;
    return moment;
}

double total_weight(candidates *c) {
    if (!c->weights)
        weigh(c, EXP_STORE);
    double total = 0;
    for (size_t chunk = 0; !c->summed && chunk < count_chunks(c); chunk++)
        c->cumulative[chunk] = total +=
            c->kernels->sum(c->weights + chunk * CHUNK, chunk_length(c, chunk));
    c->summed = true;
    return c->cumulative[count_chunks(c) - 1];
}

double exact_total_weight(candidates *c) {
    if (!c->weights)
        weigh(c, EXP_STORE_EXACT);
    return total_weight(c);
}

double mean_log_weight(candidates *c) {
    double moment = weigh(c, EXP_MOMENT);
    return moment / total_weight(c);
}

static size_t last_with_weight(const candidates *c, size_t end) {
    while (end > 1 && c->weights[end - 1] == 0)
        end--;
    return end - 1;
}

static size_t place_of(const candidates *c, double target) {
    size_t chunk = 0;
    for (size_t end = count_chunks(c); chunk < end;) {
        size_t middle = (chunk + end) / 2;
        if (c->cumulative[middle] > target)
            end = middle;
        else
            chunk = middle + 1;
    }
    if (chunk == count_chunks(c))
        return last_with_weight(c, c->count);
    double rest = target - (chunk ? c->cumulative[chunk - 1] : 0), sum = 0;
    size_t end = chunk * CHUNK + chunk_length(c, chunk);
    for (size_t place = chunk * CHUNK; place < end; place++)
        if ((sum += c->weights[place]) > rest)
            return place;
    return last_with_weight(c, end); /* The two ways of summing rounded differently. */
}

int64_t draw(candidates *c, double u) {
    size_t place = place_of(c, u * total_weight(c));
    return c->ids ? c->ids[place] : (int64_t)place;
}

void add_probabilities(candidates *c, double share, float *probs) {
    float factor = (float)(share / total_weight(c));
    const float *weights = c->weights;
    if (c->ids) {
        for (size_t i = 0; i < c->count; i++)
            probs[c->ids[i]] += weights[i] * factor;
    } else {
        for (size_t i = 0; i < c->count; i++)
            probs[i] += weights[i] * factor;
    }
}
