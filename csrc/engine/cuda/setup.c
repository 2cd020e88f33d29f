/* What the first collective on a GPU does once, with all ranks: agree on a grid, make scratch, and
 * find out with real data whether the GPUs can reach each other's. The caller's stream is left
 * alone, since it may be capturing. */
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "engine/cuda/engine.h"
#include "engine/cuda/pool.h"
#include "engine/cuda/shared_gpu.h"
#include "regcache/regcache.h"
#include "tuning/tuning.h"

enum {
    MOST_HOST_STAGING = 8 << 20,
    MPS_ENABLED = 133, /* CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which CUDA has from 12.3 on */
};

/* Sets `*yes` to whether it was true on all local ranks. */
static mscc_status all_say(mscc_comm *comm, bool *yes) {
    const uint8_t own = *yes;
    uint8_t votes[MSCC_MAX_RANKS];
    MSCC_TRY(mscc_oob_allgather(comm, MSCC_OOB_CUDA, &own, votes, sizeof own));
    *yes = memchr(votes, 0, (size_t)comm->local_size) == NULL;
    return MSCC_OK;
}

/* Only NVLink carries atomics between GPUs. A peer's GPU that this process cannot see counts as
 * having it. */
static bool has_nvlink_to_all(const mscc_gpu *gpu, const mscc_gpu_info infos[], int world,
                              int visible) {
    int atomics = 1;
    for (int ordinal = 0; ordinal < visible && atomics; ordinal++) {
        CUdevice other;
        CUuuid uuid;
        if (ordinal == gpu->ordinal || mscc_cu.DeviceGet(&other, ordinal) != CUDA_SUCCESS ||
            mscc_cu.DeviceGetUuid(&uuid, other) != CUDA_SUCCESS) {
            continue;
        }
        for (int peer = 0; peer < world; peer++) {
            if (memcmp(infos[peer].uuid, &uuid, sizeof uuid) != 0) continue;
            mscc_cu.DeviceGetP2PAttribute(&atomics, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                                          gpu->device, other);
        }
    }
    return atomics;
}

static mscc_status learn_topology(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                  mscc_gpu_info infos[]) {
    int mps = 1;
    mscc_cu.DeviceGetAttribute(&mps, MPS_ENABLED, gpu->device);
    mscc_gpu_info own = {.multiprocessors = engine->module->multiprocessors,
                         .resident_blocks = engine->module->resident_blocks,
                         .job_size = mscc_job_size(),
                         .process = mps ? 0 : getpid()};
    MSCC_TRY(MSCC_CU(DeviceGetUuid, (CUuuid *)own.uuid, gpu->device));
    MSCC_TRY(MSCC_CU(DeviceGetAttribute, &own.cache_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
                     gpu->device));
    MSCC_TRY(MSCC_CU(DeviceGetCount, &own.visible_gpus));
    MSCC_TRY(mscc_oob_allgather(comm, MSCC_OOB_CUDA, &own, infos, sizeof own));
    mscc_topology *topology = &engine->context.topology;
    *topology = mscc_topology_of(infos, comm->local_size);
    if (topology->fabric == MSCC_ONE_GPU) return MSCC_OK;
    bool nvlink = has_nvlink_to_all(gpu, infos, comm->local_size, own.visible_gpus);
    MSCC_TRY(all_say(comm, &nvlink));
    if (!nvlink) topology->fabric = MSCC_PCIE;
    return MSCC_OK;
}

/* The test of peer access uses the doorbell's bytes, which GPUs do not use. */
typedef struct probe {
    uint64_t stamp, written_by[MSCC_MAX_RANKS], read_from[MSCC_MAX_RANKS];
} probe;

_Static_assert(sizeof(probe) <= MSCC_DOORBELL_BYTES, "the probe lies before the LL buffers");

static mscc_status copy_word(const mscc_cuda_engine *engine, const mscc_gpu *gpu, uint64_t *to,
                             const uint64_t *from) {
    const mscc_launch launch = {
        .kernel = mscc_copy_word, .blocks = 1, .threads = 1, .stream = gpu->stream};
    return mscc_module_launch(engine->module, launch, (void *[]){&to, &from});
}

static mscc_status test_access(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                               bool *works) {
    probe *own = (probe *)engine->scratches[comm->local_rank].base;
    probe seen = {.stamp = comm->id};
    MSCC_TRY(mscc_gpu_copy(gpu, &own->stamp, &seen.stamp, sizeof seen.stamp));
    MSCC_TRY(all_say(comm, works));
    if (!*works) return MSCC_OK;
    for (int peer = 0; peer < comm->local_size; peer++) {
        probe *theirs = (probe *)engine->scratches[peer].base;
        MSCC_TRY(copy_word(engine, gpu, &theirs->written_by[comm->local_rank], &own->stamp));
        MSCC_TRY(copy_word(engine, gpu, &own->read_from[peer], &theirs->stamp));
    }
    MSCC_TRY(MSCC_CU(StreamSynchronize, gpu->stream));
    MSCC_TRY(all_say(comm, works));
    MSCC_TRY(mscc_gpu_copy(gpu, &seen, own, sizeof seen));
    for (int peer = 0; peer < comm->local_size; peer++) {
        const uint64_t stamp = mscc_local_member(comm, peer)->id;
        *works &= seen.written_by[peer] == stamp && seen.read_from[peer] == stamp;
    }
    return all_say(comm, works);
}

