/* The ring sizes of a p2p link. Between nodes the proxy allocates it; within one, either end. */
#pragma once

#include "comm/comm.h"
#include "kernels/args/p2p.h"

/* For p2p headers and padding, beside MSCC_PAIR_BYTES of data. With the ring's header that is 32
 * KiB, so that a link of the default size fits two of a GPU's pages. */
enum { MSCC_RING_SPARE_BYTES = (32 << 10) - sizeof(mscc_ring) };

/* The data bytes of each of a link's rings. */
static inline uint32_t mscc_p2p_link_capacity(const mscc_comm *comm, uint32_t ring_shift) {
    const uint64_t share = mscc_divide_up((uint64_t)comm->settings.pair_bytes, 1u << ring_shift);
    return (uint32_t)(mscc_round_up(share, 4 * MSCC_RING_UNIT) + MSCC_RING_SPARE_BYTES);
}

static inline size_t mscc_p2p_link_bytes(const mscc_comm *comm, uint32_t ring_shift) {
    return (sizeof(mscc_ring) + mscc_p2p_link_capacity(comm, ring_shift)) << ring_shift;
}

/* Between nodes the number of rings is fixed. */
static inline uint32_t mscc_net_ring_shift(mscc_engine engine) {
    return engine == MSCC_HOST ? 0 : 2;
}
