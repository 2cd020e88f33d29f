/* A ring of bytes with one sender and one receiver. Neither end ever waits: each does what it can
 * and says how far it has got, so that one team or thread can serve many rings.
 *
 * An end publishes its position with a release after its copy, and reads the other's with an
 * acquire before it. So data is there when the receiver sees the sender's position, and has been
 * read when the sender sees the receiver's. */
#pragma once

#include "kernels/args/p2p.h"
#include "kernels/prims/primitives.h"

/* What lane 0 saw, for all lanes. */
typedef struct mscc_ring_view {
    uint64_t bytes[2];
    uint32_t offset; /* of this end's position in the ring's data */
    bool broken;
    mscc_p2p_header p2p_header; /* if the receiver is between two messages and another has begun */
    char *packet;               /* between nodes: the next one, or NULL */
    uint32_t packet_bytes;
    bool has_arrived; /* the next packet, though the proxy may have yet to show it */
} mscc_ring_view;

/* One stripe on its way. `done` counts the message header and the padding too. */
typedef struct mscc_stripe {
    char *data;
    uint64_t bytes, done;
} mscc_stripe;

MSCC_FN uint64_t mscc_stripe_length(uint64_t bytes) {
    return MSCC_RING_UNIT + (bytes + MSCC_RING_UNIT - 1) / MSCC_RING_UNIT * MSCC_RING_UNIT;
}

MSCC_FN bool mscc_stripe_is_done(const mscc_stripe *stripe) {
    return stripe->done == mscc_stripe_length(stripe->bytes);
}

MSCC_FN char *mscc_ring_data(mscc_ring *ring, uint32_t offset) {
    return (char *)(ring + 1) + offset;
}

/* Returns how many bytes this end could move now. */
MSCC_FN uint64_t mscc_ring_look(mscc_ring *ring, uint32_t capacity, uint32_t direction,
                                bool between_messages, mscc_ring_view *view) {
    mscc_any(false); /* every lane is done with the previous view */
    if (mscc_lane() == 0) {
        const uint64_t broken = mscc_load_relaxed(&ring->end[direction].broken);
        /* Positions are whole units. Rounding keeps a damaged one from leading out of the ring. */
        const uint64_t units = ~(uint64_t)(MSCC_RING_UNIT - 1);
        const uint64_t ours = mscc_load_relaxed(&ring->end[direction].bytes) & units;
        const uint64_t theirs = mscc_load_acquire(&ring->end[1 - direction].bytes) & units;
        view->broken = broken != 0;
        view->bytes[direction] = ours;
        view->bytes[1 - direction] = theirs;
        view->offset = (uint32_t)(ours % capacity);
        if (direction == MSCC_RECV && between_messages && ours != theirs) {
            view->p2p_header = *(const mscc_p2p_header *)mscc_ring_data(ring, view->offset);
        }
    }
    mscc_any(false);
    const uint64_t filled = view->bytes[MSCC_SEND] - view->bytes[MSCC_RECV];
    return direction == MSCC_SEND ? capacity - filled : filled;
}

/* Moves at most `possible` bytes, as mscc_ring_look returned them. A step takes at most half of the
 * ring, so that both ends can work at once. `remote` is the other end's copy, or `ring` again. */
MSCC_FN void mscc_ring_move(mscc_ring *ring, mscc_ring *remote, uint32_t capacity,
                            uint32_t direction, const mscc_ring_view *view, uint64_t possible,
                            mscc_p2p_header p2p_header, mscc_stripe *stripe) {
    enum { LONGEST_STEP = 512 << 10 };
    uint64_t position = view->bytes[direction];
    uint32_t offset = view->offset;
    if (stripe->done == 0) {
        if (direction == MSCC_SEND && mscc_lane() == 0) {
            *(mscc_p2p_header *)mscc_ring_data(remote, offset) = p2p_header;
        }
        position += MSCC_RING_UNIT;
        offset = offset + MSCC_RING_UNIT < capacity ? offset + MSCC_RING_UNIT : 0;
        possible -= MSCC_RING_UNIT;
        stripe->done = MSCC_RING_UNIT;
    }
    uint32_t step = mscc_clip(capacity / 2, 0, LONGEST_STEP);
    step = mscc_clip(capacity, offset, mscc_clip(possible, 0, step));
    step = mscc_clip(mscc_stripe_length(stripe->bytes), stripe->done, step);
    const uint64_t at = stripe->done - MSCC_RING_UNIT;
    char *slot = mscc_ring_data(direction == MSCC_SEND ? remote : ring, offset);
    char *data = stripe->data + at;
    mscc_copy(MSCC_WHOLE_TEAM, direction == MSCC_SEND ? slot : data,
              direction == MSCC_SEND ? data : slot, mscc_clip(stripe->bytes, at, step),
              MSCC_UNSTAGED);
    stripe->done += step;
    mscc_any(false);
    if (mscc_lane() != 0) return;
    mscc_ring_end *end = &ring->end[direction];
    if (mscc_stripe_is_done(stripe))
        mscc_store_relaxed(&end->messages, mscc_load_relaxed(&end->messages) + 1);
    if (remote != ring) mscc_store_relaxed(&end->bytes, position + step);
    mscc_store_release(&remote->end[direction].bytes, position + step);
}
