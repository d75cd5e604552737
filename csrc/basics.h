/* The part of the C API that Python uses as it is. cffi reads this file, so it has no directives.
 */

typedef enum {
    PS_OK = 0,
    PS_NO_MEMORY = -1,
    PS_NAN_LOGITS = -2,
    PS_NO_CANDIDATE = -3,
    PS_BAD_WEIGHTS = -4,
    PS_BAD_ID = -5,
    PS_BAD_COUNT = -6,
    PS_NO_NUMBERS = -7,
    PS_BAD_SHAPE = -8,
    PS_FREED = -9
} ps_status;

typedef enum { PS_SOFTMAX, PS_LOG_SOFTMAX, PS_LOGSUMEXP, PS_ENTROPY } ps_softmax_op;

typedef struct ps_sampler ps_sampler;

typedef struct {
    int64_t length, prompt_length;
    int64_t numbers_used; /* of its own stream */
} ps_sampler_counts;

enum { PS_SUPPLY = 256 };

/* Instruction sets are numbered best first among those this CPU has; NULL past the last. */
const char *ps_isa_name(int index);
int ps_get_isa(void);
void ps_set_isa(int index);
int ps_get_num_threads(void);
void ps_set_num_threads(int count);
/* Frees the scratch memory that is kept between calls. */
void ps_free_scratch(void);
/* For benchmarks: does nothing but multiply and add, on one thread. Returns the operation count. */
double ps_peak_flops(int64_t steps);

/* The name of each ps_setting, and whether it drives a stage. NULL past the last. */
const char *ps_setting_name(int setting);
int ps_is_stage(int setting);

/* NULL if memory ran out. A new sampler has every setting at its default, and no stages. */
ps_sampler *ps_sampler_new(void);
void ps_sampler_free(ps_sampler *sampler);
/* The state between two steps, in a new sampler. NULL if memory ran out. */
ps_sampler *ps_sampler_copy(ps_sampler *sampler);
ps_sampler_counts ps_sampler_count(ps_sampler *sampler);
/* Forgets tokens, and takes back numbers of its own stream. */
int ps_sampler_rewind(ps_sampler *sampler, int64_t count, int64_t numbers);
/* Lends a number for the next step, or with NaN takes it back. Returns the one that it had, or NaN.
 */
double ps_sampler_lend(ps_sampler *sampler, double number);

typedef struct ps_cache ps_cache;

typedef struct {
    int64_t kv_heads, key_dim, value_dim; /* no heads until the first append */
    int64_t length, first;                /* it holds the tokens from `first` on */
    int64_t page_bytes, record_bytes;     /* of all its pages; of one token, as it is saved */
} ps_cache_counts;

/* A number has 1 or 2 bytes as an integer, or 4 as a float. A negative window has no limit. These
 * two give NULL if memory ran out. */
ps_cache *ps_cache_new(int number_bytes, int64_t window);
ps_cache *ps_cache_fork(ps_cache *cache);
void ps_cache_free(ps_cache *cache);
ps_cache_counts ps_cache_count(ps_cache *cache);
int ps_cache_rewind(ps_cache *cache, int64_t count);
