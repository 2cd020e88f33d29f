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

typedef struct vote {
    uint64_t bytes;
    CUuuid gpu;
    char objection[240];
} vote;

static int first_of(const mscc_party *party) {
    return __builtin_ctz(party->places);
}

static mscc_status count_votes(const mscc_party *party, const vote votes[]) {
    const int *ranks = party->comm->mates, first = first_of(party);
    MSCC_FOR_RANKS (place, party->places) {
        if (!*votes[place].objection) continue;
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "rank %d cannot use multicast: %.239s", ranks[place],
                         votes[place].objection);
    }
    MSCC_FOR_RANKS (place, party->places) {
        if (votes[place].bytes != votes[first].bytes) {
            return mscc_fail(MSCC_ERR_UNSUPPORTED, "rank %d binds %zu bytes, but rank %d %zu",
                             ranks[first], (size_t)votes[first].bytes, ranks[place],
                             (size_t)votes[place].bytes);
        }
        MSCC_FOR_RANKS (other, party->places & ((1u << place) - 1)) {
            if (memcmp(&votes[place].gpu, &votes[other].gpu, sizeof(CUuuid)) != 0) continue;
            return mscc_fail(MSCC_ERR_UNSUPPORTED,
                             "rank %d and rank %d share a GPU, and multicast needs one for each",
                             ranks[other], ranks[place]);
        }
    }
    return MSCC_OK;
}

/* `status` is this rank's outcome of a step. The first rank's `*descriptor` goes to all, and each
 * closes its own. */
static mscc_status agree(const mscc_party *party, mscc_status status, uint64_t bytes,
                         int *descriptor) {
    mscc_comm *comm = party->comm;
    const uint64_t topic = mscc_tagged(MSCC_TAGS_OF_SWITCHES, (int)party->places);
    vote own = {.bytes = bytes}, votes[MSCC_MAX_RANKS];
    mscc_cu.DeviceGetUuid(&own.gpu, party->gpu->device);
    if (status != MSCC_OK)
        snprintf(own.objection, sizeof own.objection, "%.239s", mscc_last_error());
    MSCC_FOR_RANKS (place, party->places) {
        mscc_mail_send(comm, comm->mates[place], topic, &own, sizeof own,
                       descriptor ? *descriptor : -1);
    }
    MSCC_FOR_RANKS (place, party->places) {
        const bool brings = (int)place == first_of(party) && (int)place != comm->rank;
        MSCC_TRY(mscc_mail_receive(comm, comm->mates[place], topic, &votes[place], sizeof own,
                                   brings ? descriptor : NULL));
    }
    return count_votes(party, votes);
}

/* ---- Binding --------------------------------------------------------------------------------- */