static mscc_status try_transport(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                 const mscc_gpu_info infos[], const mscc_transport *transport,
                                 size_t staging, bool *works) {
    for (int rank = 0; engine->transport && rank < comm->local_size; rank++) {
        engine->transport->release(&engine->scratches[rank]);
    }
    engine->transport = transport;
    mscc_select_context *context = &engine->context;
    context->grid = mscc_agree_on_grid(infos, &context->topology, comm->settings.max_blocks);
    staging = mscc_agree_on_staging(infos, comm->local_size, context->grid, staging);
    const size_t bytes = mscc_lay_out_scratch(context, MSCC_GPU_LL_SLOT_BYTES, staging);
    MSCC_TRY(mscc_oob_share_segments(comm, MSCC_OOB_CUDA, transport, gpu->ordinal, bytes,
                                     engine->scratches, works));
    if (!*works)
        mscc_log(MSCC_LOG_INFO, "%s does not work: %s", transport->name, mscc_last_error());
    return test_access(comm, engine, gpu, works);
}

static atomic_int largest_with_access;

bool mscc_cuda_job_has_peer_access(void) {
    return largest_with_access >= mscc_job_size();
}

static mscc_status make_scratch(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                const mscc_gpu_info infos[]) {
    /* Over several nodes steps are short, and the staging buffers need the room. */
    const size_t staging = (size_t)comm->settings.staging_bytes / (comm->internode ? 2 : 1);
    bool works = false;
    if (comm->settings.peer_access) {
        MSCC_TRY(try_transport(comm, engine, gpu, infos, &mscc_cuda_ipc, staging, &works));
        engine->context.may_map = works;
        if (works && comm->local_size > largest_with_access) largest_with_access = comm->local_size;
        if (works) return MSCC_OK;
        if (comm->local_rank == 0) {
            mscc_log(MSCC_LOG_WARNING,
                     "the GPUs cannot reach each other's memory, so collectives go "
                     "through host memory; see `nvidia-smi topo -p2p rw`");
        }
    }
    engine->context.topology.fabric = MSCC_PCIE;
    MSCC_TRY(try_transport(comm, engine, gpu, infos, &mscc_pinned_shm,
                           MSCC_MIN_OF(staging, (size_t)MOST_HOST_STAGING), &works));
    if (works) return MSCC_OK;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "the GPUs can share neither their own memory nor pinned host "
                     "memory; MSCC_LOG_LEVEL=info says more");
}

static mscc_status join_cache(mscc_comm *comm, mscc_select_context *context, const mscc_gpu *gpu) {
    size_t gpu_bytes = 0;
    MSCC_TRY(MSCC_CU(DeviceTotalMem, &gpu_bytes, gpu->device));
    MSCC_TRY(
        mscc_pool_take_pinned(gpu, sizeof(mscc_mappings), (void **)&context->control->mappings));
    MSCC_TRY(mscc_pool_take_on_gpu(gpu, sizeof(mscc_mappings), (void **)&context->mappings));
    /* The default is no limit, not one GPU's size, since a process may have several GPUs. */
    const uint64_t budget = mscc_bytes_of(comm->settings.cache_bytes, gpu_bytes);
    return mscc_cache_join(comm, gpu->ordinal,
                           comm->settings.cache_bytes == MSCC_ALL_OF_IT ? UINT64_MAX : budget,
                           context->control, context->mappings);
}

mscc_status mscc_cuda_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_select_context *context = &engine->context;
    *context = (mscc_select_context){.algorithm = (mscc_algo)comm->settings.algorithm,
                                     .rank = comm->local_rank};
    MSCC_TRY(mscc_pool_take_pinned(gpu, sizeof(mscc_control), (void **)&context->control));
    MSCC_TRY(mscc_pool_take_on_gpu(gpu, sizeof(mscc_state), (void **)&context->state));
    /* A peer may ask us to map something as soon as it has finished the last exchange. */
    MSCC_TRY(join_cache(comm, context, gpu));

    mscc_gpu_info infos[MSCC_MAX_RANKS];
    MSCC_TRY(learn_topology(comm, engine, gpu, infos));
    MSCC_TRY(make_scratch(comm, engine, gpu, infos));
    MSCC_TRY(mscc_shared_gpu_set_up(comm, engine, gpu, infos));
    for (int rank = 0; rank < comm->local_size; rank++)
        context->scratch[rank] = engine->scratches[rank].base;
    mscc_watchdog_watch(comm, &engine->watch, &context->control->status_block,
                        (mscc_stream_barrier *)engine->barriers[comm->local_rank].host_base,
                        MSCC_CUDA, MSCC_WATCHES_LOCAL_PEERS);
    mscc_log(MSCC_LOG_INFO,
             "rank %d uses GPU %d and plans for %s: at most %u blocks, %zu MiB of scratch over %s",
             mscc_own_global_rank(comm), gpu->ordinal, mscc_fabric_name(context->topology.fabric),
             context->grid.most, engine->scratches[comm->local_rank].bytes >> 20,
             engine->transport->name);
    if (comm->internode) MSCC_TRY(mscc_cuda_set_up_net(comm, engine, gpu));
    if (!comm->tuning) return MSCC_OK;
    return mscc_tuning_settle(comm, MSCC_CUDA, mscc_cuda_hardware(comm, &(uint32_t){0}));
}
