/* A worker's own memory, which is large enough for any sequence of the job. */
#pragma once

#include "attention/panel.h"

/* The most that any sequence needs. */
typedef struct {
    size_t panel_rows, block_rows, blocks, mask_columns;
} panel_size;

typedef struct {
    panel_size first_panel, other_panels;
    size_t panels, page_bytes;
    /* For each path that has scratch of its own. */
    sequence_plan largest[PATHS];
    size_t paths;
} scratch_size;

typedef struct {
    panel *panels; /* null until the rest is laid out */
    void *of_path[PATHS];
    worker_pages pages;
} worker_scratch;

/* Begin with none, and add each plan that has tasks. */
void need_no_scratch(scratch_size *size);
void need_scratch_for(scratch_size *size, const attention_job *job, const sequence_plan *plan);

/* The arena starts with the worker_scratch. Its pages' memory lies elsewhere. */
void allocate_worker_scratch(const scratch_size *size, const attention_job *job, arena *a);
/* Points the panels at a path's scratch. */
void use_path(const scratch_size *size, worker_scratch *w, const attention_path *path);
