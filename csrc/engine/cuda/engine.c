/* Creating and freeing CUDA engines, which may outlive their communicators. */
#include "engine/cuda/engine.h"

#include <stdlib.h>
#include <unistd.h>

#include "comm/stream_holds.h"
#include "comm/watchdog.h"
#include "engine/cuda/pool.h"
#include "regcache/driver.h"
#include "transport/cuda/pages.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_mutex_t mscc_mappings_lock = PTHREAD_MUTEX_INITIALIZER;
atomic_bool mscc_has_new_port;
static mscc_cuda_engine *engines, *remains;
static uint64_t counts_of_freed[MSCC_ALGOS];
static _Atomic pid_t owner; /* the child of a fork must keep away from CUDA, and from the lock */

/* Releases all but what the nodes of an unseen (uncounted) graph may still use. */
static void release_scratch(mscc_cuda_engine *engine) {
    for (int rank = 0; rank < MSCC_MAX_RANKS; rank++) {
        mscc_cuda_ipc.release(&engine->scratches[rank]);
        mscc_pinned_shm.release(&engine->host_scratches[rank]);
        mscc_pinned_shm.release(&engine->barriers[rank]);
    }
    for (mscc_cuda_p2p_link *channel; (channel = engine->channels); free(channel)) {
        engine->channels = channel->next;
        mscc_pinned_shm.release(&channel->segment);
        mscc_cuda_ipc.release(&channel->upgrade.rings);
        mscc_cuda_ipc.release(&channel->upgrade.credits);
        free(channel->upgrade.saved);
        mscc_order_destroy(&channel->order);
        mscc_pool_return(channel->stream);
        if (channel->owns_status_blocks) mscc_pool_return(channel->status_block);
    }
    if (engine->credits.base && !engine->credits.is_vacant) close(engine->credits_descriptor);
    free(engine->saved_credits);
    mscc_cuda_ipc.release(&engine->credits);
    mscc_pool_return(engine->gpu_rings);
    /* Such a node still reads the GPU's table, and then gives up. */
    if (engine->in_unseen_graphs) mscc_vacate_private(&engine->mappings);
    if (!engine->in_unseen_graphs || !engine->mappings.is_vacant)
        mscc_release_private(&engine->mappings);
    if (engine->context.control) {
        mscc_pool_return(engine->context.control->mappings);
        engine->context.control->mappings = NULL;
    }
    mscc_cuda_release_net(&engine->net);
    mscc_multicast_release(&engine->multicast);
    pthread_mutex_destroy(&engine->transfers_lock);
    mscc_pool_return(engine->stream);
    pthread_mutex_destroy(&engine->lock);
}

static void free_engine(mscc_cuda_engine *engine) {
    release_scratch(engine);
    mscc_order_destroy(&engine->order);
    mscc_pool_return(engine->context.state);
    mscc_pool_return(engine->context.control);
    free(engine);
}

static mscc_status create(mscc_comm *comm, const mscc_gpu *gpu) {
    mscc_cuda_engine *engine =
        calloc(1, sizeof *engine + 2 * (size_t)comm->size * sizeof(mscc_cuda_p2p_link *));
    if (!engine) return mscc_fail_errno("allocate a communicator");
    engine->device = gpu->ordinal;
    pthread_mutex_init(&engine->lock, NULL);
    pthread_mutex_init(&engine->transfers_lock, NULL);
    pthread_mutex_init(&engine->net.lock, NULL);
    mscc_status status = mscc_module_load(gpu, &engine->module);
    if (status == MSCC_OK)
        status = mscc_pool_take_stream(gpu, comm->high_priority, &engine->stream);
    if (status == MSCC_OK) status = mscc_order_create(&engine->order, comm->settings.order_graphs);
    mscc_select_context *context = &engine->context;
    if (status == MSCC_OK)
        status = mscc_pool_take_pinned(gpu, sizeof(mscc_control), (void **)&context->control);
    if (status == MSCC_OK)
        status = mscc_pool_take_on_gpu(gpu, sizeof(mscc_state), (void **)&context->state);
    if (status != MSCC_OK) {
        free_engine(engine);
        return mscc_watchdog_fail_here(comm, status);
    }
    engine->next = engines;
    engines = engine;
    owner = getpid();
    comm->tallies[MSCC_CUDA] = &context->control->tallies;
    comm->cuda = engine;
    return MSCC_OK;
}

