/* A GPU's ends of p2p links, and how many rings and blocks they get. All of it happens under a
 * device guard and the engine's `transfers_lock`. */
#pragma once

#include "engine/cuda/engine.h"

/* Makes it if need be, with no memory yet. */
mscc_status mscc_cuda_find_channel(mscc_cuda_engine *engine, mscc_direction direction, int peer,
                                   mscc_cuda_p2p_link **out);

/* Gives the transfer's link its memory, the first time. Waits for no call of the peer. */
mscc_status mscc_cuda_open_channel(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                   const mscc_transfer *transfer);

/* The end that has that memory. */
const mscc_cuda_p2p_link *mscc_cuda_holder_of(const mscc_comm *comm, const mscc_cuda_engine *engine,
                                              const mscc_transfer *transfer);

uint32_t mscc_teams_of_batch(const mscc_comm *comm, const mscc_cuda_engine *engine,
                             const mscc_batch_call *batch);
