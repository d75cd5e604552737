#include "attention/tasks.h"

#include "attention/finish.h"
#include "attention/forks.h"
#include "attention/mask.h"
#include "attention/tiling.h"
#include "attention/walk.h"

static size_t splits_of(const sequence_plan *plan) {
    return plan->splits ? length_of(plan->part.segments) : 1;
}

static size_t turns_of(const sequence_plan *plan) {
    return plan->whole_heads ? 1 : length_of(plan->part.panels);
}

/* Going head by head keeps K and V cached. But with few heads, the workers end together only if the
 * long panels of all heads come first. */
task_place place_of_task(const sequence_plan *plan, size_t task, size_t workers) {
    size_t splits = splits_of(plan), turns = turns_of(plan), heads = length_of(plan->part.heads);
    task_place at = {.first_head = task};
    if (splits > 1 || turns > 1) {
        size_t number = task / splits;
        bool by_head = heads > workers || workers == 1 || turns == 1;
        at = by_head ? (task_place){number / turns, number % turns, task % splits}
                     : (task_place){number % heads, number / heads, task % splits};
    }
    at.first_head = plan->part.heads.first + at.first_head * plan->heads_together;
    return at;
}

/* Packing ahead */

/* Calls `prepare` on the task's part of every step-th shared page. One that the mask probably hides
 * is left until a row asks for it. */
static void prepare_pages(void (*prepare)(const panel *, size_t), size_t step,
                          const attention_job *job, const sequence_plan *plan, task_place at,
                          panel *p) {
    panel_open_head(p, job, plan, at.first_head);
    range held = p->shared_pages.held;
    size_t count = ceil_div(length_of(held), step), tasks = turns_of(plan) * splits_of(plan);
    size_t task = at.turn * splits_of(plan) + at.split;
    for (size_t i = count * task / tasks; i < count * (task + 1) / tasks; i++) {
        size_t first = max_size((held.first + i * step) * PAGE_TOKENS, plan->window_keys.first);
        size_t end = min_size((held.first + (i + 1) * step) * PAGE_TOKENS, plan->window_keys.end);
        if (first < end && !(is_likely_padding(p, first) && is_likely_padding(p, end - 1)))
            prepare(p, first / PAGE_TOKENS);
    }
}

static void pack_page(const panel *p, size_t page) { packed_page(p, page); }

void survey_ahead(const attention_job *job, const sequence_plan *plan, task_place at, panel *p) {
    if (plan->shared_pages && plan->path->packer->survey)
        prepare_pages(survey_page, plan->path->packer->chain_pages, job, plan, at, p);
}

void pack_ahead(const attention_job *job, const sequence_plan *plan, task_place at, panel *p) {
    if (plan->shared_pages)
        prepare_pages(pack_page, 1, job, plan, at, p);
}

/* Attending. A panel's first saved state is that of all earlier rounds, and then of all up to the
 * first split. The others are those of the other splits. */

/* Opens one panel of each of a task's heads, and counts them. */
static size_t open_panels(const attention_job *job, const sequence_plan *plan, task_place at,
                          panel *panels) {
    size_t count = min_size(plan->heads_together, plan->part.heads.end - at.first_head);
    for (size_t i = 0; i < count; i++)
        panel_open(&panels[i], job, plan, at.first_head + i, plan->part.panels.end - 1 - at.turn);
    return count;
}

static void write_or_save(const panel *p, bool is_complete, size_t split) {
    const round_part *part = &p->plan->part;
    if (p->job->weights_only) {
        write_weights(p);
    } else if (is_complete && part->segments.end == part->visible_segments.end) {
        write_output(p);
    } else {
        online_softmax saved = saved_state(p, split);
        save_state(p, &saved);
    }
}

static void attend_panels(panel *panels, size_t count, size_t split) {
    const sequence_plan *plan = panels->plan;
    range segments = plan->part.segments;
    if (plan->splits)
        segments = (range){segments.first + split, segments.first + split + 1};
    for (panel *p = panels; p < panels + count; p++) {
        panel_start(p);
        if (segments.first == plan->part.visible_segments.first) {
            attend_kept_keys(p);
        } else if (split == 0) {
            online_softmax saved = saved_state(p, 0);
            merge_saved_state(p, &saved);
        }
    }
    range keys = keys_of_segments(plan, segments);
    panels_advance(panels, count, keys.first, keys.end);
    for (panel *p = panels; p < panels + count; p++) {
        panel_finish(p);
        write_or_save(p, !plan->splits, split);
    }
}

void attend_task(const attention_job *job, const sequence_plan *plan, task_place at,
                 panel *panels) {
    if (plan->next_fork) {
        attend_family(job, plan, at.first_head, panels);
        return;
    }
    for (size_t end = plan->whole_heads ? plan->panels : at.turn + 1; at.turn < end; at.turn++)
        attend_panels(panels, open_panels(job, plan, at, panels), at.split);
}

void merge_splits(const attention_job *job, const sequence_plan *plan, task_place at,
                  panel *panels) {
    if (!plan->splits || at.split)
        return;
    size_t count = open_panels(job, plan, at, panels);
    for (panel *p = panels; p < panels + count; p++) {
        p->has_earlier = false;
        for (size_t split = 0; split < splits_of(plan); split++) {
            online_softmax saved = saved_state(p, split);
            merge_saved_state(p, &saved);
        }
        take_earlier_state(p);
        write_or_save(p, true, 0);
    }
}
