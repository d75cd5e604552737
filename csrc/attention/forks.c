#include "attention/forks.h"

#include "attention/finish.h"
#include "attention/tiling.h"
#include "attention/visibility.h"
#include "attention/walk.h"

/* Planning */

/* The whole pages that all of a sequence's queries see. */
static size_t pages_seen(const sequence_plan *plan) {
    return (plan->keys - plan->queries + 1) / PAGE_TOKENS;
}

static bool can_be_stacked(const sequence_plan *plan) {
    return plan->pages && plan->rows && plan->rows <= INTEGER_BLOCK_ROWS &&
           plan->queries <= plan->keys && pages_seen(plan);
}

/* Caches that share a page share all before it too, so a binary search finds where they part. */
static size_t pages_in_common(const sequence_plan *a, const sequence_plan *b) {
    size_t low = 0, high = min_size(pages_seen(a), pages_seen(b));
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (a->pages[middle] == b->pages[middle])
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Sorts tables of pages like words, which puts the closest relatives side by side. */
static int by_pages(const void *x, const void *y) {
    const sequence_plan *a = *(sequence_plan *const *)x, *b = *(sequence_plan *const *)y;
    size_t parting = pages_in_common(a, b);
    uintptr_t of_a = parting < pages_seen(a) ? (uintptr_t)a->pages[parting] : 0;
    uintptr_t of_b = parting < pages_seen(b) ? (uintptr_t)b->pages[parting] : 0;
    return (of_a > of_b) - (of_a < of_b);
}

/* Takes the first of these plans and some that follow it, and returns how many. One that would
 * halve what they share is better left to the next family. */
static size_t form_family(const attention_job *job, sequence_plan **plans, size_t most) {
    sequence_plan *first = plans[0];
    size_t count = 1, shared = 0, rows = first->rows;
    for (; count < most && rows + plans[count]->rows <= MOST_FAMILY_ROWS; count++) {
        size_t common = pages_in_common(first, plans[count]);
        if (2 * common <= shared)
            break;
        shared = count == 1 ? common : min_size(shared, common);
        rows += plans[count]->rows;
    }
    for (size_t i = 0; count > 1 && i < count; i++) {
        plans[i]->next_fork = i + 1 < count ? plans[i + 1] : NULL;
        plans[i]->shared_keys = shared * PAGE_TOKENS;
        plans[i]->family_rows = rows;
        choose_tiling(job, plans[i], 1, 1);
        plans[i]->tasks = i ? 0 : job->source->kv_heads;
        first->nanoseconds += i ? plans[i]->nanoseconds : 0;
    }
    return count;
}

/* A family's keys are not split. So there must be enough families for the workers to get the same
 * number of tasks, or else so many each that the odd one matters little. */
static size_t families_wanted(size_t heads, size_t workers) {
    size_t families = 1;
    while (heads * families % workers && heads * families < LEAST_TASKS_PER_THREAD * workers)
        families++;
    return families;
}

bool find_families(const attention_job *job, sequence_plan *plans, size_t workers) {
    size_t count = 0;
    for (size_t i = 0; i < job->batch.count; i++)
        count += can_be_stacked(&plans[i]);
    if (count < 2 || job->options->mask.dtype || job->options->alibi_slopes.dtype)
        return true;
    sequence_plan **sorted = malloc(count * sizeof *sorted);
    if (!sorted)
        return false;
    for (size_t i = 0, listed = 0; listed < count; i++)
        if (can_be_stacked(&plans[i]))
            sorted[listed++] = &plans[i];
    qsort(sorted, count, sizeof *sorted, by_pages);
    size_t most = ceil_div(count, families_wanted(job->source->kv_heads, workers));
    for (size_t i = 0; i < count;)
        i += form_family(job, sorted + i, min_size(most, count - i));
    free(sorted);
    return true;
}

sequence_plan plan_for_stack(const sequence_plan *first) {
    sequence_plan stack = *first;
    stack.rows = first->family_rows;
    stack.block_rows = min_size(stack.rows, INTEGER_BLOCK_ROWS);
    stack.panel_rows = round_up(stack.rows, stack.block_rows);
    return stack;
}

/* Attending */

static void open_stack(panel *stack, const sequence_plan *plan, const sequence_plan *first,
                       const attention_job *job, size_t kv_head) {
    panel_open_head(stack, job, plan, kv_head);
    stack->first_row = stack->rows = 0;
    stack->q = (matrix){job->q.data, job->q.dtype, 0, axis_stride(&job->q, -1), stack->q_offsets};
    stack->mask = (matrix){0};
    for (const sequence_plan *fork = first; fork; fork = fork->next_fork) {
        ptrdiff_t start = first_row_in(job, fork, kv_head, &job->q, 1) - stack->q.data;
        for (ptrdiff_t row = 0, group = (ptrdiff_t)job->group; row < (ptrdiff_t)fork->rows; row++)
            stack->q_offsets[stack->rows++] = start + row % group * axis_stride(&job->q, -3) +
                                              row / group * axis_stride(&job->q, -2);
    }
    start_viewing(stack, SHARED_KEYS);
}

void attend_family(const attention_job *job, const sequence_plan *first, size_t kv_head,
                   panel panels[FAMILY_PANELS]) {
    panel *stack = &panels[0], *of_fork = &panels[1];
    const sequence_plan stack_plan = plan_for_stack(first);
    open_stack(stack, &stack_plan, first, job, kv_head);
    panel_start(stack);
    panels_advance(stack, 1, 0, first->shared_keys);
    trace(TRACE_STACKED_FORKS);

    size_t row = 0;
    for (const sequence_plan *fork = first; fork; row += fork->rows, fork = fork->next_fork) {
        panel_open(of_fork, job, fork, kv_head, 0);
        panel_start(of_fork);
        copy_state(of_fork, &of_fork->state, &stack->state, row);
        if ((of_fork->has_earlier = stack->has_earlier))
            copy_state(of_fork, &of_fork->earlier, &stack->earlier, row);
        of_fork->segment = stack->segment;
        of_fork->values = stack->values;
        of_fork->values.rotated_sums += row * job->value_pitch;
        panels_advance(of_fork, 1, fork->shared_keys, fork->keys);
        panel_finish(of_fork);
        write_output(of_fork);
    }
}
