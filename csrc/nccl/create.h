/* What the ways of making a communicator share. */
#pragma once

#include "nccl/group.h"

enum { NCCL_CURRENT_DEVICE = -1 };

NCCL_API ncclResult_t ncclGetUniqueId(ncclUniqueId *id);

/* All but how its ranks find each other. They point to `defaults`, which must start empty. */
mscc_comm_options nccl_options_of(const nccl_comm *comm, const char *defaults[NCCL_MOST_DEFAULTS]);

/* Creates `job->made` from the job's id or, if it has ranks, from its parent. Sets up the GPU too,
 * so that no later call waits for a peer. */
ncclResult_t nccl_join(nccl_job *job);

/* Starts a job that has `made`. A failure that is known by now leaves no handle. */
ncclResult_t nccl_start_making(nccl_job job, ncclComm_t *out);

/* With `may_use_address`, NCCL_COMM_ID takes the place of the id. */
ncclResult_t nccl_init(const char *function, ncclComm_t *out, int size, const ncclUniqueId *id,
                       int rank, int device, const ncclConfig_t *config, bool may_use_address);
