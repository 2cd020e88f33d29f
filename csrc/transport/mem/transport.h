/* How one kind of memory is shared between the ranks of a node. The core asks a transport what it
 * can do, never which one it is. `device` is a CUDA ordinal, which host memory ignores. */
#pragma once

#include <stdbool.h>

#include "mscc.h"

enum { MSCC_MAX_GPUS = 64 };

/* Scratch that the library makes. It has no name, and lives until its last user releases it. */
typedef struct mscc_segment {
    char *base; /* as this transport's engine addresses it */
    size_t bytes;
    int device;
    void *host_base;
    bool is_vacant; /* on a GPU: it has given its memory back, and kept its addresses */
} mscc_segment;

/* One of the user's allocations. No two in the life of a process have the same id. */
typedef struct mscc_allocation {
    uint64_t id, base, bytes;
} mscc_allocation;

/* What another process needs to map an allocation. */
typedef struct mscc_handle {
    uint64_t base; /* in the owner's process */
    int64_t device;
    unsigned char opaque[64];
    /* Instead of `opaque`, for our own allocator's memory. The descriptor is sent separately. */
    uint64_t bytes;
    int64_t descriptor;
} mscc_handle;

/* -1 if it has none. Whoever has a handle closes it. */
int mscc_handle_descriptor(const mscc_handle *handle);
void mscc_handle_close(mscc_handle *handle);

typedef struct mscc_transport {
    const char *name;

    /* Makes at least `bytes` zeroed bytes, and a descriptor for peers that the caller closes. This
     * and the next take a zeroed segment, or a vacant one. */
    mscc_status (*create)(int device, size_t bytes, mscc_segment *segment, int *descriptor);
    /* Maps a segment that a peer made with the same `bytes`. Leaves the descriptor open. */
    mscc_status (*attach)(int device, size_t bytes, int descriptor, mscc_segment *segment);
    /* Accepts a zeroed segment. */
    void (*release)(mscc_segment *segment);

    /* The rest is for users' allocations, and is NULL in a transport that only makes scratch. */

    /* The allocation that holds `address`. False if there is none, or peers cannot map it. */
    bool (*identify)(int device, uint64_t address, mscc_allocation *allocation);
    mscc_status (*export_handle)(int device, const mscc_allocation *allocation,
                                 mscc_handle *handle);
    /* Maps what a peer exported. `same_process` says that the peer is a thread of this process;
     * then the import needs no closing, unless the handle has a descriptor. */
    mscc_status (*import_handle)(int device, const mscc_handle *handle, bool same_process,
                                 uint64_t *address);
    /* Closes an import from another process. May wait for all work on the device. */
    void (*close_import)(int device, uint64_t address);
} mscc_transport;

extern const mscc_transport mscc_shm;        /* host memory, for host threads */
extern const mscc_transport mscc_cuda_ipc;   /* GPU memory, for kernels */
extern const mscc_transport mscc_pinned_shm; /* host memory, for GPUs without peer access */
