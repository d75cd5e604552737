#include "softmax/temperatures.h"

#include "runtime/parallel.h"
#include "softmax/passes.h"
#include "softmax/strips.h"
#include "softmax/workspace.h"

void set_temperature(softmax_job *job, double divisor) {
    /* Without FMA, dividing by a temperature would cost float one rounding too many. */
    bool in_double = job->needs_double || divisor < LEAST_FLOAT_TEMPERATURE ||
                     (divisor != 1 && !job->table->f32->fused_fma);
    job->kernels = in_double ? job->table->f64 : job->table->f32;
    job->temperature.value = divisor;
}

void run_row_alone(softmax_job *own, const strip *row, const softmax_workspace *w) {
    const matrix *given = &row->of[TEMPERATURES];
    if (given->dtype) {
        const real_kernels *before = own->kernels;
        set_temperature(own, read_real(given->dtype, given->data));
        own->temperature = make_temperature(own->temperature.value);
        if (own->kernels != before) {
            find_direct_operands(own);
            fp_mode_enter(fp_mode_for(own->op, own->kernels->dtype));
        }
    }
    run_strip(own, row, w);
}

static void run_rows(const void *context, size_t first, size_t end, arena scratch) {
    softmax_job own = *(const softmax_job *)context;
    softmax_workspace w = lay_out_workspace(&own, &scratch);
    strip one;
    one.rows = one.runs = 1;
    for (operand i = 0; i < OPERANDS; i++)
        one.of[i] = (matrix){NULL, own.arrays[i].dtype, 0, own.elements.run_strides[i], NULL};
    for (size_t row = first; row < end; row++) {
        for (operand i = 0; i < OPERANDS; i++)
            if (one.of[i].dtype)
                one.of[i].data = (char *)own.arrays[i].data + walk_offset(&own.rows, row, i);
        run_row_alone(&own, &one, &w);
    }
    fp_mode_enter(FP_IEEE);
}

ps_status run_with_temperatures(softmax_job *job) {
    plan_single_rows(job);
    arena measured = {0};
    lay_out_workspace(job, &measured);
    double row_time =
        NANOSECONDS_PER_SEGMENT + NANOSECONDS_PER_ELEMENT * (double)job->elements.count;
    return parallel_for(run_rows, job, job->rows.count, row_time * (double)job->rows.count,
                        measured.used, FP_IEEE);
}
