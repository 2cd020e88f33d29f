/* Sends and receives on a GPU. A batch is one kernel. Only a p2p link's first use does more than
 * enqueue, and even that does not wait for the peer to make a call. */
#include <stdlib.h>

#include "base/dtypes.h"
#include "comm/arguments.h"
#include "comm/watchdog.h"
#include "engine/cuda/p2p/links.h"
#include "engine/cuda/p2p/upgrade.h"
#include "engine/cuda/pool.h"
#include "internode/internode.h"
#include "p2p/link.h"

_Static_assert(sizeof(mscc_batch_call) <= 4096, "a kernel's arguments are limited");

static mscc_cuda_p2p_link *channel_of(const mscc_cuda_engine *engine,
                                      const mscc_transfer *transfer) {
    return engine->channel_of[2 * transfer->peer + (int)transfer->direction];
}

/* A batch on its way into kernels. */
typedef struct draft {
    mscc_comm *comm;
    mscc_cuda_engine *engine;
    CUstream stream;
    bool captured;
    mscc_batch_call call;
} draft;

/* A transfer, and its turn in the launch order, which both of its ranks compute alike. So where a
 * batch has too many peers for one kernel, its kernels cannot hold each other up. */
typedef struct entry {
    int turn;
    size_t index;
    mscc_transfer transfer;
} entry;

/* By turn, then by direction, and then as given. */
static int compare_entries(const void *first, const void *second) {
    const entry *one = first, *other = second;
    if (one->turn != other->turn) return one->turn - other->turn;
    if (one->transfer.direction != other->transfer.direction)
        return (int)one->transfer.direction - (int)other->transfer.direction;
    return (one->index > other->index) - (one->index < other->index);
}

/* The entries of one p2p link. */
typedef struct run {
    const entry *first;
    size_t count;
} run;

static run run_at(const entry *first, const entry *end) {
    const entry *last = first;
    while (last < end && last->turn == first->turn &&
           last->transfer.direction == first->transfer.direction)
        last++;
    return (run){first, (size_t)(last - first)};
}

#define FOR_RUNS(name, first, end)                         \
    for (run name = run_at(first, end); (name).count != 0; \
         (name) = run_at((name).first + (name).count, end))

static void add_channel(draft *self, run ops) {
    mscc_batch_call *call = &self->call;
    const mscc_batch_link *last = &call->channel[MSCC_MAX_OF(call->channels - 1, 0)];
    const uint8_t first_op = call->channels == 0 ? 0 : (uint8_t)(last->first_op + last->ops);
    for (size_t i = 0; i < ops.count; i++) {
        const mscc_transfer *transfer = &ops.first[i].transfer;
        call->ops[first_op + i] =
            (mscc_p2p_op){.data = transfer->block.data,
                          .count = transfer->block.count & MSCC_LARGEST_COUNT,
                          .dtype = (uint8_t)transfer->dtype,
                          .element_bytes = (uint8_t)mscc_dtype_of(transfer->dtype)->size};
        if (call->has_tags) call->tagged.tags[first_op + i] = transfer->tag;
    }
    const mscc_transfer *like = &ops.first->transfer;
    const mscc_cuda_p2p_link *holder = mscc_cuda_holder_of(self->comm, self->engine, like);
    const int local_rank = self->comm->members[like->peer].local_rank;
    const mscc_pool_sizes pool = mscc_pool_sizes_of(self->comm, MSCC_CUDA);
    const bool net = holder->is_remote;
    call->most_rings = (uint8_t)MSCC_MAX_OF((int)call->most_rings, 1 << holder->ring_shift);
    call->channel[call->channels++] = (mscc_batch_link){
        .rings = net ? (char *)mscc_rings_in_pool(self->engine->net.pool.base, &pool, like->peer)
                     : holder->segment.base,
        .status_block = channel_of(self->engine, like)->status_block,
        .capacity = net ? pool.capacity : mscc_p2p_link_capacity(self->comm, holder->ring_shift),
        .peer = (uint32_t)like->peer,
        .ring_shift = (uint8_t)holder->ring_shift,
        .direction = (uint8_t)like->direction,
        .first_op = first_op,
        .ops = (uint8_t)ops.count,
        .net = net,
        .gpu_rings = mscc_gpu_rings_index(local_rank, like->direction)};
}

