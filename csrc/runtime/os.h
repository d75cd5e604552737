/* The little that the pool, the guards and the cache need from Linux, macOS and Windows. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* One lock for the whole library, and the events to wait for while holding it. */
typedef enum { WORK_POSTED, WORK_FINISHED, GUARD_FREED, OS_EVENTS } os_event;

void os_lock(void);
void os_unlock(void);
void os_wait(os_event event);
void os_wake_one(os_event event);
void os_wake_all(os_event event);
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

/* Starts a detached thread that takes no signals. Call with the lock held. */
bool os_start_thread(void (*body)(void));

/* Each is called with the lock held, and may be null. A child's lock and events are made anew. */
typedef struct {
    void (*before)(void), (*in_parent)(void), (*in_child)(void);
} fork_hooks;
typedef enum { GUARD_HOOKS, POOL_HOOKS, HOOK_OWNERS } hook_owner;

/* Has the hooks called around every fork. Call without the lock. False if memory ran out. */
bool os_on_fork(hook_owner owner, const fork_hooks *hooks);
