/* A sampler's state. step.c has its steps. */
#include "sampling/sampler.h"

ps_sampler *ps_sampler_new(void) {
    static const ps_sampler_settings none;
    ps_sampler *s = guards_ready() ? malloc(sizeof *s) : NULL;
    if (s)
        *s = (ps_sampler){.settings = settings_new(&none), .lent = NAN};
    if (s && s->settings)
        return s;
    free(s);
    return NULL;
}

void ps_sampler_free(ps_sampler *s) {
    history_free(&s->history);
    penalties_free(&s->penalties);
    free(s->settings);
    free(s);
}

ps_sampler *ps_sampler_copy(ps_sampler *s) {
    ps_sampler *copy = malloc(sizeof *copy);
    if (!copy)
        return NULL;
    guard_one(s);
    *copy = (ps_sampler){
        .settings = settings_copy(s->settings), .lent = s->lent, .numbers_used = s->numbers_used};
    bool whole = copy->settings && history_copy(&copy->history, &s->history);
    unguard_one(s);
    if (whole)
        return copy;
    ps_sampler_free(copy);
    return NULL;
}

int ps_sampler_configure(ps_sampler *s, const ps_sampler_settings *given) {
    sampler_settings *settings = settings_new(given);
    if (!settings)
        return PS_NO_MEMORY;
    guard_one(s);
    free(s->settings);
    s->settings = settings;
    penalties_forget(&s->penalties);
    unguard_one(s);
    return PS_OK;
}

static ps_status write_tokens(history *h, size_t first, const ps_array *array,
                              const ps_array *mus) {
    row_view tokens = only_row(array), mu_row = only_row(mus);
    if (!history_reserve(h, first + tokens.length))
        return PS_NO_MEMORY;
    h->length = first;
    for (size_t i = 0; i < tokens.length; i++)
        history_push(h, (int32_t)clamp(integer_at(&tokens, i), INT32_MIN, INT32_MAX),
                     mus->dtype ? real_at(&mu_row, i) : last_mu(h));
    return PS_OK;
}

int ps_sampler_reset(ps_sampler *s, ps_array prompt) {
    guard_one(s);
    ps_status status = write_tokens(&s->history, 0, &prompt, &(ps_array){0});
    if (status == PS_OK)
        s->history.prompt_length = s->history.length;
    penalties_forget(&s->penalties);
    unguard_one(s);
    return status;
}

int ps_sampler_accept(ps_sampler *s, ps_array tokens, ps_array mus) {
    guard_one(s);
    ps_status status = write_tokens(&s->history, s->history.length, &tokens, &mus);
    unguard_one(s);
    return status;
}

int ps_sampler_rewind(ps_sampler *s, int64_t count, int64_t numbers) {
    history *h = &s->history;
    guard_one(s);
    bool possible = (uint64_t)count <= h->length - h->prompt_length;
    if (possible) {
        penalties_truncate(&s->penalties, h, h->length - (size_t)count);
        h->length -= (size_t)count;
        s->numbers_used -= numbers;
    }
    unguard_one(s);
    return possible ? PS_OK : PS_BAD_COUNT;
}

ps_sampler_counts ps_sampler_count(ps_sampler *s) {
    const history *h = &s->history;
    guard_one(s);
    ps_sampler_counts counts = {(int64_t)h->length, (int64_t)h->prompt_length, s->numbers_used};
    unguard_one(s);
    return counts;
}

int ps_sampler_history(ps_sampler *s, ps_array tokens, ps_array mus) {
    guard_one(s);
    size_t count = min_size(s->history.length, axis_size(&tokens, -1));
    if (count) {
        memcpy(tokens.data, s->history.tokens, count * sizeof(int32_t));
        memcpy(mus.data, s->history.mus, count * sizeof(double));
    }
    unguard_one(s);
    return PS_OK;
}

double ps_sampler_lend(ps_sampler *s, double number) {
    guard_one(s);
    double before = s->lent;
    s->lent = number;
    unguard_one(s);
    return before;
}

int ps_sampler_supply(ps_sampler *s, int64_t first, ps_array numbers) {
    row_view row = only_row(&numbers);
    guard_one(s);
    s->first_number = first;
    s->number_count = (int64_t)min_size(row.length, PS_SUPPLY);
    for (int64_t i = 0; i < s->number_count; i++)
        s->numbers[i] = real_at(&row, (size_t)i);
    unguard_one(s);
    return PS_OK;
}
