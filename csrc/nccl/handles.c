#include "nccl/handles.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct nccl_entry {
    struct nccl_entry *next;
    nccl_kind kind;
    int number;
    nccl_item item;
} nccl_entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static nccl_comm *comms;
static uintptr_t comms_made;
static unsigned items_made;

ncclResult_t nccl_comm_new(int device, const nccl_config *wanted, nccl_comm **out) {
    nccl_comm *comm = calloc(1, sizeof *comm);
    if (!comm) return nccl_fail_memory();
    comm->device = device;
    comm->wanted = *wanted;
    comm->creation = ncclInProgress;
    comm->refcount = 2;
    pthread_mutex_lock(&lock);
    comm->handle = (ncclComm_t)(++comms_made * _Alignof(max_align_t));
    comm->next = comms;
    comms = comm;
    pthread_mutex_unlock(&lock);
    *out = comm;
    return ncclSuccess;
}

ncclResult_t nccl_comm_find(ncclComm_t handle, const char *function, nccl_comm **out) {
    pthread_mutex_lock(&lock);
    nccl_comm *comm = comms;
    while (comm && comm->handle != handle) comm = comm->next;
    if (comm) comm->refcount++;
    pthread_mutex_unlock(&lock);
    *out = comm;
    if (comm) return ncclSuccess;
    return nccl_fail(ncclInvalidArgument, "%s: comm is %s", function,
                     handle ? "not a communicator, or has been destroyed" : "NULL");
}

nccl_comm *nccl_comm_hold(nccl_comm *comm) {
    pthread_mutex_lock(&lock);
    comm->refcount++;
    pthread_mutex_unlock(&lock);
    return comm;
}

void nccl_comm_release(nccl_comm *comm) {
    if (!comm) return;
    pthread_mutex_lock(&lock);
    const bool last = --comm->refcount == 0;
    pthread_mutex_unlock(&lock);
    if (!last) return;
    mscc_comm_destroy(comm->core);
    for (nccl_entry *entry; (entry = comm->entries); free(entry)) comm->entries = entry->next;
    free(comm);
}

void nccl_comm_retire(nccl_comm *comm) {
    pthread_mutex_lock(&lock);
    nccl_comm **at = &comms;
    while (*at && *at != comm) at = &(*at)->next;
    if (*at) {
        *at = comm->next;
        comm->refcount--;
    }
    pthread_mutex_unlock(&lock);
}

ncclResult_t nccl_comm_check_open(const nccl_comm *comm, const char *function) {
    if (!comm->revoked) return nccl_comm_check_parent(comm, function);
    return nccl_fail(ncclInvalidUsage, "%s: the communicator has been revoked", function);
}

ncclResult_t nccl_comm_check_parent(const nccl_comm *comm, const char *function) {
    const ncclResult_t creation = comm->creation;
    if (creation == ncclSuccess && !comm->finalized) return ncclSuccess;
    return nccl_fail(ncclInvalidUsage, "%s: the communicator %s", function,
                     creation == ncclSuccess ? "has been finalized"
                     : creation == ncclInProgress
                         ? "is not ready; end the group, or poll ncclCommGetAsyncError first"
                         : "could not be created");
}

ncclResult_t nccl_comm_result(nccl_comm *comm, mscc_status status) {
    if (status > MSCC_ERR_UNSUPPORTED) comm->has_told = true;
    return nccl_result_of(status);
}

ncclResult_t nccl_item_add(nccl_comm *comm, nccl_kind kind, nccl_item item, int *number) {
    nccl_entry *entry = malloc(sizeof *entry);
    if (!entry) return nccl_fail_memory();
    pthread_mutex_lock(&lock);
    *number = NCCL_BUILT_IN_OPS + (int)(items_made++ % (1u << 30));
    *entry = (nccl_entry){comm->entries, kind, *number, item};
    comm->entries = entry;
    pthread_mutex_unlock(&lock);
    return ncclSuccess;
}

bool nccl_item_find(nccl_comm *comm, nccl_kind kind, intptr_t number, bool remove,
                    nccl_item *item) {
    pthread_mutex_lock(&lock);
    nccl_entry **at = &comm->entries;
    while (*at && ((*at)->kind != kind || (*at)->number != number)) at = &(*at)->next;
    nccl_entry *entry = *at;
    const bool found = entry != NULL;
    if (found) *item = entry->item;
    if (found && remove) {
        *at = entry->next;
        free(entry);
    }
    pthread_mutex_unlock(&lock);
    return found;
}
