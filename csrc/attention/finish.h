/* Merges online softmaxes, and turns them into outputs. */
#pragma once

#include "attention/panel.h"

void merge_state(const panel *p, const online_softmax *into, const online_softmax *part);
void write_output(const panel *p);
void write_weights(const panel *p);
/* Copies the state of a panel's rows, which in `from` begin at `first_row`. */
void copy_state(const panel *p, const online_softmax *to, const online_softmax *from,
                size_t first_row);
/* A state that has seen no key is saved without its accumulator, whose memory stays untouched. */
void save_state(const panel *p, const online_softmax *to);
/* Adds one to the panel's earlier segments. */
void merge_saved_state(panel *p, const online_softmax *saved);
