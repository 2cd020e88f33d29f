#include "engine/cuda/p2p/links.h"

#include <stdlib.h>

#include "comm/watchdog.h"
#include "engine/cuda/p2p/upgrade.h"
#include "engine/cuda/pool.h"
#include "engine/cuda/shared_gpu.h"
#include "internode/internode.h"
#include "p2p/link.h"

/* Into how many parts transfers divide the GPU: one for each rank on it, and at least two. */
static int parts_of_gpu(int ranks_per_gpu) {
    return MSCC_MAX_OF(ranks_per_gpu, 2);
}

/* The part of `blocks` for each of `peers`, as a number of rings or of teams for them. */
static uint32_t for_each_peer(const mscc_comm *comm, int peers, uint32_t blocks) {
    uint32_t room = blocks / (uint32_t)MSCC_MAX_OF(MSCC_MIN_OF(peers, MSCC_MAX_RANKS - 1), 1),
             part = MSCC_MOST_RINGS;
    if (comm->settings.max_blocks != 0)
        room = MSCC_MIN_OF(room, (uint32_t)comm->settings.max_blocks);
    while (part > 1 && part > room) part /= 2;
    return part;
}

/* One ring for each block that a link may get. */
static uint32_t rings_of_channel(const mscc_comm *comm, const mscc_cuda_engine *engine) {
    const int ranks_per_gpu = mscc_ranks_sharing_gpu(comm);
    return for_each_peer(comm, ranks_per_gpu > 1 ? comm->size - 1 : 1,
                         (uint32_t)(engine->module->multiprocessors / parts_of_gpu(ranks_per_gpu)));
}

/* A batch may use all blocks allowed to wait, but a lone transfer may be pending for every peer. A
 * stage of a pipeline, on a GPU of its own, counts only the one or two that it has. */
uint32_t mscc_teams_of_batch(const mscc_comm *comm, const mscc_cuda_engine *engine,
                             const mscc_batch_call *batch) {
    const int multiprocessors = engine->module->multiprocessors;
    const int ranks_per_gpu = mscc_ranks_sharing_gpu(comm), parts = parts_of_gpu(ranks_per_gpu);
    const bool is_stage = ranks_per_gpu <= 1 && engine->peers_with_links <= 2;
    const uint32_t room = mscc_waiting_blocks(multiprocessors, parts);
    const uint32_t each =
        for_each_peer(comm, is_stage ? engine->peers_with_links : comm->size - 1,
                      batch->channels == 1 ? room : (uint32_t)(multiprocessors / parts));
    const uint32_t useful = MSCC_MIN_OF(each, (uint32_t)batch->most_rings) * batch->channels;
    return MSCC_MIN_OF(useful, MSCC_MIN_OF(room, mscc_model_blocks(MSCC_NVLINK_4)));
}

mscc_status mscc_cuda_find_channel(mscc_cuda_engine *engine, mscc_direction direction, int peer,
                                   mscc_cuda_p2p_link **out) {
    mscc_cuda_p2p_link **known = &engine->channel_of[2 * peer + (int)direction];
    if (!*known) {
        engine->peers_with_links += !engine->channel_of[2 * peer + 1 - (int)direction];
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
    const mscc_p2p_link_spec spec = {
        .engine = MSCC_CUDA,
        .device = gpu->ordinal,
        .peer = comm->members[channel->peer].local_rank,
        .direction = channel->direction,
        .transport = &mscc_pinned_shm,
        .ring_shift = (uint32_t)__builtin_ctz(rings_of_channel(comm, engine))};
    return mscc_p2p_link_open(comm, &spec, &channel->ring_shift, &channel->segment);
}

static mscc_status map_pool(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_proxy_memory pool;
    MSCC_TRY(mscc_cuda_open_port(comm, engine, gpu));
    if (engine->net.pool.base) return MSCC_OK;
    MSCC_TRY(mscc_proxy_pool(comm->internode->proxy, MSCC_CUDA, &pool));
    return mscc_cuda_map_exported(gpu, pool, &engine->net.pool);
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
    channel->is_remote = comm->members[peer].local_rank < 0;
    if (channel->is_remote) {
        MSCC_TRY(map_pool(comm, engine, gpu));
        channel->ring_shift = mscc_pool_sizes_of(comm, MSCC_CUDA).ring_shift;
    } else {
        if (!holder->segment.base) MSCC_TRY(map_local(comm, engine, gpu, holder));
        channel->ring_shift = holder->ring_shift;
        MSCC_TRY(mscc_begin_upgrade(comm, engine, channel));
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
