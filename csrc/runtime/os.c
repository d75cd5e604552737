#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "runtime/os.h"

#include <stdint.h>

#ifdef _WIN32

#include <process.h>
#include <windows.h>

static SRWLOCK lock = SRWLOCK_INIT;
static CONDITION_VARIABLE events[OS_EVENTS];

void os_lock(void) { AcquireSRWLockExclusive(&lock); }
void os_unlock(void) { ReleaseSRWLockExclusive(&lock); }
void os_wait(os_event event) { SleepConditionVariableSRW(&events[event], &lock, INFINITE, 0); }
void os_wake_one(os_event event) { WakeConditionVariable(&events[event]); }
void os_wake_all(os_event event) { WakeAllConditionVariable(&events[event]); }
void os_yield(void) { SwitchToThread(); }

static unsigned __stdcall run_body(void *body) {
    ((void (*)(void))(uintptr_t)body)();
    return 0;
}

bool os_start_thread(void (*body)(void)) {
    uintptr_t thread = _beginthreadex(NULL, 0, run_body, (void *)(uintptr_t)body, 0, NULL);
    if (thread)
        CloseHandle((HANDLE)thread);
    return thread != 0;
}

bool os_on_fork(hook_owner owner, const fork_hooks *hooks) {
    (void)owner;
    (void)hooks;
    return true;
}

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t events[OS_EVENTS] = {PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER,
                                           PTHREAD_COND_INITIALIZER};

void os_lock(void) { pthread_mutex_lock(&lock); }
void os_unlock(void) { pthread_mutex_unlock(&lock); }
void os_wait(os_event event) { pthread_cond_wait(&events[event], &lock); }
void os_wake_one(os_event event) { pthread_cond_signal(&events[event]); }
void os_wake_all(os_event event) { pthread_cond_broadcast(&events[event]); }
void os_yield(void) { sched_yield(); }

static void *run_body(void *body) {
    ((void (*)(void))(uintptr_t)body)();
    return NULL;
}

bool os_start_thread(void (*body)(void)) {
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run_body, (void *)(uintptr_t)body) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (started)
        pthread_detach(thread);
    return started;
}

static _Atomic(const fork_hooks *) hooks_of[HOOK_OWNERS];
static bool watching_forks;

#define CALL_HOOKS(event)                                                                          \
    for (int owner = 0; owner < HOOK_OWNERS; owner++)                                              \
        if (hooks_of[owner] && hooks_of[owner]->event)                                             \
    hooks_of[owner]->event()

static void before_fork(void) {
    os_lock();
    CALL_HOOKS(before);
}

static void in_parent(void) {
    CALL_HOOKS(in_parent);
    os_unlock();
}

static void in_child(void) {
    pthread_mutex_init(&lock, NULL);
    for (int event = 0; event < OS_EVENTS; event++)
        pthread_cond_init(&events[event], NULL);
    CALL_HOOKS(in_child);
}

static void watch_forks(void) {
    watching_forks = pthread_atfork(before_fork, in_parent, in_child) == 0;
}

bool os_on_fork(hook_owner owner, const fork_hooks *hooks) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (!hooks_of[owner])
        hooks_of[owner] = hooks;
    return watching_forks;
}

#endif

#ifdef __linux__

int os_current_cpu(void) { return sched_getcpu(); }

void os_leave_cpu(int cpu) {
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

int os_current_cpu(void) { return -1; }
void os_leave_cpu(int cpu) { (void)cpu; }

#endif

#if defined(__linux__) && defined(__x86_64__)
#include <sys/syscall.h>
#include <unistd.h>

enum { UNASKED, ALLOWED, REFUSED };
static atomic_int amx_answer;

bool os_allows_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (amx_answer == UNASKED) /* The first answer stands, so that results keep their bits. */
        atomic_compare_exchange_strong(
            &amx_answer, &(int){UNASKED},
            syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? REFUSED : ALLOWED);
    return amx_answer == ALLOWED;
}

bool os_refused_amx(void) { return amx_answer == REFUSED; }
#else
bool os_allows_amx(void) { return true; }
bool os_refused_amx(void) { return false; }
#endif

#ifdef _WIN32
/* Its heap gives back large free blocks itself. */
void os_discard(void *start, size_t bytes) {
    (void)start;
    (void)bytes;
}
#else
#include <sys/mman.h>
#include <unistd.h>

void os_discard(void *start, size_t bytes) {
    uintptr_t size = (uintptr_t)sysconf(_SC_PAGESIZE);
    uintptr_t first = ((uintptr_t)start + size - 1) / size * size;
    uintptr_t end = ((uintptr_t)start + bytes) / size * size;
    if (first < end)
        madvise((void *)first, end - first, MADV_DONTNEED);
}
#endif
