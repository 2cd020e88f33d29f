/* Moves sends and receives on host memory through their rings, and matches them by peer and tag. It
 * never waits for a peer's call, and has no thread or lock: engine/host/p2p.c has those. */
#pragma once

#include "p2p/link.h"
#include "p2p/posted.h"

typedef struct mscc_pairing {
    mscc_segment segments[2]; /* by direction; the proxy's, if the peer is on another node */
    mscc_queue sends;
    mscc_posting *arriving; /* where the peer's current message goes */
    /* By direction: the tags of the transfers with this peer that have yet to begin. */
    mscc_tag_filter unbegun[2];
    int64_t asked_at; /* when its status was last queried */

    /* Positions in the ring from the peer. No receive up to the serial `searched_for` wants a
     * message before `searched_to`, and one wants that at `wanted_at`. */
    uint64_t searched_to, searched_for, wanted_at;
} mscc_pairing;

typedef struct mscc_matcher {
    mscc_comm *comm;
    mscc_pairing *pairs;           /* by rank of the group */
    mscc_posting *oldest, *newest; /* of the pending sends and receives */
    uint64_t serials;
    mscc_tag_queues receives; /* those that no message has begun to arrive for */
    mscc_tag_filter from_any; /* their tags, if they name no peer */
    mscc_tag_queues early;    /* whole messages that no receive has asked for */
    uint64_t early_bytes;     /* of those, and of the ones that are arriving */
    int64_t guessed_bytes;    /* see unexpected.c */
    int64_t starved_since;    /* a receive has been waited for, and none has been served; or 0 */
    uint64_t oldest_moved;    /* the least serial of a batch that has moved since the last look */
    int64_t next_look;
    int waits_noted;       /* in this look */
    bool reaches_net;      /* it has used the proxy */
    mscc_pool_access pool; /* once it has a link there */
    mscc_queue finished;   /* for the caller to take */
} mscc_matcher;

/* If one of these three fails, so does the communicator. */
mscc_status mscc_matcher_post(mscc_matcher *matcher, mscc_posting *posting);
mscc_status mscc_matcher_advance(mscc_matcher *matcher, bool *moved);
/* Follows an advance that moved nothing. `gone` is mscc_comm.gone from before it. */
mscc_status mscc_matcher_look_for_faults(mscc_matcher *matcher, int gone);

bool mscc_matcher_has_pending(const mscc_matcher *matcher, int peer, mscc_direction direction);

/* Moves every posting to `finished`, whatever its state. Floating-point outputs become NaN if
 * `fill_nan` is set. */
void mscc_matcher_abandon(mscc_matcher *matcher, bool fill_nan);

/* Call mscc_matcher_abandon first. */
void mscc_matcher_release(mscc_matcher *matcher);

/* ---- Shared with tag_match_faults.c and unexpected.c ----------------------------------------- */

static inline mscc_segment *mscc_segment_of(const mscc_matcher *matcher, mscc_direction direction,
                                            int peer) {
    return &matcher->pairs[peer].segments[peer == matcher->comm->rank ? MSCC_SEND : direction];
}

/* These two are of the ring from `peer`. A message must have begun to arrive at `position`. */
mscc_p2p_header mscc_header_at(const mscc_matcher *matcher, int peer, mscc_ring *ring,
                               uint64_t position);
uint64_t mscc_tags_queued_by(const mscc_matcher *matcher, int peer, const mscc_ring *ring);

/* The oldest receive that would take this message, or NULL. */
mscc_posting *mscc_receive_for(const mscc_matcher *matcher, int peer, int tag);

/* The number of the message that is, or would be, under way. */
uint64_t mscc_messages_so_far(const mscc_matcher *matcher, mscc_direction direction, int peer);

mscc_status mscc_describe_transfers(const mscc_matcher *matcher, mscc_fault_kind kind,
                                    const mscc_transfer *ours, const mscc_transfer *theirs,
                                    uint64_t number);

/* Whether to move the next message of `view`, which no receive wants, to the heap. */
bool mscc_backlog_admits(mscc_matcher *matcher, int peer, mscc_ring *ring,
                         const mscc_ring_view *view);
void mscc_backlog_on_served(mscc_matcher *matcher, uint64_t freed_bytes);
void mscc_backlog_on_look(mscc_matcher *matcher, bool awaits_a_receive, int64_t now);
