/* The C API of pysoftmax: plain C11, no Python. It is private to the package.
 *
 * The caller vouches for the shapes and element types given below, and that an output overlaps no
 * input, except that ps_softmax works in place. Any strides, alignment and values are safe. Every
 * function is thread-safe, but one ps_sampler serves one thread at a time. */
#ifndef PYSOFTMAX_H
#define PYSOFTMAX_H

#include <stdint.h>

typedef enum { PS_ABSENT, PS_F32, PS_F64, PS_F16, PS_BF16, PS_BOOL, PS_I32, PS_I64 } ps_dtype;

/* Strides are in bytes. Inputs broadcast as in NumPy. All zeros stands for an absent argument. */
typedef struct {
    void *data;
    ps_dtype dtype;
    int ndim;
    const intptr_t *shape, *strides;
} ps_array;

/* build.py hands everything from here to the last line to cffi. */

typedef enum {
    PS_OK = 0,
    PS_NO_MEMORY = -1,
    PS_NAN_LOGITS = -2,
    PS_NO_CANDIDATE = -3,
    PS_BAD_WEIGHTS = -4,
    PS_BAD_ID = -5
} ps_status;

/* Instruction sets are numbered best first among those this CPU has; NULL past the last. */
const char *ps_isa_name(int index);
int ps_get_isa(void);
void ps_set_isa(int index);
int ps_get_num_threads(void);
void ps_set_num_threads(int count);
/* For benchmarks: does nothing but multiply and add, on one thread. Returns the operation count. */
double ps_peak_flops(int64_t steps);

typedef enum { PS_SOFTMAX, PS_LOG_SOFTMAX, PS_LOGSUMEXP, PS_ENTROPY } ps_softmax_op;

/* A row spans the axes whose bits are set; the lowest bit is the last axis. PS_LOGSUMEXP and
 * PS_ENTROPY drop those axes. */
int ps_softmax(int op, ps_array x, uint64_t axes, double temperature, ps_array where, ps_array out);
/* The usual case: PS_SOFTMAX over the last axis. Each argument costs cffi time. */
int ps_plain_softmax(ps_array x, ps_array out);
/* logits (..., V), int64 targets (...) -> out (...), which is 0 for a target outside [0, V). */
int ps_token_logprobs(ps_array logits, ps_array targets, ps_array out);
/* logits (..., V) -> out and int64 ids, both (..., k) with k <= V. */
int ps_top_logprobs(ps_array logits, ps_array out, ps_array ids);

/* q (..., H, L, D), k (..., Hkv, S, D), v (..., Hkv, S, Dv) -> out (..., H, L, Dv), lse (..., H, L)
 * or, without v, the weights (..., H, L, S). Query position p sees keys p - left to p + right; a
 * negative side has no limit. A softcap of 0 is off. q_offset and kv_lengths are (...) and
 * block_table (..., pages), all integers; alibi_slopes and sinks are (H). */
int ps_attention(ps_array q, ps_array k, ps_array v, ps_array out, ps_array lse, double scale,
                 int64_t left, int64_t right, double softcap, ps_array mask, ps_array q_offset,
                 ps_array kv_lengths, ps_array alibi_slopes, ps_array sinks, ps_array block_table);
/* outputs (parts, rows, Dv), lses (parts, rows) -> out (rows, Dv), lse (rows). */
int ps_merge_attention(ps_array outputs, ps_array lses, ps_array out, ps_array lse);

/* From here on, outputs and the uniform numbers u (float64) are aligned and C-contiguous, and
 * ids are int64. A row that fails holds its status in its first id. */

/* weights (..., V) -> float64 out (..., V) and a status for each row in ids (...). */
int ps_cdf(ps_array weights, ps_array out, ps_array ids);
/* weights (..., V) -> ids, of u's shape: (...) and any further axes. */
int ps_categorical(ps_array weights, ps_array u, ps_array ids);
/* target (..., n + 1, V), tokens (..., n), draft (..., n, V), u (..., n + 1) -> ids like u. */
int ps_verify_draft(ps_array target, ps_array tokens, ps_array draft, ps_array u, ps_array ids);
/* logits (..., V) -> ids (...). */
int ps_greedy(ps_array logits, ps_array ids);

/* Settings are arrays of doubles with this layout. Each of the first PS_STAGES drives a stage. */
typedef enum {
    PS_TEMPERATURE,
    PS_TOP_K,
    PS_TOP_P,
    PS_MIN_P,
    PS_TYPICAL_P,
    PS_EPSILON_CUTOFF,
    PS_ETA_CUTOFF,
    PS_TOP_N_SIGMA,
    PS_XTC_PROBABILITY,
    PS_STAGES,
    PS_XTC_THRESHOLD = PS_STAGES,
    PS_REPETITION_PENALTY,
    PS_FREQUENCY_PENALTY,
    PS_PRESENCE_PENALTY,
    PS_PENALTY_WINDOW,
    PS_DRY_MULTIPLIER,
    PS_DRY_BASE,
    PS_DRY_ALLOWED_LENGTH,
    PS_NO_REPEAT_NGRAM_SIZE,
    PS_SETTINGS
} ps_setting;

/* logits (..., V) with V < 2^31, settings (..., 4) for the first four stages, and allowed, either
 * boolean (..., V) or int32 (..., words) -> ids like u, or without u, float32 probs (..., V). */
int ps_sample(ps_array logits, ps_array settings, ps_array allowed, ps_array u, ps_array ids,
              ps_array probs);

typedef struct ps_sampler ps_sampler;

/* settings is (PS_SETTINGS); the others are vectors. NULL if memory ran out. */
ps_sampler *ps_sampler_new(ps_array settings, ps_array order, ps_array bias_ids, ps_array biases,
                           ps_array breakers);
void ps_sampler_free(ps_sampler *sampler);
int ps_sampler_reset(ps_sampler *sampler, ps_array prompt);
int ps_sampler_accept(ps_sampler *sampler, int32_t token);
void ps_sampler_rewind(ps_sampler *sampler, int64_t count);
/* Returns the length of the history, and copies it to the int32 vector tokens if that is given. */
int64_t ps_sampler_history(const ps_sampler *sampler, ps_array tokens);
/* One row of logits -> the token drawn and accepted, or a status. With probs, only fills those. */
int64_t ps_sampler_step(ps_sampler *sampler, ps_array logits, ps_array allowed, double u,
                        ps_array probs);
/* B distinct samplers, logits (B, V), u (B) -> ids (B). All accept their tokens, or none does. */
int ps_sampler_step_batch(ps_sampler *const *samplers, ps_array logits, ps_array allowed,
                          ps_array u, ps_array ids);

#endif
