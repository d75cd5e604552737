/* The arguments that all kinds of sampling have in common. */
#pragma once

#include "python/arrays.h"

/* Rows whose ids fit in 32 bits. */
ps_array read_logits(call *c);
/* Absent if it is None. */
ps_array read_allowed(call *c, const ps_array *logits);
void check_fraction(call *c, double u);

/* Calls generator.random(size), and lists in `changes` what Python needs to put those numbers back.
 * Returns a reference that the list holds, or NULL if the call has failed. */
PyObject *draw_numbers(call *c, PyObject *generator, PyObject *size);

/* A ValueError that has the index of the row as its `row`. */
void fail_row(call *c, shape batch, size_t row, const char *format, ...);
PyObject *row_name(call *c, shape batch, size_t row);
/* The first row that the core has marked with a status. */
size_t failed_row(const int64_t *ids, size_t count, shape batch);
void fail_logits(call *c, ps_status status, shape batch, size_t row);
