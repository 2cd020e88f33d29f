/* Making communicators: from an id, and by splitting one. */
#include <stdlib.h>

#include "nccl/group.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(mscc_unique_id), "ids pass through as they are");

NCCL_API ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    if (!id) return nccl_fail_null("uniqueId");
    nccl_introduce();
    return nccl_result_of(mscc_unique_id_create((mscc_unique_id *)id));
}
NCCL_ALIAS(ncclGetUniqueId);

/* Sets up the GPU too, so that no later call waits for a peer. */
static ncclResult_t join(nccl_job *job) {
    nccl_comm *comm = job->made;
    const nccl_config *wanted = &comm->wanted;
    const bool by_address = *wanted->address && !job->parent;
    const char *defaults[NCCL_MOST_DEFAULTS] = {0};
    for (size_t i = 0; *wanted->defaults[i]; i++) defaults[i] = wanted->defaults[i];
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = comm->rank,
                                       .world_size = comm->size,
                                       .id = by_address ? NULL : (const mscc_unique_id *)&job->id,
                                       .address = by_address ? wanted->address : NULL,
                                       .name = wanted->name,
                                       .host_id = *wanted->host_id ? wanted->host_id : NULL,
                                       .defaults = defaults,
                                       .cancel = (const int *)&comm->aborted};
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

/* A failure that is known by now leaves no handle. */
static ncclResult_t start_making(nccl_job job, ncclComm_t *out) {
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

enum { CURRENT_DEVICE = -1 };

static ncclResult_t init(const char *function, ncclComm_t *out, int size, const ncclUniqueId *id,
                         int rank, int device, const ncclConfig_t *config) {
    if (!out) return nccl_fail(ncclInvalidArgument, "%s: comm is NULL", function);
    *out = NULL;
    if (size < 1 || rank < 0 || rank >= size) {
        return nccl_fail(ncclInvalidArgument, "%s: there is no rank %d among %d", function, rank,
                         size);
    }
    nccl_config wanted;
    nccl_job job = {.run = join, .id = *id};
    nccl_introduce();
    NCCL_TRY(nccl_read_config(config, &wanted));
    if (device != CURRENT_DEVICE) *wanted.address = '\0'; /* all ranks are in this process */
    if (device == CURRENT_DEVICE) NCCL_TRY(nccl_result_of(mscc_current_device(&device)));
    NCCL_TRY(nccl_comm_new(device, &wanted, &job.made));
    job.made->rank = rank;
    job.made->size = size;
    return start_making(job, out);
}

NCCL_API ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    return nccl_in_group(init(__func__, comm, size, &id, rank, CURRENT_DEVICE, NULL));
}
NCCL_ALIAS(ncclCommInitRank);

NCCL_API ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                             const ncclConfig_t *config) {
    return nccl_in_group(init(__func__, comm, size, &id, rank, CURRENT_DEVICE, config));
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
    return nccl_in_group(init(__func__, comm, size, ids, rank, CURRENT_DEVICE, config));
}
NCCL_ALIAS(ncclCommInitRankScalable);

static ncclResult_t init_all(ncclComm_t *comms, int count, const int *devices) {
    ncclUniqueId id;
    NCCL_TRY(ncclGetUniqueId(&id));
    for (int rank = 0; rank < count; rank++) {
        const int device = devices ? devices[rank] : rank;
        if (device < 0)
            return nccl_fail(ncclInvalidArgument, "ncclCommInitAll: devlist has %d", device);
        NCCL_TRY(init("ncclCommInitAll", &comms[rank], count, &id, rank, device, NULL));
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

/* ---- Splitting ------------------------------------------------------------------------------- */

typedef struct claim {
    int32_t color, key;
} claim;

/* All ranks exchange colors and keys, and then the id that each color's first rank has made. */
static ncclResult_t agree_on_split(nccl_job *job, claim *claims, ncclUniqueId *ids) {
    nccl_comm *parent = job->parent;
    const int own = parent->rank;
    claims[own] = (claim){job->color, job->key};
    NCCL_TRY(nccl_comm_result(
        parent, mscc_all_gather(parent->core, &claims[own], claims, 2, MSCC_INT32, NULL)));
    int size = 0, rank = 0, first = own;
    for (int peer = parent->size; peer-- > 0;) {
        if (claims[peer].color != job->color) continue;
        size++;
        rank += claims[peer].key < job->key || (claims[peer].key == job->key && peer < own);
        first = peer;
    }
    /* Without an id the others fail too, but only if they get to see that. */
    const ncclResult_t made = job->made && first == own ? ncclGetUniqueId(&ids[own]) : ncclSuccess;
    NCCL_TRY(nccl_comm_result(
        parent, mscc_all_gather(parent->core, &ids[own], ids, sizeof *ids, MSCC_UINT8, NULL)));
    job->id = ids[first];
    if (job->made) {
        job->made->rank = rank;
        job->made->size = size;
    }
    return made;
}

static ncclResult_t split(nccl_job *job) {
    const size_t size = (size_t)job->parent->size;
    claim *claims = calloc(size, sizeof *claims);
    ncclUniqueId *ids = calloc(size, sizeof *ids);
    const ncclResult_t result =
        claims && ids ? agree_on_split(job, claims, ids) : nccl_fail_memory();
    free(claims);
    free(ids);
    return result == ncclSuccess && job->made ? join(job) : result;
}

static ncclResult_t start_split(ncclComm_t handle, int color, int key, ncclComm_t *out,
                                const ncclConfig_t *config) {
    NCCL_HOLD(parent, handle, "ncclCommSplit");
    if (!out) return nccl_fail(ncclInvalidArgument, "ncclCommSplit: newcomm is NULL");
    *out = NULL;
    NCCL_TRY(nccl_comm_check_open(parent, "ncclCommSplit"));
    nccl_config wanted = parent->wanted;
    nccl_job job = {.run = split, .color = color, .key = key};
    if (config) NCCL_TRY(nccl_read_config(config, &wanted));
    if (color != NCCL_NO_COLOR) NCCL_TRY(nccl_comm_new(parent->device, &wanted, &job.made));
    job.parent = nccl_comm_hold(parent);
    return job.made ? start_making(job, out) : nccl_start_job(job);
}

NCCL_API ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *out,
                                    const ncclConfig_t *config) {
    return nccl_in_group(start_split(comm, color, key, out, config));
}
NCCL_ALIAS(ncclCommSplit);
