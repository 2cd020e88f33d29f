/* What keeps ranks that share a GPU from blocking each other. With a GPU for each rank none of it
 * launches anything. kernels/entry/shared_gpu.h has the kernels' side.
 *
 * Under MPS, blocks that wait for a late rank can fill the GPU, so that the late rank never runs. A
 * call with many blocks therefore starts with a one-block pre-barrier kernel, which waits until all
 * ranks have arrived.
 *
 * Without MPS the processes are time-sliced, and a spinning kernel keeps its slice for
 * milliseconds. So ranks wait in a stream barrier (a memory-op wait), which yields the GPU. */
#pragma once

#include "engine/cuda/engine.h"
#include "select/grid.h"

/* For set-up, with all ranks. */
mscc_status mscc_shared_gpu_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                   const mscc_gpu_info infos[]);

/* How many of the job's ranks use a GPU, as the largest group that has been set up on it found, or
 * 0 before the first. */
int mscc_cuda_ranks_per_gpu(int device);

/* The same for transfers, which may come before any set-up: then it is the most that is likely.
 * Under the engine's `transfers_lock`. */
int mscc_ranks_sharing_gpu(const mscc_comm *comm);

/* Launches what must go before `call`, and adjusts `launch` to that. It may set
 * `call->pre_entered`, on which the choice of a kernel depends. */
mscc_status mscc_prelaunch(const mscc_comm *comm, mscc_call *call, mscc_launch *launch);

/* How many blocks of ours may be on the GPU while they wait. */
uint32_t mscc_room_to_wait(const mscc_cuda_engine *engine);

/* Whether a kernel can tell when no rank's blocks of `call` need room on a shared GPU any more, and
 * so let the next kernel start. A header shows that for a call that has one team. */
static inline bool mscc_knows_of_room(const mscc_cuda_engine *engine, const mscc_call *call) {
    return call->announces || call->early || engine->context.topology.ranks_per_gpu <= 1;
}
