/* The little that the pool needs from Linux, macOS and Windows. */
#ifndef PS_OS_H
#define PS_OS_H

#include <stdbool.h>

/* One lock for the whole library, and two events to wait for while holding it. */
typedef enum { WORK_POSTED, WORK_FINISHED, OS_EVENTS } os_event;

void os_lock(void);
void os_unlock(void);
void os_wait(os_event event);
void os_wake_one(os_event event);
/* Gives the core to any other thread that wants it. */
void os_yield(void);

/* -1 except on Linux. */
int os_current_cpu(void);
/* Moves this thread to any other CPU that it may use, and leaves its affinity as it was. */
void os_leave_cpu(int cpu);

/* Starts a detached thread that takes no signals. Call with the lock held. */
bool os_start_thread(void (*body)(void));

/* Has forget_threads called in the child of every fork, with the lock and events made anew. */
bool os_on_fork(void (*forget_threads)(void));

#endif
