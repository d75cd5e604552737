/* Loads, patches and thins the candidate set. */
#include "sampling/candidates.h"

/* With more patches than this, copying the row is cheaper than keeping them apart. */
static size_t most_patches(size_t vocabulary) { return vocabulary / 16; }

static size_t count_blocks(size_t count) { return ceil_div(count, SURVEY_BLOCK); }

void lay_out_candidates(candidates *c, size_t vocabulary, arena *a) {
    size_t room = vocabulary + MAX_LANES;
    c->vocabulary = vocabulary;
    c->block_max = arena_take(a, count_blocks(room), sizeof(float));
    c->cumulative = arena_take(a, ceil_div(room, CHUNK), sizeof(double));
    c->first_patch = arena_take(a, count_blocks(room), sizeof(int32_t));
    c->patches = arena_take(a, most_patches(vocabulary), sizeof(patch));
    c->own.logits = arena_take(a, room, sizeof(float));
    c->own.weights = arena_take(a, room, sizeof(float));
    c->own.ids = arena_take(a, room, sizeof(int32_t));
    c->own.first_id = 0;
    c->keys = arena_take(a, room, sizeof(float));
    c->select_keys = arena_take(a, room, sizeof(float));
    c->select_weights = arena_take(a, room, sizeof(float));
    c->mixture = arena_take(a, room, sizeof(float));
}

static void apply_allowed(candidates *c, const row_view *allowed) {
    enum { PIECE = 1024 };
    for (size_t first = 0; first < c->count; first += PIECE) {
        size_t n = min_size(c->count - first, PIECE);
        if (allowed->dtype == PS_BOOL) {
            matrix piece = row_from(allowed, first);
            c->real->read(&piece, 1, n, c->keys, 0);
            c->real->hide(c->own.logits + first, c->keys, n);
        } else {
            uint32_t bits[PIECE / 32];
            for (size_t i = 0, word = first / 32; i < PIECE / 32; i++, word++)
                bits[i] = word < allowed->length ? (uint32_t)integer_at(allowed, word) : 0;
            c->kernels->ban(c->own.logits + first, n, bits);
        }
    }
}

void load_row(candidates *c, const row_view *logits, const row_view *allowed) {
    matrix row = row_from(logits, 0);
    c->count = c->vocabulary;
    c->ids = NULL;
    c->temperature = make_temperature(1);
    c->weights = NULL;
    c->surveyed = c->summed = false;
    c->patch_count = c->edits = 0;
    if (is_plain(&row, 0, PS_F32) && !allowed->dtype) {
        c->logits = (const float *)row.data;
        survey(c); /* now, so that patches find the row in the cache */
        return;
    }
    c->real->read(&row, 1, c->count, c->own.logits, 0);
    c->logits = c->own.logits;
    if (allowed->dtype)
        apply_allowed(c, allowed);
}

float *own_logits(candidates *c) {
    if (c->logits != c->own.logits)
        c->logits = memcpy(c->own.logits, c->logits, c->count * sizeof(float));
    for (; c->patch_count; c->patch_count--)
        c->own.logits[c->patches[c->patch_count - 1].id] = c->patches[c->patch_count - 1].logit;
    return c->own.logits;
}

void settle(candidates *c) {
    if (c->patch_count)
        own_logits(c);
}

void patch_token(candidates *c, int32_t id, float logit) {
    if (c->logits == c->own.logits || c->patch_count == most_patches(c->vocabulary)) {
        own_logits(c)[id] = logit;
        c->surveyed = false;
        return;
    }
    if (c->patch_count == 0)
        memset(c->first_patch, -1, count_blocks(c->count) * sizeof(int32_t));
    int32_t *first = &c->first_patch[(size_t)id / SURVEY_BLOCK];
    c->patches[c->patch_count] = (patch){id, *first, logit};
    *first = (int32_t)c->patch_count++;
}

static size_t block_length(const candidates *c, size_t block) {
    return min_size(c->count - block * SURVEY_BLOCK, SURVEY_BLOCK);
}

/* A patched block is copied, alone, to its place in the set's own buffer. */
static const float *block_logits(candidates *c, size_t block) {
    size_t first = block * SURVEY_BLOCK;
    if (!c->patch_count || c->first_patch[block] < 0)
        return c->logits + first;
    memcpy(c->own.logits + first, c->logits + first, block_length(c, block) * sizeof(float));
    for (int32_t i = c->first_patch[block]; i >= 0; i = c->patches[i].next)
        c->own.logits[c->patches[i].id] = c->patches[i].logit;
    return c->own.logits + first;
}

