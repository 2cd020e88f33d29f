/* What the core hands to an engine for the steps of a collective that are not within a node, and
 * the memory that they use.
 *
 * A rank has a staging buffer for each rail peer (mscc_net_peer): slots for the messages to it,
 * slots for those from it, and two words a slot. A message fits a slot. In an exchange both peers
 * send one and receive one, and at most two exchanges are open on a buffer. So when a rank sends
 * message m it has received the peer's m - 2, and the peer had received m - 4 when it sent that:
 * four slots need no credits. */
#pragma once

#include "kernels/args/fifo.h"

enum {
    MSCC_NET_BUFFERS = 64,
    MSCC_NET_STAGING_SLOTS = 4,
    MSCC_SLOT_HEADER = 128, /* holds the sender's signature */
    MSCC_WORDS_OF_NET_BUFFERS = 2 * MSCC_NET_BUFFERS * MSCC_NET_STAGING_SLOTS,
    MSCC_WORDS_OF_PLANS = 1024, /* twice: see plan.h */
    MSCC_NET_STAGING_WORDS = MSCC_WORDS_OF_NET_BUFFERS + 2 * MSCC_WORDS_OF_PLANS,
};

typedef enum mscc_phase { MSCC_POSTS, MSCC_TAKES, MSCC_PHASES } mscc_phase;

/* In the engine's own memory. Only the last team through a phase changes it. */
typedef struct mscc_net_staging_state {
    mscc_port_state port;
    uint64_t exchanges;
    uint64_t through[MSCC_PHASES];                    /* the teams of this step, so far */
    uint64_t messages[MSCC_PHASES][MSCC_NET_BUFFERS]; /* which choose the slots */
} mscc_net_staging_state;

typedef struct mscc_net_peer {
    uint32_t rank;
    uint16_t staging, their_net_staging;
    uint32_t at, their_at;  /* offsets of the two buffers' slots: incoming, then outgoing */
    uint64_t says, expects; /* the count of its signature, in a message to it and in one from it */
} mscc_net_peer;

/* One exchange in a group of ranks of different nodes, or one of its two phases. */
typedef struct mscc_exchange {
    /* Its `world` is the group, and `route` what goes to and comes from each member. With
     * MSCC_REDUCE all that comes is reduced into the rank's own range, in the members' order. */
    mscc_call call;
    mscc_proxy_port port;
    mscc_net_staging_state *state;
    mscc_status_block *status_block;
    char *slots;
    uint64_t *words;  /* for each slot: its message has come, and ours of that number has left */
    uint64_t *waited; /* as in mscc_tallies, by the ranks of the whole group */
    uint32_t slot_bytes;
    bool does[MSCC_PHASES];
    bool restarts; /* the staging buffers have new peers, and are empty */
    mscc_net_peer partner[MSCC_MAX_RANKS];
} mscc_exchange;

/* A mean over several nodes is a sum and one division. A sum that could overflow is taken in a
 * wider form: of an integer's two halves, or of a short float as float32. */
typedef enum mscc_conversion {
    MSCC_KEEP,
    MSCC_WIDEN,
    MSCC_DIVIDE,
    MSCC_DIVIDE_WIDE
} mscc_conversion;

/* `times` ranges of `count` elements, at regular distances. */
typedef struct mscc_stretch {
    char *to;
    const char *from;
    int64_t to_step, from_step;
    uint32_t count, times;
} mscc_stretch;

enum { MSCC_STRETCHES = 64 };

/* Copies within the rank, between the user's blocks and the order in which they travel. */
typedef struct mscc_repacking {
    const mscc_state *state;
    uint32_t ranks; /* of the mean */
    uint8_t teams, conversion, dtype;
    uint8_t to_size, from_size; /* of an element */
    uint8_t nan;                /* for the targets, once the communicator has failed */
    uint8_t stretches;
    mscc_stretch stretch[MSCC_STRETCHES];
} mscc_repacking;
