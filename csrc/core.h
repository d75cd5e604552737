/* The core of pysoftmax: plain C11, no Python. It is private; pysoftmax.h is the public part.
 *
 * The caller vouches for the shapes and element types given below, and that an output overlaps no
 * input, except that ps_softmax works in place. Any strides, alignment and values are safe. Every
 * function is thread-safe, and changes nothing if it fails. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define PS_API __declspec(dllexport)
#else
#define PS_API __attribute__((visibility("default")))
#endif
#include "../pysoftmax/include/pysoftmax.h"
#include "basics.h"

/* One of pysoftmax.h's, or one of these. */
typedef int ps_status;
enum { PS_BAD_DRAFT = -20, PS_BAD_ID = -21, PS_BAD_COUNT = -22, PS_FREED = -23 };

/* Frees the scratch memory that is kept between calls. */
void ps_free_scratch(void);

typedef enum { PS_ABSENT, PS_F32, PS_F64, PS_F16, PS_BF16, PS_BOOL, PS_I32, PS_I64 } ps_dtype;

/* Strides are in bytes. Inputs broadcast as in NumPy. All zeros stands for an absent argument. */
typedef struct {
    void *data;
    ps_dtype dtype;
    int ndim;
    const intptr_t *shape, *strides;
} ps_array;

/* Softmax */

typedef enum {
    PS_SOFTMAX,
    PS_SOFTMAX_AND_LSE,
    PS_LOG_SOFTMAX,
    PS_LOGSUMEXP,
    PS_ENTROPY,
    PS_KL_DIVERGENCE
} ps_softmax_op;

/* Each array may be absent. */
typedef struct {
    uint64_t axes; /* A row spans those whose bits are set; the lowest bit is the last axis. */
    double temperature;
    ps_array where;
    ps_array second; /* factors for PS_LOGSUMEXP, or the other logits that PS_KL_DIVERGENCE needs */
    ps_array lengths; /* integers that cut the one axis of a row into segments */
    /* Floats in the place of `temperature`, in the shape of a reduced result without kept axes. */
    ps_array temperatures;
    bool in_double; /* whatever the type of x */
} ps_softmax_options;

/* The last three operations reduce: they drop a row's axes, or leave one entry for each segment, or
 * for the row. So does `extra`, which takes the log-sum-exps of PS_SOFTMAX_AND_LSE and, if it is
 * given, those of PS_LOG_SOFTMAX or the signs of a PS_LOGSUMEXP with factors. */
int ps_softmax(int op, ps_array x, const ps_softmax_options *options, ps_array out, ps_array extra);
/* These two take the last axis, and no second array or lengths.
 * logits (..., V), integer targets (...) -> out (...), which is 0 for a target outside [0, V). An
 * axis of size 1 in the logits may be longer in the other two. */
int ps_token_logprobs(ps_array logits, ps_array targets, const ps_softmax_options *options,
                      ps_array out);
/* logits (..., V) -> out and int64 ids, both (..., k) with k <= V. */
int ps_top_logprobs(ps_array logits, const ps_softmax_options *options, ps_array out, ps_array ids);

/* Attention */

/* Some users fold a batch into the heads, so this is generous. It limits a head's size too. */
#define PS_MOST_HEADS ((size_t)1 << 22)
#define PS_MOST_TOKENS ((size_t)1 << 31)

typedef enum { PS_FLOAT32, PS_INT16, PS_INT8, PS_BFLOAT16, PS_FLOAT16, PS_PRECISIONS } ps_precision;

/* Each array may be absent. */
typedef struct {
    double scale, softcap; /* A softcap of 0 is off. */
    /* Query position p sees keys p - left to p + right. A negative side has no limit. */
    int64_t left, right;
    ps_array mask;                 /* (..., H, L, S) */
    ps_array alibi_slopes, sinks;  /* (..., H) */
    ps_array q_offset, kv_lengths; /* integers (...) */
    ps_array q_lengths;            /* integers (B), if the sequences lie end to end in q */
    ps_array block_table;          /* integers (..., pages) */
    ps_precision precision;        /* only for arrays: a cache has its own */
} ps_attention_options;