static void patch_block_maxima(candidates *c) {
    for (const patch *p = c->patches; p < c->patches + c->patch_count; p++) {
        size_t block = (size_t)p->id / SURVEY_BLOCK;
        float *max = &c->block_max[block];
        if (p->logit > *max)
            *max = p->logit;
        else if (c->logits[p->id] == *max)
            *max = (float)c->real->max(block_logits(c, block), block_length(c, block));
    }
    c->max = (float)c->real->max(c->block_max, count_blocks(c->count));
}

void survey(candidates *c) {
    if (!c->surveyed)
        c->max = c->kernels->survey(c->logits, c->count, c->block_max);
    c->surveyed = true;
}

void logits_changed(candidates *c) {
    c->edits++;
    c->weights = NULL;
    c->surveyed = c->summed = false;
    survey(c);
}

ps_status check_row(candidates *c) {
    if (c->patch_count && isnan(c->max)) { /* A patch may have banned the NaN. */
        settle(c);
        c->surveyed = false;
    }
    if (c->patch_count)
        patch_block_maxima(c);
    survey(c);
    if (isnan(c->max))
        return PS_NAN_LOGITS;
    if (c->max == -INFINITY)
        return PS_NO_CANDIDATE;
    if (c->max == INFINITY) {
        keep_at_least(c, INFINITY);
        memset(c->own.logits, 0, c->count * sizeof(float));
        logits_changed(c);
    }
    return PS_OK;
}

/* Moves the survivors among `n` candidates, from `first` on, behind those kept so far. */
static size_t keep_range(candidates *c, const float *keys, const float *logits, size_t first,
                         size_t n, float threshold, size_t kept) {
    token_arrays from = {(float *)logits, c->weights ? c->weights + first : NULL,
                         c->ids ? (int32_t *)c->ids + first : NULL, first};
    token_arrays to = {c->own.logits + kept, c->own.weights + kept, c->own.ids + kept, 0};
    return kept + c->kernels->keep(keys, n, threshold, &from, &to);
}

static void adopt_survivors(candidates *c, size_t kept) {
    c->count = kept;
    c->logits = c->own.logits;
    c->ids = c->own.ids;
    c->patch_count = 0;
    c->surveyed = c->summed = false;
}

/* Only the blocks whose maximum passes are read. */
static size_t keep_by_blocks(candidates *c, float threshold) {
    size_t blocks = count_blocks(c->count), kept = 0;
    float just_below = nextafterf(threshold, -INFINITY);
    for (size_t block = 0, end; block < blocks; block = end) {
        block += c->real->find_above(c->block_max + block, blocks - block, just_below);
        if (block == blocks)
            break;
        end = block + 1;
        while (!c->patch_count && end < blocks && c->block_max[end] >= threshold)
            end++;
        size_t first = block * SURVEY_BLOCK, n = min_size(end * SURVEY_BLOCK, c->count) - first;
        const float *logits = block_logits(c, block);
        kept = keep_range(c, logits, logits, first, n, threshold, kept);
    }
    return kept;
}

void keep_at_least(candidates *c, double logit) {
    float threshold = float_at_least(logit);
    adopt_survivors(c, c->surveyed
                           ? keep_by_blocks(c, threshold)
                           : keep_range(c, c->logits, c->logits, 0, c->count, threshold, 0));
}

void keep_best(candidates *c) {
    keep_at_least(c, c->max);
    c->count = 1;
}

void keep_keys(candidates *c, const float *keys, float pivot, size_t ties_end) {
    /* The kernel stores whole vectors, so in place it can stop only at the end of one. Unwanted
     * ties before that get a key that never passes. */
    size_t split = min_size(round_up(ties_end, MAX_LANES), c->count);
    float *editable = keys == c->keys ? c->keys : ties_end < split ? own_logits(c) : NULL;
    for (size_t i = ties_end; i < split; i++)
        editable[i] = editable[i] == pivot ? NAN : editable[i];
    keys = editable ? editable : keys;
    size_t kept = keep_range(c, keys, c->logits, 0, split, pivot, 0);
    adopt_survivors(c, keep_range(c, keys + split, c->logits + split, split, c->count - split,
                                  nextafterf(pivot, INFINITY), kept));
}
