/* The settings of the whole library, which Python calls through cffi as they are. cffi reads this
 * file, so it has no directives. */

/* The rows of kernels that this CPU can run are numbered best first; NULL past the last. */
const char *ps_isa_name(int index);
int ps_get_isa(void);
void ps_set_isa(int index);
/* Whether the chosen row has AMX, and the OS allows it. Otherwise the first large attention asks.
 */
bool ps_ask_for_amx(void);

int ps_get_num_threads(void);
void ps_set_num_threads(int count);
/* Makes the calling thread's jobs use this many threads, until it passes 0. They come from the
 * OpenMP runtime whose GOMP_parallel is at `openmp`, or from our pool if that is 0. */
void ps_borrow_threads(int count, uintptr_t openmp);

/* A fork waits until no sampler or cache is in use. Calling these around it moves that wait to
 * where the caller holds no lock, such as the GIL. The second is for the parent alone. */
void ps_before_fork(void);
void ps_after_fork(void);

/* What numba needs beyond the public functions, whose rules they share. `bits` is 32 or 64. The
 * first is a softmax, its log or a log-sum-exp, by `op`. The second makes many draws from each row.
 */
int ps_softmax_for_numba(int op, int bits, const void *x, void *out, size_t rows, size_t n,
                         double temperature);
int ps_categorical_for_numba(int bits, const void *weights, size_t rows, size_t n, const double *u,
                             size_t draws, int64_t *ids);

/* For benchmarks: does nothing but multiply and add, on one thread. Returns the operation count. */
double ps_peak_flops(int64_t steps);
/* The same on AMX, or 0 without it. */
double ps_peak_amx_flops(int64_t steps);

/* For tests: the names of attention's paths and shortcuts, each followed by a space, and a bit for
 * each that was taken since the last look. */
const char *ps_trace_names(void);
unsigned ps_take_traces(void);
/* Makes attention take the path with this place among the names wherever it can, until -1. */
void ps_force_path(int trace);
