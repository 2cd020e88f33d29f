/* The control messages between processes. Integers are in the sender's byte order, so a peer with
 * another order looks like another version. No struct has hidden padding. */
#pragma once

#include "base/settings.h"
#include "base/status.h"
#include "base/system.h"
#include "kernels/args/call.h"
#include "transport/mem/transport.h"
#include "transport/net/endpoint.h"
#include "transport/net/net.h"

enum {
    MSCC_PROTOCOL_VERSION = 16,
    MSCC_SECRET_BYTES = 16,
    MSCC_OOB_PAYLOAD_BYTES = 96 + 2 * MSCC_CONN_HANDLE_BYTES,
    MSCC_LARGEST_GROUP = 1 << 15,
    MSCC_NODE_RUNS_A_PAGE = 1022,
    MSCC_ENGINES = 2,
};

/* What one end of a connection between two proxies is for. */
typedef enum mscc_conn_kind {
    MSCC_SENDING_END = MSCC_SEND, /* of a p2p link */
    MSCC_RECEIVING_END = MSCC_RECV,
    MSCC_FOR_COLLECTIVES,
    MSCC_CONN_KINDS,
    MSCC_FOR_A_NET_CONNECTION = 255, /* see channels/net_connection.h */
} mscc_conn_kind;

/* What we know of a peer. */
typedef enum mscc_presence {
    MSCC_IS_HERE,
    MSCC_HAS_LEFT,
    MSCC_HAS_LEFT_BY_SHRINKING, /* see shrinking.h */
    MSCC_HAS_EXITED,
    MSCC_HAS_ABORTED,
    MSCC_HAS_ABORTED_AND_EXITED,
    MSCC_HAS_DIED,
    MSCC_IS_OUT_OF_REACH,
} mscc_presence;

static inline bool mscc_left_in_order(mscc_presence presence) {
    return presence == MSCC_HAS_LEFT || presence == MSCC_HAS_LEFT_BY_SHRINKING ||
           presence == MSCC_HAS_EXITED;
}

/* It is done with the group, but may take part in shrinking it. */
static inline bool mscc_may_be_back(mscc_presence presence) {
    return presence == MSCC_HAS_ABORTED || presence == MSCC_HAS_LEFT_BY_SHRINKING;
}

/* Some of a group's ranks. It counts them all, and lists the first. */
typedef struct mscc_ranks {
    int32_t count, of[MSCC_MAX_RANKS];
} mscc_ranks;

#define MSCC_ONLY(rank) ((mscc_ranks){1, {rank}})

static inline void mscc_ranks_add(mscc_ranks *ranks, int rank) {
    if (ranks->count < MSCC_MAX_RANKS) ranks->of[ranks->count] = rank;
    ranks->count++;
}

#define MSCC_FOR_LISTED(rank, ranks)       \
    for (const int32_t *rank = (ranks).of; \
         (rank) < (ranks).of + MSCC_MIN_OF((ranks).count, MSCC_MAX_RANKS); (rank)++)

/* How to reach a process's service thread, and be let in. */
typedef struct mscc_address {
    uint64_t node;    /* processes with the same one reach each other's abstract sockets */
    uint64_t process; /* random; names the socket */
    unsigned char secret[MSCC_SECRET_BYTES];
    mscc_endpoint endpoint; /* for other nodes; its port is 0 if the process does not listen */
    uint32_t padding;
} mscc_address;

/* How to reach a rank's communicator. */
typedef struct mscc_rank_address {
    mscc_address service;
    uint64_t comm;
} mscc_rank_address;

typedef struct mscc_rank_addresses {
    mscc_rank_address of[MSCC_MAX_RANKS];
} mscc_rank_addresses;

/* What a rank tells the others when it joins. */
typedef struct mscc_peer_info {
    mscc_address address;
    uint64_t comm; /* its communicator's id */
    char version[16];
    uint64_t host; /* a hash of its host id (MSCC_HOST_ID) */
    int32_t rank, global_rank;
    uint64_t prepares; /* whether it has been given a device to prepare */
    mscc_settings settings;
} mscc_peer_info;

/* The group's error, as it is sent. */
typedef struct mscc_comm_error {
    uint64_t status;
    char text[MSCC_MESSAGE_BYTES];
} mscc_comm_error;

typedef struct mscc_hello {
    unsigned char secret[MSCC_SECRET_BYTES];
} mscc_hello;

/* A group's global ranks: a hash of all, and the first few. */
typedef struct mscc_membership {
    uint64_t hash;
    int32_t first[8];
} mscc_membership;

