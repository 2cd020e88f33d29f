/* Suspending gives a communicator's GPU memory back and keeps its addresses, so that graphs still
 * work once resuming has put new memory there. Scratch holds nothing between calls. A p2p link may
 * hold messages, so its rings wait in host memory. A graph that is replayed meanwhile finds the
 * state sealed and the rings broken, and fails the communicator. */
#include <stdlib.h>
#include <unistd.h>

#include "comm/oob.h"
#include "engine/cuda/p2p/links.h"
#include "engine/cuda/p2p/upgrade.h"
#include "engine/cuda/pool.h"
#include "p2p/link.h"

#define FOR_READY_LINKS(channel, engine) \
    MSCC_FOR_P2P_LINKS (channel, engine) \
        if ((channel)->ready)

static int local_peer(const mscc_comm *comm, const mscc_cuda_p2p_link *channel) {
    return comm->members[channel->peer].local_rank;
}

static mscc_status meet(mscc_comm *comm) {
    return mscc_oob_allgather(comm, MSCC_OOB_SUSPEND, NULL, NULL, 0);
}

/* Sets the word at which this end's kernels give up, in each of the link's rings in host memory. */
static void set_broken(const mscc_comm *comm, const mscc_cuda_p2p_link *channel, bool broken) {
    const mscc_transfer like = {.direction = channel->direction, .peer = channel->peer};
    const mscc_cuda_p2p_link *holder = mscc_cuda_holder_of(comm, comm->cuda, &like);
    const mscc_pool_sizes pool = mscc_pool_sizes_of(comm, MSCC_CUDA);
    const size_t step = sizeof(mscc_ring) + mscc_p2p_link_capacity(comm, holder->ring_shift);
    for (size_t i = 0; i < (size_t)1 << holder->ring_shift; i++) {
        mscc_ring *ring =
            channel->is_remote
                ? mscc_rings_in_pool(comm->cuda->net.pool.host_base, &pool, channel->peer) + i
                : (mscc_ring *)((char *)holder->segment.host_base + i * step);
        __atomic_store_n(&ring->end[channel->direction].broken, broken, __ATOMIC_RELAXED);
    }
}

/* ---- Suspending ------------------------------------------------------------------------------ */

static mscc_status save(const mscc_gpu *gpu, mscc_segment *segment, size_t bytes, void **saved) {
    if (!(*saved = malloc(bytes))) return mscc_fail_errno("keep a suspended group's messages");
    MSCC_TRY(mscc_gpu_copy(gpu, *saved, segment->base, bytes));
    mscc_cuda_vacate(segment);
    return MSCC_OK;
}

/* Until its sender's kernels know of the rings nothing is in them, and the upgrade starts again. */
static mscc_status vacate_link(const mscc_comm *comm, mscc_cuda_engine *engine,
                               mscc_cuda_p2p_link *channel, bool is_upgraded) {
    mscc_link_upgrade *upgrade = &channel->upgrade;
    if (!is_upgraded) {
        mscc_cuda_ipc.release(&upgrade->rings);
        mscc_cuda_ipc.release(&upgrade->credits);
        upgrade->own_bytes = channel->direction == MSCC_RECV ? 0 : upgrade->own_bytes;
        upgrade->is_published = false;
        const int index = mscc_gpu_rings_index(local_peer(comm, channel), channel->direction);
        engine->saved_gpu_rings[index] = (mscc_gpu_rings){0};
        return MSCC_OK;
    }
    mscc_cuda_vacate(channel->direction == MSCC_SEND ? &upgrade->rings : &upgrade->credits);
    if (channel->direction == MSCC_SEND) return MSCC_OK;
    return save(engine->module->gpu, &upgrade->rings,
                mscc_p2p_link_bytes(comm, channel->ring_shift), &upgrade->saved);
}

/* `upgraded` has, for each local rank, a mask of those that it sends to through the GPUs. */
static mscc_status vacate_links(mscc_comm *comm, mscc_cuda_engine *engine,
                                const uint32_t upgraded[]) {
    const mscc_gpu *gpu = engine->module->gpu;
    const size_t table_bytes = sizeof engine->saved_gpu_rings;
    FOR_READY_LINKS (channel, engine) set_broken(comm, channel, true);
    if (!engine->gpu_rings) return MSCC_OK;
    MSCC_TRY(mscc_gpu_copy(gpu, engine->saved_gpu_rings, engine->gpu_rings, table_bytes));
    MSCC_TRY(mscc_gpu_zero(gpu, engine->gpu_rings, table_bytes));
    FOR_READY_LINKS (channel, engine) {
        const int peer = local_peer(comm, channel), own = comm->local_rank;
        if (peer < 0) continue;
        const bool sends = channel->direction == MSCC_SEND;
        MSCC_TRY(vacate_link(comm, engine, channel,
                             upgraded[sends ? own : peer] >> (sends ? peer : own) & 1));
    }
    if (!engine->credits.base) return MSCC_OK;
    MSCC_TRY(save(gpu, &engine->credits, MSCC_CREDITS_BYTES, &engine->saved_credits));
    close(engine->credits_descriptor);
    return MSCC_OK;
}

