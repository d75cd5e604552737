/* The thresholds that were chosen for speed. Those marked "rounding" also decide the order in which
 * numbers are summed, so changing one changes the last bits of results. */
#pragma once

/* Threads and scratch memory */

/* Waking a sleeping worker takes tens of microseconds, so each should have this much to do. */
#define POOL_WORKER_NANOSECONDS 45e3
/* A host's OpenMP workers still spin after its last operation, so they pay for less work. */
#define OPENMP_WORKER_NANOSECONDS 10e3
/* Long enough that taking a task costs next to nothing. */
#define TASK_NANOSECONDS 10e3

/* Scratch up to the first size, for each worker, is touched at once and kept for good. Up to the
 * second it is kept while jobs go on needing it: mapping it anew made top-p on 2.5 million logits
 * 2.7 times as slow. */
enum { ORDINARY_SCRATCH = 32 << 20, MOST_KEPT_SCRATCH = 512 << 20 };
/* Of what a team shares, all past the first of those goes back to the system after each job. It is
 * touched at once only if it is as small as this. */
enum { MOST_TOUCHED_SHARED = 4 << 20 };
/* Enough for all the layers of a model to run between two large draws. */
enum { USES_OF_OVERSIZED_SCRATCH = 1024 };

/* Work on fewer elements is over sooner than another thread could take the GIL. */
enum { LEAST_WITHOUT_GIL = 2048 };

/* Attention */

enum {
    /* Rounding. Float keys are taken in tiles of this many, whose K and V fit the L1 or L2 cache.
     * It is a multiple of every kernel's step. */
    KEY_TILE = 96,
    /* Rounding. Sums restart after this many tiles and are merged, which bounds their error. */
    SEGMENT_TILES = 64,
    SEGMENT_PAGES = 8,
    /* A panel's queries and accumulator should stay in the L2 cache, and share each tile widely. */
    PANEL_BYTES = 256 << 10,
    LEAST_PANEL_ROWS = 64,
    MOST_PANEL_ROWS = 256,
    /* Rounding. Up to so many rows, keys may be split among tasks, so segments are shorter: there
     * are up to so many, each with enough tiles to repay merging it. */
    MOST_SPLIT_ROWS = 1024,
    MOST_SHORT_SEGMENTS = 64,
    LEAST_DECODE_SEGMENT_TILES = 4,
    LEAST_PREFILL_SEGMENT_TILES = 10,
    /* With this many tasks for each thread, they end at about the same time. Smaller panels cost
     * more than splits do, so they shrink only as far as the second figure. */
    TASKS_PER_THREAD = 8,
    LEAST_TASKS_PER_THREAD = 4,
    /* A round's budget. Workers' own pages, shared pages, and saved states take at most 2.5 times
     * that, which with a worker's buffers keeps the manual's 128 MB and 4 MB for each thread. */
    ROUND_BYTES = 30 << 20,
    ROUND_BYTES_PER_WORKER = 768 << 10,
    MOST_WORKER_BYTES = 3 << 20,
    /* The changes between a mask's columns are listed only for up to this many keys. */
    MOST_MASK_COLUMNS = 128 << 10,
    /* Decode fetches this many keys ahead, to cover the latency of memory. */
    LOOKAHEAD = 32,
    /* Heads go through a tile together until a token's K and V fill a memory page each. */
    BYTES_TOGETHER = 8 << 10,
    /* Prefill fetches the next tile only for so few rows. With more, the tile's work hides it. */
    MOST_ROWS_FETCHING = 64,
    /* Up to these, prefill reads K and V where they lie, and beyond them packs each tile. */
    MOST_ROWS_IN_PLACE = 128,
    MOST_STRIDED_KEYS = 48,
    /* With fewer rows, reading K and V for a bound takes as long as attending to them. */
    ROWS_FOR_BOUND = 8,
    /* attention_weights holds this many whole rows of scores at a time. */
    WEIGHTS_ROWS = 12,
};

/* Rounding. A segment should be worth a task of its own. */
#define SEGMENT_NANOSECONDS 15e3
/* To pack a byte of pages, or to merge one of saved states. */
#define NANOSECONDS_PER_SHARED_BYTE 0.15

