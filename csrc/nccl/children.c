/* Making a communicator from another: by splitting, shrinking or growing it. */
#include <stdlib.h>

#include "nccl/create.h"

enum { KEY_OF_STAND_IN = 1 }; /* a shrunken communicator's is 0 */

/* Makes `job.made` with the parent's configuration, unless there is another. */
static ncclResult_t start_child(nccl_job job, nccl_comm *parent, int rank, int size,
                                const ncclConfig_t *config, ncclComm_t *out) {
    nccl_config wanted = parent->wanted;
    ncclResult_t result = config ? nccl_read_config(config, &wanted) : ncclSuccess;
    if (result == ncclSuccess) result = nccl_comm_new(parent->device, &wanted, &job.made);
    if (result != ncclSuccess) {
        free(job.ranks);
        return result;
    }
    job.made->rank = rank;
    job.made->size = size;
    job.parent = nccl_comm_hold(parent);
    return nccl_start_making(job, out);
}

static ncclResult_t check_child(const nccl_comm *parent, const char *function, ncclComm_t *out) {
    if (!out) return nccl_fail(ncclInvalidArgument, "%s: newcomm is NULL", function);
    *out = NULL;
    return nccl_comm_check_parent(parent, function);
}

/* A parent that has been revoked carries no calls, so a child with the same ranks stands in. */
static mscc_status make_stand_in(const nccl_comm *parent, mscc_comm **out) {
    int32_t *ranks = malloc((size_t)parent->size * sizeof *ranks);
    for (int rank = 0; ranks && rank < parent->size; rank++) ranks[rank] = rank;
    const char *defaults[NCCL_MOST_DEFAULTS] = {0};
    mscc_comm_options options = nccl_options_of(parent, defaults);
    options.parent = parent->core;
    options.parent_ranks = ranks;
    options.key = KEY_OF_STAND_IN;
    const mscc_status status = mscc_comm_create(&options, out);
    free(ranks);
    return status;
}

/* `agree` makes host collectives of the parent's ranks. Then the child, if any, joins. */
static ncclResult_t agree_and_join(nccl_job *job, ncclResult_t (*agree)(nccl_job *, mscc_comm *)) {
    mscc_comm *stand_in = NULL;
    if (job->parent->revoked) NCCL_TRY(nccl_result_of(make_stand_in(job->parent, &stand_in)));
    const ncclResult_t result = agree(job, stand_in ? stand_in : job->parent->core);
    mscc_comm_destroy(stand_in);
    return result == ncclSuccess && job->made ? nccl_join(job) : result;
}

/* In place. */
static ncclResult_t all_gather(const nccl_job *job, mscc_comm *core, void *all, size_t bytes) {
    const char *own = (char *)all + (size_t)job->parent->rank * bytes;
    return nccl_comm_result(job->parent, mscc_all_gather(core, own, all, bytes, MSCC_UINT8, NULL));
}

/* ---- Splitting ------------------------------------------------------------------------------- */

typedef struct claim {
    int32_t color, key;
} claim;

/* All ranks exchange colors and keys, and then the id that each color's first rank has made. */
static ncclResult_t exchange_claims(nccl_job *job, mscc_comm *core, claim *claims,
                                    ncclUniqueId *ids) {
    const int own = job->parent->rank;
    claims[own] = (claim){job->color, job->key};
    NCCL_TRY(all_gather(job, core, claims, sizeof *claims));
    int size = 0, rank = 0, first = own;
    for (int peer = job->parent->size; peer-- > 0;) {
        if (claims[peer].color != job->color) continue;
        size++;
        rank += claims[peer].key < job->key || (claims[peer].key == job->key && peer < own);
        first = peer;
    }
    /* Without an id the others fail too, but only if they get to see that. */
    const ncclResult_t made = job->made && first == own ? ncclGetUniqueId(&ids[own]) : ncclSuccess;
    NCCL_TRY(all_gather(job, core, ids, sizeof *ids));
    job->id = ids[first];
    if (job->made) {
        job->made->rank = rank;
        job->made->size = size;
    }
    return made;
}

static ncclResult_t agree_on_split(nccl_job *job, mscc_comm *core) {
    const size_t size = (size_t)job->parent->size;
    claim *claims = calloc(size, sizeof *claims);
    ncclUniqueId *ids = calloc(size, sizeof *ids);
    const ncclResult_t result =
        claims && ids ? exchange_claims(job, core, claims, ids) : nccl_fail_memory();
    free(claims);
    free(ids);
    return result;
}

static ncclResult_t split(nccl_job *job) {
    return agree_and_join(job, agree_on_split);
}

static ncclResult_t start_split(ncclComm_t handle, int color, int key, ncclComm_t *out,
                                const ncclConfig_t *config) {
    NCCL_HOLD(parent, handle, "ncclCommSplit");
    NCCL_TRY(check_child(parent, "ncclCommSplit", out));
    nccl_job job = {.run = split, .color = color, .key = key};
    if (color != NCCL_NO_COLOR) return start_child(job, parent, 0, 0, config, out);
    job.parent = nccl_comm_hold(parent);
    return nccl_start_job(job);
}