typedef struct mscc_join {
    uint64_t world;
    mscc_membership members;
    mscc_peer_info info;
} mscc_join;

/* The ranks of the receiver's node, in order. */
typedef struct mscc_rank_table {
    uint32_t count;
    uint32_t on_machine; /* how many of the group's are on this machine, whatever their nodes */
    uint64_t hash;       /* for mscc_comm.hash */
    mscc_peer_info infos[MSCC_MAX_RANKS];
} mscc_rank_table;

/* Consecutive ranks on consecutive nodes, with equally many on each. */
typedef struct mscc_node_run {
    uint16_t first_node;
    uint8_t nodes, ranks_each;
} mscc_node_run;

typedef struct mscc_node_page {
    uint64_t count;
    mscc_node_run runs[MSCC_NODE_RUNS_A_PAGE];
} mscc_node_page;

/* Which nets one rank, or all ranks together, can use. */
typedef struct mscc_readiness {
    /* Masks of the nets. If the best usable one is untested, ranks test it and vote again. */
    uint32_t unusable, has_adapter, untested, padding;
    char objections[MSCC_NETS - 1][448]; /* why each is unusable, or ""; TCP has none */
} mscc_readiness;

/* The most preferred net that is usable, or -1. */
static inline int mscc_best_net(const mscc_readiness *readiness) {
    int net = MSCC_NETS - 1;
    while (net >= 0 && readiness->unusable >> net & 1) net--;
    return net;
}

static inline bool mscc_needs_test(const mscc_readiness *readiness) {
    const int net = mscc_best_net(readiness);
    return net >= 0 && readiness->untested >> net & 1;
}

typedef struct mscc_departure {
    uint32_t rank, presence;
} mscc_departure;

typedef struct mscc_losses {
    uint64_t reply_to; /* the communicator that wants the receiver's losses, or 0 */
    mscc_ranks origin_ranks;
} mscc_losses;

typedef struct mscc_status_query {
    uint64_t comm; /* the asker's */
    uint64_t rank; /* whom it asks */
} mscc_status_query;

/* What the process at the end of a chain of waits is doing. */
typedef enum mscc_cause_kind {
    MSCC_IS_OUTSIDE_CALLS,
    MSCC_IS_IN_A_CALL,
    MSCC_IS_STOPPED,
    MSCC_IS_SILENT, /* on another node: stopped, or out of reach */
    MSCC_HAS_ENDED,
    MSCC_IS_UNKNOWN,
    MSCC_WAITS_IN_A_CYCLE, /* it is also earlier in the chain */
    MSCC_CAUSE_KINDS,
} mscc_cause_kind;

enum { MSCC_LONGEST_CHAIN = 12 };

/* Ranks of which each waits for the next, in whatever group. The last is the root cause. */
typedef struct mscc_wait_chain {
    uint32_t length, kind;
    struct mscc_chain_link {
        uint64_t process;
        int64_t rank;   /* global */
        char group[64]; /* in which the one before waits for it */
    } of[MSCC_LONGEST_CHAIN];
    char last_call[256]; /* of the root cause, or "" */
} mscc_wait_chain;

/* About the sender, or about the rank of the group that it is in the end waiting for. */
typedef struct mscc_status_reply {
    uint64_t rank;
    uint64_t entered[MSCC_ENGINES]; /* 1 + the collectives that it has entered; 0 if unknown */
    uint64_t own[MSCC_ENGINES];     /* the same of the sender */
    char state[256];                /* such as "last entered ..." */
    mscc_wait_chain chain;          /* from the sender on */
} mscc_status_reply;

typedef struct mscc_stack_request {
    uint64_t process, hops_left;
} mscc_stack_request;

/* From `python -m torch_mscc status`, in place of a HELLO. Within a node its owner sends `subject`
 * alone: see docs/status.md. */
typedef struct mscc_inquiry {
    mscc_hello hello;
    char subject[8];
} mscc_inquiry;

/* First on a socket of a connection, and in place of a HELLO. */
typedef struct mscc_conn_request {
    mscc_hello hello;
    uint32_t engine, region; /* the sender's mscc_conn_kind */
    uint32_t socket, sockets;
    mscc_conn_handle info;
} mscc_conn_request;

typedef struct mscc_oob_payload {
    uint64_t oob_tag;
    unsigned char bytes[MSCC_OOB_PAYLOAD_BYTES];
} mscc_oob_payload;

