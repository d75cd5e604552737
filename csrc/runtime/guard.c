#include "runtime/guard.h"

#include "runtime/os.h"

/* Under the lock. */
static size_t holders, forks_waiting;

/* How many of those forks are this thread's, whose own calls must not wait for them. */
static THREAD_LOCAL size_t own_forks;

static void wait_for_holders(void) {
    forks_waiting++;
    own_forks++;
    while (holders)
        os_wait();
}

static void resume_parent(void) {
    forks_waiting--;
    own_forks--;
    os_wake_all();
}

static void resume_child(void) { forks_waiting = own_forks = 0; }

void ps_before_fork(void) {
    if (!guards_ready())
        return;
    os_lock();
    wait_for_holders();
    os_unlock();
}

void ps_after_fork(void) {
    os_lock();
    if (own_forks)
        resume_parent();
    os_unlock();
}

static guard *guard_of(const void *objects, size_t index) {
    guard *g;
    memcpy(&g, (const char *)objects + index * sizeof g, sizeof g);
    return g;
}

static bool any_held(const void *objects, size_t count) {
    while (count && !guard_of(objects, count - 1)->held)
        count--;
    return count > 0;
}

bool guards_ready(void) {
    static const fork_hooks hooks = {wait_for_holders, resume_parent, resume_child};
    return os_on_fork(GUARD_HOOKS, &hooks);
}

void guard_all(const void *objects, size_t count) {
    os_lock();
    while ((forks_waiting && !own_forks) || any_held(objects, count))
        os_wait();
    for (size_t i = 0; i < count; i++)
        guard_of(objects, i)->held = true;
    holders++;
    os_unlock();
}

void unguard_all(const void *objects, size_t count) {
    os_lock();
    for (size_t i = 0; i < count; i++)
        guard_of(objects, i)->held = false;
    holders--;
    os_wake_all();
    os_unlock();
}