mscc_status mscc_cuda_engine_of(mscc_comm *comm, const mscc_gpu *gpu, mscc_cuda_engine **engine) {
    if (!comm->cuda) {
        pthread_mutex_lock(&lock);
        const mscc_status status = comm->cuda ? MSCC_OK : create(comm, gpu);
        pthread_mutex_unlock(&lock);
        MSCC_TRY(status);
    }
    *engine = comm->cuda;
    if ((*engine)->device == gpu->ordinal) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT,
                     "the call is on device cuda:%d, but rank %d of this group uses cuda:%d",
                     gpu->ordinal, mscc_own_global_rank(comm), (*engine)->device);
}

mscc_status mscc_comm_stream(mscc_comm *comm, int device, void **stream) {
    if (!comm || !stream) return mscc_fail(MSCC_ERR_ARGUMENT, "comm or stream is NULL");
    mscc_cuda_engine *engine = NULL;
    MSCC_TRY_GUARD(guard, device);
    MSCC_TRY(mscc_cuda_engine_of(comm, guard.gpu, &engine));
    *stream = engine->stream;
    return MSCC_OK;
}

static bool is_idle(const mscc_cuda_engine *engine) {
    MSCC_GUARD(guard, engine->device);
    if (!guard.gpu) return true;
    bool idle = mscc_order_is_idle(&engine->order);
    MSCC_FOR_P2P_LINKS (channel, engine) {
        idle = idle && (!channel->ready || mscc_order_is_idle(&channel->order));
    }
    return idle;
}

bool mscc_cuda_is_idle(const mscc_comm *comm) {
    const mscc_cuda_engine *engine = comm->cuda;
    return !engine || is_idle(engine);
}

bool mscc_cuda_has_pending(const mscc_comm *comm, int kind, int peer) {
    const mscc_cuda_engine *engine = comm->cuda;
    if (!engine) return false;
    const mscc_cuda_p2p_link *channel =
        kind == MSCC_COLLECTIVES ? NULL : engine->channel_of[2 * peer + kind];
    if (kind != MSCC_COLLECTIVES && !(channel && channel->ready)) return false;
    MSCC_GUARD(guard, engine->device);
    return guard.gpu && !mscc_order_is_idle(channel ? &channel->order : &engine->order);
}

static bool may_post(mscc_cuda_engine *engine) {
    bool is_outstanding = mscc_order_is_outstanding(&engine->order, engine->device);
    MSCC_FOR_P2P_LINKS (channel, engine) {
        is_outstanding =
            is_outstanding || (channel->ready && channel->is_remote &&
                               mscc_order_is_outstanding(&channel->order, engine->device));
    }
    return is_outstanding;
}

bool mscc_cuda_keep_proxies_awake(void) {
    bool has_any = false;
    mscc_unlock();
    pthread_mutex_lock(&lock);
    for (mscc_cuda_engine *engine = engines; engine; engine = engine->next) {
        mscc_fifo *fifo = engine->orphaned ? NULL : engine->net.host_fifo;
        if (fifo && may_post(engine)) __atomic_store_n(&fifo->is_expected, 1, __ATOMIC_RELAXED);
        has_any |= fifo != NULL;
    }
    pthread_mutex_unlock(&lock);
    if (has_any) mscc_sleep(MSCC_MS);
    mscc_lock();
    return has_any || atomic_exchange(&mscc_has_new_port, false);
}

static bool is_in_graphs(const mscc_cuda_engine *engine) {
    bool held = engine->order.graphs != 0;
    MSCC_FOR_P2P_LINKS (channel, engine) held |= channel->order.graphs != 0;
    return held;
}

/* Without MSCC_ORDER_GRAPHS no event follows a replay, so only the whole device can be waited for.
 */
static void await_unordered_replays(const mscc_cuda_engine *engine) {
    if (engine->order.across_graphs || !is_in_graphs(engine)) return;
    MSCC_GUARD(guard, engine->device);
    if (guard.gpu) mscc_cu.CtxSynchronize();
}

bool mscc_cuda_engine_drain(mscc_comm *comm, int64_t deadline) {
    const mscc_cuda_engine *engine = comm->cuda;
    if (engine) await_unordered_replays(engine);
    for (int64_t pause = 1000; engine && !is_idle(engine);
         pause = MSCC_MIN_OF(2 * pause, MSCC_MS)) {
        if (mscc_now() >= deadline) return false;
        mscc_sleep(pause);
    }
    return true;
}

static mscc_status add_counts(const mscc_cuda_engine *engine, uint64_t total[MSCC_ALGOS]) {
    uint64_t calls[MSCC_ALGOS];
    MSCC_TRY_GUARD(guard, engine->device);
    MSCC_TRY(mscc_gpu_copy(guard.gpu, calls, engine->context.state->calls, sizeof calls));
    mscc_add_calls(total, calls);
    return MSCC_OK;
}

