/* The arguments of the kernels that dispatch tokens to experts, and combine the results. */
#pragma once

#include "kernels/args/norm.h"

enum {
    MSCC_WORD_TOKENS = 32,
    MSCC_SPAN_WORDS = 64,
    MSCC_SPAN_TOKENS = MSCC_SPAN_WORDS * MSCC_WORD_TOKENS,
    MSCC_RUNS_IN_FLIGHT = 8, /* the loads that a GPU's lane makes before it uses the first */
};

/* Which of 32 consecutive tokens go from one rank to another. A route is a row of these.
 * It ends with a stamp: a word without tokens, whose `through` is the sender's epoch in the
 * dispatch. Two dispatches may have the same routing, but not the same stamps. */
typedef struct __attribute__((aligned(8))) mscc_route_word {
    uint32_t tokens;  /* a bit for each */
    uint32_t through; /* how many do, with those of all earlier words */
} mscc_route_word;

/* From a route's end: its last word of tokens, whose `through` is their count, and its stamp. */
enum { MSCC_ROUTE_COUNT = 2, MSCC_ROUTE_STAMP = 1 };

typedef enum mscc_moe_kind {
    MSCC_DISPATCH,
    MSCC_DISPATCH_AGAIN, /* by the routes of an earlier one */
    MSCC_COMBINE,
} mscc_moe_kind;

/* Consecutive tokens, which lie in at most MSCC_SPAN_WORDS words. */
typedef struct mscc_token_span {
    uint32_t first, tokens;
} mscc_token_span;

/* `rank` and `ranks` are of the whole group. */
typedef struct mscc_moe {
    const char *input;
    char *output;
    mscc_route_word *sent, *received; /* [ranks][words] */
    uint32_t rank, ranks, token_count, max_tokens, words, row_bytes;
    mscc_token_span span; /* that this kernel deals with */

    /* A row is cut into `pieces`, and a warp moves one at a time. */
    uint32_t piece_bytes, pieces;
    uint32_t direct_tile; /* in pieces, as the call's own tile, which is for staging */

    uint8_t kind, dtype, nan;
    bool is_aligned; /* this rank's rows are, to vectors */
    bool zeroes;     /* the empty rows */

    /* The rest is for MSCC_DISPATCH. A token's record has an entry of eight bytes for each id and
     * its weight, and then its scales. */
    bool has_wide_ids;
    uint32_t experts, rank_experts, top_k, scale_bytes, entries;
    uint64_t ranks_per_expert; /* times 2 ** 32, rounded up */
    const void *ids;
    const float *weights;
    const char *scales;
    void *got_ids;
    float *got_weights;
    char *got_scales;
    int32_t *got_counts;
} mscc_moe;

/* What a rank does by itself, in a group on several nodes. */
typedef enum mscc_moe_stage {
    MSCC_MOE_ROUTE,
    MSCC_MOE_PACK,
    MSCC_MOE_UNPACK,
    MSCC_MOE_SUM,
} mscc_moe_stage;

/* A manifest is what one rank tells another before the rows: their route, and then the records of
 * all its tokens. */
typedef struct mscc_local_moe {
    mscc_call call; /* for its faults */
    mscc_moe moe;
    char *rows;                    /* [ranks][max_tokens] */
    uint64_t *outgoing, *incoming; /* [ranks] manifests */
    uint64_t manifest_words;
    uint32_t stage, teams;
} mscc_local_moe;
