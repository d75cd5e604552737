/* The settings of sampling. */
#pragma once

#include "runtime/layout.h"

typedef struct {
    double settings[PS_SETTINGS];
    int order[PS_STAGES];
    size_t order_length;
} recipe;

/* It has no stages. */
extern const recipe default_recipe;

/* A banned sequence is its leading tokens, and then a BANNED one. */
typedef enum { BIASED, BREAKER, EXEMPT, STOP, LEADING, BANNED } token_role;

typedef struct {
    int32_t id;
    token_role role;
    double bias;
} named_token;

/* One allocation, of `bytes`, which never changes. */
typedef struct {
    size_t bytes;
    recipe recipe;
    size_t named_count;
    named_token named[];
} sampler_settings;

/* NULL if memory ran out. */
sampler_settings *settings_new(const ps_sampler_settings *given);
sampler_settings *settings_copy(const sampler_settings *s);

/* Whether one of the PS_ROW_STAGES may have this value. */
static inline bool is_row_setting(ps_setting which, double value) {
    return value >= 0 &&
           (which == PS_TEMPERATURE || which == PS_TOP_K ? value < INFINITY : value <= 1);
}
