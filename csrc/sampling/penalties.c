#include "sampling/penalties.h"

/* A prompt may hold other ids, such as placeholders for images. */
static bool in_vocabulary(const penalties *p, int32_t id) { return (uint32_t)id < p->vocabulary; }

static tally *find_tally(const penalties *p, int32_t id) {
    uint32_t link = in_vocabulary(p, id) ? p->bucket_heads[id / BUCKET] : 0;
    while (link && p->tallies[link - 1].id != id)
        link = p->tallies[link - 1].next;
    return link ? &p->tallies[link - 1] : NULL;
}

/* The id must be in the vocabulary, and there must be room. */
static tally *tally_of(penalties *p, int32_t id) {
    tally *t = find_tally(p, id);
    if (t)
        return t;
    assert(p->count < p->capacity);
    uint32_t *head = &p->bucket_heads[id / BUCKET];
    p->tallies[p->count] = (tally){.id = id, .next = *head};
    *head = (uint32_t)++p->count;
    return &p->tallies[p->count - 1];
}

static bool tally_token(penalties *p, const history *h, size_t place, int change) {
    if (!in_vocabulary(p, h->tokens[place]))
        return place < h->prompt_length;
    tally *t = tally_of(p, h->tokens[place]);
    t->count += (uint32_t)change;
    t->generated += place >= h->prompt_length ? (uint32_t)change : 0;
    return true;
}

void penalties_truncate(penalties *p, const history *h, size_t length) {
    while (p->knows_history && p->end > max_size(length, p->first))
        tally_token(p, h, --p->end, -1);
    if (p->first > length)
        p->first = p->end = length;
}

static bool tally_window(penalties *p, const history *h, size_t first) {
    while (p->first < min_size(first, p->end))
        tally_token(p, h, p->first++, -1);
    if (p->first == p->end)
        p->first = p->end = first;
    for (; p->first > first; p->first--)
        if (!tally_token(p, h, p->first - 1, 1))
            return false;
    for (; p->end < h->length; p->end++)
        if (!tally_token(p, h, p->end, 1))
            return false;
    return true;
}

static size_t head_bytes(size_t vocabulary) {
    return round_up(ceil_div(vocabulary, BUCKET) * sizeof(uint32_t), sizeof(double));
}

/* Gives `to` room for this many tallies, and those of `from`, which may be the same. */
static bool copy_with_room(penalties *to, const penalties *from, size_t capacity) {
    size_t heads = head_bytes(from->vocabulary);
    char *memory = malloc(heads + capacity * sizeof(tally) + 1);
    if (!memory)
        return false;
    if (from->bucket_heads)
        memcpy(memory, from->bucket_heads, heads + from->count * sizeof(tally));
    penalties copy = *from;
    copy.bucket_heads = (uint32_t *)memory;
    copy.tallies = (tally *)(memory + heads);
    copy.capacity = capacity;
    penalties_free(to);
    *to = copy;
    return true;
}

bool penalties_copy(penalties *to, const penalties *from) {
    return !from->knows_history || copy_with_room(to, from, from->capacity);
}

/* Begins again with no tallies, and room for this many. */
static bool restart(penalties *p, size_t vocabulary, size_t capacity) {
    p->knows_history = p->knows_settings = false;
    if ((!p->bucket_heads || vocabulary != p->vocabulary || capacity > p->capacity) &&
        !copy_with_room(p, &(penalties){.vocabulary = vocabulary}, capacity))
        return false;
    memset(p->bucket_heads, 0, head_bytes(vocabulary));
    p->first = p->end = p->count = 0;
    p->knows_history = true;
    return true;
}