NCCL_API ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *out,
                                    const ncclConfig_t *config) {
    return nccl_in_group(start_split(comm, color, key, out, config));
}
NCCL_ALIAS(ncclCommSplit);

/* ---- Shrinking ------------------------------------------------------------------------------- */

static ncclResult_t check_excluded(const nccl_comm *parent, const int *excluded, int count,
                                   int flags) {
    if (!excluded || count < 1 || (flags & ~NCCL_SHRINK_ABORTS)) {
        return nccl_fail(ncclInvalidArgument,
                         "ncclCommShrink: excludeRanksList is empty, or shrinkFlags is unknown");
    }
    for (const int *rank = excluded; rank < excluded + count; rank++) {
        if (*rank >= 0 && *rank < parent->size && *rank != parent->rank) continue;
        return nccl_fail(
            ncclInvalidArgument, "ncclCommShrink: excludeRanksList has %d, which is %s", *rank,
            *rank == parent->rank ? "the caller; excluded ranks make no call" : "no rank");
    }
    return ncclSuccess;
}

static ncclResult_t start_shrink(ncclComm_t handle, const int *excluded, int count, ncclComm_t *out,
                                 const ncclConfig_t *config, int flags) {
    NCCL_HOLD(parent, handle, "ncclCommShrink");
    NCCL_TRY(check_child(parent, "ncclCommShrink", out));
    NCCL_TRY(check_excluded(parent, excluded, count, flags));
    int32_t *ranks = calloc((size_t)parent->size, sizeof *ranks); /* first marks, then the list */
    if (!ranks) return nccl_fail_memory();
    for (int i = 0; i < count; i++) ranks[excluded[i]] = true;
    int size = 0, own = 0;
    for (int rank = 0; rank < parent->size; rank++) {
        if (rank == parent->rank) own = size;
        if (!ranks[rank]) ranks[size++] = rank;
    }
    if (flags & NCCL_SHRINK_ABORTS) {
        parent->has_told = true;
        mscc_comm_abort(parent->core);
    }
    return start_child((nccl_job){.run = nccl_join, .ranks = ranks}, parent, own, size, config,
                       out);
}

NCCL_API ncclResult_t ncclCommShrink(ncclComm_t comm, const int *excluded, int count,
                                     ncclComm_t *out, const ncclConfig_t *config, int flags) {
    return nccl_in_group(start_shrink(comm, excluded, count, out, config, flags));
}
NCCL_ALIAS(ncclCommShrink);

/* ---- Growing --------------------------------------------------------------------------------- */

NCCL_API ncclResult_t ncclCommGetUniqueId(ncclComm_t handle, ncclUniqueId *id) {
    NCCL_HOLD(comm, handle, __func__);
    NCCL_TRY(nccl_comm_check_parent(comm, __func__));
    return ncclGetUniqueId(id);
}
NCCL_ALIAS(ncclCommGetUniqueId);

/* Of the existing ranks, one is enough to have been given the id. */
static ncclResult_t agree_on_id(nccl_job *job, mscc_comm *core) {
    nccl_comm *parent = job->parent;
    int32_t holder = job->has_id ? parent->rank : parent->size;
    NCCL_TRY(nccl_comm_result(
        parent, mscc_all_reduce(core, &holder, &holder, 1, MSCC_INT32, MSCC_MIN, NULL)));
    if (holder == parent->size)
        return nccl_fail(ncclInvalidArgument, "ncclCommGrow: no existing rank has given uniqueId");
    return nccl_comm_result(
        parent, mscc_broadcast(core, &job->id, &job->id, sizeof job->id, MSCC_UINT8, holder, NULL));
}

static ncclResult_t grow(nccl_job *job) {
    return agree_and_join(job, agree_on_id);
}

static ncclResult_t start_growing(ncclComm_t handle, int size, const ncclUniqueId *id, int rank,
                                  ncclComm_t *out, const ncclConfig_t *config) {
    if (!handle && !id)
        return nccl_fail(ncclInvalidArgument, "ncclCommGrow: a new rank needs uniqueId");
    if (!handle)
        return nccl_init("ncclCommGrow", out, size, id, rank, NCCL_CURRENT_DEVICE, config, false);
    NCCL_HOLD(parent, handle, "ncclCommGrow");
    NCCL_TRY(check_child(parent, "ncclCommGrow", out));
    if (size <= parent->size || rank != -1) {
        return nccl_fail(
            ncclInvalidArgument,
            "ncclCommGrow: nRanks must be more than %d, and an existing rank gives -1 as rank",
            parent->size);
    }
    const nccl_job job = {.run = grow, .id = id ? *id : (ncclUniqueId){{0}}, .has_id = id != NULL};
    return start_child(job, parent, parent->rank, size, config, out);
}

NCCL_API ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
                                   ncclComm_t *out, const ncclConfig_t *config) {
    return nccl_in_group(start_growing(comm, size, id, rank, out, config));
}
NCCL_ALIAS(ncclCommGrow);