/* Rounding. The paths' estimates of their time, of which plan.c takes the least. Their unit is a
 * multiplication of one lane. It and the costs that all paths on vectors share were fitted to 420
 * shapes on an Emerald Rapids. */
#define MULTIPLICATION_NANOSECONDS 0.018
#define KEY_COST 5.8
#define ROW_COST 16.0
#define ROW_SETUP 630.0
#define HEAD_SETUP 13000.0
/* These set the float paths apart. They were fitted to 1,500 random shapes on a Zen 3, but for the
 * first two, which are a Zen 4's and cover strided keys. */
#define PACKING_ROWS 3.0
#define DECODE_SLOWDOWN 1.33
#define EXP_COST 14.0
#define LANE_SUM_COST 2.0
#define DECODE_TILE_COST 210.0
#define PREFILL_SETUP 1250.0

/* Threads end together if tasks longer than this come first. */
#define LONG_TASK_NANOSECONDS 100e3

/* Attention on AMX */

/* Rounding. Its estimate, in nanoseconds. A cost for a part counts once for each of a number's.
 * They were fitted to the geometric mean of that CPU's two speeds: alone, and on a shared core. */
#define AMX_HEAD 700.0
#define AMX_PRODUCT 0.0018
#define AMX_SCORE 0.077
#define AMX_SCORE_PART 0.09
#define AMX_KEY_NUMBER 0.18
#define AMX_KEY_PART 0.22
#define AMX_ROW 43.0
#define AMX_ROW_NUMBER 0.29

enum {
    /* Within 5% of the best on an Emerald Rapids. */
    AMX_PANEL_ROWS = 128,
    /* Its blocks take turns on this much of packed K and V, which stays in the L2 cache. */
    AMX_PASS_BYTES = 512 << 10,
    LEAST_AMX_SEGMENT_TILES = 8,
};

/* Integer attention. Those of the calibration are rounding too. */

enum {
    /* These rows share each part of a page while it is in the L1 cache. */
    INTEGER_BLOCK_ROWS = 16,
    /* Forks are stacked up to this many rows, by when a page's arithmetic dwarfs its read. */
    MOST_FAMILY_ROWS = 64,
    /* A cache samples every third key of the page before: near enough to follow a drift, and far
     * enough apart to span many words of text. */
    SAMPLE_SPACING = 3,
};

/* The integer paths' estimates, in the float paths' unit. They were fitted to 600 random shapes on
 * a Zen 5, with AVX2 and AVX-512, with and without VNNI. sdot is assumed to do as VNNI does. */
#define INTEGER_PRODUCT_COST 0.68
#define INT16_DOT_COST 0.63
#define INT8_DOT_COST 0.36
#define NUMBER_ROUNDING_COST 52.0
/* These are sums across lanes, and count once for each. */
#define WEIGHT_ROUNDING_COST 0.9
#define QUERY_ROUNDING_COST 150.0
#define KEY_ROUNDING_COST 220.0

/* A sample counts as no further from the median than this many times a rough maximum, which for a
 * normal distribution makes about 7 deviations. */
#define SAMPLE_REACH 5.0f
/* A channel whose deviation is below this share of its mean counts as constant. */
#define LEAST_VARIATION 1e-3f
/* Below this share, its deviation may be no guide to later keys. It then counts as that share, or
 * as the typical deviation over the second figure if that is less. */
#define TELLING_VARIATION 0.25f
#define MOST_GUESSED_FACTOR 3.0f
/* The deviation of 27 samples is often off by up to this factor. */
#define SAMPLING_NOISE 1.25f
/* Channel factors are replaced once keeping them would raise the rounding error by this factor.
 * With 1.3, Pythia's error with int8 was a tenth larger. */
#define STALE_FACTORS 1.12
/* New units cost rotated values more: with 1.12, GPT-2's decode took 5% longer. */
#define STALE_ROTATED_UNITS 1.4
/* Or once one channel has become this many times quieter than they expect. */
#define STALE_CHANNEL 3.0f
/* Rounding errs by about a 150th of the deviation with int8, and a 13,000th with int16. A deviation
 * below three times that is noise. */