/* Clears what other settings have left on the tallies, and marks the tokens that these name. */
static ps_status mark_named_tokens(penalties *p) {
    const sampler_settings *s = p->settings;
    for (tally *t = p->tallies; t < p->tallies + p->count; t++)
        *t = (tally){.id = t->id, .next = t->next, .count = t->count, .generated = t->generated};
    for (const named_token *named = s->named; named < s->named + s->named_count; named++) {
        if (named->role == LEADING || (named->role == EXEMPT && !in_vocabulary(p, named->id)))
            continue;
        if (!in_vocabulary(p, named->id))
            return PS_BAD_ID;
        tally *t = tally_of(p, named->id);
        t->breaker |= named->role == BREAKER;
        t->exempt |= named->role == EXEMPT;
        t->bias = named->role == BIASED ? named->bias : t->bias;
    }
    return PS_OK;
}

static void ban_ngrams(penalties *p, const history *h, size_t n, uint32_t *matches) {
    double size = p->settings->recipe.settings[PS_NO_REPEAT_NGRAM_SIZE];
    for (size_t i = 0; i < p->count; i++)
        p->tallies[i].repeats_ngram = size == 1 && p->tallies[i].count;
    if (!(size > 1))
        return;
    history_matches(h, n, matches);
    for (size_t i = 1; i < n; i++)
        if (matches[i] + 1.0 >= size && in_vocabulary(p, h->tokens[h->length - i]))
            tally_of(p, h->tokens[h->length - i])->repeats_ngram = true;
}

static void find_dry_matches(penalties *p, const history *h, size_t n, uint32_t *matches) {
    double allowed = p->settings->recipe.settings[PS_DRY_ALLOWED_LENGTH];
    size_t longest = 0;
    for (size_t i = 0; i < p->count; i++)
        p->tallies[i].dry_match = 0;
    history_matches(h, n, matches);
    for (size_t i = 1; i <= n; i++) {
        size_t match = i < n ? matches[i] : 0;
        if ((double)match < allowed || !in_vocabulary(p, h->tokens[h->length - i]))
            continue;
        tally *follower = tally_of(p, h->tokens[h->length - i]);
        follower->dry_match = (uint32_t)max_size(follower->dry_match, match + 1);
        longest = max_size(longest, match);
    }
    for (p->unbroken = 0; p->unbroken < longest; p->unbroken++) {
        const tally *t = find_tally(p, h->tokens[h->length - 1 - p->unbroken]);
        if (t && t->breaker)
            break;
    }
}

static bool ends_with(const history *h, const named_token *leading, size_t count) {
    bool same = count <= h->length;
    for (size_t i = 0; same && i < count; i++)
        same = h->tokens[h->length - count + i] == leading[i].id;
    return same;
}

static void ban_named_tokens(penalties *p, const history *h) {
    const sampler_settings *s = p->settings;
    const named_token *end = s->named + s->named_count, *first = end;
    while (first > s->named && first[-1].role >= STOP)
        if ((--first)->role != LEADING)
            tally_of(p, first->id)->banned = false;
    bool too_soon = (double)(h->length - h->prompt_length) < s->recipe.settings[PS_MIN_TOKENS];
    for (const named_token *named = first; named < end; named++) {
        if (named->role == LEADING)
            continue;
        if (named->role == STOP ? too_soon : ends_with(h, first, (size_t)(named - first)))
            tally_of(p, named->id)->banned = true;
        first = named + 1;
    }
}

static size_t dry_length(const double *settings, const history *h) {
    double window =
        settings[settings[PS_DRY_WINDOW] < INFINITY ? PS_DRY_WINDOW : PS_PENALTY_WINDOW];
    return settings[PS_DRY_MULTIPLIER] != 0 ? h->length - window_start(h, window) : 0;
}

static bool uses_history(const double *settings) {
    return settings[PS_REPETITION_PENALTY] != 1 || settings[PS_FREQUENCY_PENALTY] != 0 ||
           settings[PS_PRESENCE_PENALTY] != 0 || settings[PS_DRY_MULTIPLIER] != 0 ||
           settings[PS_NO_REPEAT_NGRAM_SIZE] != 0;
}

