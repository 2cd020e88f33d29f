/* The two engines. Each runs a communicator's calls in the order in which they were made, and is
 * independent of the other. A build without nvcc has the CUDA functions in api/cuda_stub.c. */
#pragma once

#include "base/text.h"
#include "comm/comm.h"
#include "comm/overlaps.h"
#include "select/links.h"
#include "tuning/tuning.h"

/* Draining returns whether the engine was idle by `deadline`. Draining and destroying accept a
 * communicator that has no such engine; destroying follows draining. */

mscc_status mscc_host_engine_create(mscc_comm *comm);
mscc_status mscc_host_engine_submit(mscc_comm *comm, const mscc_request *request,
                                    const mscc_call_options *options);
bool mscc_host_engine_drain(mscc_comm *comm, int64_t deadline);
void mscc_host_engine_destroy(mscc_comm *comm);
void mscc_host_engine_count(mscc_counters *counters);

/* Sends and receives, whose arguments have been checked. Destroying cancels what is left. */
mscc_status mscc_host_transfers_create(mscc_comm *comm);
mscc_status mscc_host_transfers_submit(mscc_comm *comm, const mscc_checked_batch *batch,
                                       const mscc_call_options *options);
bool mscc_host_transfers_drain(mscc_comm *comm, int64_t deadline);
bool mscc_host_transfers_are_pending(mscc_comm *comm, int peer, mscc_direction direction);
int64_t mscc_host_transfers_moved_at(mscc_comm *comm);
void mscc_host_transfers_destroy(mscc_comm *comm);

mscc_status mscc_cuda_transfers_submit(mscc_comm *comm, const mscc_checked_batch *batch,
                                       const mscc_call_options *options);
mscc_status mscc_cuda_engine_submit(mscc_comm *comm, const mscc_request *request,
                                    const mscc_call_options *options);
bool mscc_cuda_engine_drain(mscc_comm *comm, int64_t deadline);
void mscc_cuda_engine_destroy(mscc_comm *comm, bool was_idle);
mscc_status mscc_cuda_engine_count(mscc_counters *counters);

/* Neither waits. `kind` is MSCC_COLLECTIVES, or the direction of transfers with `peer`. */
bool mscc_cuda_is_idle(const mscc_comm *comm);
bool mscc_cuda_has_pending(const mscc_comm *comm, int kind, int peer);

/* Masks of the classes of calls that are pending. */
static inline uint32_t mscc_pending_collectives(mscc_comm *comm) {
    return (uint32_t)!mscc_host_engine_drain(comm, 0)
               << mscc_class_of(MSCC_HOST, MSCC_COLLECTIVES) |
           (uint32_t)mscc_cuda_has_pending(comm, MSCC_COLLECTIVES, 0)
               << mscc_class_of(MSCC_CUDA, MSCC_COLLECTIVES);
}

static inline uint32_t mscc_pending_transfers(mscc_comm *comm, int peer) {
    uint32_t pending = 0;
    for (int way = MSCC_SEND; way <= MSCC_RECV; way++) {
        pending |= (uint32_t)mscc_host_transfers_are_pending(comm, peer, (mscc_direction)way)
                       << mscc_class_of(MSCC_HOST, way) |
                   (uint32_t)mscc_cuda_has_pending(comm, way, peer)
                       << mscc_class_of(MSCC_CUDA, way);
    }
    return pending;
}

/* For an engine that has been set up: its hardware, and the most blocks of a kernel. */
mscc_hardware mscc_cuda_hardware(const mscc_comm *comm, uint32_t *blocks);

/* These three are for an engine that has been set up, too. The last says what
 * mscc_comm_describe_links has about the GPU itself, and returns its links. */
const mscc_select_context *mscc_host_context(const mscc_comm *comm);
const mscc_select_context *mscc_cuda_context(const mscc_comm *comm);
const mscc_links *mscc_cuda_describe_gpu(const mscc_comm *comm, mscc_text *text);

/* Brings all communicators' copies of their GPUs' tallies up to date, or only starts that. */
mscc_status mscc_cuda_copy_tallies(bool wait);

/* For a communicator whose `suspended` is set, with all ranks of its node. */
mscc_status mscc_cuda_suspend(mscc_comm *comm);
mscc_status mscc_cuda_resume(mscc_comm *comm);
mscc_gpu_memory mscc_cuda_memory(const mscc_comm *comm);

/* Frees what destroyed communicators had to leave behind, unless a pending call is in the way. */
void mscc_cuda_settle(void);
