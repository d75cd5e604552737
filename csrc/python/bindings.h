/* What Python calls, beside basics.h. cffi reads this file, so it has no directives.
 *
 * Each function takes the address of a tuple: the arguments of its namesake in pysoftmax.h, with
 * structs spelled out, None for an absent array and an address for a sampler or a cache. */

int py_softmax(uintptr_t tuple);
int py_token_logprobs(uintptr_t tuple);
int py_top_logprobs(uintptr_t tuple);
int py_attention(uintptr_t tuple); /* q, k, v, out, lse, options. Without v, the weights. */
int py_merge_attention(uintptr_t tuple);
/* caches, q, k, v, out, lse, options. `caches` is an address, or a vector of them. */
int py_cache_attend(uintptr_t tuple);
int py_cache_read(uintptr_t tuple);
int py_cache_save(uintptr_t tuple);
int py_cache_load(uintptr_t tuple); /* cache, five counts, records */
int py_cdf(uintptr_t tuple);
int py_categorical(uintptr_t tuple);
int py_verify_draft(uintptr_t tuple);
int py_greedy(uintptr_t tuple);
int py_sample(uintptr_t tuple);
int py_sampler_configure(uintptr_t tuple);
int py_sampler_reset(uintptr_t tuple);
int py_sampler_accept(uintptr_t tuple);
int py_sampler_history(uintptr_t tuple);
int py_sampler_supply(uintptr_t tuple);
int py_sampler_probs(uintptr_t tuple);
int py_sampler_steps(uintptr_t tuple);
int py_sampler_step(uintptr_t tuple); /* For one sampler. Gives the token, or a status. */

/* Whether all of an aligned, contiguous float64 ndarray is from 0 to 1. */
int py_all_fractions(uintptr_t array);

/* See quick.c. They take the address of a list. */
void py_use_numpy(uintptr_t capsule);
int py_quick_softmax(uintptr_t list);
int py_quick_token_logprobs(uintptr_t list);
int py_quick_top_logprobs(uintptr_t list);

/* Relabels a DLPack capsule's bfloat16 as uint16, which NumPy takes. Says whether it did. */
int py_relabel_bfloat16(uintptr_t capsule);
