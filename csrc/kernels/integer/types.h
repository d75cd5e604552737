/* What the integer kernels and their drivers hand to each other. */
#pragma once

#include "kernels/attention/types.h"
#include "kernels/integer/page_format.h"

/* Rows of integers, in the form in which this CPU multiplies them. For each group, a row has a
 * scale, and an offset that its sums start from. Those are [group][scale_pitch]. */
typedef struct {
    char *numbers;
    float *scales;
    int32_t *offsets;
    size_t row_bytes, scale_pitch;
} rounded_rows;

static inline rounded_rows rows_from(rounded_rows all, size_t row) {
    return (rounded_rows){all.numbers + row * all.row_bytes, all.scales + row, all.offsets + row,
                          all.row_bytes, all.scale_pitch};
}

/* Like a decode query_block. */
typedef struct {
    size_t rows, query_pitch, accumulator_pitch; /* in floats */
    const float *queries;                        /* times the softmax's scale */
    rounded_rows rounded_queries;                /* for the channel factors of the tile at hand */
    const float *value_units;                    /* the tile's, or ones if its values are rotated */
    float *max, *sum;
    /* The sums of the integers, and those of the outliers. They differ only if values are
     * rotated. The second is null while no outlier or earlier epoch has needed it. */
    float *accumulator, *plain_accumulator;
    /* Buffers, each [row][PAGE_TOKENS]. */
    float *scores, *weights, *scaled_weights;
    int16_t *rounded_weights;
} integer_block;

typedef struct {
    page_head head;
    page_head next; /* what will be read after it, or no data if both are in the cache */
    size_t first, end;
} integer_tile;

/* The steps that keys and values both take. Their rows of floats are filled up with zeros to a
 * whole vector. Those that are not const may be overwritten. */
typedef struct {
    /* Sets a page's calibration from CALIBRATION_SAMPLES rows, or from none if that is null. It
     * keeps the factors or units of `earlier`, which may have no data, while those fit; else it
     * starts `epoch`. `rounded` says whether the samples bear that page's rounding error. */
    void (*fit_calibration)(page_head head, page_head earlier, uint32_t epoch, float *samples,
                            size_t pitch, bool rounded);
    /* The next two take up to WORDS_PER_LINE slots from `slot` on, in order. This one returns a bit
     * for each that must go to add_outlier before it is stored. `work` has room for a row. */
    uint32_t (*find_outliers)(page_head head, size_t slot, size_t count, const float *rows,
                              size_t pitch, float *work);
    void (*store)(page_head head, size_t slot, size_t count, float *rows, size_t pitch);
    /* The row has room for WORDS_PER_LINE numbers more. */
    void (*read)(page_head head, size_t slot, float *row);
} side_kernels;

typedef struct {
    bool has_dot_products; /* whether one instruction multiplies and adds a word, as with VNNI */
    side_kernels of[SIDES];
    /* For the page's factors. `work` has room for four queries. */
    void (*round_queries)(page_head head, const float *queries, size_t count, size_t pitch,
                          float *work, rounded_rows to);
    void (*attend_tile)(const integer_block *block, const integer_tile *tile,
                        const score_rule *rule);
    /* Takes sums of a page's rotated values to the caller's axes and units, and adds them there. */
    void (*add_rotated_sums)(page_head head, size_t rows, size_t pitch, float *rotated, float *to);
} integer_kernels;
