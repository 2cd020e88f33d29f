/* Moves p2p links from host memory to the GPUs, in the background. */
#pragma once

#include "engine/cuda/engine.h"

static inline uint8_t mscc_gpu_rings_index(int local_rank, mscc_direction direction) {
    return (uint8_t)(2 * local_rank + (int)direction);
}

/* For an end that has its host memory, under a device guard and the engine's `transfers_lock`. */
mscc_status mscc_begin_upgrade(mscc_comm *comm, mscc_cuda_engine *engine,
                               mscc_cuda_p2p_link *channel);

/* Drops the upgrades' unread messages, whose descriptors keep peers' memory allocated. */
void mscc_forget_offers(mscc_comm *comm);

enum { MSCC_CREDITS_BYTES = sizeof(mscc_ring[MSCC_MAX_RANKS][MSCC_MOST_RINGS]) };
