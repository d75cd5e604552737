/* Plans an attention job, and splits it into tasks. */
#include "attention/job.h"
#include "runtime/arena.h"
#include "runtime/fp_mode.h"
#include "runtime/pool.h"

/* A panel's queries and totals should stay in the L2 cache, and share each packed tile widely. */
enum { PANEL_BYTES = 256 << 10, MAX_PANEL_ROWS = 256, WEIGHTS_PANEL_ROWS = 12 };
/* With one panel to a head there may be too few tasks, so long sequences are cut into parts. */
enum { MAX_PARTS = 32, LEAST_PART_KEYS = 1024, PART_KEYS_PER_ROW = 32 };

typedef struct {
    const attention_job *job;
    scratch memory, partial_states;
    size_t parts, items, per_task;
} task_list;

static size_t keys_per_part(const attention_job *job, size_t length) {
    size_t least = max_size(LEAST_PART_KEYS, PART_KEYS_PER_ROW * job->rows);
    size_t parts = job->panels == 1 && job->v.dtype ? min_size(length / least, MAX_PARTS) : 1;
    return round_up(max_size(ceil_div(length, max_size(parts, 1)), 1), KEY_TILE);
}

static size_t count_parts(const attention_job *job, size_t length) {
    return max_size(ceil_div(length, keys_per_part(job, length)), 1);
}

static void plan(attention_job *job) {
    const kernel_table *table = current_kernels();
    job->real = table->f32;
    job->kernels = table->attention;
    job->batch = batch_of(&job->out, 3);
    job->kv_heads = axis_size(&job->k, -3);
    job->group = axis_size(&job->out, -3) / job->kv_heads;
    job->queries = axis_size(&job->q, -2);
    job->keys = axis_size(&job->k, -2) * axis_size(&job->block_table, -1);
    job->key_dim = axis_size(&job->q, -1);
    job->value_dim = job->v.dtype ? axis_size(&job->v, -1) : 0;
    job->key_pitch = padded_pitch(job->key_dim + TILE_OVERSHOOT);
    job->value_pitch = padded_pitch(job->value_dim + TILE_OVERSHOOT);
    job->rows = job->queries * job->group;

    /* The wide path is the faster for each row, but pays for whole blocks. */
    size_t block = job->kernels->wide_rows;
    job->wide = job->v.dtype && job->rows >= 12 &&
                (job->rows > MAX_BLOCK_ROWS || 4 * job->rows >= 3 * round_up(job->rows, block));
    if (job->wide) {
        size_t most = PANEL_BYTES / sizeof(float) / max_size(job->key_dim + job->value_dim, 1);
        size_t panels = ceil_div(job->rows, (size_t)clamp((int64_t)most, 64, MAX_PANEL_ROWS));
        job->block_rows = block;
        job->panel_rows = round_up(ceil_div(job->rows, panels), block);
    } else {
        job->panel_rows = job->v.dtype ? job->rows : min_size(job->rows, WEIGHTS_PANEL_ROWS);
        job->block_rows = job->panel_rows;
    }
    job->panels = ceil_div(job->rows, job->panel_rows);
}

static softmax_state lay_out_state(const attention_job *job, arena *a) {
    softmax_state state;
    state.max = arena_take(a, job->panel_rows, sizeof(float));
    state.sum = arena_take(a, job->panel_rows, sizeof(float));
    state.totals = arena_take(a, job->value_pitch, job->panel_rows * sizeof(float));
    return state;
}

static attention_workspace lay_out(const attention_job *job, arena *a) {
    size_t rows = job->panel_rows, column = rows * sizeof(float);
    size_t tile_column = (KEY_TILE + TILE_OVERSHOOT) * sizeof(float);
    attention_workspace w;
    w.spans = arena_take(a, rows, sizeof(row_span));
    w.block_spans = arena_take(a, rows / job->block_rows, sizeof(joint_span));
    w.q_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    w.out_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    w.lse_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    w.mask_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    w.queries = arena_take(a, job->key_pitch, column);
    w.kernel_totals = arena_take(a, job->value_pitch, column);
    w.scores = arena_take(a, job->block_rows, tile_column);
    w.bias = arena_take(a, job->block_rows, tile_column);
    w.packed_keys = arena_take(a, job->key_pitch, tile_column);
    w.packed_values = arena_take(a, job->value_pitch, tile_column);
    w.weights = arena_take(a, job->v.dtype ? 0 : padded_pitch(job->keys), column);
    w.state = lay_out_state(job, a);
    return w;
}

static softmax_state partial_state(const task_list *tasks, size_t item) {
    arena a = scratch_of_seat(&tasks->partial_states, item);
    return lay_out_state(tasks->job, &a);
}

