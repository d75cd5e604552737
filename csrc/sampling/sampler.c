/* A sampler's state. step.c has its steps. */
#include "sampling/sampler.h"

ps_sampler *ps_sampler_new(void) {
    static const ps_sampler_settings none;
    ps_sampler *s = guards_ready() ? malloc(sizeof *s) : NULL;
    if (s)
        *s = (ps_sampler){.settings = settings_new(&none)};
    if (s && s->settings)
        return s;
    free(s);
    return NULL;
}

void ps_sampler_free(ps_sampler *s) {
    history_free(&s->history);
    penalties_free(&s->penalties);
    free(s->settings);
    free(s->unused);
    free(s);
}

ps_sampler *ps_sampler_copy(ps_sampler *s) {
    ps_sampler *copy = malloc(sizeof *copy);
    if (!copy)
        return NULL;
    guard_one(s);
    *copy = (ps_sampler){.settings = settings_copy(s->settings), .numbers_used = s->numbers_used};
    bool whole = copy->settings && history_copy(&copy->history, &s->history) &&
                 penalties_copy(&copy->penalties, &s->penalties);
    unguard_one(s);
    if (whole)
        return copy;
    ps_sampler_free(copy);
    return NULL;
}

ps_sampler_history ps_sampler_view(const ps_sampler *s) {
    const history *h = &s->history;
    return (ps_sampler_history){h->tokens, (const double *)h->states, h->length, h->prompt_length,
                                s->numbers_used};
}

size_t ps_sampler_tokens(ps_sampler *s, bool generated, int32_t *tokens, size_t room) {
    guard_one(s);
    const history *h = &s->history;
    size_t count = generated ? h->length - h->prompt_length : h->prompt_length;
    if (count && count <= room)
        memcpy(tokens, h->tokens + (generated ? h->prompt_length : 0), count * sizeof *tokens);
    unguard_one(s);
    return count;
}

void ps_sampler_start_stream(ps_sampler *s, ps_stream stream) {
    guard_one(s);
    s->stream = stream;
    s->numbers_used = 0;
    s->unused_count = 0;
    unguard_one(s);
}

bool reserve_number(ps_sampler *s) {
    if (s->unused_count < s->unused_room)
        return true;
    double *larger = malloc((2 * s->unused_room + 1) * sizeof *larger);
    if (!larger)
        return false;
    for (size_t i = 0; i < s->unused_count; i++)
        larger[i] = s->unused[i];
    free(s->unused);
    s->unused = larger;
    s->unused_room = 2 * s->unused_room + 1;
    return true;
}

int ps_sampler_configure(ps_sampler *s, const ps_sampler_settings *given) {
    sampler_settings *settings = settings_new(given);
    if (!settings)
        return PS_NO_MEMORY;
    guard_one(s);
    free(s->settings);
    s->settings = settings;
    penalties_forget_settings(&s->penalties);
    unguard_one(s);
    return PS_OK;
}

/* There must be room for them. */
static void push_tokens(history *h, const ps_array *array, const ps_array *given_states) {
    row_view tokens = only_row(array);
    batch_shape rows = batch_of(given_states, 1);
    stage_states states = last_states(h);
    for (size_t i = 0; i < tokens.length; i++) {
        for (size_t stage = 0; given_states->dtype && stage < PS_STEERING_STAGES; stage++) {
            row_view given = batch_row(&rows, i, given_states);
            states.of[stage] = real_at(&given, stage);
        }
        history_push(h, (int32_t)clamp(integer_at(&tokens, i), INT32_MIN, INT32_MAX), states);
    }
}

static void swap_history(ps_sampler *s, history *other) {
    history own = s->history;
    s->history = *other;
    *other = own;
    penalties_forget_history(&s->penalties);
}

int ps_sampler_reset(ps_sampler *s, ps_array prompt, ps_sampler_change *change) {
    history fresh = {.prompt_length = axis_size(&prompt, -1)}, *h = malloc(sizeof *h);
    if (!h || !history_reserve(&fresh, fresh.prompt_length)) {
        free(h);
        return PS_NO_MEMORY;
    }
    push_tokens(&fresh, &prompt, &(ps_array){0});
    *h = fresh;
    guard_one(s);
    *change = begin_change(s);
    swap_history(s, change->replaced = h);
    unguard_one(s);
    return PS_OK;
}

int ps_sampler_accept(ps_sampler *s, ps_array tokens, ps_array states, ps_sampler_change *change) {
    guard_one(s);
    bool has_room = history_reserve(&s->history, s->history.length + axis_size(&tokens, -1));
    if (has_room) {
        *change = begin_change(s);
        push_tokens(&s->history, &tokens, &states);
    }
    unguard_one(s);
    return has_room ? PS_OK : PS_NO_MEMORY;
}

/* Tokens that were just rewound still lie past the end, so the history may also grow. */
static void set_length(ps_sampler *s, size_t length) {
    penalties_truncate(&s->penalties, &s->history, length);
    s->history.length = length;
}

int ps_sampler_rewind(ps_sampler *s, int64_t count, ps_sampler_change *change) {
    guard_one(s);
    bool possible = (uint64_t)count <= s->history.length - s->history.prompt_length;
    if (possible) {
        *change = begin_change(s);
        set_length(s, s->history.length - (size_t)count);
    }
    unguard_one(s);
    return possible ? PS_OK : PS_BAD_COUNT;
}

void ps_sampler_undo(ps_sampler_change *change) {
    ps_sampler *s = change->sampler;
    if (!s)
        return;
    guard_one(s);
    if (s->version == change->version) {
        s->version--;
        if (change->replaced)
            swap_history(s, change->replaced);
        else
            set_length(s, change->length);
        if (change->used_stream && reserve_number(s)) {
            s->unused[s->unused_count++] = change->number;
            s->numbers_used--;
        }
    }
    unguard_one(s);
    change->sampler = NULL;
}

void ps_sampler_close(ps_sampler_change *change) {
    if (change->replaced)
        history_free(change->replaced);
    free(change->replaced);
}
