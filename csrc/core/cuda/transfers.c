/* Sends and receives on a GPU. A batch is one kernel. Only a channel's first use does more than
 * enqueue, and even that does not wait for the peer to make a call. */
#include <stdlib.h>

#include "base/dtypes.h"
#include "base/system.h"
#include "core/arguments.h"
#include "core/channel.h"
#include "core/cluster/cluster.h"
#include "core/cuda/channels.h"
#include "core/cuda/nvtx.h"
#include "core/cuda/pool.h"
#include "core/health.h"

_Static_assert(sizeof(mscc_batch_call) <= 4096, "a kernel's arguments are limited");

static mscc_cuda_channel *channel_of(const mscc_cuda_engine *engine,
                                     const mscc_transfer *transfer) {
    return engine->channel_of[2 * transfer->peer + (int)transfer->direction];
}

/* One kernel's worth of a batch's peers. */
typedef struct party {
    const mscc_transfer *transfers;
    size_t count;
    int peers[MSCC_MAX_RANKS], size;
} party;

/* Both ranks of a pair give it the same turn. So where a batch has too many peers for one kernel,
 * its kernels cannot hold each other up. */
static int turn_of(const mscc_comm *comm, int peer) {
    return (comm->group_rank + peer) % comm->size;
}

/* Takes the peers with the next turns. False if there are none. */
static bool next_party(const mscc_comm *comm, party *some) {
    int after = some->size == 0 ? -1 : turn_of(comm, some->peers[some->size - 1]);
    for (some->size = 0; some->size < MSCC_MAX_RANKS; some->size++) {
        int next = comm->size;
        for (size_t i = 0; i < some->count; i++) {
            const int turn = turn_of(comm, some->transfers[i].peer);
            if (turn <= after || turn >= next) continue;
            next = turn;
            some->peers[some->size] = some->transfers[i].peer;
        }
        if (next == comm->size) break;
        after = next;
    }
    return some->size != 0;
}

/* Adds, of one channel's transfers, those numbered from `first` up to `first + most`. */
static void add_channel(const mscc_comm *comm, const mscc_cuda_engine *engine, const party *some,
                        mscc_transfer like, size_t first, size_t most, mscc_batch_call *batch) {
    const mscc_batch_channel *last = &batch->channel[MSCC_MAX_OF(batch->channels - 1, 0)];
    const uint8_t first_leg = batch->channels == 0 ? 0 : (uint8_t)(last->first_leg + last->legs);
    uint8_t legs = 0;
    size_t position = 0;
    for (const mscc_transfer *transfer = some->transfers; transfer < some->transfers + some->count;
         transfer++) {
        if (transfer->peer != like.peer || transfer->direction != like.direction) continue;
        if (position++ - first >= most) continue; /* wraps for those before `first` */
        batch->legs[first_leg + legs++] =
            (mscc_leg){.data = transfer->block.data,
                       .count = transfer->block.count & MSCC_LARGEST_COUNT,
                       .dtype = (uint8_t)transfer->dtype,
                       .element_bytes = (uint8_t)mscc_dtype_of(transfer->dtype)->size};
    }
    if (legs == 0) return;
    const mscc_cuda_channel *holder = mscc_cuda_holder_of(comm, engine, &like);
    batch->most_rings = (uint8_t)MSCC_MAX_OF((int)batch->most_rings, 1 << holder->ring_shift);
    batch->channel[batch->channels++] =
        (mscc_batch_channel){.rings = holder->segment.base,
                             .beacon = channel_of(engine, &like)->beacon,
                             .capacity = mscc_channel_capacity(comm, holder->ring_shift),
                             .peer = (uint32_t)like.peer,
                             .ring_shift = (uint8_t)holder->ring_shift,
                             .direction = (uint8_t)like.direction,
                             .first_leg = first_leg,
                             .legs = legs,
                             .far = comm->members[like.peer].place < 0};
}

static mscc_status launch(const mscc_comm *comm, const mscc_cuda_engine *engine,
                          mscc_batch_call *batch, CUstream stream) {
    bool far = false;
    for (int i = 0; i < batch->channels; i++) far |= batch->channel[i].far;
    if (far) batch->port = engine->far.stepper.port;
    if (far && !batch->captured) mscc_proxy_expect(comm->cluster->proxy);
    batch->teams = (uint8_t)mscc_teams_of_batch(comm, engine, batch);
    const mscc_launch kernel = {.kernel = far ? mscc_far_transfers : mscc_transfers,
                                .blocks = batch->teams,
                                .threads = MSCC_BLOCK_THREADS,
                                .stream = stream,
                                .overlap = comm->settings.overlap_launches};
    return mscc_module_launch(engine->module, kernel, (void *[]){batch});
}

/* A batch that is too long for one kernel goes in rounds. They cannot hold each other up as long as
 * every peer has the matching transfers in one batch too. */
static mscc_status launch_rounds(const mscc_comm *comm, const mscc_cuda_engine *engine,
                                 const party *some, mscc_batch_call *batch, CUstream stream) {
    const size_t round =
        some->count <= MSCC_BATCH_LEGS ? some->count : MSCC_BATCH_LEGS / MSCC_CHANNELS;
    for (size_t first = 0; first < some->count; first += round) {
        batch->channels = batch->most_rings = 0;
        for (int i = 0; i < 2 * some->size; i++) {
            const mscc_transfer like = {.direction = (mscc_direction)(i / some->size),
                                        .peer = some->peers[i % some->size]};
            add_channel(comm, engine, some, like, first, round, batch);
        }
        if (batch->channels == 0) break;
        MSCC_TRY(launch(comm, engine, batch, stream));
    }
    return MSCC_OK;
}

