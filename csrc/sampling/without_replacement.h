/* Draws from a row of weights, of which none may be drawn twice. */
#ifndef PS_WITHOUT_REPLACEMENT_H
#define PS_WITHOUT_REPLACEMENT_H

#include "sampling/weights.h"

/* The spare doubles that a row of n weights needs. */
size_t room_without_replacement(size_t n);
ps_status draw_without_replacement(const weights_job *job, size_t index,
                                   const weights_workspace *w);

#endif
