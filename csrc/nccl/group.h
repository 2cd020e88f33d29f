/* Whatever can be part of a group call goes through here, and starts at once outside of one. */
#pragma once

#include <pthread.h>

#include "nccl/handles.h"

typedef enum nccl_operation {
    NCCL_ALL_REDUCE,
    NCCL_REDUCE,
    NCCL_REDUCE_SCATTER,
    NCCL_BROADCAST,
    NCCL_ALL_GATHER,
    NCCL_ALL_TO_ALL,
    NCCL_GATHER,
    NCCL_SCATTER,
    NCCL_SEND,
    NCCL_RECV,
} nccl_operation;

/* A collective or a transfer, in the terms of mscc.h. It only ever enqueues. */
typedef struct nccl_call {
    nccl_operation operation;
    const void *input;
    void *output;
    size_t count;
    int rank; /* the root, or the peer */
    void *stream;
    nccl_comm *comm;
    mscc_dtype dtype;
    mscc_reduction reduction;
    nccl_item factor;
} nccl_call;

static inline bool nccl_is_transfer(const nccl_call *call) {
    return call->operation == NCCL_SEND || call->operation == NCCL_RECV;
}

/* Something that waits for other ranks. Those of a group run side by side, each on a thread, since
 * they may be for ranks that wait for each other. Those of one parent run one after another. */
typedef struct nccl_job {
    ncclResult_t (*run)(struct nccl_job *job);
    nccl_comm *made, *parent; /* held; either may be NULL */
    ncclUniqueId id;
    int color, key;
    bool has_id;
    int32_t *ranks; /* of the parent, which `made` is to have; owned */

    struct nccl_job *next, *then; /* the second is of the same parent */
    pthread_t thread;
    ncclResult_t result;
    nccl_message message;
} nccl_job;

/* Checks its arguments and does nothing more. */
ncclResult_t nccl_check(const nccl_call *call);

/* As one operation: each communicator's calls in their order, except that its transfers go as one
 * batch after its last call. Ranks may have listed the two kinds in different orders. */
ncclResult_t nccl_launch(const nccl_call *calls, size_t count);

ncclResult_t nccl_start_call(const nccl_call *call);

/* Takes over the job's references, and records its result as the creation of `made`. Unless that is
 * blocking, it goes on in the background, and the result here is ncclInProgress. */
ncclResult_t nccl_start_job(nccl_job job);

/* Returns `result`. A failure within a group is also that of its end, which then starts nothing. */
ncclResult_t nccl_in_group(ncclResult_t result);

/* Ends a level of the group as a failure. */
ncclResult_t nccl_fail_group(ncclResult_t result);

NCCL_API ncclResult_t ncclGroupStart(void);
NCCL_API ncclResult_t ncclGroupEnd(void);
