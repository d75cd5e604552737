/* Attention over any source of keys. */
#ifndef PS_ATTENTION_ATTENTION_H
#define PS_ATTENTION_ATTENTION_H

#include "attention/source.h"

ps_status attend_source(ps_array q, const kv_source *source, const ps_attention_options *options,
                        ps_array out, ps_array lse, bool weights_only);

#endif