static mscc_pool_access pool_of(const draft *self) {
    const mscc_cuda_net *net = &self->engine->net;
    const mscc_pool_sizes sizes = mscc_pool_sizes_of(self->comm, MSCC_CUDA);
    return mscc_pool_access_of(net->pool.base, &sizes, net->runner.access.port,
                               &net->runner.access.state->pool);
}

static mscc_status launch(draft *self) {
    mscc_batch_call *call = &self->call;
    bool net = false;
    for (int i = 0; i < call->channels; i++) net |= call->channel[i].net;
    call->gpu_rings = self->engine->gpu_rings;
    call->tallies = self->captured ? &self->engine->context.state->tallies : NULL;
    if (net) call->pool = pool_of(self);
    if (net && !self->captured) mscc_proxy_expect(self->comm->internode->proxy);
    call->teams = (uint8_t)mscc_teams_of_batch(self->comm, self->engine, call);
    const mscc_launch kernel = mscc_launch_of(self->comm, net ? mscc_net_transfers : mscc_transfers,
                                              call->teams, self->stream);
    return mscc_module_launch(self->engine->module, kernel, (void *[]){call});
}

/* Transfers that are too many for one kernel go in rounds. Those cannot hold each other up as long
 * as every peer has the matching transfers in one batch too, and so rounds of the same length. */
static mscc_status launch_rounds(draft *self, const run runs[], int count, size_t total) {
    const size_t fits = self->call.has_tags ? MSCC_TAGGED_OPS : MSCC_BATCH_OPS;
    const size_t round = total <= fits ? total : MSCC_TAGGED_OPS / MSCC_P2P_LINKS;
    for (size_t done = 0;; done += round) {
        self->call.channels = self->call.most_rings = 0;
        for (int way = MSCC_SEND; way <= MSCC_RECV; way++) {
            for (const run *one = runs; one < runs + count; one++) {
                if ((int)one->first->transfer.direction != way || one->count <= done) continue;
                add_channel(self, (run){one->first + done, MSCC_MIN_OF(one->count - done, round)});
            }
        }
        if (self->call.channels == 0) return MSCC_OK;
        MSCC_TRY(launch(self));
    }
}

/* A kernel serves at most MSCC_MAX_RANKS peers. */
static mscc_status launch_all(draft *self, const entry *first, const entry *end) {
    run runs[MSCC_P2P_LINKS];
    int count = 0, peers = 0;
    FOR_RUNS(next, first, end) {
        const bool is_new = count == 0 || next.first->turn != runs[count - 1].first->turn;
        if (is_new && peers == MSCC_MAX_RANKS) {
            MSCC_TRY(launch_rounds(self, runs, count, (size_t)(next.first - runs[0].first)));
            count = peers = 0;
        }
        peers += is_new;
        runs[count++] = next;
    }
    return count == 0 ? MSCC_OK : launch_rounds(self, runs, count, (size_t)(end - runs[0].first));
}

/* See mscc_is_unused_receive. Nobody can tell us when a replay is waited for. */
static uint64_t ticket_for(draft *self, const entry *first, const entry *end, uint64_t *wanted) {
    const bool from_one_peer =
        first->transfer.direction == MSCC_RECV && first->turn == end[-1].turn;
    const uint64_t ticket =
        wanted && !self->captured ? 2 * ++self->engine->batches + !from_one_peer : MSCC_IN_USE;
    if (wanted) *wanted = ticket;
    return ticket;
}