ps_status penalties_update(penalties *p, const sampler_settings *s, const history *h,
                           size_t vocabulary, uint32_t *matches) {
    const double *settings = s->recipe.settings;
    size_t first =
        uses_history(settings) ? window_start(h, settings[PS_PENALTY_WINDOW]) : h->length;
    size_t n = h->length - first, dry = dry_length(settings, h);
    size_t most_new = s->named_count + max_size(n, dry);
    /* Tallies of tokens that have left the window stay, until they fill the room. */
    bool fits = min_size(p->count + most_new, vocabulary) <= p->capacity;
    if ((!p->knows_history || !fits || vocabulary != p->vocabulary) &&
        !restart(p, vocabulary, min_size(3 * most_new, vocabulary)))
        return PS_NO_MEMORY;
    p->settings = s;
    if (!p->knows_settings && mark_named_tokens(p) != PS_OK)
        return PS_BAD_ID;
    p->knows_settings = true;
    if (!tally_window(p, h, first))
        return PS_BAD_ID;
    if (settings[PS_NO_REPEAT_NGRAM_SIZE] != 0)
        ban_ngrams(p, h, n, matches);
    if (settings[PS_DRY_MULTIPLIER] != 0)
        find_dry_matches(p, h, dry, matches);
    ban_named_tokens(p, h);
    return PS_OK;
}

void penalties_free(penalties *p) { free(p->bucket_heads); }

bool penalties_can_reward(const penalties *p) {
    const double *settings = p->settings->recipe.settings;
    return !(settings[PS_REPETITION_PENALTY] >= 1 && settings[PS_FREQUENCY_PENALTY] >= 0 &&
             settings[PS_PRESENCE_PENALTY] >= 0 && settings[PS_DRY_MULTIPLIER] >= 0);
}

/* A penalty, however large, bans nothing and forces nothing, so results stop at `limit`. */
TEMPLATE double penalised(const penalties *p, const tally *t, double logit, double limit) {
    const double *settings = p->settings->recipe.settings;
    if (t->bias == -INFINITY || t->repeats_ngram || t->banned)
        return -INFINITY;
    if (!isfinite(logit))
        return logit;
    if (t->bias == INFINITY)
        return INFINITY;
    /* Signs and counts are as good as random, so these are looked up and not branched on. */
    double z = logit + t->bias, repetition = t->count ? settings[PS_REPETITION_PENALTY] : 1;
    double repeated[2] = {z * repetition, z / repetition},
           presence[2] = {0, settings[PS_PRESENCE_PENALTY]};
    if (!t->exempt)
        z = repeated[z > 0] -
            (t->generated * settings[PS_FREQUENCY_PENALTY] + presence[t->generated > 0]);
    if (t->dry_match && !t->breaker) {
        double excess =
            (double)min_size(t->dry_match - 1, p->unbroken) - settings[PS_DRY_ALLOWED_LENGTH];
        if (excess >= 0)
            z -= settings[PS_DRY_MULTIPLIER] * pow(settings[PS_DRY_BASE], excess);
    }
    return z > limit ? limit : z > -limit ? z : -limit;
}

void penalise_bucket(const penalties *p, size_t bucket, float *logits) {
    for (uint32_t link = p->bucket_heads[bucket]; link; link = p->tallies[link - 1].next) {
        const tally *t = &p->tallies[link - 1];
        logits[t->id] = (float)penalised(p, t, logits[t->id], FLT_MAX);
    }
}

void penalise_floats(const penalties *p, float *logits) {
    for (const tally *t = p->tallies; t < p->tallies + p->count; t++)
        logits[t->id] = (float)penalised(p, t, logits[t->id], FLT_MAX);
}

void penalise_doubles(const penalties *p, double *logits) {
    for (const tally *t = p->tallies; t < p->tallies + p->count; t++)
        logits[t->id] = penalised(p, t, logits[t->id], DBL_MAX);
}
