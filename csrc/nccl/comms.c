/* Asking about a communicator, and ending it. */
#include <string.h>
#include <unistd.h>

#include "nccl/group.h"

/* It is often a watchdog that asks, so a failed call goes on holding its stream until the abort. */
NCCL_API ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *error) {
    NCCL_HOLD(comm, handle, __func__);
    if (!error) return nccl_fail_null("asyncError");
    *error = comm->creation;
    if (*error == ncclSuccess) {
        *error = nccl_comm_result(comm, mscc_comm_peek(comm->core));
    } else if (*error != ncclInProgress) {
        nccl_own_message = comm->failure;
    }
    return ncclSuccess;
}
NCCL_ALIAS(ncclCommGetAsyncError);

#define QUERY(name, field)                                                \
    NCCL_API ncclResult_t name(ncclComm_t handle, int *answer) {          \
        NCCL_HOLD(comm, handle, __func__);                                \
        if (!answer) return nccl_fail_null("the place for the answer");   \
        if (comm->size == 0) return nccl_comm_check_open(comm, __func__); \
        *answer = comm->field;                                            \
        return ncclSuccess;                                               \
    }                                                                     \
    NCCL_ALIAS(name)

QUERY(ncclCommCount, size);
QUERY(ncclCommCuDevice, device);
QUERY(ncclCommUserRank, rank);

/* There is no device API, so every capability is false and every rank is a team of its own. */
NCCL_API ncclResult_t ncclCommQueryProperties(ncclComm_t handle, ncclCommProperties_t *given) {
    NCCL_HOLD(comm, handle, __func__);
    NCCL_TRY(nccl_comm_check_open(comm, __func__));
    if (!given) return nccl_fail_null("props");
    ncclCommProperties_t known = {0};
    NCCL_TRY(nccl_read_stamped(&known.stamp, sizeof known.stamp, given));
    known.rank = comm->rank;
    known.size = known.local_teams = comm->size;
    known.device = comm->device;
    known.nvml_device = -1;
    known.hash = mscc_comm_hash(comm->core);
    const size_t bytes = known.stamp.size;
    memset(given, 0, bytes);
    memcpy(given, &known, bytes < sizeof known ? bytes : sizeof known);
    return ncclSuccess;
}
NCCL_ALIAS(ncclCommQueryProperties);

static mscc_status finish_calls(mscc_comm *core) {
    mscc_comm_close(core, -1);
    return mscc_comm_drain(core, -1);
}

static ncclResult_t drain(nccl_job *job) {
    return nccl_comm_result(job->parent, finish_calls(job->parent->core));
}

static ncclResult_t finalize(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    NCCL_HOLD(comm, handle, "ncclCommFinalize");
    NCCL_TRY(nccl_comm_check_open(comm, "ncclCommFinalize"));
    comm->finalized = true;
    return nccl_start_job((nccl_job){.run = drain, .parent = nccl_comm_hold(comm)});
}

NCCL_API ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    return nccl_in_group(finalize(comm));
}
NCCL_ALIAS(ncclCommFinalize);

/* The handle stays good while calls are pending, so that another thread can still abort them. A
 * failure that the program has not been told of is returned here. */
NCCL_API ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    NCCL_HOLD(comm, handle, __func__);
    if (comm->creation == ncclInProgress) return nccl_comm_check_open(comm, __func__);
    const mscc_status status = comm->creation == ncclSuccess ? finish_calls(comm->core) : MSCC_OK;
    nccl_comm_retire(comm);
    return comm->has_told || comm->aborted ? ncclSuccess : nccl_result_of(status);
}
NCCL_ALIAS(ncclCommDestroy);

NCCL_API ncclResult_t ncclCommAbort(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    NCCL_HOLD(comm, handle, __func__);
    comm->aborted = true;
    mscc_comm_abort(comm->core);
    while (comm->is_joining) usleep(1000); /* it may be holding a port that the next one needs */
    nccl_comm_retire(comm);
    return ncclSuccess;
}
NCCL_ALIAS(ncclCommAbort);
