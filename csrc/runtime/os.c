#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "runtime/os.h"

#include <stdatomic.h>
#include <stdint.h>

#ifdef _WIN32

#include <process.h>
#include <windows.h>

static SRWLOCK lock = SRWLOCK_INIT;
static CONDITION_VARIABLE event;

void os_lock(void) { AcquireSRWLockExclusive(&lock); }
void os_unlock(void) { ReleaseSRWLockExclusive(&lock); }
void os_wait(void) { SleepConditionVariableSRW(&event, &lock, INFINITE, 0); }
void os_wake_all(void) { WakeAllConditionVariable(&event); }
void os_yield(void) { SwitchToThread(); }

static struct semaphore {
    SRWLOCK lock;
    CONDITION_VARIABLE raised;
    bool is_raised;
} semaphores[MOST_THREADS];

void os_reset_semaphore(size_t index) { semaphores[index].is_raised = false; }

void os_sleep(size_t index) {
    struct semaphore *s = &semaphores[index];
    AcquireSRWLockExclusive(&s->lock);
    while (!s->is_raised)
        SleepConditionVariableSRW(&s->raised, &s->lock, INFINITE, 0);
    s->is_raised = false;
    ReleaseSRWLockExclusive(&s->lock);
}

void os_wake(size_t index) {
    struct semaphore *s = &semaphores[index];
    AcquireSRWLockExclusive(&s->lock);
    s->is_raised = true;
    ReleaseSRWLockExclusive(&s->lock);
    WakeConditionVariable(&s->raised);
}

static unsigned __stdcall run_body(void *thread) {
    ((os_thread *)thread)->body(thread);
    return 0;
}

bool os_start_thread(os_thread *start) {
    uintptr_t thread = _beginthreadex(NULL, 0, run_body, start, 0, NULL);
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

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t event = PTHREAD_COND_INITIALIZER;

void os_lock(void) { pthread_mutex_lock(&lock); }
void os_unlock(void) { pthread_mutex_unlock(&lock); }
void os_wait(void) { pthread_cond_wait(&event, &lock); }
void os_wake_all(void) { pthread_cond_broadcast(&event); }
void os_yield(void) { sched_yield(); }

/* macOS has no unnamed POSIX semaphores. */
static struct semaphore {
    pthread_mutex_t lock;
    pthread_cond_t raised;
    bool is_raised;
} semaphores[MOST_THREADS];

void os_reset_semaphore(size_t index) {
    pthread_mutex_init(&semaphores[index].lock, NULL);
    pthread_cond_init(&semaphores[index].raised, NULL);
    semaphores[index].is_raised = false;
}

void os_sleep(size_t index) {
    struct semaphore *s = &semaphores[index];
    pthread_mutex_lock(&s->lock);
    while (!s->is_raised)
        pthread_cond_wait(&s->raised, &s->lock);
    s->is_raised = false;
    pthread_mutex_unlock(&s->lock);
}

void os_wake(size_t index) {
    struct semaphore *s = &semaphores[index];
    pthread_mutex_lock(&s->lock);
    s->is_raised = true;
    pthread_mutex_unlock(&s->lock);
    pthread_cond_signal(&s->raised);
}

static void *run_body(void *thread) {
    ((os_thread *)thread)->body(thread);
    return NULL;
}

bool os_start_thread(os_thread *start) {
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run_body, start) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (started)
        pthread_detach(thread);
    return started;
}

static _Atomic(const fork_hooks *) hooks_of[HOOK_OWNERS];
static bool watching_forks;

#define CALL_HOOKS(moment)                                                                         \
    for (int owner = 0; owner < HOOK_OWNERS; owner++)                                              \
        if (hooks_of[owner] && hooks_of[owner]->moment)                                            \
    hooks_of[owner]->moment()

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
    pthread_cond_init(&event, NULL);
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
void os_discard(void *start, size_t bytes) {
    enum { SIZE = 4096 };
    uintptr_t first = ((uintptr_t)start + SIZE - 1) / SIZE * SIZE;
    uintptr_t end = ((uintptr_t)start + bytes) / SIZE * SIZE;
    if (first < end)
        VirtualAlloc((void *)first, end - first, MEM_RESET, PAGE_READWRITE);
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
