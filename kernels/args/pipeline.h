/* A collective over several nodes, as the core hands it to an engine. csrc/internode/schedule.h
 * describes the algorithm, and kernels/internode/pipeline.h how teams run it.
 *
 * Every chunk of a call is laid out alike, so one schedule serves them all. Offsets and lengths are
 * in bytes of what travels, and are multiples of 16. Where a piece is longer than what is left of
 * the user's data, the rest of it travels too, and means nothing. */
#pragma once

#include "kernels/args/internode.h"

enum { MSCC_NODE_SLOTS = 2 }; /* for each sender, in each of a node's two exchanges */

typedef enum mscc_stage_kind {
    MSCC_PUSH_INPUT,  /* from the user's input to the rail ranks' scratch */
    MSCC_TAKE_INPUT,  /* from there into the share, reduced or as it is */
    MSCC_EXCHANGE,    /* with a level's members; the stage before it posts the messages */
    MSCC_REDUCE_PART, /* what those have sent */
    MSCC_PUSH_RESULT, /* from the share to the scratch of the node's ranks */
    MSCC_TAKE_RESULT, /* from there to the user's output */
} mscc_stage_kind;

typedef struct mscc_extent {
    uint32_t at, bytes;
} mscc_extent;

typedef struct mscc_pipeline_stage {
    uint8_t kind;
    uint8_t first_team, teams;

    /* Of a level. Its members are this rank, at position `own`, and the rail peers after it. */
    uint8_t first_peer, peers, own;
    uint8_t headers; /* this many rail peers, ending with the level's, now get the signature */
    bool up;
    bool overwrites; /* the next stage reduces into what this one sends */

    /* Of a reduction: where its result goes, and whether that is the whole sum of a mean. */
    bool to_share, to_sums, divides;

    mscc_extent part;  /* what its teams cut into tiles */
    uint32_t inbox_at; /* where the peers' terms of that part lie, one after another */
} mscc_pipeline_stage;

MSCC_FN bool mscc_pushes(const mscc_pipeline_stage *stage) {
    return stage->kind == MSCC_PUSH_INPUT || stage->kind == MSCC_PUSH_RESULT;
}

/* A put, by offsets in the two ranks' slots. */
typedef struct mscc_rail_message {
    uint32_t from, to, bytes;
} mscc_rail_message;

/* Masks of local ranks. Where this rank is among the data's sources but does not signal itself, it
 * reads its own data where that lies. */
typedef struct mscc_node_exchange {
    uint16_t targets, sources;
    uint16_t data_targets, data_sources;
} mscc_node_exchange;

/* How a user's buffer is cut into pieces. A chunk has one of each block, or of a single range one
 * for each rail. */
typedef struct mscc_cut_buffer {
    mscc_user_buffer user;
    uint32_t piece;
    uint32_t rail_step; /* the user's bytes from one rail's piece to the next, */
    uint64_t step;      /* and from one chunk's */
    bool is_own_block;  /* so it is one piece of a share, and not all of it */
} mscc_cut_buffer;

typedef enum mscc_side { MSCC_INPUT_SIDE, MSCC_OUTPUT_SIDE, MSCC_SIDES } mscc_side;

/* All that does not depend on an address. */
typedef struct mscc_pipeline_schedule {
    uint32_t chunks;
    uint32_t longest_message;
    uint8_t stages, teams;
    uint8_t widening;    /* an element takes 1 << widening times its size on the way */
    uint8_t user_dtype;  /* and the call's is what travels */
    uint8_t mean;        /* the user's mscc_reduction, if a stage divides */
    bool result_in_sums; /* and not in the share */
    mscc_cut_buffer buffer[MSCC_SIDES];
    mscc_node_exchange exchange[MSCC_SIDES];
    mscc_extent own_piece[MSCC_MAX_RANKS]; /* of the local ranks on this one's rail, in its share */
    mscc_pipeline_stage stage[MSCC_MOST_STAGES];
    mscc_rail_message message[2][MSCC_MOST_RAIL_PEERS]; /* down and up */
} mscc_pipeline_schedule;

/* What is the same in all calls of a communicator. */
typedef struct mscc_pipeline_geometry {
    uint32_t ranks;
    uint32_t in_flight; /* chunks; the staging buffer has twice as many slots */
    uint32_t slots_at, slot_bytes;
    uint32_t share_bytes; /* at most, and the room of a slot in a node's scratch */
    /* Where this rank's scratch has partial sums, if the staging buffer is across a bus; or 0. */
    uint32_t sums_at;
    const uint16_t *order;                   /* the ranks by rail, node and local rank */
    uint16_t rail_first[MSCC_MAX_RANKS + 1]; /* where each rail starts there, and in a list */
    uint16_t peer_rank[MSCC_MOST_RAIL_PEERS];
    uint8_t their_index[MSCC_MOST_RAIL_PEERS]; /* of this rank among that peer's */
} mscc_pipeline_geometry;

/* Before the slots. The outgoing header and the incoming one, by slot and rail peer. */
typedef mscc_packet mscc_rail_headers[2 * MSCC_MOST_IN_FLIGHT][MSCC_MOST_RAIL_PEERS][2][2];

typedef struct mscc_pipeline {
    mscc_call call; /* within the node; its routes have only `scratch` */
    mscc_net_access net;
    mscc_pipeline_geometry geometry;
    mscc_pipeline_schedule schedule;
} mscc_pipeline;
