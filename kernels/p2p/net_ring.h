/* A ring between two nodes. It has no data of its own: its bytes travel as packets, in pages of a
 * pool that all the rank's links share. The sender fills a page and posts it. The receiver's proxy
 * shows where each packet lies, and gets its page back. proxy/p2p_pool.h has the proxies' side.
 *
 * As in ring.h, neither end ever waits. A packet has a part of one stripe. */
#pragma once

#include "kernels/p2p/ring.h"
#include "kernels/protocol/port.h"

/* One ring of a link. This rank's ends of both directions share its `ring`. */
typedef struct mscc_net_ring {
    const mscc_pool_access *pool;
    mscc_ring *ring;
    uint32_t peer, index;
    uint32_t capacity; /* the bytes that may be on their way, or wait for their receive */
} mscc_net_ring;

/* The first ring may carry all of a link's bytes, and any other only its share of long messages. */
MSCC_FN uint32_t mscc_net_ring_capacity(uint32_t of_link, uint32_t index, uint32_t ring_shift) {
    const uint32_t share = (of_link / MSCC_RING_UNIT >> ring_shift) * MSCC_RING_UNIT;
    return index == 0 ? of_link : share + MSCC_RING_SPARE_BYTES;
}

MSCC_FN void mscc_tell_proxy(mscc_net_ring net, mscc_p2p_news news, uint64_t page, uint64_t value) {
    const mscc_port_request request = {net.peer, MSCC_P2P_POOL,  page, net.index,
                                       0,        (uint64_t)news, 0,    value};
    mscc_port_post(&net.pool->port, request);
    mscc_port_nudge(&net.pool->port);
}

/* For lane 0. One of the first `pages`, or NULL if they are all in use. */
MSCC_FN char *mscc_take_page(const mscc_pool_access *pool, uint32_t pages) {
    const uint32_t first = (uint32_t)mscc_add(&pool->state->next_page, 1);
    MSCC_ROLLED
    for (uint32_t i = 0; i < pages; i++) {
        const uint32_t page = (first + i) % pages;
        const uint64_t uses = mscc_load_acquire(&pool->freed[page]);
        if (mscc_compare_exchange(&pool->state->taken[page], uses, uses + 1))
            return pool->pages + (size_t)page * pool->page_bytes;
    }
    return NULL;
}

/* For lane 0. The bytes that may be sent before the receiver takes more. */
MSCC_FN uint64_t mscc_net_ring_room(mscc_net_ring net) {
    const mscc_ring_end *end = &net.ring->end[MSCC_SEND];
    return net.capacity - (mscc_load_relaxed(&end->bytes) - mscc_load_relaxed(&end->theirs));
}

/* For lane 0. Links that cannot send must not hold all pages. So each ring has only a few, and half
 * of them are kept for rings that have none. */
MSCC_FN void mscc_open_packet(mscc_net_ring net, uint64_t rest, mscc_ring_view *view) {
    const mscc_ring_end *end = &net.ring->end[MSCC_SEND];
    const uint64_t unsent = mscc_load_relaxed(&end->packets) - mscc_load_relaxed(&end->flushed);
    view->packet_bytes = mscc_clip(mscc_net_ring_room(net), 0, net.pool->page_bytes);
    view->packet_bytes = mscc_clip(rest, 0, view->packet_bytes);
    if (view->packet_bytes != 0 && unsent < net.pool->pages_of_ring)
        view->packet = mscc_take_page(net.pool, net.pool->sending_pages / (unsent == 0 ? 1 : 2));
}

