/* What the core hands to an engine for a plan: one rank's steps as bytecode, and where its chunks
 * lie in this call.
 *
 * A block of the message is cut into the plan's chunks, and a chunk into tiles. The bytecode runs
 * once for each tile: that is a pass. Several copies of the plan's teams share the tiles, each with
 * scratch and signals of its own. Passes use a copy's sets of scratch in turn. */
#pragma once

#include "kernels/args/internode.h"

enum {
    MSCC_PLAN_RANKS = 64,
    MSCC_PLAN_TEAMS = 4,
    MSCC_BYTECODE_WORDS = 512,      /* what fits in a kernel's arguments */
    MSCC_SHORT_BYTECODE_WORDS = 64, /* and in those of a kernel for packets alone */
};

/* A step is a word, followed by one for each source and then one for each target. A word has four
 * bytes. The low half of its first says what it is; an operand's high half is a peer. */
typedef enum mscc_word_kind {
    /* Operands: the second byte is a chunk's number, or a block's, and the third says which chunk
     * of the message it holds. A peer is a local rank, or an index into mscc_plan_call.partner. */
    MSCC_AN_INPUT,
    MSCC_AN_OUTPUT,
    MSCC_A_SCRATCH,
    MSCC_A_PORT,
    MSCC_A_NET_PORT,
    MSCC_A_ROOM,         /* for what packets carry, before or after a reduction of ranges */
    MSCC_AN_LL_SLOT,     /* packets from the peer */
    MSCC_A_PEER_LL_SLOT, /* and to it */
    /* Byte 2 is the pair of teams, byte 3 the signal's number, byte 4 their count in a pass. */
    MSCC_A_SIGNAL,
    MSCC_A_WAIT,
    MSCC_A_NET_SIGNAL,
    MSCC_A_NET_WAIT,
    /* Its high half is an mscc_action. Then come the two counts and the flags. */
    MSCC_A_STEP,
} mscc_word_kind;

typedef enum mscc_action {
    MSCC_WAITS_HEADERS, /* in the first pass only */
    /* Of a fan's or a sum's operands, all but one source and the first target must be packets. */
    MSCC_FANS_WORDS,
    MSCC_SCATTERS_WORDS, /* each plain (non-packet) source to its own outbox */
    MSCC_COLLECTS_WORDS, /* each LL slot to its own plain target */
    MSCC_SUMS_WORDS,
    MSCC_MOVES_RANGES,
    MSCC_COMBINES_RANGES,
    MSCC_POSTS_PUTS,
    MSCC_SIGNALS, /* these two have only sources */
    MSCC_WAITS,
} mscc_action;

enum {
    MSCC_AFTER_SYNC = 1 << 24, /* it needs what other lanes have done */
    MSCC_COMPLETES = 1 << 25,  /* its result has all ranks' contributions */
    MSCC_KEEPS = 1 << 26,      /* the first target of a fan or a sum is plain data */
    MSCC_PLAIN_SOURCE_AT = 27, /* above that: which source is plain data, from 1; or else 0 */
};

#define MSCC_WORD(kind, high, second, third, fourth)                      \
    ((uint32_t)(kind) | (uint32_t)(high) << 4 | (uint32_t)(second) << 8 | \
     (uint32_t)(third) << 16 | (uint32_t)(fourth) << 24)
#define MSCC_KIND_OF(word) ((word) & 15)
#define MSCC_HIGH_OF(word) ((word) >> 4 & 15)
#define MSCC_PLAIN_SOURCE_OF(word) ((word) >> MSCC_PLAIN_SOURCE_AT)
#define MSCC_BYTE_OF(word, number) ((word) >> 8 * ((number) - 1) & 255)

typedef struct mscc_bytecode {
    uint16_t start[MSCC_PLAN_TEAMS + 2]; /* by team, and one more */
    uint8_t teams;
    uint8_t width;                     /* the most sources or targets of a step on words */
    uint8_t block_of[MSCC_PLAN_RANKS]; /* the group's number for each rank of the plan */
    uint32_t code[MSCC_BYTECODE_WORDS];
} mscc_bytecode;

/* What a kernel has the code for. */
enum { MSCC_HAS_WORDS = 1, MSCC_HAS_RANGES = 2, MSCC_HAS_PORT = 4, MSCC_HAS_ALL = 7 };

/* For a plan that spans nodes. Its words are signals, and then flushes. */
typedef struct mscc_plan_port {
    mscc_net_access access;
    uint32_t at, slot; /* where the plan's chunks lie among the slots, and the room of each */
    uint8_t chunks, own;
    uint8_t number_of[MSCC_MAX_RANKS]; /* in the plan, of each partner */
    uint16_t partner[MSCC_MAX_RANKS];  /* their ranks in the group */
} mscc_plan_port;

typedef struct mscc_plan_call {
    mscc_call call; /* its routes have only `scratch`; `tile` and `stride` are within a chunk */
    const char *input;
    char *output;
    uint64_t input_block, output_block; /* the distance between blocks; 0 if there is only one */
    uint64_t bytes, chunk;              /* of a block, and of each chunk but the last ones */
    const char *ahead; /* the source of the first step, if lanes may read it early */
    uint32_t ahead_bytes;
    uint32_t slot, packet_slot; /* the room of a chunk of scratch, and of the data of packets */
    uint8_t ranks, chunks, scratches, sets;
    uint8_t pairs; /* of teams */
    uint8_t nan;
    mscc_bytecode bytecode;
    mscc_plan_port net;
} mscc_plan_call;
