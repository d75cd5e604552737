/* The little that the pool, the guards and the cache need from Linux, macOS and Windows. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* One lock for the whole library, and one event to wait for while holding it. */
void os_lock(void);
void os_unlock(void);
void os_wait(void);
void os_wake_all(void);

/* Each thread of the pool has a semaphore to sleep on, and its caller has the first. */
enum { MOST_THREADS = 1024 };
void os_reset_semaphore(size_t index);
void os_sleep(size_t index);
void os_wake(size_t index);
/* Gives the core to any other thread that wants it. */
void os_yield(void);

/* -1 except on Linux. */
int os_current_cpu(void);
/* Moves this thread to any other CPU that it may use, and leaves its affinity as it was. */
void os_leave_cpu(int cpu);

/* Asks, the first time, whether this process may use AMX. Linux refuses while any thread has a
 * small stack for signals, and refuses such stacks afterwards, so call it only if AMX is needed. */
bool os_allows_amx(void);
/* This one does not ask. */
bool os_refused_amx(void);

/* Lets the OS take back the memory behind these bytes, whose contents are no longer needed. */
void os_discard(void *start, size_t bytes);

typedef struct os_thread {
    void (*body)(struct os_thread *itself);
} os_thread;

/* Starts a detached thread that takes no signals. What describes it must outlast it. */
bool os_start_thread(os_thread *start);

/* Each is called with the lock held, and may be null. A child's lock and event are made anew. */
typedef struct {
    void (*before)(void), (*in_parent)(void), (*in_child)(void);
} fork_hooks;
typedef enum { GUARD_HOOKS, POOL_HOOKS, HOOK_OWNERS } hook_owner;

/* Has the hooks called around every fork. Call without the lock. False if memory ran out. */
bool os_on_fork(hook_owner owner, const fork_hooks *hooks);
