/* A pair's messages share one ring, so one that a receive wants may lie behind others that none
 * does. Those then have to move to the heap. But doing so whenever a receive is pending would let a
 * sender run ahead of a slow receiver without limit. So it is done freely only to reach a message
 * that is known to be there: in the ring, or among the sends that the peer has queued.
 *
 * A blocking sender cannot show what it will send next. For that there is a small allowance, which
 * grows, slowly, only while a receive is waited for and no other is served. */
#include "base/dtypes.h"
#include "comm/arguments.h"
#include "p2p/tag_match.h"

enum { ALLOWANCE = 64 << 20, GROWTH = 32 << 20 };
#define GROW_EVERY (1000 * MSCC_MS)

static bool ring_has_wanted(mscc_matcher *matcher, int peer, mscc_ring *ring,
                            const mscc_ring_view *view) {
    mscc_pairing *pair = &matcher->pairs[peer];
    const uint64_t next = view->bytes[MSCC_RECV];
    if (next < pair->wanted_at) return true;
    if (pair->searched_for < matcher->newest->serial || pair->searched_to < next) {
        pair->searched_for = matcher->newest->serial;
        pair->searched_to = next;
    }
    while (pair->searched_to < view->bytes[MSCC_SEND]) {
        const mscc_p2p_header header = mscc_header_at(matcher, peer, ring, pair->searched_to);
        if (mscc_receive_for(matcher, peer, header.tag)) {
            pair->wanted_at = pair->searched_to;
            return true;
        }
        pair->searched_to += mscc_stripe_length((header.count & MSCC_LARGEST_COUNT) *
                                                mscc_dtype_of(header.dtype)->size);
    }
    return false;
}

bool mscc_backlog_admits(mscc_matcher *matcher, int peer, mscc_ring *ring,
                         const mscc_ring_view *view) {
    const uint64_t wanted = matcher->pairs[peer].unbegun[MSCC_RECV].bits | matcher->from_any.bits;
    if (matcher->comm->closing_since != 0 || /* the peer's sends may be all that holds it up */
        mscc_may_share_a_tag(wanted, mscc_tags_queued_by(matcher, peer, ring)) ||
        ring_has_wanted(matcher, peer, ring, view)) {
        return true;
    }
    if (matcher->guessed_bytes >= ALLOWANCE) return false;
    const uint64_t bytes = sizeof(mscc_posting) + (view->p2p_header.count & MSCC_LARGEST_COUNT) *
                                                      mscc_dtype_of(view->p2p_header.dtype)->size;
    matcher->guessed_bytes =
        MSCC_MIN_OF(matcher->guessed_bytes + (int64_t)bytes, (int64_t)ALLOWANCE + GROWTH - 1);
    return true;
}

void mscc_backlog_on_served(mscc_matcher *matcher, uint64_t freed_bytes) {
    matcher->starved_since = 0;
    matcher->guessed_bytes = MSCC_MAX_OF(matcher->guessed_bytes - (int64_t)freed_bytes, 0);
}

void mscc_backlog_on_look(mscc_matcher *matcher, bool awaits_a_receive, int64_t now) {
    if (!awaits_a_receive || matcher->guessed_bytes < ALLOWANCE) {
        matcher->starved_since = 0;
    } else if (matcher->starved_since == 0) {
        matcher->starved_since = now;
    } else if (now - matcher->starved_since >= GROW_EVERY) {
        matcher->starved_since = now;
        matcher->guessed_bytes -= GROWTH;
    }
}