/* Unpinning host memory, or unbinding multicast memory, may wait for all work on the device. */
static bool release_waits(const mscc_cuda_engine *engine) {
    return engine->context.topology.time_sliced || engine->net.fifo.base ||
           engine->multicast.is_mapped || engine->host_scratches[engine->context.rank].base ||
           engine->channels;
}

/* Makes whatever a graph replays from now on give up, and be noticed. A collective must do so
 * before it starts, since its peers may have closed their mappings; a transfer does when it has to
 * wait. */
static void close_to_graphs(const mscc_comm *comm, mscc_cuda_engine *engine) {
    const uint64_t closed = MSCC_CLOSED;
    MSCC_GUARD(guard, engine->device);
    if (guard.gpu && engine->ready && comm->status == MSCC_OK) {
        mscc_gpu_copy(guard.gpu, &engine->context.state->failed, &closed, sizeof closed);
    }
}

/* Calls that are still queued belong to a failure that the program has been told of. */
static void abandon(const mscc_comm *comm, mscc_watchdog_entry *watch, bool has_calls) {
    if (!watch->status_block) return;
    __atomic_store_n(&watch->status_block->abort, 1, __ATOMIC_RELAXED);
    mscc_watchdog_open_stream_barrier(watch);
    if (!has_calls) mscc_holds_adopt(comm, watch);
}

static bool are_all_idle(void) {
    pthread_mutex_lock(&lock);
    const mscc_cuda_engine *engine = engines;
    while (engine && is_idle(engine)) engine = engine->next;
    pthread_mutex_unlock(&lock);
    return !engine;
}

/* The connector can no longer find the communicator, but may be in a step for it, and the program
 * may be about to reset the device or to exit. A step may itself be waiting for a pending call,
 * which only the program can end, so beside one the wait is short. */
static void await_connector(const mscc_comm *comm, const mscc_cuda_engine *engine) {
    const int64_t began = mscc_now();
    while (engine->is_upgrading) {
        const int64_t waited_ms = (mscc_now() - began) / MSCC_MS;
        if (waited_ms > 200 && (waited_ms > mscc_timeout_of(comm, 0) || !are_all_idle())) return;
        mscc_sleep(MSCC_MS);
    }
}

void mscc_cuda_engine_destroy(mscc_comm *comm, bool was_idle) {
    mscc_cuda_engine *engine = comm->cuda;
    if (!engine) return;
    if (is_in_graphs(engine) || engine->in_unseen_graphs) close_to_graphs(comm, engine);
    abandon(comm, &engine->watch, !was_idle);
    abandon(comm, &engine->net.watch, !was_idle);
    MSCC_FOR_P2P_LINKS (channel, engine) abandon(comm, &channel->watch, !was_idle);
    await_connector(comm, engine);
    pthread_mutex_lock(&lock);
    engine->orphaned = true;
    pthread_mutex_unlock(&lock);
}

mscc_status mscc_cuda_seal(const mscc_cuda_engine *engine, uint64_t failed_as) {
    MSCC_TRY_GUARD(guard, engine->device);
    mscc_state *state = engine->context.state;
    uint64_t failed = 0;
    MSCC_TRY(mscc_gpu_copy(guard.gpu, &failed, &state->failed, sizeof failed));
    if (failed == 0) MSCC_TRY(mscc_gpu_copy(guard.gpu, &state->failed, &failed_as, sizeof failed));
    return mscc_gpu_copy(guard.gpu, &state->sealed, &(uint32_t){1}, sizeof state->sealed);
}

/* An unseen graph may be replayed at any later time, so its engine's state, status block and events
 * stay for good. */
static void retire(mscc_cuda_engine *engine) {
    mscc_holds_disown(&engine->net.watch);
    MSCC_FOR_P2P_LINKS (channel, engine) mscc_holds_disown(&channel->watch);
    add_counts(engine, counts_of_freed); /* which also waits for any copy of its tallies */
    if (engine->in_unseen_graphs) {
        release_scratch(engine);
        engine->next = remains;
        remains = engine;
    } else {
        mscc_holds_disown(&engine->watch);
        free_engine(engine);
    }
}

