/* Moves sends and receives on host memory through their rings, and matches them by peer and tag.
 * It never waits for a peer's call, and has no thread or lock: host_transfers.c has those. */
#pragma once

#include "core/channel.h"
#include "kernels/ring.h"

/* One send or receive. */
typedef struct mscc_posting {
    struct mscc_posting *next;
    mscc_transfer transfer;
    mscc_stripe stripe;
    int64_t posted_at, timeout_ms;
    uint64_t number; /* among its sender's, of a message that came before its receive */
    void *owner;     /* NULL for a message that came before its receive, and waits on the heap */
} mscc_posting;

typedef struct mscc_queue {
    mscc_posting *first, *last;
} mscc_queue;

typedef struct mscc_pairing {
    mscc_segment segments[2]; /* by direction; the proxy's, if the peer is on another node */
    mscc_queue sends;
    mscc_posting *arriving; /* where the peer's current message goes */
} mscc_pairing;

typedef struct mscc_matcher {
    mscc_comm *comm;
    mscc_pairing *pairs;  /* by rank of the group */
    mscc_queue receives;  /* those that no message has begun to arrive for */
    mscc_queue early;     /* whole messages that no receive has asked for */
    uint64_t early_bytes; /* of those, and of the ones that are arriving */
    bool reaches_far;     /* it has used the proxy */
    mscc_queue finished;  /* for the caller to take */
} mscc_matcher;

mscc_posting *mscc_queue_pop(mscc_queue *queue);

/* A failure of these three is one for the communicator. */
mscc_status mscc_matcher_post(mscc_matcher *matcher, mscc_posting *posting);
mscc_status mscc_matcher_advance(mscc_matcher *matcher, bool *moved);
/* Follows an advance that moved nothing. `gone` is how many ranks had gone before it. */
mscc_status mscc_matcher_look_for_faults(mscc_matcher *matcher, int gone);

bool mscc_matcher_has_sends(const mscc_matcher *matcher);

/* Moves every posting to `finished`, whatever its state. Floating-point outputs become NaN if
 * `spoil` is set. */
void mscc_matcher_abandon(mscc_matcher *matcher, bool spoil);

/* Follows abandoning. */
void mscc_matcher_release(mscc_matcher *matcher);
