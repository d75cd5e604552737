/* What the kernels of one instruction set offer to the drivers. Kernels never allocate or fail. */
#pragma once

#include "kernels/amx/types.h"
#include "kernels/attention/types.h"
#include "kernels/integer/types.h"
#include "kernels/sampling/types.h"
#include "kernels/softmax/types.h"

typedef struct {
    const real_kernels *f32, *f64;
    const attention_kernels *attention;
    const integer_kernels *integer;
    const sampling_kernels *sampling;
    const amx_kernels *amx; /* or null */
} kernel_table;

/* A CPU's extensions may give one kind of vector better integer kernels. */
#define KERNEL_TABLE(isa, integer_isa, amx)                                                        \
    {&isa##_f32, &isa##_f64, &isa##_attention, &integer_isa##_integer, &isa##_sampling, amx}

/* Call once per job: another thread may switch instruction sets at any time. */
const kernel_table *current_kernels(void);
