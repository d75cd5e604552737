/* One call from Python, whose arguments all have names. One that is left out counts as None.
 *
 * The first error sticks: after it, readers return nothing and checks do nothing. So a binding
 * reads and checks from top to bottom, and asks only once, in RUN, whether all went well. */
#pragma once

#include <Python.h>

#include "runtime/layout.h"

/* Every name of an argument, and of an attribute that C looks up. */
/* clang-format off */
#define NAMES(X)                                                                                   \
    X(x) X(logits) X(axis) X(temperature) X(where) X(lengths) X(out) X(b) X(keepdims)              \
    X(return_sign) X(targets) X(ignore_index)                                                      \
    X(q) X(k) X(v) X(scale) X(causal) X(mask) X(q_offset) X(q_lengths) X(kv_lengths) X(window)     \
    X(softcap) X(alibi_slopes) X(sinks) X(block_table) X(return_lse) X(outputs) X(lses)            \
    X(cache) X(caches) X(precision) X(n) X(counts) X(records) X(format) X(dtype)                  \
    X(keep_first) X(generated) X(other) X(log) X(__name__)                        \
    X(weights) X(size) X(replace) X(generator) X(u) X(target_probs) X(draft_tokens)                \
    X(draft_probs) X(top_k) X(top_p) X(min_p) X(allowed) X(return_logprob)        \
    X(self) X(samplers) X(numbers) X(order) X(bias_ids) X(biases) X(breakers) X(stop_ids)       \
    X(banned_sequences) X(shared) X(lent) X(tokens) X(states) X(exempt_ids) X(draft) X(changes) X(change)           \
    X(_core) X(random) X(bit_generator) X(state) X(requires_grad) X(is_neg)                        \
    X(torch) X(Tensor) X(untyped_storage) X(data_ptr) X(nbytes) X(__dlpack_c_exchange_api__)
/* clang-format on */

#define DECLARE_NAME(word) PyObject *word;
/* Interned strings, so a keyword is found by its address. */
extern struct names {
    NAMES(DECLARE_NAME)
} name;

/* The functions of pysoftmax._boundary's modules, which get whatever C can't read as it is. */
extern PyObject *converters;

enum { MOST_ARGUMENTS = 24, MOST_HELD = 96 };

typedef struct {
    PyObject *name;
    ps_array array;
} named_array;

typedef struct {
    bool failed;
    int argument_count, held_count, input_count;
    PyObject *keywords[MOST_ARGUMENTS], *const *values;
    PyObject *held[MOST_HELD];
    named_array inputs[MOST_ARGUMENTS];
    PyObject *bfloat16;       /* NumPy's type, if the first input has it */
    PyObject *out, *stand_in; /* see results.c */
    PyThreadState *thread;
    /* Shapes and strides are copied: without the GIL, another thread may replace an array's. */
    intptr_t *words, *words_end;
    intptr_t first_words[4 * MAX_AXES];
    intptr_t spare_words[2 * MAX_AXES]; /* for the shapes of a call that ran out of memory */
} call;

/* It returns a borrowed or held reference, which is ignored if the call has failed. */
typedef PyObject *binding(call *c);
PyObject *run_binding(binding *function, PyObject *const *values, PyObject *keywords);

PyObject *argument(const call *c, PyObject *keyword);
static inline bool is_given(const call *c, PyObject *keyword) {
    return argument(c, keyword) != Py_None;
}

/* Keeps a new reference until the call ends. NULL fails the call, and gives None. */
PyObject *hold(call *c, PyObject *object);
/* As hold, but nothing is evaluated once the call has failed. */
#define HOLD(c, object) ((c)->failed ? Py_None : hold(c, object))
/* Memory that lasts as long as the call, for up to two shapes. */
intptr_t *take_words(call *c, size_t count);
/* The same for any size, zeroed. NULL if the call has failed. */
void *take_memory(call *c, size_t count, size_t item_size);
/* Calls a function of `converters` on a value and its name. */
PyObject *convert(call *c, const char *function, PyObject *value, PyObject *keyword);

/* Formats are those of PyUnicode_FromFormat. */
void fail(call *c, PyObject *type, const char *format, ...);
#define refuse(c, ...) fail(c, PyExc_ValueError, __VA_ARGS__)

int64_t read_integer_from(call *c, PyObject *value, PyObject *keyword);
/* Not negative. One beyond any array's size is cut down. */
int64_t read_count_from(call *c, PyObject *value, PyObject *keyword);
double read_number(call *c, PyObject *keyword);
double read_positive(call *c, PyObject *keyword);
bool read_flag(call *c, PyObject *keyword);

/* Evaluates `work`, which gives a status, unless the call has failed. It releases the GIL, unless
 * the work on so few elements is over sooner than another thread could take it. It reports a lack
 * of memory, and gives any other status, for the binding to explain. */
#define RUN_ON(c, elements, work) (start_work(c, elements) ? finish_work(c, work) : PS_OK)
/* For work that may be long, or may wait. */
#define RUN(c, work) RUN_ON(c, SIZE_MAX, work)
bool start_work(call *c, size_t elements);
ps_status finish_work(call *c, int status);
