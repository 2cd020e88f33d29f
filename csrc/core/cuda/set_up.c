/* What the first collective on a GPU does once, with all ranks: agree on a grid, make scratch, and
 * find out with real data whether the GPUs can reach each other's. The caller's stream is left
 * alone, since it may be capturing. */
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"
#include "core/cache.h"
#include "core/cuda/cuda_engine.h"
#include "core/cuda/pool.h"
#include "core/grid.h"
#include "core/health.h"
#include "core/mail.h"

enum {
    INBOX_BYTES = 1 << 20,
    MOST_HOST_STAGING = 8 << 20,
    MPS_ENABLED = 133, /* CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which CUDA has from 12.3 on */
};

static void warn_if_taking_turns(const mscc_comm *comm, const mscc_gpu *gpu,
                                 const mscc_gpu_card cards[]) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    int mps = 1;
    mscc_cu.DeviceGetAttribute(&mps, MPS_ENABLED, gpu->device);
    for (int peer = 1; comm->rank == 0 && !mps && peer < comm->world; peer++) {
        if (memcmp(&cards[peer].uuid, &cards[0].uuid, sizeof cards->uuid) != 0) continue;
        if (atomic_flag_test_and_set(&warned)) return;
        mscc_log(MSCC_LOG_WARNING,
                 "ranks share a GPU without MPS, so they take turns on it and a collective costs "
                 "milliseconds instead of microseconds; run `nvidia-cuda-mps-control -d` first");
    }
}

static mscc_status choose_grid(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_gpu_card own = {.resident_blocks = engine->module->resident_blocks,
                         .job_size = mscc_job_size()};
    mscc_gpu_card cards[MSCC_MAX_RANKS];
    MSCC_TRY(MSCC_CU(DeviceGetUuid, (CUuuid *)own.uuid, gpu->device));
    MSCC_TRY(MSCC_CU(DeviceGetCount, &own.visible_gpus));
    MSCC_TRY(mscc_mail_exchange(comm, MSCC_TOPIC_CUDA, &own, cards, sizeof own));
    engine->site.max_teams = mscc_agree_on_blocks(cards, comm->world, comm->settings.max_blocks);
    engine->sharers = mscc_sharers_of(cards, comm->world, comm->rank);
    warn_if_taking_turns(comm, gpu, cards);
    return MSCC_OK;
}

/* Sets `*yes` to whether it was true on all ranks. */
static mscc_status all_say(mscc_comm *comm, bool *yes) {
    const uint8_t own = *yes;
    uint8_t votes[MSCC_MAX_RANKS];
    MSCC_TRY(mscc_mail_exchange(comm, MSCC_TOPIC_CUDA, &own, votes, sizeof own));
    *yes = memchr(votes, 0, (size_t)comm->world) == NULL;
    return MSCC_OK;
}

/* The test of peer access borrows the doorbell's bytes, which GPUs do not use. */
typedef struct probe {
    uint64_t stamp, written_by[MSCC_MAX_RANKS], read_from[MSCC_MAX_RANKS];
} probe;

_Static_assert(sizeof(probe) <= MSCC_DOORBELL_BYTES, "the probe lies before the first half");

static mscc_status copy_word(const mscc_cuda_engine *engine, const mscc_gpu *gpu, uint64_t *to,
                             const uint64_t *from) {
    return mscc_module_launch(engine->module, MSCC_KERNEL_COPY_WORD, 1, 1, gpu->stream,
                              (void *[]){&to, &from});
}

static mscc_status test_access(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                               bool *works) {
    probe *own = (probe *)engine->arenas[comm->rank].base;
    probe seen = {.stamp = comm->id};
    MSCC_TRY(mscc_gpu_copy(gpu, &own->stamp, &seen.stamp, sizeof seen.stamp));
    MSCC_TRY(all_say(comm, works));
    if (!*works) return MSCC_OK;
    for (int peer = 0; peer < comm->world; peer++) {
        probe *theirs = (probe *)engine->arenas[peer].base;
        MSCC_TRY(copy_word(engine, gpu, &theirs->written_by[comm->rank], &own->stamp));
        MSCC_TRY(copy_word(engine, gpu, &own->read_from[peer], &theirs->stamp));
    }
    MSCC_TRY(MSCC_CU(StreamSynchronize, gpu->stream));
    MSCC_TRY(all_say(comm, works));
    MSCC_TRY(mscc_gpu_copy(gpu, &seen, own, sizeof seen));
    for (int peer = 0; peer < comm->world; peer++) {
        const uint64_t stamp = comm->ids[peer];
        *works &= seen.written_by[peer] == stamp && seen.read_from[peer] == stamp;
    }
    return all_say(comm, works);
}

