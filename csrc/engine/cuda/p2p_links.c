#include "engine/cuda/p2p_links.h"

#include <glob.h>
#include <stdlib.h>

#include "comm/watchdog.h"
#include "engine/cuda/pool.h"
#include "engine/cuda/shared_gpu.h"
#include "internode/internode.h"
#include "p2p/link.h"

static bool sees_all_gpus(int visible) {
    glob_t found = {0};
    glob("/dev/nvidia[0-9]*", GLOB_NOSORT, NULL, &found);
    const bool all = found.gl_pathc <= (size_t)visible;
    globfree(&found);
    return all;
}

/* The peer may not have chosen its GPU yet, so this says yes only if any choice would do. */
static bool has_peer_access(const mscc_comm *comm, const mscc_cuda_engine *engine,
                            const mscc_gpu *gpu) {
    if (engine->ready) return engine->context.may_map;
    if (!comm->settings.peer_access) return false;
    if (mscc_cuda_job_has_peer_access()) return true;
    int count = 0;
    mscc_cu.DeviceGetCount(&count);
    int possible = sees_all_gpus(count);
    for (int ordinal = 0; ordinal < count && possible; ordinal++) {
        CUdevice other;
        if (ordinal == gpu->ordinal || mscc_cu.DeviceGet(&other, ordinal) != CUDA_SUCCESS) continue;
        mscc_cu.DeviceCanAccessPeer(&possible, gpu->device, other);
    }
    return possible;
}

/* Into how many parts transfers divide the GPU: one for each rank on it, and at least two. */
static int parts_of_gpu(const mscc_cuda_engine *engine) {
    int gpus = 1, ranks_per_gpu = mscc_cuda_ranks_per_gpu(engine->device);
    if (ranks_per_gpu == 0) {
        mscc_cu.DeviceGetCount(&gpus);
        ranks_per_gpu = (mscc_job_size() + gpus - 1) / gpus;
    }
    return MSCC_MAX_OF(ranks_per_gpu, 2);
}

/* Each peer's part of `blocks`, as a number of rings or of teams for them. */
static uint32_t for_each_peer(const mscc_comm *comm, uint32_t blocks) {
    uint32_t room = blocks / (uint32_t)MSCC_MAX_OF(MSCC_MIN_OF(comm->size, MSCC_MAX_RANKS) - 1, 1),
             part = MSCC_MOST_RINGS;
    if (comm->settings.max_blocks != 0)
        room = MSCC_MIN_OF(room, (uint32_t)comm->settings.max_blocks);
    while (part > 1 && part > room) part /= 2;
    return part;
}

/* One ring for each block that a link gets when all links split this rank's part of the GPU. */
static uint32_t rings_of_channel(const mscc_comm *comm, const mscc_cuda_engine *engine) {
    return for_each_peer(comm, (uint32_t)(engine->module->multiprocessors / parts_of_gpu(engine)));
}

/* A batch may use all blocks allowed to wait, but a lone receive may be pending for every peer. */
uint32_t mscc_teams_of_batch(const mscc_comm *comm, const mscc_cuda_engine *engine,
                             const mscc_batch_call *batch) {
    const int multiprocessors = engine->module->multiprocessors, parts = parts_of_gpu(engine);
    const uint32_t room = mscc_waiting_blocks(multiprocessors, parts);
    const uint32_t each =
        for_each_peer(comm, batch->channels == 1 ? room : (uint32_t)(multiprocessors / parts));
    const uint32_t useful = MSCC_MIN_OF(each, (uint32_t)batch->most_rings) * batch->channels;
    return MSCC_MIN_OF(useful, MSCC_MIN_OF(room, mscc_model_blocks(MSCC_NVLINK)));
}

mscc_status mscc_cuda_find_channel(mscc_cuda_engine *engine, mscc_direction direction, int peer,
                                   mscc_cuda_p2p_link **out) {
    mscc_cuda_p2p_link **known = &engine->channel_of[2 * peer + (int)direction];
    if (!*known) {
        *known = calloc(1, sizeof **known);
        if (!*known) return mscc_fail_errno("allocate a channel");
        (*known)->next = engine->channels;
        (*known)->peer = peer;
        (*known)->direction = direction;
        engine->channels = *known;
    }
    *out = *known;
    return MSCC_OK;
}