static mscc_status enqueue(draft *self, const mscc_gpu *gpu, const entry *first, const entry *end,
                           uint64_t *ticket) {
    FOR_RUNS(one, first, end)
    MSCC_TRY(mscc_cuda_open_channel(self->comm, self->engine, gpu, &one.first->transfer));
    FOR_RUNS(one, first, end) {
        mscc_cuda_p2p_link *channel = channel_of(self->engine, &one.first->transfer);
        channel->watch.thread = mscc_own_activity();
        MSCC_TRY(mscc_order_before(&channel->order, self->stream, &self->captured));
        if (self->captured) MSCC_TRY(mscc_order_count_graph(&channel->order, self->stream));
        if (self->captured || !ticket) channel->watch.in_use = MSCC_IN_USE;
    }
    if (self->captured) self->comm->has_unseen_work = true;
    for (const entry *one = first; one < end; one++) {
        self->call.has_tags |= one->transfer.tag != 0;
        mscc_comm_note_call(self->comm, MSCC_CUDA, mscc_transfer_signature(&one->transfer), 0,
                            one->transfer.peer, self->captured);
        if (!self->captured)
            mscc_comm_count_call(self->comm, mscc_bytes_of_transfer(&one->transfer));
    }
    self->call.ticket = ticket_for(self, first, end, ticket);
    MSCC_TRY(launch_all(self, first, end));
    FOR_RUNS(one, first, end) {
        MSCC_TRY(mscc_order_after(&channel_of(self->engine, &one.first->transfer)->order,
                                  self->stream, self->captured));
    }
    return MSCC_OK;
}

/* Sends that a receive overwrites are copied to `room`. */
static mscc_status list_entries(const draft *self, const mscc_checked_batch *batch, char *room,
                                entry entries[]) {
    for (size_t i = 0; i < batch->count; i++) {
        const mscc_transfer *transfer = &batch->transfers[i];
        const size_t bytes = room ? mscc_bytes_at_risk(batch, i) : 0;
        entries[i] = (entry){(self->comm->rank + transfer->peer) % self->comm->size, i, *transfer};
        if (bytes == 0) continue;
        MSCC_TRY(mscc_copy_on_stream(room, transfer->block.data, bytes, self->stream));
        entries[i].transfer.block.data = room;
        room += mscc_round_up(bytes, MSCC_GRAIN);
    }
    qsort(entries, batch->count, sizeof *entries, compare_entries);
    return MSCC_OK;
}

/* Stream-ordered memory can be captured, and neither taking nor freeing it waits for the device. */
static mscc_status submit(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                          const mscc_checked_batch *batch, const mscc_call_options *options) {
    if (batch->count == 0) return MSCC_OK;
    draft self = {.comm = comm,
                  .engine = engine,
                  .stream = options->stream,
                  .call.kinds = {mscc_pack_kind(MSCC_OP_SEND, 0, MSCC_SUM, 0, false),
                                 mscc_pack_kind(MSCC_OP_RECV, 0, MSCC_SUM, 0, false)}};
    const size_t bytes = mscc_room_for_copies(batch);
    CUdeviceptr room = 0;
    if (bytes != 0) MSCC_TRY(MSCC_CU(MemAllocAsync, &room, bytes, self.stream));
    entry *entries = malloc(batch->count * sizeof *entries);
    mscc_status status = entries ? list_entries(&self, batch, (char *)room, entries)
                                 : mscc_fail_errno("queue a transfer");
    if (status == MSCC_OK)
        status = enqueue(&self, gpu, entries, entries + batch->count, options->ticket);
    free(entries);
    if (room) mscc_cu.MemFreeAsync(room, self.stream);
    return status;
}

mscc_status mscc_cuda_transfers_submit(mscc_comm *comm, const mscc_checked_batch *batch,
                                       const mscc_call_options *options) {
    mscc_cuda_engine *engine = NULL;
    MSCC_TRY_GUARD(guard, options->device);
    MSCC_TRY(mscc_cuda_engine_of(comm, guard.gpu, &engine));
    mscc_nvtx_push(batch->count != 1                          ? "batch"
                   : batch->transfers->direction == MSCC_SEND ? "send"
                                                              : "recv");
    pthread_mutex_lock(&engine->transfers_lock);
    mscc_status status = mscc_comm_check(comm);
    if (status == MSCC_OK) status = mscc_check_not_suspended(comm);
    mscc_begin_launch();
    if (status == MSCC_OK) status = submit(comm, engine, guard.gpu, batch, options);
    mscc_end_launch();
    if (status != MSCC_OK && status != MSCC_ERR_ARGUMENT)
        status = mscc_watchdog_fail_here(comm, status);
    pthread_mutex_unlock(&engine->transfers_lock);
    mscc_nvtx_pop();
    return status;
}