static mscc_status try_transport(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                 const mscc_transport *transport, size_t staging, bool *works) {
    for (int rank = 0; engine->transport && rank < comm->world; rank++) {
        engine->transport->release(&engine->arenas[rank]);
    }
    engine->transport = transport;
    const size_t bytes = mscc_plan_layout(&engine->site, INBOX_BYTES, staging);
    MSCC_TRY(mscc_mail_share_segments(comm, MSCC_TOPIC_CUDA, transport, gpu->ordinal, bytes,
                                      engine->arenas, works));
    if (!*works)
        mscc_log(MSCC_LOG_INFO, "%s does not work: %s", transport->name, mscc_last_error());
    return test_access(comm, engine, gpu, works);
}

static atomic_int largest_with_access;

bool mscc_cuda_job_has_peer_access(void) {
    return largest_with_access >= mscc_job_size();
}

static mscc_status make_scratch(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    const size_t staging = (size_t)comm->settings.staging_bytes;
    bool works = false;
    if (comm->settings.peer_access) {
        MSCC_TRY(try_transport(comm, engine, gpu, &mscc_cuda_ipc, staging, &works));
        engine->site.may_map = works;
        if (works && comm->world > largest_with_access) largest_with_access = comm->world;
        if (works) return MSCC_OK;
        if (comm->rank == 0) {
            mscc_log(MSCC_LOG_WARNING,
                     "the GPUs cannot reach each other's memory, so collectives go "
                     "through host memory; see `nvidia-smi topo -p2p rw`");
        }
    }
    MSCC_TRY(try_transport(comm, engine, gpu, &mscc_pinned_shm,
                           MSCC_MIN_OF(staging, (size_t)MOST_HOST_STAGING), &works));
    if (works) return MSCC_OK;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "the GPUs can share neither their own memory nor pinned host "
                     "memory; MSCC_LOG_LEVEL=info says more");
}

mscc_status mscc_cuda_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_site *site = &engine->site;
    *site = (mscc_site){.engine = MSCC_CUDA,
                        .algorithm = (mscc_algorithm)comm->settings.algorithm,
                        .rank = comm->rank,
                        .world = comm->world};
    size_t gpu_bytes = 0;
    int descriptor = -1;
    MSCC_TRY(MSCC_CU(DeviceTotalMem, &gpu_bytes, gpu->device));
    MSCC_TRY(mscc_pool_take_pinned(gpu, sizeof(mscc_control), (void **)&site->control));
    MSCC_TRY(mscc_cuda_ipc.create(gpu->ordinal, sizeof(mscc_state), &engine->state, &descriptor));
    close(descriptor);
    site->state = (mscc_state *)engine->state.base;
    /* A peer may ask us to map something as soon as it has finished the last exchange. */
    MSCC_TRY(mscc_cache_join(comm, &mscc_cuda_ipc, gpu->ordinal,
                             mscc_bytes_of(comm->settings.cache_bytes, gpu_bytes), site->control));

    MSCC_TRY(choose_grid(comm, engine, gpu));
    MSCC_TRY(make_scratch(comm, engine, gpu));
    for (int rank = 0; rank < comm->world; rank++) site->arena[rank] = engine->arenas[rank].base;
    mscc_health_watch(comm, &engine->watch, &site->control->beacon, MSCC_CUDA);
    mscc_log(MSCC_LOG_INFO, "rank %d uses GPU %d: at most %u blocks, %zu MiB of scratch over %s",
             comm->job_ranks[comm->rank], gpu->ordinal, site->max_teams,
             engine->arenas[comm->rank].bytes >> 20, engine->transport->name);
    return MSCC_OK;
}
