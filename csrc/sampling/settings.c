#include "sampling/settings.h"

#include "runtime/arena.h"

#define DEFAULT_OF(NAME, name, initial) initial,

const recipe default_recipe = {.settings = {PS_ALL_SETTINGS(DEFAULT_OF)}};

static size_t length_of(const ps_array *vector) {
    return vector->dtype ? axis_size(vector, -1) : 0;
}

static void name_tokens(sampler_settings *s, token_role role, const ps_array *ids,
                        const ps_array *biases) {
    row_view id_row = only_row(ids), bias_row = only_row(biases ? biases : ids);
    for (size_t i = 0; i < length_of(ids); i++)
        s->named[s->named_count++] = (named_token){(int32_t)integer_at(&id_row, i), role,
                                                   biases ? real_at(&bias_row, i) : 0};
}

static void name_sequences(sampler_settings *s, const ps_array *sequences) {
    row_view ids = only_row(sequences);
    for (size_t i = 0; i + 1 < length_of(sequences); i++)
        if (integer_at(&ids, i) >= 0)
            s->named[s->named_count++] = (named_token){
                (int32_t)integer_at(&ids, i), integer_at(&ids, i + 1) < 0 ? BANNED : LEADING, 0};
}

sampler_settings *settings_new(const ps_sampler_settings *given) {
    size_t named = length_of(&given->bias_ids) + length_of(&given->breakers) +
                   length_of(&given->exempt_ids) + length_of(&given->stop_ids) +
                   length_of(&given->banned_sequences);
    size_t bytes = sizeof(sampler_settings) + size_product(named, sizeof(named_token));
    sampler_settings *s = malloc(bytes);
    if (!s)
        return NULL;
    *s = (sampler_settings){.bytes = bytes, .recipe = default_recipe};
    row_view numbers = only_row(&given->numbers), order = only_row(&given->order);
    for (size_t i = 0; i < min_size(length_of(&given->numbers), PS_SETTINGS); i++)
        s->recipe.settings[i] = real_at(&numbers, i);
    s->recipe.order_length = min_size(length_of(&given->order), PS_STAGES);
    for (size_t i = 0; i < s->recipe.order_length; i++)
        s->recipe.order[i] = (int)clamp(integer_at(&order, i), 0, PS_STAGES - 1);
    name_tokens(s, BIASED, &given->bias_ids, &given->biases);
    name_tokens(s, BREAKER, &given->breakers, NULL);
    name_tokens(s, EXEMPT, &given->exempt_ids, NULL);
    name_tokens(s, STOP, &given->stop_ids, NULL);
    name_sequences(s, &given->banned_sequences);
    return s;
}

sampler_settings *settings_copy(const sampler_settings *s) {
    sampler_settings *copy = malloc(s->bytes);
    return copy ? memcpy(copy, s, s->bytes) : NULL;
}
