/* Binding and mapping block until all GPUs have been added, and a multicast access is undefined
 * until all have bound. So the ranks vote after each step, and none goes on if one has failed. */
#include "engine/cuda/multicast.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "comm/oob.h"
#include "engine/cuda/module.h"
#include "transport/cuda/multicast_support.h"
#include "transport/mem/heap.h"

enum { LEAST_GRANULARITY, BEST_GRANULARITY }; /* CUmulticastGranularity_flags, from CUDA 12.1 on */

typedef struct vote {
    uint64_t bytes;
    CUuuid gpu;
    char objection[240];
} vote;

static int first_of(const mscc_local_group *group) {
    return __builtin_ctz(group->local_ranks);
}

static mscc_status count_votes(const mscc_local_group *group, const vote votes[]) {
    const int *ranks = group->comm->local_to_rank, first = first_of(group);
    MSCC_FOR_RANKS (local_rank, group->local_ranks) {
        if (!*votes[local_rank].objection) continue;
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "rank %d cannot use multicast: %.239s",
                         ranks[local_rank], votes[local_rank].objection);
    }
    MSCC_FOR_RANKS (local_rank, group->local_ranks) {
        if (votes[local_rank].bytes != votes[first].bytes) {
            return mscc_fail(MSCC_ERR_UNSUPPORTED, "rank %d binds %zu bytes, but rank %d %zu",
                             ranks[first], (size_t)votes[first].bytes, ranks[local_rank],
                             (size_t)votes[local_rank].bytes);
        }
        MSCC_FOR_RANKS (other, group->local_ranks & ((1u << local_rank) - 1)) {
            if (memcmp(&votes[local_rank].gpu, &votes[other].gpu, sizeof(CUuuid)) != 0) continue;
            return mscc_fail(MSCC_ERR_UNSUPPORTED,
                             "rank %d and rank %d share a GPU, and multicast needs one for each",
                             ranks[other], ranks[local_rank]);
        }
    }
    return MSCC_OK;
}

/* `status` is this rank's outcome of a step. The first rank's `*descriptor` goes to all, and each
 * closes its own. */
static mscc_status agree(const mscc_local_group *group, mscc_status status, uint64_t bytes,
                         int *descriptor) {
    mscc_comm *comm = group->comm;
    const uint64_t oob_tag = mscc_tagged(MSCC_TAGS_OF_SWITCHES, (int)group->local_ranks);
    vote own = {.bytes = bytes}, votes[MSCC_MAX_RANKS];
    mscc_cu.DeviceGetUuid(&own.gpu, group->gpu->device);
    if (status != MSCC_OK)
        snprintf(own.objection, sizeof own.objection, "%.239s", mscc_last_error());
    MSCC_FOR_RANKS (local_rank, group->local_ranks) {
        mscc_oob_send(comm, comm->local_to_rank[local_rank], oob_tag, &own, sizeof own,
                      descriptor ? *descriptor : -1);
    }
    MSCC_FOR_RANKS (local_rank, group->local_ranks) {
        const bool brings =
            (int)local_rank == first_of(group) && (int)local_rank != comm->local_rank;
        MSCC_TRY(mscc_oob_recv(comm, comm->local_to_rank[local_rank], oob_tag, &votes[local_rank],
                               sizeof own, brings ? descriptor : NULL));
    }
    return count_votes(group, votes);
}

/* ---- Binding --------------------------------------------------------------------------------- */

