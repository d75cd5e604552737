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

/* Starts a detached thread that takes no signals. Call with the lock held. */
bool os_start_thread(void (*body)(void));

/* Has forget_threads called in the child of every fork, with the lock and events made anew. */
bool os_on_fork(void (*forget_threads)(void));

#endif