/* q (..., H, L, D), k (..., Hkv, S, D), v (..., Hkv, S, Dv) -> out (..., H, L, Dv), and lse
 * (..., H, L) if it is given. */
int ps_attention(ps_array q, ps_array k, ps_array v, const ps_attention_options *options,
                 ps_array out, ps_array lse);
/* -> out (..., H, L, S) */
int ps_attention_weights(ps_array q, ps_array k, const ps_attention_options *options, ps_array out);
/* outputs (parts, ..., Dv), lses (parts, ...) -> out (..., Dv), lse (...). */
int ps_merge_attention(ps_array outputs, ps_array lses, ps_array out, ps_array lse);

/* The KV cache */

typedef struct ps_cache ps_cache;

typedef struct {
    int64_t kv_heads, key_dim, value_dim; /* no heads until the first append */
    int64_t length, first; /* it holds the tokens from `first` on, and those that it keeps first */
} ps_cache_counts;

/* What a call did to a cache. All zeros stands for nothing. Undoing it has no effect once another
 * call has changed the cache. It holds the pages that the call let go of, so it must be closed,
 * before the cache is freed. */
typedef struct {
    ps_cache *cache;
    uint64_t version;
    size_t length, kv_heads, freed_pages; /* before the call */
    char **pages;
    size_t page_count, first_entry; /* and where they were in the cache's table */
} ps_cache_change;

void ps_cache_undo(ps_cache_change *change);
void ps_cache_close(ps_cache_change *change);

/* A negative window has no limit. These two give NULL if memory ran out. */
ps_cache *ps_cache_new(ps_precision precision, int64_t window, size_t keep_first);
ps_cache *ps_cache_fork(ps_cache *cache);
void ps_cache_free(ps_cache *cache);
ps_cache_counts ps_cache_count(ps_cache *cache);
/* Of distinct caches, with each shared page once. Or PS_NO_MEMORY. */
int64_t ps_cache_bytes(ps_cache *const *caches, size_t count);
int ps_cache_rewind(ps_cache *cache, int64_t count, ps_cache_change *change);
/* For B distinct caches: appends k (B, Hkv, n, D) and v if they are given, and then attends with
 * q (B, H, L, D) if that is. With q_lengths there is no axis B, and they cut k and v too. The
 * options have no q_offset, kv_lengths or block_table. Sizes that depend on a cache are checked
 * here. `changes` has B entries. */
int ps_cache_attend(ps_cache *const *caches, size_t count, ps_array q, ps_array k, ps_array v,
                    const ps_attention_options *options, ps_array out, ps_array lse,
                    ps_cache_change *changes);
/* The next three are for a cache that no other thread knows. They take the tokens that it holds. */
/* -> k (Hkv, n, D), v (Hkv, n, Dv) */
int ps_cache_read(const ps_cache *cache, ps_array k, ps_array v);
/* Writes them in format 4, unless `records` is null, and returns the number of bytes. */
size_t ps_cache_save(const ps_cache *cache, char *records);
/* Formats 1 to 4, into a new cache, which is only fit to be freed if this fails. If it sets
 * `borrows`, the records must stay as they are while the cache or any fork of it lives. */
int ps_cache_load(ps_cache *cache, int format, const ps_cache_counts *counts, const char *records,
                  size_t bytes, bool *borrows);

/* Sampling
 *
 * From here on, outputs and the uniform numbers u (float64) are aligned and C-contiguous, and
 * ids are int64. A row that fails holds its status in its first id. */