static mscc_status create(const mscc_local_group *group, void *data, size_t bytes,
                          mscc_multicast *made, size_t *granule, int *descriptor) {
    mscc_multicast_properties properties = {
        .devices = (unsigned)__builtin_popcount(group->local_ranks),
        .bytes = bytes,
        .handle_types = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
    mscc_allocation allocation;
    size_t least = 0;
    MSCC_TRY(MSCC_CU(MulticastGetGranularity, &least, &properties, LEAST_GRANULARITY));
    MSCC_TRY(MSCC_CU(MulticastGetGranularity, granule, &properties, BEST_GRANULARITY));
    /* The object takes only addresses, so it has the size that the driver runs fastest. */
    made->bytes = properties.bytes = mscc_round_up(bytes, *granule);
    made->bound_bytes = mscc_round_up(bytes, least);
    if (!mscc_heap_identify(made->device, (uint64_t)data, &allocation) ||
        allocation.base != (uint64_t)data || bytes == 0 || bytes > allocation.bytes ||
        made->bound_bytes > allocation.bytes || allocation.base % least != 0) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "the memory must be the start of a RawGpuBuffer (mscc_alloc) on its GPU, "
                         "in whole pages of %zu bytes",
                         least);
    }
    made->holds_heap = mscc_heap_hold(data);
    made->channel.local = (mscc_span){data, bytes};
    if (group->comm->local_rank != first_of(group)) return MSCC_OK;
    MSCC_TRY(MSCC_CU(MulticastCreate, &made->object, &properties));
    return MSCC_CU(MemExportToShareableHandle, descriptor, made->object,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

static mscc_status join(const mscc_local_group *group, int descriptor, mscc_multicast *made) {
    if (group->comm->local_rank != first_of(group)) {
        MSCC_TRY(MSCC_CU(MemImportFromShareableHandle, &made->object, (void *)(intptr_t)descriptor,
                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    }
    return MSCC_CU(MulticastAddDevice, made->object, group->gpu->device);
}

static mscc_status bind_and_map(const mscc_gpu *gpu, size_t granule, mscc_multicast *made) {
    CUdeviceptr base = 0;
    MSCC_TRY(MSCC_CU(MulticastBindAddr, made->object, 0, (CUdeviceptr)made->channel.local.data,
                     made->bound_bytes, 0));
    made->is_bound = true;
    MSCC_TRY(MSCC_CU(MemAddressReserve, &base, made->bytes, granule, 0, 0));
    made->channel.multicast = (char *)base;
    MSCC_TRY(MSCC_CU(MemMap, base, made->bytes, 0, made->object, 0));
    made->is_mapped = true;
    return mscc_gpu_grant_access(gpu, base, made->bytes);
}

mscc_status mscc_multicast_bind(const mscc_local_group *group, void *data, size_t bytes,
                                mscc_multicast *made) {
    size_t granule = 0;
    int descriptor = -1;
    made->device = group->gpu->ordinal;
    mscc_status status = create(group, data, bytes, made, &granule, &descriptor);
    status = agree(group, status, bytes, &descriptor);
    if (status == MSCC_OK) status = agree(group, join(group, descriptor, made), 0, NULL);
    if (descriptor >= 0) close(descriptor);
    MSCC_TRY(status);
    return agree(group, bind_and_map(group->gpu, granule, made), 0, NULL);
}

void mscc_multicast_release(mscc_multicast *made) {
    if (!made->holds_heap) return;
    MSCC_GUARD(guard, made->device);
    if (!guard.gpu) return;
    const CUdeviceptr base = (CUdeviceptr)made->channel.multicast;
    if (made->is_mapped) mscc_cu.MemUnmap(base, made->bytes);
    if (base != 0) mscc_cu.MemAddressFree(base, made->bytes);
    if (made->is_bound)
        mscc_cu.MulticastUnbind(made->object, guard.gpu->device, 0, made->bound_bytes);
    if (made->object != 0) mscc_cu.MemRelease(made->object);
    mscc_heap_drop(made->channel.local.data);
    *made = (mscc_multicast){0};
}

/* ---- The data check: each rank adds up one vector of all, and stores it to all ----------------
 */

enum { FLOATS = MSCC_VECTOR / sizeof(float) };
typedef float pattern[MSCC_MAX_RANKS][FLOATS];

static float value_of(uint32_t holder, uint32_t vector, uint32_t i) {
    return (float)((holder + 1) * (vector * FLOATS + i + 1));
}

static mscc_status lay_out(const mscc_local_group *group, const mscc_multicast *made) {
    pattern values = {{0}};
    MSCC_FOR_RANKS (vector, group->local_ranks) {
        for (uint32_t i = 0; i < FLOATS; i++)
            values[vector][i] = value_of(group->comm->local_rank, vector, i);
    }
    return mscc_gpu_copy(group->gpu, made->channel.local.data, values, sizeof values);
}

static mscc_status probe(const mscc_local_group *group, mscc_multicast *made) {
    const mscc_module *module = NULL;
    const mscc_launch launch = {
        .kernel = mscc_switch_probe, .blocks = 1, .threads = 1, .stream = group->gpu->stream};
    uint64_t offset = (uint64_t)group->comm->local_rank * MSCC_VECTOR;
    MSCC_TRY(mscc_module_load(group->gpu, &module));
    MSCC_TRY(mscc_module_launch(module, launch, (void *[]){&made->channel, &offset}));
    return MSCC_CU(StreamSynchronize, group->gpu->stream);
}

static mscc_status inspect(const mscc_local_group *group, const mscc_multicast *made) {
    pattern values;
    MSCC_TRY(mscc_gpu_copy(group->gpu, values, made->channel.local.data, sizeof values));
    MSCC_FOR_RANKS (vector, group->local_ranks) {
        for (uint32_t i = 0; i < FLOATS; i++) {
            float sum = 0;
            MSCC_FOR_RANKS (holder, group->local_ranks) sum += value_of(holder, vector, i);
            if (values[vector][i] == sum) continue;
            return mscc_fail(
                MSCC_ERR_UNSUPPORTED,
                "its data check found %g in place of %g; check the fabric manager, and "
                "that libmscc was built for sm_90 or later with CUDA 12.2 or later",
                values[vector][i], sum);
        }
    }
    return mscc_gpu_zero(group->gpu, made->channel.local.data, sizeof values);
}

mscc_status mscc_multicast_open(const mscc_local_group *group, size_t bytes, mscc_multicast *made) {
    mscc_segment memory = {0};
    mscc_status status = mscc_gpu_check_multicast(group->gpu->ordinal);
    if (status == MSCC_OK)
        status = mscc_heap_alloc(&mscc_cuda_ipc, group->gpu->ordinal, bytes, &memory);
    status = agree(group, status, 0, NULL);
    if (status == MSCC_OK) status = mscc_multicast_bind(group, memory.base, bytes, made);
    if (memory.base) mscc_heap_free(memory.base);
    MSCC_TRY(status);
    MSCC_TRY(agree(group, lay_out(group, made), 0, NULL));
    MSCC_TRY(agree(group, probe(group, made), 0, NULL));
    return agree(group, inspect(group, made), 0, NULL);
}
