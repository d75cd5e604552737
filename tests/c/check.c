/* Runs seeded cases on each instruction set, then with failing allocations and threads.
 * Usage: check [CASES]. Linked with --wrap, so that the library's calls come here first. */
#include "cases.h"

bool wild;
static uint64_t state;

size_t pick(size_t choices) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)((state >> 32) * choices >> 32);
}

static int allocations_left = -1, threads_refused;
static bool refuse_threads;

void *__real_malloc(size_t bytes);

void *__wrap_malloc(size_t bytes) {
    return allocations_left >= 0 && allocations_left-- == 0 ? NULL : __real_malloc(bytes);
}

#ifdef _WIN32
enum { CAN_REFUSE_THREADS = false }; /* The call goes straight to a DLL. */
#else
#include <pthread.h>

enum { CAN_REFUSE_THREADS = true };

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*body)(void *), void *argument) {
    threads_refused += refuse_threads;
    return refuse_threads ? 1 : __real_pthread_create(thread, attributes, body, argument);
}
#endif

static int run_case(int seed) {
    state = (uint64_t)seed * 0x9e3779b97f4a7c15u;
    return any_case();
}

/* Fails each allocation of a case in turn, until the case gets through. */
static void check_failed_allocations(int cases) {
    int failures = 0;
    for (int seed = 0; seed < cases; seed++) {
        for (int allowed = 0;; allowed++, failures++) {
            ps_free_scratch();
            allocations_left = allowed;
            int status = run_case(seed);
            CHECK(status == (allocations_left < 0 ? PS_NO_MEMORY : PS_OK));
            if (status == PS_OK)
                break;
        }
    }
    allocations_left = -1;
    CHECK(failures > 0);
}

static const ps_softmax_options last_axis = {.axes = 1, .temperature = 1};

static void check_long_row(void) {
    enum { N = 2000000 };
    ps_array x = plain_array(PS_F32, SHAPE(N));
    CHECK(ps_softmax(PS_SOFTMAX, x, &last_axis, x, (ps_array){0}) == PS_OK);
    for (size_t i = 0; i < N; i++)
        CHECK(((float *)x.data)[i] == 1.0f / N);
    free_arrays();
}

/* Large enough to be streamed. Rows start at every alignment, and end in part of a vector. */
static void check_large_output(size_t rows, size_t n) {
    ps_array x = plain_array(PS_F32, SHAPE(rows, n)), out = plain_array(PS_F32, SHAPE(rows, n));
    for (size_t row = 0; row < rows; row++)
        ((float *)x.data)[row * n + (n - 1 - row % n)] = 1;
    CHECK(ps_softmax(PS_SOFTMAX, x, &last_axis, out, (ps_array){0}) == PS_OK);
    double light = 1 / ((double)n - 1 + exp(1)), heavy = exp(1) * light;
    for (size_t i = 0; i < rows * n; i++)
        CHECK(is_close(((float *)out.data)[i], ((float *)x.data)[i] ? heavy : light, 1e-6, 0));
    free_arrays();
}

int main(int argc, char **argv) {
    int cases = argc > 1 ? atoi(argv[1]) : 500;
    ps_set_num_threads(3);
    refuse_threads = true;
    check_long_row();
    CHECK(threads_refused > 0 || !CAN_REFUSE_THREADS);
    refuse_threads = false;
    check_long_row();

    for (int isa = 0; ps_isa_name(isa); isa++) {
        ps_set_isa(isa);
        wild = false;
        check_large_output(2100, 1027);
        check_large_output(520, 4099);
        for (int seed = 0; seed < 2 * cases; seed++) {
            wild = seed % 2;
            CHECK(run_case(seed) == PS_OK || wild);
        }
        printf("%s: %d tame and %d wild cases passed\n", ps_isa_name(isa), cases, cases);
    }
    wild = false;
    check_failed_allocations(cases / 10 + 1);
    puts("failed allocations and threads: passed");
    return 0;
}