/* weights (..., V) -> float64 out (..., V) and a status for each row in ids (...). */
int ps_cdf(ps_array weights, ps_array out, ps_array ids);
/* Draws in turn each follow their own u. In any way, they only have the same distribution. */
typedef enum { PS_WITH_REPLACEMENT, PS_IN_TURN, PS_IN_ANY_WAY } ps_replacement;
/* weights (..., V) -> ids, of u's shape: (...) and any further axes. */
int ps_categorical(ps_array weights, ps_array u, ps_replacement how, ps_array ids);
/* target (..., n + 1, V), tokens (..., n), draft (..., n, V or fewer), u (..., n + 1) -> ids like
 * u. A row that fails also holds its status at the step that did. */
int ps_verify_draft(ps_array target, ps_array tokens, ps_array draft, ps_array u, ps_array ids);
/* logits (..., V) -> ids (...). */
int ps_greedy(ps_array logits, ps_array allowed, ps_array ids);

/* Every numeric setting of sampling: X(name in C, name in Python, default). Each of the first
 * PS_STAGES drives a stage, and its default turns that off. So do the next PS_STEERING_STAGES,
 * whose stages have a state. */
#define PS_STAGE_SETTINGS(X)                                                                       \
    X(TEMPERATURE, temperature, 1)                                                                 \
    X(TOP_K, top_k, 0)                                                                             \
    X(TOP_P, top_p, 1)                                                                             \
    X(MIN_P, min_p, 0)                                                                             \
    X(TYPICAL_P, typical_p, 1)                                                                     \
    X(EPSILON_CUTOFF, epsilon_cutoff, 0)                                                           \
    X(ETA_CUTOFF, eta_cutoff, 0)                                                                   \
    X(TOP_N_SIGMA, top_n_sigma, 0)                                                                 \
    X(TOP_H, top_h, 0)                                                                             \
    X(XTC_PROBABILITY, xtc_probability, 0)
#define PS_STEERING_SETTINGS(X)                                                                    \
    X(MIROSTAT_TAU, mirostat_tau, 0)                                                               \
    X(ADAPTIVE_TARGET, adaptive_target, 0)
#define PS_ALL_SETTINGS(X)                                                                         \
    PS_STAGE_SETTINGS(X)                                                                           \
    PS_STEERING_SETTINGS(X)                                                                        \
    X(XTC_THRESHOLD, xtc_threshold, 0.1)                                                           \
    X(REPETITION_PENALTY, repetition_penalty, 1)                                                   \
    X(FREQUENCY_PENALTY, frequency_penalty, 0)                                                     \
    X(PRESENCE_PENALTY, presence_penalty, 0)                                                       \
    X(PENALTY_WINDOW, penalty_window, INFINITY)                                                    \
    X(DRY_MULTIPLIER, dry_multiplier, 0)                                                           \
    X(DRY_BASE, dry_base, 1.75)                                                                    \
    X(DRY_ALLOWED_LENGTH, dry_allowed_length, 2)                                                   \
    X(NO_REPEAT_NGRAM_SIZE, no_repeat_ngram_size, 0)                                               \
    X(DRY_WINDOW, dry_window, INFINITY) /* which stands for the penalty window */                  \
    X(MIN_TOKENS, min_tokens, 0)                                                                   \
    X(DYNATEMP_RANGE, dynatemp_range, 0)                                                           \
    X(DYNATEMP_EXPONENT, dynatemp_exponent, 1)                                                     \
    X(MIROSTAT_ETA, mirostat_eta, 0.1)                                                             \
    X(ADAPTIVE_DECAY, adaptive_decay, 0.9)                                                         \
    X(GUMBEL, draw, 0)

#define PS_ENUMERATE(NAME, name, initial) PS_##NAME,
#define PS_COUNT(NAME, name, initial) +1
typedef enum { PS_ALL_SETTINGS(PS_ENUMERATE) PS_SETTINGS } ps_setting;
enum {
    PS_STAGES = 0 PS_STAGE_SETTINGS(PS_COUNT),
    PS_STEERING_STAGES = 0 PS_STEERING_SETTINGS(PS_COUNT),
    PS_ROW_STAGES = PS_MIN_P + 1
};