static mscc_status create(const mscc_party *party, void *data, size_t bytes, mscc_multicast *made,
                          size_t *granule, int *descriptor) {
    mscc_multicast_properties properties = {
        .devices = (unsigned)__builtin_popcount(party->places),
        .bytes = bytes,
        .handle_types = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
    mscc_allocation allocation;
    MSCC_TRY(MSCC_CU(MulticastGetGranularity, granule, &properties, 0 /* the least */));
    made->bytes = properties.bytes = mscc_round_up(bytes, *granule);
    if (!mscc_heap_identify(made->device, (uint64_t)data, &allocation) ||
        allocation.base != (uint64_t)data || bytes == 0 || bytes > allocation.bytes ||
        made->bytes > allocation.bytes || allocation.base % *granule != 0) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "the memory must be the start of a RawGpuBuffer (mscc_alloc) on its GPU, "
                         "in whole pages of %zu bytes",
                         *granule);
    }
    made->holds_heap = mscc_heap_hold(data);
    made->channel.local = (mscc_span){data, bytes};
    if (party->comm->rank != first_of(party)) return MSCC_OK;
    MSCC_TRY(MSCC_CU(MulticastCreate, &made->object, &properties));
    return MSCC_CU(MemExportToShareableHandle, descriptor, made->object,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

static mscc_status join(const mscc_party *party, int descriptor, mscc_multicast *made) {
    if (party->comm->rank != first_of(party)) {
        MSCC_TRY(MSCC_CU(MemImportFromShareableHandle, &made->object, (void *)(intptr_t)descriptor,
                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    }
    return MSCC_CU(MulticastAddDevice, made->object, party->gpu->device);
}

static mscc_status bind_and_map(const mscc_gpu *gpu, size_t granule, mscc_multicast *made) {
    CUdeviceptr base = 0;
    MSCC_TRY(MSCC_CU(MulticastBindAddr, made->object, 0, (CUdeviceptr)made->channel.local.data,
                     made->bytes, 0));
    made->is_bound = true;
    MSCC_TRY(MSCC_CU(MemAddressReserve, &base, made->bytes, granule, 0, 0));
    made->channel.multicast = (char *)base;
    MSCC_TRY(MSCC_CU(MemMap, base, made->bytes, 0, made->object, 0));
    made->is_mapped = true;
    return mscc_gpu_grant_access(gpu, base, made->bytes);
}

mscc_status mscc_multicast_bind(const mscc_party *party, void *data, size_t bytes,
                                mscc_multicast *made) {
    size_t granule = 0;
    int descriptor = -1;
    made->device = party->gpu->ordinal;
    mscc_status status = create(party, data, bytes, made, &granule, &descriptor);
    status = agree(party, status, bytes, &descriptor);
    if (status == MSCC_OK) status = agree(party, join(party, descriptor, made), 0, NULL);
    if (descriptor >= 0) close(descriptor);
    MSCC_TRY(status);
    return agree(party, bind_and_map(party->gpu, granule, made), 0, NULL);
}

void mscc_multicast_release(mscc_multicast *made) {
    mscc_visit visit;
    if (!made->holds_heap || mscc_gpu_enter(made->device, &visit) != MSCC_OK) return;
    const CUdeviceptr base = (CUdeviceptr)made->channel.multicast;
    if (made->is_mapped) mscc_cu.MemUnmap(base, made->bytes);
    if (base != 0) mscc_cu.MemAddressFree(base, made->bytes);
    if (made->is_bound) mscc_cu.MulticastUnbind(made->object, visit.gpu->device, 0, made->bytes);
    if (made->object != 0) mscc_cu.MemRelease(made->object);
    mscc_gpu_leave(&visit);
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

static mscc_status lay_out(const mscc_party *party, const mscc_multicast *made) {
    pattern values = {{0}};
    MSCC_FOR_RANKS (vector, party->places) {
        for (uint32_t i = 0; i < FLOATS; i++)
            values[vector][i] = value_of(party->comm->rank, vector, i);
    }
    return mscc_gpu_copy(party->gpu, made->channel.local.data, values, sizeof values);
}

static mscc_status probe(const mscc_party *party, mscc_multicast *made) {
    const mscc_module *module = NULL;
    const mscc_launch launch = {
        .kernel = mscc_switch_probe, .blocks = 1, .threads = 1, .stream = party->gpu->stream};
    uint64_t offset = (uint64_t)party->comm->rank * MSCC_VECTOR;
    MSCC_TRY(mscc_module_load(party->gpu, &module));
    MSCC_TRY(mscc_module_launch(module, launch, (void *[]){&made->channel, &offset}));
    return MSCC_CU(StreamSynchronize, party->gpu->stream);
}

static mscc_status inspect(const mscc_party *party, const mscc_multicast *made) {
    pattern values;
    MSCC_TRY(mscc_gpu_copy(party->gpu, values, made->channel.local.data, sizeof values));
    MSCC_FOR_RANKS (vector, party->places) {
        for (uint32_t i = 0; i < FLOATS; i++) {
            float sum = 0;
            MSCC_FOR_RANKS (holder, party->places) sum += value_of(holder, vector, i);
            if (values[vector][i] == sum) continue;
            return mscc_fail(
                MSCC_ERR_UNSUPPORTED,
                "its data check found %g in place of %g; check the fabric manager, and "
                "that libmscc was built for sm_90 or later with CUDA 12.2 or later",
                values[vector][i], sum);
        }
    }
    return mscc_gpu_zero(party->gpu, made->channel.local.data, sizeof values);
}

mscc_status mscc_multicast_open(const mscc_party *party, size_t bytes, mscc_multicast *made) {
    mscc_segment memory = {0};
    mscc_status status = mscc_gpu_check_multicast(party->gpu->ordinal);
    if (status == MSCC_OK)
        status = mscc_heap_alloc(&mscc_cuda_ipc, party->gpu->ordinal, bytes, &memory);
    status = agree(party, status, 0, NULL);
    if (status == MSCC_OK) status = mscc_multicast_bind(party, memory.base, bytes, made);
    if (memory.base) mscc_heap_free(memory.base);
    MSCC_TRY(status);
    MSCC_TRY(agree(party, lay_out(party, made), 0, NULL));
    MSCC_TRY(agree(party, probe(party, made), 0, NULL));
    return agree(party, inspect(party, made), 0, NULL);
}