static mscc_status vacate(mscc_comm *comm, mscc_cuda_engine *engine, const uint32_t upgraded[]) {
    MSCC_TRY_GUARD(guard, engine->device);
    MSCC_TRY(mscc_cuda_seal(engine, MSCC_CLOSED));
    engine->is_vacant = true;
    MSCC_TRY(vacate_links(comm, engine, upgraded));
    for (int peer = 0; peer < comm->local_size; peer++) mscc_cuda_vacate(&engine->scratches[peer]);
    pthread_mutex_lock(&mscc_mappings_lock);
    const mscc_status status = mscc_vacate_private(&engine->mappings);
    pthread_mutex_unlock(&mscc_mappings_lock);
    return status;
}

/* Returns the mask of the local ranks that this one sends to through the GPUs. */
static uint32_t come_to_rest(mscc_comm *comm, mscc_cuda_engine *engine) {
    uint32_t upgraded = 0;
    /* Calls that other threads began before the communicator was marked. */
    pthread_mutex_lock(&engine->lock);
    pthread_mutex_unlock(&engine->lock);
    pthread_mutex_lock(&engine->transfers_lock);
    pthread_mutex_unlock(&engine->transfers_lock);
    mscc_cuda_engine_drain(comm, INT64_MAX);
    mscc_lock();
    while (engine->is_upgrading) mscc_await_news(mscc_now() + MSCC_MS);
    mscc_unlock();
    FOR_READY_LINKS (channel, engine) {
        if (channel->direction == MSCC_SEND && channel->upgrade.is_published)
            upgraded |= 1u << local_peer(comm, channel);
    }
    return upgraded;
}

mscc_status mscc_cuda_suspend(mscc_comm *comm) {
    mscc_cuda_engine *engine = comm->cuda;
    const uint32_t own = engine ? come_to_rest(comm, engine) : 0;
    uint32_t upgraded[MSCC_MAX_RANKS];
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_oob_allgather(comm, MSCC_OOB_SUSPEND, &own, upgraded, sizeof own));
    mscc_forget_offers(comm);
    if (engine) MSCC_TRY(vacate(comm, engine, upgraded));
    return meet(comm); /* peers' mappings keep our memory allocated */
}

/* ---- Resuming -------------------------------------------------------------------------------- */

static mscc_status restore(const mscc_gpu *gpu, mscc_segment *segment, size_t bytes, void **saved,
                           int *descriptor) {
    MSCC_TRY(mscc_cuda_ipc.create(gpu->ordinal, bytes, segment, descriptor));
    MSCC_TRY(mscc_gpu_copy(gpu, segment->base, *saved, bytes));
    free(*saved);
    *saved = NULL;
    return MSCC_OK;
}

static uint64_t tag_for(mscc_direction end) {
    return mscc_tagged(MSCC_TAGS_OF_RESUMED_RINGS, (int)end);
}

static mscc_status offer_own_end(mscc_comm *comm, const mscc_cuda_engine *engine,
                                 mscc_cuda_p2p_link *channel) {
    const bool sends = channel->direction == MSCC_SEND;
    int descriptor = sends ? engine->credits_descriptor : -1;
    const mscc_status status = sends ? MSCC_OK
                                     : restore(engine->module->gpu, &channel->upgrade.rings,
                                               mscc_p2p_link_bytes(comm, channel->ring_shift),
                                               &channel->upgrade.saved, &descriptor);
    if (status == MSCC_OK)
        mscc_oob_send(comm, channel->peer, tag_for(1 - channel->direction), "", 0, descriptor);
    if (!sends && descriptor >= 0) close(descriptor);
    return status;
}

static mscc_status attach_other_end(mscc_comm *comm, mscc_cuda_p2p_link *channel) {
    mscc_link_upgrade *upgrade = &channel->upgrade;
    mscc_segment *segment = channel->direction == MSCC_SEND ? &upgrade->rings : &upgrade->credits;
    int descriptor = -1;
    MSCC_TRY(mscc_oob_recv(comm, channel->peer, tag_for(channel->direction), &(char){0}, 0,
                           &descriptor));
    const mscc_status status =
        mscc_cuda_ipc.attach(segment->device, segment->bytes, descriptor, segment);
    close(descriptor);
    return status;
}