#define INT8_NOISE 0.02f
#define INT16_NOISE 3e-4f
/* A key is an outlier if its residual is this many times as long as the samples' mean deviations,
 * or if it is this many times shorter than the samples. Both keep it within its type's bound. */
#define INT8_OUTLIER_LONGER 5.0f
#define INT16_OUTLIER_LONGER 6.0f
#define OUTLIER_SHORTER 8.0f
/* Or if this few of its channels, plus six times as many as chance explains, are below this share
 * of their deviation. */
#define FEW_NEAR_ZERO 3.0f
#define NEAR_ZERO 0x1p-8f
/* Or once a channel's evidence of fading has added up to the first figure. That takes two keys if
 * it is 1,000 times quieter and four if 100 times, and chance does it for 1 normal key in 1,000. */
enum { EVIDENCE_OF_FADING = 12, USUAL_HALVINGS = 3, MOST_HALVINGS = 11, LEAST_FRESH_EVIDENCE = 3 };
/* The test starts this many keys before a page. */
enum { KEYS_RETRIED = 3 };
/* Samples are peaked if their tail_ratio is above the first figure, which a Laplace distribution's
 * just is not. Or if so many of them, and of their channels, have a lone number that is the second
 * figure times the channel's deviation. Fewer are cheap enough as outliers. */
#define TAIL_RATIO_OF_PEAKED 1.9f
#define LEAST_SPIKE 24.0f
enum { SPIKES_OF_PEAKED = 6 };
/* Units bring a channel of values to within these factors of the typical one. */
#define LOUD_VALUES 2.0f
#define QUIET_VALUES 3.0f
/* A value is an outlier if it is the first figure times as long as the samples' sizes, and if that
 * share of its channels are the third figure times below its largest: a normal one has 6% there.
 * So do a few that are the fourth figure times below. */
#define VALUE_LONGER 2.5f
#define DROWNED_SHARE 0.3f
#define DROWNING_PEAK 32.0f
#define LOSING_PEAK 2048.0f
/* Or if its units would make its rounding error this many times what it is without them. */
#define VALUE_SHORTER 4.0f

/* The KV cache */

enum {
    /* Beyond this, freed pages go back to the OS. Up to it, they spare the next cache faults. */
    MOST_IDLE_PAGE_BYTES = 32 << 20,
    /* Touching a new page and calibrating it take as long as appending this many tokens. */
    CALIBRATION_COST = 160,
    /* A smaller stored cache is copied when it is loaded, so that its bytes can be let go. */
    LEAST_BORROWED_BYTES = 1 << 20,
};

/* Draws without replacement. Both decide which ids a seed gives. */
enum { WEIGHTS_PER_DRAW_IN_TURN = 48, MOST_ALWAYS_IN_TURN = 256 };

/* Softmax */

enum {
    /* Rounding. Rows up to this long lie one to a lane, so that no step crosses lanes. */
    SHORT_ROW = 64,
    /* Rounding. Several rows of up to this length stay in the cache while they are in flight. */
    MEDIUM_ROW = 4096,
    /* Rounding. Their small sums restart after each block of this many terms. */
    MEDIUM_BLOCK = 512,
    /* Medium rows that lie side by side stay one to a lane up to this length, within one block. */
    LONGEST_IN_LANES = 360,
    /* Rounding. A chunk of a long row stays in the cache between finding its maximum and its
     * exponentials. Shorter chunks lose more time to their sums across lanes. */
    CHUNK = 4096,
    /* A row of up to this many chunks is largely still cached when its second pass begins. */
    CACHED_CHUNKS = 512,
    /* A long chain of dependent steps fills the CPU's scheduler, so this many vectors take each
     * step together. */
    INTERLEAVED = 4,

    /* A strip has about this many elements, to spread the cost of finding it and stay cached. */
    STRIP_ELEMENTS = 2048,
    /* Medium rows that need no buffer come in longer strips, whose ends have none in flight. */
    PIPELINED_ELEMENTS = 128 << 10,
    LEAST_PIPELINED_ROWS = 12,
    /* Rows that interleave in memory are taken this many at a time, to use whole cache lines. */
    INTERLEAVED_STRIP = 64,
    /* Fewer short rows than this are not worth transposing into lanes. */
    LEAST_TRANSPOSED = 8,