static mscc_status give_status_block(mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                     mscc_cuda_p2p_link *channel) {
    if (engine->spares == 0) {
        MSCC_TRY(mscc_pool_take_pinned(gpu, MSCC_P2P_LINKS * sizeof(mscc_status_block),
                                       (void **)&engine->spare_status_blocks));
        engine->spares = MSCC_P2P_LINKS;
        channel->owns_status_blocks = true;
    }
    engine->spares--;
    channel->status_block = engine->spare_status_blocks++;
    return MSCC_OK;
}

static mscc_status map_local(mscc_comm *comm, const mscc_cuda_engine *engine, const mscc_gpu *gpu,
                             mscc_cuda_p2p_link *channel) {
    static const mscc_transport *const transports[] = {&mscc_pinned_shm, &mscc_cuda_ipc};
    const mscc_p2p_link_size preferred = {has_peer_access(comm, engine, gpu),
                                          (uint32_t)__builtin_ctz(rings_of_channel(comm, engine))};
    const mscc_p2p_link_spec spec = {.engine = MSCC_CUDA,
                                     .device = gpu->ordinal,
                                     .peer = comm->members[channel->peer].local_rank,
                                     .direction = channel->direction,
                                     .transports = transports,
                                     .transport_count = MSCC_COUNT(transports),
                                     .preferred = preferred};
    mscc_p2p_link_size form;
    MSCC_TRY(mscc_p2p_link_open(comm, &spec, &form, &channel->segment));
    channel->transport = transports[form.transport];
    channel->ring_shift = form.ring_shift;
    return MSCC_OK;
}

static mscc_status map_net(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                           mscc_cuda_p2p_link *channel) {
    mscc_proxy_memory rings;
    MSCC_TRY(mscc_cuda_open_port(comm, engine, gpu));
    MSCC_TRY(mscc_proxy_p2p_link(comm->internode->proxy, MSCC_CUDA, channel->direction,
                                 channel->peer, &rings));
    MSCC_TRY(mscc_cuda_map_exported(gpu, rings, &channel->segment));
    channel->transport = &mscc_pinned_shm;
    channel->ring_shift = mscc_net_ring_shift(MSCC_CUDA);
    return MSCC_OK;
}

/* Both ends of a rank's link to itself use the memory that the receiving end holds. */
static mscc_direction holding_end(const mscc_comm *comm, const mscc_transfer *transfer) {
    return transfer->peer == comm->rank ? MSCC_RECV : transfer->direction;
}

mscc_status mscc_cuda_open_channel(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                   const mscc_transfer *transfer) {
    const int peer = transfer->peer;
    mscc_cuda_p2p_link *channel = NULL, *holder = NULL;
    MSCC_TRY(mscc_cuda_find_channel(engine, transfer->direction, peer, &channel));
    if (channel->ready) return MSCC_OK;
    MSCC_TRY(mscc_cuda_find_channel(engine, holding_end(comm, transfer), peer, &holder));
    MSCC_TRY(give_status_block(engine, gpu, channel));
    if (!holder->segment.base) {
        MSCC_TRY(comm->members[peer].local_rank < 0 ? map_net(comm, engine, gpu, holder)
                                                    : map_local(comm, engine, gpu, holder));
    }
    MSCC_TRY(mscc_order_create(&channel->order, comm->settings.order_graphs));
    mscc_watchdog_watch_transfers(comm, &channel->watch, channel->status_block, peer,
                                  transfer->direction);
    channel->ready = true;
    return MSCC_OK;
}

const mscc_cuda_p2p_link *mscc_cuda_holder_of(const mscc_comm *comm, const mscc_cuda_engine *engine,
                                              const mscc_transfer *transfer) {
    return engine->channel_of[2 * transfer->peer + (int)holding_end(comm, transfer)];
}