/* An item is one part of the keys of one panel of one KV head. */
static void run_item(const task_list *tasks, size_t item, attention_workspace w) {
    const attention_job *job = tasks->job;
    size_t part = item % tasks->parts, panel_number = item / tasks->parts;
    /* The last panel comes first: under a causal mask it takes longest. */
    panel p = find_panel(job, panel_number / job->panels,
                         job->panels - 1 - panel_number % job->panels, &w);
    if (!job->v.dtype) {
        score_all_keys(job, &p, &w);
        write_weights(job, &p, &w);
    } else if (tasks->parts == 1) {
        attend(job, &p, 0, p.length, &w);
        write_output(job, &p, &w);
    } else if (part < count_parts(job, p.length)) {
        size_t keys = keys_per_part(job, p.length);
        w.state = partial_state(tasks, item);
        attend(job, &p, part * keys, (part + 1) * keys, &w);
    }
}

static void run_task(const void *context, size_t task, size_t seat) {
    const task_list *tasks = context;
    arena a = scratch_of_seat(&tasks->memory, seat);
    attention_workspace w = lay_out(tasks->job, &a);
    size_t end = min_size((task + 1) * tasks->per_task, tasks->items);
    for (size_t item = task * tasks->per_task; item < end; item++)
        run_item(tasks, item, w);
}

static void fold_parts(const task_list *tasks) {
    const attention_job *job = tasks->job;
    arena a = scratch_of_seat(&tasks->memory, 0);
    attention_workspace w = lay_out(job, &a);
    for (size_t item = 0; item < tasks->items; item += tasks->parts) {
        panel p = find_panel(job, item / tasks->parts, 0, &w);
        w.state = partial_state(tasks, item);
        for (size_t part = 1; part < count_parts(job, p.length); part++) {
            softmax_state next = partial_state(tasks, item + part);
            fold_state(job, p.rows, &w.state, &next);
        }
        write_output(job, &p, &w);
    }
}

static bool pages_exist(const attention_job *job, size_t sequence, size_t length) {
    row_view pages = batch_row(&job->batch, sequence, &job->block_table);
    for (size_t page = 0; page * axis_size(&job->k, -2) < length; page++)
        if ((uint64_t)integer_at(&pages, page) >= axis_size(&job->k, -4))
            return false;
    return true;
}

/* A rough time for one key of one KV head: reading it, then the arithmetic for each row. */
static double nanoseconds_per_key(const attention_job *job) {
    return (double)(job->key_dim + job->value_dim + 16) * (0.08 + 0.025 * (double)job->rows);
}

static int run(const attention_job *job) {
    task_list tasks = {.job = job, .parts = 1};
    double time = 0;
    for (size_t sequence = 0; sequence < job->batch.count; sequence++) {
        size_t length = sequence_length(job, sequence);
        if (job->block_table.dtype && !pages_exist(job, sequence, length))
            return PS_BAD_ID;
        tasks.parts = max_size(tasks.parts, count_parts(job, length));
        if (job->left >= 0 && job->right >= 0 && (size_t)job->left + (size_t)job->right < length)
            length = min_size(length, (size_t)job->left + (size_t)job->right + job->queries);
        time += (double)(length * job->kv_heads) * nanoseconds_per_key(job);
    }
    tasks.items = job->batch.count * job->kv_heads * job->panels * tasks.parts;
    tasks.per_task = pool_items_per_task(time / (double)tasks.items);
    size_t count = ceil_div(tasks.items, tasks.per_task), seats = pool_seats(count, time);

    arena workspace = {0}, state = {0};
    lay_out(job, &workspace);
    lay_out_state(job, &state);
    bool allocated =
        scratch_allocate(&tasks.memory, &workspace, seats) &&
        (tasks.parts == 1 || scratch_allocate(&tasks.partial_states, &state, tasks.items));
    if (allocated)
        pool_run(run_task, &tasks, count, seats);
    if (allocated && tasks.parts > 1)
        fold_parts(&tasks);
    scratch_free(&tasks.memory);
    scratch_free(&tasks.partial_states);
    return allocated ? PS_OK : PS_NO_MEMORY;
}

int ps_attention(ps_array q, ps_array k, ps_array v, ps_array out, ps_array lse, double scale,
                 int64_t left, int64_t right, double softcap, ps_array mask, ps_array q_offset,
                 ps_array kv_lengths, ps_array alibi_slopes, ps_array sinks, ps_array block_table) {
    if (batch_of(&out, 1).count == 0)
        return PS_OK;
    attention_job job = {.q = q,
                         .k = k,
                         .v = v,
                         .out = out,
                         .lse = lse,
                         .mask = mask,
                         .q_offset = q_offset,
                         .kv_lengths = kv_lengths,
                         .alibi_slopes = alibi_slopes,
                         .sinks = sinks,
                         .block_table = block_table,
                         .scale = scale,
                         .softcap = softcap > 0 ? (float)fmin(fmax(softcap, 0x1p-120), 0x1p120) : 0,
                         .left = left,
                         .right = right};
    uint64_t callers_mode = fp_mode_enter(FP_FLUSH);
    plan(&job);
    int status = run(&job);
    fp_mode_set(callers_mode);
    return status;
}