typedef struct {
    ps_array settings[PS_ROW_STAGES]; /* numbers (...) */
    ps_array allowed;                 /* absent, boolean (..., V) or int32 (..., words) */
    bool distinct;                    /* whether a row's draws are without replacement*/
} ps_sampling_options;

/* logits (..., V) with V < 2^31 -> ids like u, and float64 logprobs like them if that is given. Or
 * without u, float32 or float64 probs (..., V). */
int ps_sample(ps_array logits, const ps_sampling_options *options, ps_array u, ps_array ids,
              ps_array logprobs, ps_array probs);

/* All are vectors, which may be absent if they are empty. */
typedef struct {
    ps_array numbers; /* (PS_SETTINGS) */
    ps_array order;   /* the stages' settings */
    ps_array bias_ids, biases, breakers, stop_ids;
    ps_array banned_sequences; /* each followed by -1 */
    ps_array exempt_ids;
} ps_sampler_settings;

typedef struct ps_sampler ps_sampler;

/* Uniform numbers that nobody but one sampler draws. */
typedef struct {
    void *state;
    double (*next)(void *state);
} ps_stream;

/* What a call did to a sampler, like a ps_cache_change. */
typedef struct {
    ps_sampler *sampler;
    uint64_t version;
    size_t length;    /* of the history before the call */
    bool used_stream; /* whether a step took `number` from the sampler's stream */
    double number;
    struct history *replaced; /* by a reset */
} ps_sampler_change;

void ps_sampler_undo(ps_sampler_change *change);
void ps_sampler_close(ps_sampler_change *change);

/* The history of a sampler that no other thread knows, until that next changes. */
typedef struct {
    const int32_t *tokens;
    const double
        *states; /* [token][steering stage]: after it, or NaN before the stage's first draw */
    size_t length, prompt_length;
    int64_t numbers_used; /* of its stream */
} ps_sampler_history;

/* NULL if memory ran out. A new sampler has every setting at its default, and no stages. */
ps_sampler *ps_sampler_new(void);
/* The state between two steps, but for the stream itself. NULL if memory ran out. */
ps_sampler *ps_sampler_copy(ps_sampler *sampler);
void ps_sampler_free(ps_sampler *sampler);
ps_sampler_history ps_sampler_view(const ps_sampler *sampler);
/* Copies the prompt or the generated tokens if there is room for them, and returns their count. */
size_t ps_sampler_tokens(ps_sampler *sampler, bool generated, int32_t *tokens, size_t room);
void ps_sampler_start_stream(ps_sampler *sampler, ps_stream stream);
int ps_sampler_configure(ps_sampler *sampler, const ps_sampler_settings *settings);
int ps_sampler_reset(ps_sampler *sampler, ps_array prompt, ps_sampler_change *change);
/* `states` may be absent, or else is (tokens, PS_STEERING_STAGES). */
int ps_sampler_accept(ps_sampler *sampler, ps_array tokens, ps_array states,
                      ps_sampler_change *change);
int ps_sampler_rewind(ps_sampler *sampler, int64_t count, ps_sampler_change *change);
/* One row of logits -> float32 or float64 probs. With `as_logs` they are log-probabilities, which
 * stay finite where a probability rounds to 0. */
int ps_sampler_probs(ps_sampler *sampler, ps_array logits, ps_array allowed, int as_logs,
                     ps_array probs);
/* B distinct samplers, logits (B, V) -> ids. All accept their tokens, or none does. Where u is NaN,
 * the number comes from the sampler's stream. The last four have B entries. */
int ps_sampler_step(ps_sampler *const *samplers, ps_array logits, ps_array allowed, const double *u,
                    int64_t *ids, double *logprobs /* or NULL */, ps_sampler_change *changes);