mscc_status mscc_comm_connect(mscc_comm *comm, int device, int peer, mscc_direction direction) {
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_check_not_suspended(comm));
    MSCC_TRY(mscc_check_transfer_peer(comm, direction, peer, MSCC_CUDA));
    mscc_cuda_engine *engine = NULL;
    MSCC_TRY_GUARD(guard, device);
    MSCC_TRY(mscc_cuda_engine_of(comm, guard.gpu, &engine));
    const mscc_transfer transfer = {.direction = direction, .peer = peer};
    pthread_mutex_lock(&engine->transfers_lock);
    const mscc_status status = mscc_cuda_open_channel(comm, engine, guard.gpu, &transfer);
    pthread_mutex_unlock(&engine->transfers_lock);
    return status == MSCC_OK ? MSCC_OK : mscc_watchdog_fail_here(comm, status);
}

int mscc_transfers_have_failed(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                               uint64_t ticket) {
    for (size_t i = 0; i < count && ticket != MSCC_IN_USE; i++) {
        const uint64_t first_failed = channel_of(comm->cuda, &transfers[i])->watch.first_failed;
        if (first_failed != 0 && first_failed <= ticket) return true;
    }
    return false;
}

int mscc_await_transfers(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                         uint64_t ticket) {
    for (size_t i = 0; i < count && ticket != MSCC_IN_USE; i++) {
        mscc_watchdog_entry *watch = &channel_of(comm->cuda, &transfers[i])->watch;
        watch->thread = mscc_own_activity();
        for (uint64_t known = watch->in_use;
             known < ticket && !atomic_compare_exchange_weak(&watch->in_use, &known, ticket);)
            continue;
    }
    return mscc_transfers_have_failed(comm, transfers, count, ticket);
}

int mscc_poll_transfers(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                        uint64_t ticket) {
    if (count == 0 || ticket == MSCC_IN_USE) return false;
    for (size_t i = 0; i < count; i++)
        channel_of(comm->cuda, &transfers[i])->watch.thread = mscc_own_activity();
    mscc_watchdog_entry *watch = &channel_of(comm->cuda, transfers)->watch;
    return mscc_transfers_have_failed(comm, transfers, 1, ticket) &&
           mscc_is_unused_receive(watch, ticket) && mscc_comm_peek(comm) == MSCC_OK &&
           !mscc_polls_are_a_wait(&watch->polls, comm->recorder);
}

mscc_status mscc_comm_transfer_stream(mscc_comm *comm, int device, int peer,
                                      mscc_direction direction, void **stream) {
    if (!comm || !stream) return mscc_fail(MSCC_ERR_ARGUMENT, "comm or stream is NULL");
    MSCC_TRY(mscc_check_transfer_peer(comm, direction, peer, MSCC_CUDA));
    mscc_cuda_engine *engine = NULL;
    MSCC_TRY_GUARD(guard, device);
    MSCC_TRY(mscc_cuda_engine_of(comm, guard.gpu, &engine));
    mscc_cuda_p2p_link *channel = NULL;
    pthread_mutex_lock(&engine->transfers_lock);
    mscc_status status = mscc_cuda_find_channel(engine, direction, peer, &channel);
    if (status == MSCC_OK && !channel->stream)
        status = mscc_pool_take_stream(guard.gpu, comm->high_priority, &channel->stream);
    if (status == MSCC_OK) *stream = channel->stream;
    if (status != MSCC_OK) status = mscc_watchdog_fail_here(comm, status);
    pthread_mutex_unlock(&engine->transfers_lock);
    return status;
}
