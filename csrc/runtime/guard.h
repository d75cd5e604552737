/* Lets threads take turns on an object with state, such as a sampler.
 *
 * A guard is held only within one C call, so no Python code, signal handler or exception ever finds
 * one held. A fork waits until none is, so a child's objects are whole and free. */
#pragma once

#include "runtime/base.h"

/* The first field of a guarded object. All zeros is free. */
typedef struct {
    bool held;
} guard;

/* Call before making an object: at its first use, a fork may already be under way. False if memory
 * ran out. */
bool guards_ready(void);

/* `objects` is an array of pointers. It takes all at once, so there is no order to keep. */
void guard_all(const void *objects, size_t count);
void unguard_all(const void *objects, size_t count);

static inline void guard_one(void *object) { guard_all(&object, 1); }
static inline void unguard_one(void *object) { unguard_all(&object, 1); }
