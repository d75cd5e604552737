#define _DEFAULT_SOURCE
#ifdef _WIN32
#include <windows.h>
#undef small
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "cases.h"

enum { MAX_ARRAYS = 128, MAX_NDIM = 4 };

static struct {
    char *mapping;
    size_t bytes;
    intptr_t shape[MAX_NDIM], strides[MAX_NDIM];
} arrays[MAX_ARRAYS];
static int array_count;

/* Maps `room` usable bytes between two pages that are not. */
#ifdef _WIN32
static size_t page_size(void) { return 4096; }
static void unmap(char *mapping, size_t bytes) {
    CHECK(bytes && VirtualFree(mapping, 0, MEM_RELEASE));
}

static char *map(size_t room, size_t page) {
    char *mapping = VirtualAlloc(NULL, room + 2 * page, MEM_RESERVE, PAGE_NOACCESS);
    CHECK(mapping && (!room || VirtualAlloc(mapping + page, room, MEM_COMMIT, PAGE_READWRITE)));
    return mapping;
}
#else
static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }
static void unmap(char *mapping, size_t bytes) { munmap(mapping, bytes); }

static char *map(size_t room, size_t page) {
    char *mapping = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mapping != MAP_FAILED &&
          (!room || !mprotect(mapping + page, room, PROT_READ | PROT_WRITE)));
    return mapping;
}
#endif

static char *guarded(size_t bytes, bool guard_after) {
    size_t page = page_size(), room = round_up(bytes, page);
    char *mapping = map(room, page);
    arrays[array_count].mapping = mapping;
    arrays[array_count].bytes = room + 2 * page;
    return mapping + page + (guard_after ? room - bytes : 0);
}

static ps_array make_array(ps_dtype dtype, int ndim, const size_t *shape, bool strided) {
    CHECK(array_count < MAX_ARRAYS);
    intptr_t *sizes = arrays[array_count].shape, *strides = arrays[array_count].strides;
    size_t size = (size_t)dtype_size(dtype), step = size, bytes = size, origin = 0;
    size_t fastest = strided && ndim && pick(2) ? pick((size_t)ndim) : (size_t)ndim - 1;
    bool empty = false;
    for (int i = 0; i < ndim; i++) {
        size_t axis = (fastest + (size_t)(ndim - i)) % (size_t)ndim;
        step += strided ? (size_t)ONE_OF(0, 0, 0, 0, 0, 1, (double)size) : 0;
        bool reversed = strided && pick(6) == 5;
        size_t span = shape[axis] ? (shape[axis] - 1) * step : 0;
        sizes[axis] = (intptr_t)shape[axis];
        strides[axis] = reversed ? -(intptr_t)step : (intptr_t)step;
        origin += reversed ? span : 0;
        bytes += span;
        empty |= shape[axis] == 0;
        step *= shape[axis];
    }
    char *data = guarded(empty ? 0 : bytes, pick(4) < 3) + (empty ? 0 : origin);
    array_count++;
    return (ps_array){data, dtype, ndim, sizes, strides};
}

ps_array plain_array(ps_dtype dtype, int ndim, const size_t *shape) {
    return make_array(dtype, ndim, shape, false);
}

ps_array any_array(ps_dtype dtype, int ndim, const size_t *shape) {
    return make_array(dtype, ndim, shape, pick(2));
}

void free_arrays(void) {
    for (; array_count; array_count--)
        unmap(arrays[array_count - 1].mapping, arrays[array_count - 1].bytes);
}

static char *address(const ps_array *a, size_t index) {
    char *at = a->data;
    for (int axis = a->ndim - 1; axis >= 0; index /= (size_t)a->shape[axis--])
        at += (intptr_t)(index % (size_t)a->shape[axis]) * a->strides[axis];
    return at;
}

double get(const ps_array *a, size_t index) {
    return a->dtype >= PS_I32 ? (double)read_integer(a->dtype, address(a, index))
                              : read_real(a->dtype, address(a, index));
}

void set(const ps_array *a, size_t index, double value) {
    int64_t integer = value > -0x1p63 && value < 0x1p63 ? (int64_t)floor(value)
                      : value > 0                       ? INT64_MAX
                                                        : INT64_MIN;
    if (a->dtype == PS_BOOL)
        *address(a, index) = value > 0;
    else if (a->dtype == PS_I32)
        memcpy(address(a, index), &(int32_t){(int32_t)clamp(integer, INT32_MIN, INT32_MAX)}, 4);
    else if (a->dtype == PS_I64)
        memcpy(address(a, index), &integer, 8);
    else
        write_real(a->dtype, address(a, index), value);
}

static double absurd(void) {
    return ONE_OF(0, -0.0, 1, -1, 2, 0.5, NAN, INFINITY, -INFINITY, 3.4e38, -3.4e38, 1e-45, 1e300,
                  5e-324, 1 - 0x1p-53);
}

double setting(double tame) { return wild && pick(3) == 2 ? absurd() : tame; }

ps_array filled(ps_array a, double low, double high) {
    uint64_t state = pick(256);
    double strange[2] = {absurd(), absurd()}, share = wild ? ONE_OF(0, 0, 0.001, 0.1, 1) : 0;
    for (size_t i = 0, count = batch_of(&a, 0).count; i < count; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        double u = (double)(state >> 11) * 0x1p-53;
        set(&a, i, u < share ? strange[state >> 30 & 1] : low + (high - low) * u);
    }
    return a;
}

ps_dtype any_float(void) { return (ps_dtype)ONE_OF(PS_F32, PS_F32, PS_F64, PS_F16, PS_BF16); }

size_t any_size(size_t most) {
    size_t limit = pick(3) == 2 ? most : min_size(most, 40);
    return wild ? pick(limit + 1) : 1 + pick(limit);
}

bool is_close(double actual, double expected, double relative, double absolute) {
    return actual == expected ||
           (isfinite(expected) && fabs(actual - expected) <= relative * fabs(expected) + absolute);
}