/* For lane 0. A packet that has come may be out of the pool, until the proxy is asked for it. */
MSCC_FN void mscc_find_packet(mscc_net_ring net, uint64_t rest, bool is_first,
                              mscc_ring_view *view) {
    mscc_ring_end *end = &net.ring->end[MSCC_RECV];
    const uint64_t number = mscc_load_relaxed(&end->packets);
    const uint64_t position = mscc_load_relaxed(&end->bytes);
    view->has_arrived = mscc_load_acquire(&end->theirs) != position;
    if (!view->has_arrived) return;
    const uint64_t shown = mscc_load_acquire(&end->shown[number % MSCC_SHOWN_PACKETS]);
    if ((uint32_t)(shown >> MSCC_SHOWN_NUMBER_AT) == (uint32_t)(number + 1)) {
        view->packet =
            net.pool->pages + (size_t)(uint8_t)(shown >> MSCC_SHOWN_PAGE_AT) * net.pool->page_bytes;
        view->packet_bytes = (uint32_t)(shown % (1u << MSCC_SHOWN_PAGE_AT));
        if (is_first) view->p2p_header = *(const mscc_p2p_header *)view->packet;
    } else if (mscc_load_relaxed(&end->asked) < position + rest) {
        mscc_store_relaxed(&end->asked, position + rest);
        mscc_tell_proxy(net, MSCC_AWAITS_BYTES, 0, position + rest);
    }
}

/* False if this end has no packet for `stripe` now. Otherwise mscc_net_ring_move must follow,
 * unless the receiver gives up. */
MSCC_FN bool mscc_net_ring_look(mscc_net_ring net, uint32_t direction, const mscc_stripe *stripe,
                                mscc_ring_view *view) {
    const uint64_t rest = mscc_stripe_length(stripe->bytes) - stripe->done;
    mscc_any(false); /* every lane is done with the previous view */
    if (mscc_lane() == 0) {
        view->broken = mscc_load_relaxed(&net.ring->end[direction].broken) != 0;
        view->packet = NULL;
        view->has_arrived = false;
        if (!view->broken && direction == MSCC_SEND) mscc_open_packet(net, rest, view);
        if (!view->broken && direction == MSCC_RECV)
            mscc_find_packet(net, rest, stripe->done == 0, view);
    }
    mscc_any(false);
    return view->packet != NULL;
}

MSCC_FN void mscc_net_ring_move(mscc_net_ring net, uint32_t direction, const mscc_ring_view *view,
                                mscc_p2p_header p2p_header, mscc_stripe *stripe) {
    const uint32_t bytes =
        mscc_clip(mscc_stripe_length(stripe->bytes), stripe->done, view->packet_bytes);
    const uint32_t header = stripe->done == 0 ? MSCC_RING_UNIT : 0;
    if (header != 0 && direction == MSCC_SEND && mscc_lane() == 0)
        *(mscc_p2p_header *)view->packet = p2p_header;
    const uint64_t at = stripe->done + header - MSCC_RING_UNIT;
    char *slot = view->packet + header, *data = (char *)((uint64_t)stripe->data + at);
    mscc_copy(MSCC_WHOLE_TEAM, direction == MSCC_SEND ? slot : data,
              direction == MSCC_SEND ? data : slot, mscc_clip(stripe->bytes, at, bytes - header),
              MSCC_UNSTAGED);
    stripe->done += bytes;
    mscc_any(false);
    if (mscc_lane() != 0) return;
    mscc_ring_end *end = &net.ring->end[direction];
    const uint64_t position = mscc_load_relaxed(&end->bytes) + view->packet_bytes;
    const uint64_t packets = mscc_load_relaxed(&end->packets) + 1;
    const uint64_t messages = mscc_load_relaxed(&end->messages) + mscc_stripe_is_done(stripe);
    mscc_store_relaxed(&end->bytes, position);
    mscc_store_relaxed(&end->packets, packets);
    mscc_store_relaxed(&end->messages, messages);
    mscc_tell_proxy(net, direction == MSCC_SEND ? MSCC_HAS_FILLED : MSCC_HAS_TAKEN,
                    (uint64_t)(view->packet - net.pool->pages) / net.pool->page_bytes, position);
}

/* A send is over only then, since its process may exit. */
MSCC_FN bool mscc_ring_is_flushed(const mscc_ring *ring) {
    const mscc_ring_end *end = &ring->end[MSCC_SEND];
    return mscc_any(mscc_lane() == 0 &&
                    mscc_load_acquire(&end->flushed) == mscc_load_relaxed(&end->packets));
}
