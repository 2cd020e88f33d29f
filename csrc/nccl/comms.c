/* Asking about a communicator, suspending it, and ending it. */
#include <string.h>
#include <unistd.h>

#include "nccl/group.h"

/* It is often a watchdog that asks, so a failed call goes on holding its stream until the abort. */
NCCL_API ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *error) {
    NCCL_HOLD(comm, handle, __func__);
    if (!error) return nccl_fail_null("asyncError");
    *error = comm->creation;
    if (comm->revoked) return ncclSuccess;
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

static ncclResult_t suspend(nccl_job *job) {
    return nccl_comm_result(job->parent, mscc_comm_suspend(job->parent->core));
}

static ncclResult_t resume(nccl_job *job) {
    return nccl_comm_result(job->parent, mscc_comm_resume(job->parent->core));
}

static ncclResult_t start_on(ncclComm_t handle, const char *function,
                             ncclResult_t (*run)(nccl_job *)) {
    NCCL_HOLD(comm, handle, function);
    NCCL_TRY(nccl_comm_check_open(comm, function));
    return nccl_start_job((nccl_job){.run = run, .parent = nccl_comm_hold(comm)});
}

NCCL_API ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
    if (flags == NCCL_SUSPENDS_MEMORY) return nccl_in_group(start_on(comm, __func__, suspend));
    return nccl_in_group(
        nccl_fail(ncclInvalidArgument, "%s: flags must be NCCL_SUSPEND_MEM", __func__));
}
NCCL_ALIAS(ncclCommSuspend);

NCCL_API ncclResult_t ncclCommResume(ncclComm_t comm) {
    return nccl_in_group(start_on(comm, __func__, resume));
}
NCCL_ALIAS(ncclCommResume);

NCCL_API ncclResult_t ncclCommMemStats(ncclComm_t handle, int statistic, uint64_t *value) {
    NCCL_HOLD(comm, handle, __func__);
    NCCL_TRY(nccl_comm_check_parent(comm, __func__));
    if (!value) return nccl_fail_null("value");
    if (statistic < 0 || statistic > NCCL_STAT_TOTAL)
        return nccl_fail(ncclInvalidArgument, "%s: there is no statistic %d", __func__, statistic);
    const mscc_gpu_memory memory = mscc_comm_gpu_memory(comm->core);
    const uint64_t values[] = {[NCCL_STAT_SUSPENDABLE] = memory.suspendable,
                               [NCCL_STAT_SUSPENDED] = memory.suspended,
                               [NCCL_STAT_PERSISTENT] = memory.persistent,
                               [NCCL_STAT_TOTAL] = memory.suspendable + memory.persistent};
    *value = values[statistic];
    return ncclSuccess;
}
NCCL_ALIAS(ncclCommMemStats);

/* The aborted calls' kernels leave by themselves, without waiting for any peer. */
NCCL_API ncclResult_t ncclCommRevoke(ncclComm_t handle, int flags) {
    if (!handle) return ncclSuccess;
    NCCL_HOLD(comm, handle, __func__);
    if (flags != 0) return nccl_fail(ncclInvalidArgument, "%s: revokeFlags must be 0", __func__);
    NCCL_TRY(nccl_comm_check_open(comm, __func__));
    comm->revoked = true;
    mscc_comm_abort(comm->core);
    return ncclSuccess;
}
NCCL_ALIAS(ncclCommRevoke);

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
    return comm->has_told || comm->aborted || comm->revoked ? ncclSuccess : nccl_result_of(status);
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