static mscc_status refill_links(mscc_comm *comm, mscc_cuda_engine *engine) {
    const mscc_gpu *gpu = engine->module->gpu;
    if (engine->credits.base) {
        MSCC_TRY(restore(gpu, &engine->credits, MSCC_CREDITS_BYTES, &engine->saved_credits,
                         &engine->credits_descriptor));
    }
    FOR_READY_LINKS (channel, engine) {
        if (channel->upgrade.is_published) MSCC_TRY(offer_own_end(comm, engine, channel));
    }
    FOR_READY_LINKS (channel, engine) {
        if (local_peer(comm, channel) < 0) continue;
        MSCC_TRY(channel->upgrade.is_published ? attach_other_end(comm, channel)
                                               : mscc_begin_upgrade(comm, engine, channel));
    }
    if (engine->gpu_rings) {
        MSCC_TRY(mscc_gpu_copy(gpu, engine->gpu_rings, engine->saved_gpu_rings,
                               sizeof engine->saved_gpu_rings));
    }
    FOR_READY_LINKS (channel, engine) set_broken(comm, channel, false);
    return MSCC_OK;
}

static mscc_status refill_scratch(mscc_comm *comm, mscc_cuda_engine *engine) {
    uint32_t peers = 0;
    for (int peer = 0; peer < comm->local_size; peer++)
        peers |= (uint32_t)engine->scratches[peer].is_vacant << peer;
    uint32_t mapped = peers;
    if (peers == 0) return MSCC_OK;
    MSCC_TRY(mscc_oob_share_segments(comm, MSCC_OOB_SUSPEND, &mscc_cuda_ipc, engine->device,
                                     engine->scratches[comm->local_rank].bytes, engine->scratches,
                                     &mapped));
    return mapped == peers ? MSCC_OK : MSCC_ERR_CUDA; /* the driver's message stands */
}

static mscc_status refill(mscc_comm *comm, mscc_cuda_engine *engine) {
    mscc_state *state = engine->context.state;
    MSCC_TRY_GUARD(guard, engine->device);
    MSCC_TRY(refill_scratch(comm, engine));
    MSCC_TRY(refill_links(comm, engine));
    pthread_mutex_lock(&mscc_mappings_lock);
    const mscc_status status =
        engine->ready ? mscc_make_private(guard.gpu, sizeof(mscc_mappings), &engine->mappings)
                      : MSCC_OK;
    pthread_mutex_unlock(&mscc_mappings_lock);
    MSCC_TRY(status);
    engine->is_vacant = false;
    MSCC_TRY(mscc_gpu_zero(guard.gpu, &state->sealed, sizeof state->sealed));
    return mscc_gpu_zero(guard.gpu, &state->failed, sizeof state->failed);
}

mscc_status mscc_cuda_resume(mscc_comm *comm) {
    mscc_cuda_engine *engine = comm->cuda;
    mscc_cuda_engine_drain(comm, INT64_MAX); /* a replay that came too early */
    MSCC_TRY(mscc_comm_check(comm));
    if (engine) MSCC_TRY(refill(comm, engine));
    return meet(comm);
}

/* ---- Statistics ------------------------------------------------------------------------------ */

mscc_gpu_memory mscc_cuda_memory_of(const mscc_cuda_engine *engine) {
    const mscc_cuda_net *net = &engine->net;
    mscc_gpu_memory memory = {.persistent = sizeof(mscc_state), .suspended = engine->is_vacant};
    MSCC_FOR_P2P_LINKS (channel, engine) memory.suspendable += channel->upgrade.own_bytes;
    if (engine->channels) memory.persistent += sizeof engine->saved_gpu_rings;
    if (!engine->ready) return memory;
    memory.suspendable += engine->scratches[engine->context.rank].bytes;
    *(engine->module->gpu->has_virtual_memory ? &memory.suspendable : &memory.persistent) +=
        engine->mappings.bytes;
    memory.persistent += net->slots.bytes + net->table_bytes + engine->multicast.bound_bytes;
    return memory;
}

mscc_gpu_memory mscc_cuda_memory(const mscc_comm *comm) {
    const mscc_cuda_engine *engine = comm->cuda;
    return engine ? mscc_cuda_memory_of(engine) : (mscc_gpu_memory){0};
}
