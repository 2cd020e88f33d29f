/* What stands behind an ncclComm_t. A handle is a number that is never used twice, so one that is
 * stale or another library's gets an error. Each call holds the communicator while it uses it, so
 * another thread may abort it at any time. */
#pragma once

#include <stdatomic.h>

#include "nccl/variables.h"

/* What a communicator has handed out. */
typedef enum nccl_kind { NCCL_REDUCTION, NCCL_REGISTRATION, NCCL_WINDOW } nccl_kind;

typedef struct nccl_item {
    void *at;                /* a buffer, or a factor on the GPU */
    unsigned char factor[8]; /* or else the factor itself */
    ncclDataType_t dtype;
} nccl_item;

typedef struct nccl_comm {
    ncclComm_t handle;
    int device;
    nccl_config wanted;
    atomic_int rank, size;
    _Atomic(mscc_comm *) core;     /* NULL until the bootstrap is over */
    _Atomic ncclResult_t creation; /* ncclInProgress, and then how it ended */
    nccl_message failure;          /* written before that */
    atomic_int aborted;
    atomic_bool finalized, revoked, is_joining;
    atomic_bool has_told; /* the program has been told that the core has failed */

    /* Under the lock of handles.c. */
    struct nccl_comm *next;
    int refcount; /* the list of handles holds one */
    struct nccl_entry *entries;
} nccl_comm;

/* Both give the caller a reference. `function` is for the message. */
ncclResult_t nccl_comm_new(int device, const nccl_config *wanted, nccl_comm **comm);
ncclResult_t nccl_comm_find(ncclComm_t handle, const char *function, nccl_comm **comm);

nccl_comm *nccl_comm_hold(nccl_comm *comm);

/* The last one destroys it. Accepts NULL. */
void nccl_comm_release(nccl_comm *comm);

/* Its handle is no longer good. The caller holds a reference. */
void nccl_comm_retire(nccl_comm *comm);

/* Whether calls can be made on it. The second also accepts one that has been revoked, from which
 * others can still be made. */
ncclResult_t nccl_comm_check_open(const nccl_comm *comm, const char *function);
ncclResult_t nccl_comm_check_parent(const nccl_comm *comm, const char *function);

/* nccl_result_of, for a call on its core. */
ncclResult_t nccl_comm_result(nccl_comm *comm, mscc_status status);

static inline void nccl_let_go(nccl_comm **comm) {
    nccl_comm_release(*comm);
}

/* Declares `comm`, and holds it until the end of the block. */
#define NCCL_HOLD(comm, handle, function)                         \
    __attribute__((cleanup(nccl_let_go))) nccl_comm *comm = NULL; \
    NCCL_TRY(nccl_comm_find(handle, function, &(comm)))

/* An item's number is at least NCCL_BUILT_IN_OPS. Finding copies it, and may also remove it. */
ncclResult_t nccl_item_add(nccl_comm *comm, nccl_kind kind, nccl_item item, int *number);
bool nccl_item_find(nccl_comm *comm, nccl_kind kind, intptr_t number, bool remove, nccl_item *item);
