/* What the integer kernels and their drivers hand to each other. */
#pragma once

#include "kernels/attention/types.h"
#include "kernels/integer/page_format.h"

/* Rows of integers, in the form in which this CPU multiplies them. For each run, a row has a scale,
 * and an offset that its sums start from. Those are [run][run_pitch]. */
typedef struct {
    char *numbers;
    float *scales;
    int32_t *offsets;
    size_t row_bytes, run_pitch;
} rounded_rows;

static inline rounded_rows rows_from(rounded_rows all, size_t row) {
    return (rounded_rows){all.numbers + row * all.row_bytes, all.scales + row, all.offsets + row,
                          all.row_bytes, all.run_pitch};
}

/* Like a decode query_block. */
typedef struct {
    size_t rows, query_pitch, accumulator_pitch; /* in floats */
    const float *queries;                        /* times the softmax's scale */
    rounded_rows rounded_queries;                /* for the channel factors of the tile at hand */
    const float *value_units;                    /* the tile's, or ones */
    float *max, *sum, *accumulator;
    /* Buffers, each [row][PAGE_TOKENS]. */
    float *scores, *weights, *scaled_weights;
    int16_t *rounded_weights;
} integer_block;

typedef struct {
    page_head head;
    page_head next; /* what will be read after it, or no data if both are in the cache */
    size_t first, end;
} integer_tile;

/* Their rows of floats are filled up with zeros to a whole vector. Those that are not const may be
 * overwritten. */
typedef struct {
    bool has_dot_products; /* whether one instruction multiplies and adds a word, as with VNNI */
    /* Sets a page's frame from FRAME_SAMPLES keys, or from none if that is null. It keeps the
     * channel factors of `earlier`, which may have no data, while those fit; else it starts
     * `epoch`. `rounded` says whether the samples bear that page's rounding error. */
    void (*fit_frame)(page_head head, page_head earlier, uint32_t epoch, float *samples,
                      size_t pitch, bool rounded);
    /* From the listed rows of `values`. `work` has room for one row. */
    void (*fit_value_units)(page_head head, const float *values, size_t pitch, const size_t *slots,
                            size_t count, float *work);
    /* The next three take up to GROUP slots from `slot` on. Keys need the frame, and must come in
     * order. This one returns a bit for each that must go to add_misfit before store_keys. */
    uint32_t (*find_misfits)(page_head head, size_t slot, size_t count, const float *keys,
                             size_t pitch);
    void (*store_keys)(page_head head, size_t slot, size_t count, float *keys, size_t pitch);
    void (*store_values)(page_head head, size_t slot, size_t count, float *values, size_t pitch);
    void (*read_key)(page_head head, size_t slot, float *key);
    void (*read_value)(page_head head, size_t slot, float *value);
    /* For the page's factors. `work` has room for four queries. */
    void (*round_queries)(page_head head, const float *queries, size_t count, size_t pitch,
                          float *work, rounded_rows to);
    void (*attend_tile)(const integer_block *block, const integer_tile *tile,
                        const score_rule *rule);
    /* Takes a weighted sum of a page's values back to the caller's axes. */
    void (*restore_values)(const page_format *f, float *sum);
} integer_kernels;
