/* What every kernel that reaches other nodes is given. */
#pragma once

#include "kernels/args/p2p.h"

enum {
    MSCC_MOST_LEVELS = 10,     /* 3^9 nodes and a fold */
    MSCC_MOST_RAIL_PEERS = 49, /* 13^4 nodes and a fold */
    MSCC_MOST_STAGES = 4 + 3 * MSCC_MOST_LEVELS,
    MSCC_MOST_IN_FLIGHT = 8, /* chunks */
    MSCC_MOST_PAIR_BUFFERS = MSCC_MAX_RANKS,
    MSCC_PAIR_OPEN = 2, /* the messages that a pair may have posted and not yet taken */
    MSCC_PAIR_INCOMING =
        2 * MSCC_PAIR_OPEN, /* the slots of a pair buffer, and then outgoing ones */
    MSCC_PAIR_SLOTS = MSCC_PAIR_INCOMING + MSCC_PAIR_OPEN,
};

/* The words that the proxy sets, in host memory. Most come in twos: a peer's message has arrived,
 * and ours has left. */
enum {
    MSCC_RAIL_WORDS_AT = 0,                        /* by rail peer, and down or up */
    MSCC_PAIR_WORDS_AT = 4 * MSCC_MOST_RAIL_PEERS, /* by pair buffer and incoming slot */
    MSCC_PLAN_WORDS_AT = MSCC_PAIR_WORDS_AT + 2 * MSCC_PAIR_INCOMING * MSCC_MOST_PAIR_BUFFERS,
    MSCC_WORDS_OF_PLANS = 1024,                                        /* twice: see plan.h */
    MSCC_TURN_WORDS_AT = MSCC_PLAN_WORDS_AT + 2 * MSCC_WORDS_OF_PLANS, /* one for each rank */
};

/* In the engine's own memory. */
typedef struct mscc_net_state {
    mscc_port_state port;
    mscc_pool_state pool;
    uint64_t chunks;                      /* of all calls so far, which choose the slots */
    uint64_t list_is_taken, list_is_lost; /* see block_list.h */

    /* These are 0 between calls. */
    uint64_t plan_teams;             /* that have finished */
    uint64_t done[MSCC_MOST_STAGES]; /* the chunks that have passed each stage */
    uint64_t through[MSCC_MOST_STAGES][MSCC_MOST_IN_FLIGHT]; /* the teams that are done with one */
} mscc_net_state;

typedef struct mscc_net_access {
    mscc_proxy_port port;
    mscc_net_state *state; /* NULL within one node */
    mscc_status_block *status_block;
    char *slots; /* the staging buffer, which is all that a put can start or end in */
    uint64_t *words;
    uint64_t *waited; /* as in mscc_tallies, by the ranks of the whole group */
} mscc_net_access;

/* One rank's block, in a call that was given a list of them. */
typedef struct mscc_listed_block {
    char *at;
    uint64_t bytes;
    uint32_t offset, piece; /* in a pipeline: where in a share its piece lies, and how long it is */
} mscc_listed_block;

/* A call's input or output: one range, or a block for each rank. Those follow each other from `at`
 * on, unless there is a `list`. */
typedef struct mscc_user_buffer {
    char *at;
    uint64_t bytes; /* of the range, or of each block */
    const mscc_listed_block *list;
    bool has_blocks;
} mscc_user_buffer;

enum { MSCC_BLOCKS_OF_UPLOAD = 160 };

/* Part of a list, on its way to a GPU's memory. */
typedef struct mscc_list_upload {
    mscc_state *node_state;
    mscc_net_state *state;
    mscc_status_block *status_block;
    mscc_signature signature;
    mscc_listed_block *to;
    uint32_t count;
    bool is_first;
    mscc_listed_block blocks[MSCC_BLOCKS_OF_UPLOAD];
} mscc_list_upload;

enum { MSCC_PAIR_HEADER = 128 }; /* holds the sender's signature */

/* How many rows of each rank's block travel, where only the engine's memory says so. */
typedef struct mscc_row_counts {
    const uint32_t *first; /* NULL: all */
    uint64_t stride;       /* from one rank's count to the next */
    uint64_t row_bytes;
} mscc_row_counts;

/* The part of an all-to-all that is between nodes: see pairs.h. */
typedef struct mscc_pairs_call {
    mscc_call call;
    mscc_net_access net;
    mscc_user_buffer input, output;
    mscc_row_counts input_rows, output_rows;
    uint32_t rank, size;
    uint32_t buffers, stripes;
    uint32_t at, slot_bytes; /* where the pair buffers lie in the staging buffer */
    uint16_t local_ranks[MSCC_MAX_RANKS];
} mscc_pairs_call;
