/* What the core hands to an engine for point-to-point transfers, and the memory that they use.
 *
 * A p2p link carries the messages of one sender to one receiver. Its memory is one or more rings,
 * so that several teams can share the work: every message is cut into one stripe for each ring.
 *
 * A link between two GPUs of a node starts in pinned host memory, since the peer may not even have
 * chosen its GPU. Its rings move to the GPUs once peer access has been tested. A link between
 * nodes has no memory for data: see net_ring.h. */
#pragma once

#include "kernels/args/fifo.h"

enum {
    MSCC_P2P_LINKS = 2 * MSCC_MAX_RANKS, /* of one kernel */
    MSCC_MOST_RINGS = 16,                /* of a link, which has a power of two */
    MSCC_RING_UNIT = 64,   /* a message header takes one, and a stripe a whole number */
    MSCC_BATCH_OPS = 184,  /* what fits in a kernel's arguments */
    MSCC_TAGGED_OPS = 147, /* and beside their tags */
};

enum {
    MSCC_SHOWN_PACKETS = 4,  /* of a ring between nodes, each as its bytes, */
    MSCC_SHOWN_PAGE_AT = 24, /* its page, and 1 + its number */
    MSCC_SHOWN_NUMBER_AT = 32,
    MSCC_MOST_SENDING_PAGES = 32,
};

/* Bytes and messages since the link was made. Each end writes only its own. */
typedef struct mscc_ring_end {
    uint64_t bytes, messages;
    uint64_t broken; /* this end gave up, perhaps in mid-message, and must never move again */
    uint64_t queued; /* on the host: an mscc_tag_filter of the sends that wait for room */
    uint64_t moved;  /* the sender has gone on to the rings in the GPUs */
    uint64_t probe;  /* for the test of peer access */

    /* Between nodes. */
    uint64_t packets;
    uint64_t asked;   /* the receiver has asked for the packets up to this position */
    uint64_t theirs;  /* from the proxy, like the rest: the other end's `bytes` */
    uint64_t flushed; /* the sender's packets that have left */
    uint64_t shown[MSCC_SHOWN_PACKETS];
    uint64_t padding[2];
} mscc_ring_end;

/* Within a node its data follows. */
typedef struct mscc_ring {
    mscc_ring_end end[2]; /* by mscc_direction */
} mscc_ring;

/* For p2p headers and padding, beside MSCC_PAIR_BYTES of data. With the ring's header that is 32
 * KiB, so that a link of the default size fits two of a GPU's pages. */
enum { MSCC_RING_SPARE_BYTES = (32 << 10) - sizeof(mscc_ring) };

/* What a team tells the proxy of a ring between nodes. A request to MSCC_P2P_POOL has this as its
 * `signal`, the ring as `to`, and any page as `from`. */
typedef enum mscc_p2p_news {
    MSCC_HAS_FILLED,   /* the page, up to the position in `value` */
    MSCC_HAS_QUEUED,   /* sends, whose tags are in `value` */
    MSCC_AWAITS_BYTES, /* up to that position */
    MSCC_HAS_TAKEN,    /* its next packet, which ends there */
} mscc_p2p_news;

/* In the engine's own memory. A page for sending is free once it is freed as often as taken. */
typedef struct mscc_pool_state {
    uint64_t next_page;
    uint64_t taken[MSCC_MOST_SENDING_PAGES];
} mscc_pool_state;

/* The pages that a rank's links to other nodes share, those for sending first. */
typedef struct mscc_pool_access {
    mscc_proxy_port port;
    mscc_pool_state *state;
    const uint64_t *freed; /* from the proxy */
    char *pages;
    uint32_t page_bytes;
    uint16_t sending_pages, pages_of_ring;
} mscc_pool_access;

/* How one end finds a link's rings in the GPUs. Each end has a copy, which the other writes its
 * position to, so that both poll their own memory. Only the receiver's has the data. */
typedef struct mscc_gpu_rings {
    uint64_t at[2];                  /* by mscc_direction */
    uint64_t ready;                  /* from the host, after those */
    uint64_t moved[MSCC_MOST_RINGS]; /* from the teams: this end of that ring is there */
} mscc_gpu_rings;

/* Goes before each stripe, and describes the whole message. */
typedef struct mscc_p2p_header {
    uint64_t count;
    uint32_t dtype;
    int32_t tag;
} mscc_p2p_header;

/* One transfer of a batch. */
typedef struct mscc_p2p_op {
    char *data;
    uint64_t count : 48, dtype : 8, element_bytes : 8;
} mscc_p2p_op;

/* One end of a p2p link, and its transfers in a batch. */
typedef struct mscc_batch_link {
    char *rings;
    mscc_status_block *status_block; /* its index 0 stands for the peer */
    uint32_t capacity;               /* of a ring's data; between nodes, of the first ring's */
    uint32_t peer;
    uint8_t ring_shift; /* it has 1 << ring_shift rings */
    uint8_t direction, first_op, ops;
    bool net;          /* the peer is on another node */
    uint8_t gpu_rings; /* or else, its index in mscc_batch_call.gpu_rings */
} mscc_batch_link;

typedef struct mscc_batch_call {
    mscc_pool_access pool; /* if a link goes to another node */
    uint8_t teams;
    uint8_t most_rings; /* of any of its links */
    uint8_t channels;   /* how many of the following are in use */
    bool has_tags;      /* or else all are 0 */
    uint32_t kinds[2];  /* by direction: a signature's kind, but for the dtype */
    uint64_t ticket;
    mscc_gpu_rings *gpu_rings; /* in this GPU's memory */
    mscc_tallies *tallies;     /* NULL unless this is a graph's node */
    mscc_batch_link channel[MSCC_P2P_LINKS];
    union {
        mscc_p2p_op ops[MSCC_BATCH_OPS]; /* each link's are in order */
        struct {
            mscc_p2p_op ops[MSCC_TAGGED_OPS];
            int32_t tags[MSCC_TAGGED_OPS];
        } tagged;
    };
} mscc_batch_call;
