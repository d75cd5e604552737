/* Folds online softmaxes, and turns them into outputs. */
#ifndef PS_ATTENTION_FINISH_H
#define PS_ATTENTION_FINISH_H

#include "attention/panel.h"

void fold_state(const panel *p, const online_softmax *into, const online_softmax *part);
void write_output(const panel *p);
void write_weights(const panel *p);

#endif
