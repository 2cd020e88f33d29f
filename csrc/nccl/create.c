/* Making communicators from an id. */
#include "nccl/create.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(mscc_unique_id), "ids pass through as they are");

NCCL_API ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    if (!id) return nccl_fail_null("uniqueId");
    nccl_introduce();
    return nccl_result_of(mscc_unique_id_create((mscc_unique_id *)id));
}
NCCL_ALIAS(ncclGetUniqueId);

mscc_comm_options nccl_options_of(const nccl_comm *comm, const char *defaults[NCCL_MOST_DEFAULTS]) {
    const nccl_config *wanted = &comm->wanted;
    for (size_t i = 0; *wanted->defaults[i]; i++) defaults[i] = wanted->defaults[i];
    return (mscc_comm_options){.struct_size = sizeof(mscc_comm_options),
                               .rank = comm->rank,
                               .world_size = comm->size,
                               .name = wanted->name,
                               .host_id = *wanted->host_id ? wanted->host_id : NULL,
                               .defaults = defaults,
                               .cancel = (const int *)&comm->aborted};
}

ncclResult_t nccl_join(nccl_job *job) {
    nccl_comm *comm = job->made;
    const char *defaults[NCCL_MOST_DEFAULTS] = {0};
    mscc_comm_options options = nccl_options_of(comm, defaults);
    if (job->ranks) {
        options.parent = job->parent->core;
        options.parent_ranks = job->ranks;
    } else if (*comm->wanted.address && !job->parent) {
        options.address = comm->wanted.address;
    } else {
        options.id = (const mscc_unique_id *)&job->id;
    }
    mscc_comm *core = NULL;
    comm->is_joining = true;
    const mscc_status status = mscc_comm_create(&options, &core);
    comm->is_joining = false;
    NCCL_TRY(nccl_comm_result(comm, status));
    comm->core = core;
    if (comm->aborted) mscc_comm_abort(core); /* or else ncclCommAbort sees the core */
    const ncclResult_t result = nccl_comm_result(comm, mscc_comm_prepare(core, comm->device));
    if (result != ncclSuccess) mscc_comm_abort(core); /* peers may not know */
    return result;
}

ncclResult_t nccl_start_making(nccl_job job, ncclComm_t *out) {
    nccl_comm *comm = nccl_comm_hold(job.made);
    *out = comm->handle;
    const ncclResult_t result = nccl_start_job(job);
    if (nccl_is_failure(result)) {
        *out = NULL;
        nccl_comm_retire(comm);
    }
    nccl_comm_release(comm);
    return result;
}

ncclResult_t nccl_init(const char *function, ncclComm_t *out, int size, const ncclUniqueId *id,
                       int rank, int device, const ncclConfig_t *config, bool may_use_address) {
    if (!out) return nccl_fail(ncclInvalidArgument, "%s: comm is NULL", function);
    *out = NULL;
    if (size < 1 || rank < 0 || rank >= size) {
        return nccl_fail(ncclInvalidArgument, "%s: there is no rank %d among %d", function, rank,
                         size);
    }
    nccl_config wanted;
    nccl_job job = {.run = nccl_join, .id = *id};
    nccl_introduce();
    NCCL_TRY(nccl_read_config(config, &wanted));
    if (!may_use_address) *wanted.address = '\0';
    if (device == NCCL_CURRENT_DEVICE) NCCL_TRY(nccl_result_of(mscc_current_device(&device)));
    NCCL_TRY(nccl_comm_new(device, &wanted, &job.made));
    job.made->rank = rank;
    job.made->size = size;
    return nccl_start_making(job, out);
}

NCCL_API ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    return nccl_in_group(
        nccl_init(__func__, comm, size, &id, rank, NCCL_CURRENT_DEVICE, NULL, true));
}
NCCL_ALIAS(ncclCommInitRank);

NCCL_API ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                             const ncclConfig_t *config) {
    return nccl_in_group(
        nccl_init(__func__, comm, size, &id, rank, NCCL_CURRENT_DEVICE, config, true));
}
NCCL_ALIAS(ncclCommInitRankConfig);

/* One bootstrap root serves a group of any size, so the other ids go unused. */
NCCL_API ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int count,
                                               const ncclUniqueId *ids,
                                               const ncclConfig_t *config) {
    if (!ids || count < 1 || count > size) {
        return nccl_in_group(
            nccl_fail(ncclInvalidArgument, "%s: commIds must hold from 1 to nranks ids", __func__));
    }
    return nccl_in_group(
        nccl_init(__func__, comm, size, ids, rank, NCCL_CURRENT_DEVICE, config, true));
}
NCCL_ALIAS(ncclCommInitRankScalable);

static ncclResult_t init_all(ncclComm_t *comms, int count, const int *devices) {
    ncclUniqueId id;
    NCCL_TRY(ncclGetUniqueId(&id));
    for (int rank = 0; rank < count; rank++) {
        const int device = devices ? devices[rank] : rank;
        if (device < 0)
            return nccl_fail(ncclInvalidArgument, "ncclCommInitAll: devlist has %d", device);
        NCCL_TRY(nccl_init("ncclCommInitAll", &comms[rank], count, &id, rank, device, NULL, false));
    }
    return ncclSuccess;
}

NCCL_API ncclResult_t ncclCommAbort(ncclComm_t comm);

NCCL_API ncclResult_t ncclCommInitAll(ncclComm_t *comms, int count, const int *devices) {
    if (!comms || count < 1) {
        return nccl_in_group(
            nccl_fail(ncclInvalidArgument, "%s: comm is NULL, or ndev is below 1", __func__));
    }
    for (int rank = 0; rank < count; rank++) comms[rank] = NULL;
    ncclGroupStart();
    const ncclResult_t started = nccl_in_group(init_all(comms, count, devices));
    const ncclResult_t ended = ncclGroupEnd(), result = started != ncclSuccess ? started : ended;
    for (int rank = 0; nccl_is_failure(result) && rank < count; rank++) {
        ncclCommAbort(comms[rank]);
        comms[rank] = NULL;
    }
    return result;
}
NCCL_ALIAS(ncclCommInitAll);