static bool is_first_of_channel(const mscc_transfer *transfers, const mscc_transfer *transfer) {
    while (transfers->peer != transfer->peer || transfers->direction != transfer->direction)
        transfers++;
    return transfers == transfer;
}

static mscc_status enqueue(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                           const mscc_transfer *transfers, size_t count, CUstream stream) {
    const mscc_transfer *end = transfers + count;
    mscc_batch_call batch = {.kinds = {mscc_pack_kind(MSCC_OP_SEND, 0, MSCC_SUM, 0, false),
                                       mscc_pack_kind(MSCC_OP_RECV, 0, MSCC_SUM, 0, false)}};
    for (const mscc_transfer *one = transfers; one < end; one++) {
        MSCC_TRY(mscc_cuda_open_channel(comm, engine, gpu, one));
    }
    for (const mscc_transfer *one = transfers; one < end; one++) {
        mscc_order *order = &channel_of(engine, one)->order;
        if (is_first_of_channel(transfers, one))
            MSCC_TRY(mscc_order_before(order, stream, &batch.captured));
        if (batch.captured) MSCC_TRY(mscc_order_count_graph(order, stream));
        mscc_comm_note_call(comm, MSCC_CUDA, mscc_transfer_signature(one), 0, one->peer,
                            batch.captured);
    }
    for (party some = {.transfers = transfers, .count = count}; next_party(comm, &some);) {
        MSCC_TRY(launch_rounds(comm, engine, &some, &batch, stream));
    }
    for (const mscc_transfer *one = transfers; one < end; one++) {
        if (is_first_of_channel(transfers, one))
            MSCC_TRY(mscc_order_after(&channel_of(engine, one)->order, stream, batch.captured));
    }
    return MSCC_OK;
}

static mscc_status copy_sends(const mscc_transfer *transfers, size_t count, CUdeviceptr room,
                              CUstream stream, mscc_transfer changed[]) {
    for (size_t i = 0; i < count; i++) {
        const size_t bytes = mscc_bytes_at_risk(transfers, count, i);
        changed[i] = transfers[i];
        if (bytes == 0) continue;
        MSCC_TRY(MSCC_CU(MemcpyAsync, room, (CUdeviceptr)transfers[i].block.data, bytes, stream));
        changed[i].block.data = (void *)room;
        room += mscc_round_up(bytes, MSCC_GRAIN);
    }
    return MSCC_OK;
}

/* Stream-ordered memory can be captured, and neither taking nor freeing it waits for the device. */
static mscc_status enqueue_safely(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                  const mscc_transfer *transfers, size_t count, CUstream stream) {
    const size_t bytes = mscc_room_for_copies(transfers, count);
    if (bytes == 0) return enqueue(comm, engine, gpu, transfers, count, stream);
    CUdeviceptr room = 0;
    MSCC_TRY(MSCC_CU(MemAllocAsync, &room, bytes, stream));
    mscc_transfer *changed = malloc(count * sizeof *changed);
    mscc_status status = changed ? copy_sends(transfers, count, room, stream, changed)
                                 : mscc_fail_errno("queue a transfer");
    if (status == MSCC_OK) status = enqueue(comm, engine, gpu, changed, count, stream);
    free(changed);
    mscc_cu.MemFreeAsync(room, stream);
    return status;
}

mscc_status mscc_cuda_transfers_submit(mscc_comm *comm, const mscc_transfer *transfers,
                                       size_t count, const mscc_call_options *options) {
    mscc_visit visit;
    mscc_cuda_engine *engine = NULL;
    MSCC_TRY(mscc_gpu_enter(options->device, &visit));
    mscc_status status = mscc_cuda_engine_get(comm, visit.gpu, &engine);
    if (status == MSCC_OK) {
        mscc_nvtx_push(count != 1 ? "batch" : transfers->direction == MSCC_SEND ? "send" : "recv");
        pthread_mutex_lock(&engine->transfers_lock);
        status = mscc_comm_check(comm);
        if (status == MSCC_OK)
            status = enqueue_safely(comm, engine, visit.gpu, transfers, count, options->stream);
        if (status != MSCC_OK && status != MSCC_ERR_ARGUMENT)
            status = mscc_health_fail_here(comm, status);
        pthread_mutex_unlock(&engine->transfers_lock);
        mscc_nvtx_pop();
    }
    mscc_gpu_leave(&visit);
    return status;
}

mscc_status mscc_comm_transfer_stream(mscc_comm *comm, int device, int peer,
                                      mscc_direction direction, void **stream) {
    if (!comm || !stream) return mscc_fail(MSCC_ERR_ARGUMENT, "comm or stream is NULL");
    MSCC_TRY(mscc_check_transfer_peer(comm, direction, peer, MSCC_CUDA));
    mscc_visit visit;
    mscc_cuda_engine *engine = NULL;
    MSCC_TRY(mscc_gpu_enter(device, &visit));
    mscc_status status = mscc_cuda_engine_get(comm, visit.gpu, &engine);
    if (status == MSCC_OK) {
        mscc_cuda_channel *channel = NULL;
        pthread_mutex_lock(&engine->transfers_lock);
        status = mscc_cuda_find_channel(engine, direction, peer, &channel);
        if (status == MSCC_OK && !channel->stream)
            status = mscc_pool_take_stream(visit.gpu, comm->high_priority, &channel->stream);
        if (status == MSCC_OK) *stream = channel->stream;
        if (status != MSCC_OK) status = mscc_health_fail_here(comm, status);
        pthread_mutex_unlock(&engine->transfers_lock);
    }
    mscc_gpu_leave(&visit);
    return status;
}