void mscc_cuda_settle(void) {
    if (owner != getpid()) return;
    bool all_idle = true;
    pthread_mutex_lock(&lock);
    for (const mscc_cuda_engine *engine = engines; engine && all_idle; engine = engine->next) {
        all_idle = is_idle(engine);
    }
    for (mscc_cuda_engine **at = &engines, *engine; (engine = *at);) {
        if (!engine->orphaned || engine->is_upgrading || is_in_graphs(engine) ||
            !(release_waits(engine) ? all_idle : is_idle(engine)) ||
            (engine->in_unseen_graphs &&
             (mscc_cuda_seal(engine, MSCC_FAILED) != MSCC_OK || !is_idle(engine)))) {
            at = &engine->next;
            continue;
        }
        *at = engine->next;
        retire(engine);
    }
    pthread_mutex_unlock(&lock);
}

mscc_status mscc_cuda_engine_count(mscc_counters *counters) {
    if (owner != getpid()) return MSCC_OK;
    mscc_status status = MSCC_OK;
    pthread_mutex_lock(&lock);
    mscc_add_calls(counters->calls[MSCC_CUDA], counts_of_freed);
    for (const mscc_cuda_engine *engine = engines; engine && status == MSCC_OK;
         engine = engine->next) {
        MSCC_FOR_P2P_LINKS (channel, engine) {
            if (channel->ready && channel->direction == MSCC_RECV)
                counters->host_scratch_bytes += channel->segment.bytes;
        }
        const mscc_gpu_memory memory = mscc_cuda_memory_of(engine);
        counters->gpu_scratch_bytes +=
            memory.persistent + (memory.suspended ? 0 : memory.suspendable);
        if (!engine->ready) continue;
        status = add_counts(engine, counters->calls[MSCC_CUDA]);
        counters->host_scratch_bytes += engine->host_scratches[engine->context.rank].bytes;
        counters->host_scratch_bytes += engine->net.staging.bytes;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

static mscc_status copy_tallies(const mscc_cuda_engine *engine, bool wait) {
    const mscc_select_context *context = &engine->context;
    const mscc_cuda_net *net = &engine->net;
    MSCC_TRY_GUARD(guard, engine->device);
    CUstream stream = guard.gpu->stream;
    MSCC_TRY(mscc_copy_on_stream(&context->control->tallies, &context->state->tallies,
                                 sizeof(mscc_tallies), stream));
    if (engine->ready && net->waited_copy)
        MSCC_TRY(mscc_copy_on_stream(net->waited_copy, net->runner.access.waited, net->waited_bytes,
                                     stream));
    return wait ? MSCC_CU(StreamSynchronize, stream) : MSCC_OK;
}

mscc_status mscc_cuda_copy_tallies(bool wait) {
    if (owner != getpid()) return MSCC_OK;
    mscc_status status = MSCC_OK;
    pthread_mutex_lock(&lock);
    for (const mscc_cuda_engine *engine = engines; engine && status == MSCC_OK;
         engine = engine->next) {
        if (!engine->orphaned) status = copy_tallies(engine, wait);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

/* ---- The channel cache's driver -------------------------------------------------------------- */

/* Whether no communicator, destroyed or not, has a call pending on `device`. Never waits. */
static bool device_is_idle(int device) {
    bool idle = true;
    pthread_mutex_lock(&lock);
    for (const mscc_cuda_engine *engine = engines; engine && idle; engine = engine->next)
        idle = engine->device != device || is_idle(engine);
    pthread_mutex_unlock(&lock);
    return idle;
}

static void clear_slot(int device, mscc_mapping slot[MSCC_MAX_RANKS]) {
    MSCC_GUARD(guard, device);
    if (!guard.gpu) return;
    pthread_mutex_lock(&mscc_mappings_lock);
    mscc_cu.MemsetD2D32Async((CUdeviceptr)&slot->ref, sizeof *slot, 0, 1, MSCC_MAX_RANKS,
                             guard.gpu->stream);
    mscc_cu.StreamSynchronize(guard.gpu->stream);
    pthread_mutex_unlock(&mscc_mappings_lock);
}

static void free_on(int device, mscc_free_function *function, void *data) {
    MSCC_GUARD(guard, device);
    if (guard.gpu) function(data);
}

static const mscc_cache_driver driver = {
    .whole = &mscc_cuda_ipc,
    .find_range = mscc_pages_find_range,
    .retain_page = mscc_pages_retain,
    .release_page = mscc_pages_release,
    .export_page = mscc_pages_export,
    .reserve = mscc_pages_reserve,
    .map_page = mscc_pages_map,
    .unmap_page = mscc_pages_unmap,
    .free_range = mscc_pages_free_range,
    .clear_slot = clear_slot,
    .is_idle = device_is_idle,
    .free_on = free_on,
};

__attribute__((constructor)) static void set_driver(void) {
    mscc_cache_gpu = &driver;
}
