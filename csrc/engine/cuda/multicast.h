/* CUDA's multicast objects. All of this is under a device guard. */
#pragma once

#include "comm/comm.h"
#include "transport/cuda/driver.h"

/* Some ranks of a node. */
typedef struct mscc_local_group {
    mscc_comm *comm;
    uint32_t local_ranks; /* a mask */
    const mscc_gpu *gpu;
} mscc_local_group;

typedef struct mscc_multicast {
    mscc_switch_channel channel;
    int device;
    CUmemGenericAllocationHandle object;
    size_t bytes, bound_bytes; /* of the object, and of its start that has memory */
    bool is_bound, is_mapped, holds_heap;
} mscc_multicast;

/* These two are collective over the local group, and fill a zeroed `made`, which needs releasing
 * whatever happens. If any rank cannot go on, all get MSCC_ERR_UNSUPPORTED and its reason. The
 * first makes zeroed memory of its own, and checks with data that the switch works; only after that
 * has passed may the second be called. */
mscc_status mscc_multicast_open(const mscc_local_group *group, size_t bytes, mscc_multicast *made);
mscc_status mscc_multicast_bind(const mscc_local_group *group, void *data, size_t bytes,
                                mscc_multicast *made);

/* Takes its own device guard. */
void mscc_multicast_release(mscc_multicast *made);

struct mscc_switch_binding {
    mscc_switch_binding *next; /* in mscc_comm.nvls_bindings; under the service lock */
    mscc_comm *comm;
    uint64_t number; /* the same on all ranks, from 1; 0 if only some ranks are in it */
    mscc_multicast multicast;
};

static inline uint32_t mscc_all_local_ranks(const mscc_comm *comm) {
    return (1u << comm->local_size) - 1;
}