/* One page of an export of the channel cache. */
typedef struct mscc_map_request {
    uint64_t export, page, ticket;
    uint64_t process, comm; /* the owner's */
    uint64_t bytes;         /* of the whole allocation */
    uint64_t page_bytes;    /* 0: it is from cudaMalloc, and has only page 0 */
    mscc_handle handle;
} mscc_map_request;

typedef struct mscc_map_answer {
    uint64_t export, page, ticket;
    uint64_t address; /* of the whole allocation; 0 if the page could not be mapped */
} mscc_map_answer;

typedef struct mscc_revocation {
    uint64_t export;
    uint64_t first, end; /* pages that no kernel uses any more; with an `end` of 0, the export */
} mscc_revocation;

/*  kind      body          field */
#define MSCC_MESSAGES(X)                                                                           \
    X(HELLO, mscc_hello, hello)   /* first on every connection */                                  \
    X(WELCOME, uint64_t, welcome) /* the answer: the process, and its flight recorder */           \
    X(JOIN, mscc_join, join)      /* to a bootstrap root */                                        \
    X(ABSENT, mscc_ranks, absent) /* from it: those that it still waits for */                     \
    X(RANK_TABLE, mscc_rank_table, rank_table)    /* from it: all have joined */                   \
    X(UNKNOWN, uint64_t, unknown)                 /* from it: no such bootstrap id */              \
    X(CANCEL, mscc_comm_error, cancel)            /* to or from it: the bootstrap failed */        \
    X(OOB_PAYLOAD, mscc_oob_payload, oob_payload) /* set-up data, maybe with a descriptor */       \
    X(COMM_ERROR, mscc_comm_error, error)         /* the communicator has failed */                \
    X(CLOSING, uint64_t, finished)     /* a mask of the classes of calls that it is done with */   \
    X(LEAVE, uint64_t, presence)       /* the sender destroyed its communicator, or aborted it */  \
    X(MAP, mscc_map_request, map)      /* please map this */                                       \
    X(MAPPED, mscc_map_answer, mapped) /* the answer */                                            \
    X(REVOKE, mscc_revocation, revoke) /* please unmap this */                                     \
    X(REVOKED, uint64_t, revoked)      /* the answer, once that is done: the export */             \
    X(HURRY, uint64_t, hurry)          /* the sender is blocked until it has those answers */      \
    X(BUSY, uint64_t, busy)         /* they cannot come while our kernel waits for that sender */  \
    X(NODES, mscc_node_page, nodes) /* from the root: the node of each rank, page by page */       \
    X(LOOK_UP, mscc_ranks, look_up) /* to it */                                                    \
    X(ADDRESSES, mscc_rank_addresses, addresses)     /* the answer */                              \
    X(READY, mscc_readiness, ready)                  /* to it */                                   \
    X(GO, mscc_readiness, go)                        /* from it: all are */                        \
    X(ASK, mscc_status_query, query)                 /* also subscribes to LEAVE and COMM_ERROR */ \
    X(STATUS_REPLY, mscc_status_reply, status_reply) /* or LEAVE or COMM_ERROR */                  \
    X(DEPARTURE, mscc_departure, departure) /* of another rank, whose links may still be open */   \
    X(LOST, uint64_t, lost)                 /* a rank that a failed group must do without */       \
    X(LOSSES, mscc_losses, losses)          /* between different attempts at shrinking */          \
    X(PRINT_STACK, mscc_stack_request, print_stack) /* passed along a chain of waits */            \
    X(INQUIRY, mscc_inquiry, inquiry)                                                              \
    X(CONN, mscc_conn_request, conn)

typedef enum mscc_kind {
#define MSCC_KIND(kind, body, field) MSCC_##kind,
    MSCC_MESSAGES(MSCC_KIND)
#undef MSCC_KIND
        MSCC_KINDS
} mscc_kind;

typedef struct mscc_message {
    uint16_t version, kind;
    uint32_t from; /* a rank of the group */
    uint64_t to;   /* the id of a communicator, or of a bootstrap */
    union {
#define MSCC_BODY(kind, body, field) body field;
        MSCC_MESSAGES(MSCC_BODY)
#undef MSCC_BODY
    };
} mscc_message;

/* A COMM_ERROR or a CANCEL. */
mscc_message mscc_message_of_failure(mscc_kind kind, mscc_status status, const char *text);

/* How many bytes of a message of this kind travel. */
size_t mscc_message_size(mscc_kind kind);

/* Whether the `bytes` bytes that arrived are a message that a handler can rely on: a known kind of
 * the right size, ranks in range, and terminated strings. */
bool mscc_message_is_sound(const mscc_message *message, size_t bytes);
bool mscc_comm_error_is_sound(const mscc_comm_error *error);
