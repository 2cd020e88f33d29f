/* The ring sizes of a p2p link, and the layout of the pool that those between nodes share. */
#pragma once

#include "comm/comm.h"
#include "kernels/args/p2p.h"

/* The data bytes of each of a link's rings. */
static inline uint32_t mscc_p2p_link_capacity(const mscc_comm *comm, uint32_t ring_shift) {
    const uint64_t share = mscc_divide_up((uint64_t)comm->settings.pair_bytes, 1u << ring_shift);
    return (uint32_t)(mscc_round_up(share, 4 * MSCC_RING_UNIT) + MSCC_RING_SPARE_BYTES);
}

static inline size_t mscc_p2p_link_bytes(const mscc_comm *comm, uint32_t ring_shift) {
    return (sizeof(mscc_ring) + mscc_p2p_link_capacity(comm, ring_shift)) << ring_shift;
}

enum { MSCC_MOST_NET_RINGS = 4, MSCC_RECEIVING_PAGES = 48 };

/* A pool has the counts of mscc_pool_access.freed, the rings of each rank, and the pages. */
typedef struct mscc_pool_sizes {
    uint32_t ring_shift, capacity; /* of a link */
    uint32_t page_bytes;
    uint16_t sending_pages;
    size_t pages_at, pages_bytes;
} mscc_pool_sizes;

#define MSCC_POOL_RINGS_AT (MSCC_MOST_SENDING_PAGES * sizeof(uint64_t))

static inline mscc_pool_sizes mscc_pool_sizes_of(const mscc_comm *comm, mscc_engine engine) {
    const bool on_host = engine == MSCC_HOST;
    mscc_pool_sizes sizes = {.ring_shift = on_host ? 0 : __builtin_ctz(MSCC_MOST_NET_RINGS),
                             .capacity = mscc_p2p_link_capacity(comm, 0),
                             .page_bytes = on_host ? 128 << 10 : 256 << 10,
                             .sending_pages = MSCC_MOST_SENDING_PAGES / (on_host ? 2 : 1)};
    const size_t rings = (size_t)comm->size << sizes.ring_shift;
    sizes.pages_at = mscc_round_up(MSCC_POOL_RINGS_AT + rings * sizeof(mscc_ring), 4096);
    sizes.pages_bytes = ((size_t)sizes.sending_pages + MSCC_RECEIVING_PAGES) * sizes.page_bytes;
    return sizes;
}

static inline mscc_ring *mscc_rings_in_pool(void *pool, const mscc_pool_sizes *sizes, int peer) {
    return (mscc_ring *)((char *)pool + MSCC_POOL_RINGS_AT) + ((size_t)peer << sizes->ring_shift);
}

/* A link may have half of the pages for sending. */
static inline mscc_pool_access mscc_pool_access_of(void *pool, const mscc_pool_sizes *sizes,
                                                   mscc_proxy_port port, mscc_pool_state *state) {
    return (mscc_pool_access){port,
                              state,
                              pool,
                              (char *)pool + sizes->pages_at,
                              sizes->page_bytes,
                              sizes->sending_pages,
                              (uint16_t)(sizes->sending_pages / 2 >> sizes->ring_shift)};
}