    /* A row that spans several axes is quicker to copy into C order than to read in runs shorter
     * than this. The copy's size is limited, because the docs promise little extra memory. */
    LEAST_UNCOPIED_RUN = 64,
    MOST_COPIED_BYTES = 16 << 20,
    /* The copy writes this many adjacent elements at a time, whose sources all stay cached. With
     * fewer than LEAST_INNER_COPY, the other loop is the better one to have inside. */
    COPY_BLOCK = 128,
    LEAST_INNER_COPY = 8,

    /* An output this large would not stay in the cache, so it is written past it. Rows must be
     * short enough to stay cached while they wait their turn. */
    LEAST_STREAMED_BYTES = 8 << 20,
    MOST_STREAMED_ROW_BYTES = 1 << 20,
    /* Streaming fetches this many elements ahead: beyond the next chunk, whose maximum is found
     * first. */
    STREAM_AHEAD = 5 << 10,
    /* How far ahead kernels fetch where the CPU does not foresee their reads: along rows that lie
     * in lanes, through medium rows, and among scattered rows of up to MOST_FETCHED_ROW_BYTES. */
    LANES_AHEAD_BYTES = 512,
    MEDIUM_AHEAD_BYTES = 2 << 10,
    ROWS_AHEAD = 24,
    MOST_FETCHED_ROW_BYTES = 1024,
    /* Medium rows are first fetched into the L2 cache from this far. Without that, rows of 1,024 or
     * more that came from memory took up to 1.5 times as long on a Zen 4. */
    MEDIUM_FAR_AHEAD_BYTES = 16 << 10,
    /* Scaling a row of this many vectors repays the step that aligns them. */
    LEAST_ALIGNED_VECTORS = 32,

    /* The list of the k best tokens has room for this many times k, and for LEAST_TOP_ROOM, so that
     * it is seldom sorted. In the shortest lists, inserting each token in its place is quicker. */
    TOP_ROOM_FACTOR = 4,
    LEAST_TOP_ROOM = 128,
    MOST_INSERTED = 8,
    /* Up to this many tokens, comparing all pairs is quicker than setting up ranges of value. */
    FEW_TOKENS = 48,
    /* The most ranges that the sort counts, which bounds the memory that it visits at random. */
    SORT_RANGES = 1 << 14,
    /* Ordering a range takes quadratic time, so a fuller one is left to the radix sort. */
    MOST_IN_RANGE = 128,
};

/* Rough times on one thread, which only decide how many threads are woken. */
#define NANOSECONDS_PER_ELEMENT 0.35
#define BUFFERED_SLOWDOWN 2.0
#define NANOSECONDS_PER_SEGMENT 10.0
#define NANOSECONDS_PER_DRAW 5.0

/* Sampling */

enum {
    /* The maximum of each bucket of this many logits is kept, so that a threshold rereads only the
     * few buckets that pass it. */
    BUCKET = 64,
    /* Rounding. Weights are summed in chunks of this many, so that a draw scans only one. */
    WEIGHT_CHUNK = 1024,
    /* Logits are converted this many at a time, in buffers that fit the stack and the cache. */
    LOGITS_PIECE = 1024,
    /* Fewer short rows than this are quicker one by one than in lanes. */
    LEAST_LANES = 4,
    /* Rounding. Rows up to this long are summed in order, so that they may lie one to a lane. */
    LONGEST_SAMPLED_IN_LANES = 128,
    /* With more draws than this from each short row, they repay a CDF. */
    MOST_DRAWS_IN_LANES = 32,
    /* Finding a maximum needs no sums, so lanes pay for longer rows than they do in a softmax. */
    LONGEST_GREEDY_IN_LANES = 160,
    /* Selection sorts this many keys to choose a pivot, which is little beside a pass over all. */
    PIVOT_SAMPLES = 12,
    /* If penalties have lowered top-k's bound this often, it is quicker to apply them all. */
    MOST_BOUND_TRIES = 4,
};
