/* A finite mask, such as -1e9, is only added: it hides nothing from a NaN, from a huge score or
 * from a row that has no better key. But where none of those is at hand, skipping its keys changes
 * no bit. */
#ifndef PS_ATTENTION_FAINT_H
#define PS_ATTENTION_FAINT_H

#include "attention/panel.h"

/* Whether keys [first, end) are sure to get a weight of exactly 0 under this bias. */
bool provably_weightless(panel *p, double bias, size_t first, size_t end);

#endif
