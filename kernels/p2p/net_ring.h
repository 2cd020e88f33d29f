/* A ring between two nodes. Each end has a copy, and has the proxy mirror what it does there: the
 * sender its data and its position, the receiver its position. */
#pragma once

#include "kernels/p2p/ring.h"
#include "kernels/protocol/port.h"

/* For lane 0, after an mscc_ring_move from `view`. The link's memory starts at `rings`. */
MSCC_FN void mscc_ring_mirror(const mscc_proxy_port *port, uint32_t peer, const char *rings,
                              mscc_ring *ring, uint32_t capacity, uint32_t direction,
                              const mscc_ring_view *view) {
    mscc_ring_end *end = &ring->end[direction];
    const uint64_t position = mscc_load_relaxed(&end->bytes);
    const uint64_t data = (uint64_t)(mscc_ring_data(ring, 0) - rings);
    mscc_port_request request = {peer,           direction,      0,       0, 0,
                                 MSCC_NO_SIGNAL, MSCC_NO_SIGNAL, position};
    if (direction == MSCC_SEND) {
        const uint64_t moved = position - view->bytes[MSCC_SEND];
        request.from = request.to = data + view->offset;
        request.bytes = mscc_clip(capacity, view->offset, (uint32_t)moved);
        if (request.bytes < moved) { /* a message header took the ring's last unit */
            mscc_port_post(port, request);
            request.from = request.to = data;
            request.bytes = moved - request.bytes;
        }
        request.flush = (uint64_t)(&end->flushed - (const uint64_t *)rings);
    }
    request.signal = (uint64_t)(&end->bytes - (const uint64_t *)rings);
    mscc_port_post(port, request);
    mscc_port_nudge(port);
}

/* A send is over only then, since its process may exit. */
MSCC_FN bool mscc_ring_is_flushed(const mscc_ring *ring) {
    const mscc_ring_end *end = &ring->end[MSCC_SEND];
    return mscc_any(mscc_lane() == 0 &&
                    mscc_load_acquire(&end->flushed) == mscc_load_relaxed(&end->bytes));
}
