/* The CUDA engine's side of the network: its port, and the scratch of collectives over several
 * nodes. None of it waits for a peer. */
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "comm/watchdog.h"
#include "engine/cuda/engine.h"
#include "engine/cuda/gpudirect.h"
#include "engine/cuda/pool.h"
#include "internode/internode.h"
#include "regcache/regcache.h"
#include "transport/cuda/driver.h"

/* Enough to keep the node's links busy, and for a rank that is alone there, a PCIe link. */
enum { MOST_TEAMS = 64, MOST_TEAMS_ALONE = 16 };
_Static_assert(MOST_TEAMS <= MSCC_MAX_TEAMS - 2 * MSCC_SIDES, "see mscc_signal_row");

mscc_status mscc_cuda_map_exported(const mscc_gpu *gpu, mscc_proxy_memory memory,
                                   mscc_segment *segment) {
    return mscc_pinned_shm.attach(gpu->ordinal, memory.bytes, memory.descriptor, segment);
}

static mscc_status open_port(const mscc_comm *comm, mscc_cuda_net *net, const mscc_gpu *gpu) {
    const mscc_internode *internode = comm->internode;
    mscc_net_access *access = &net->runner.access;
    mscc_proxy_memory fifo;
    MSCC_TRY(mscc_proxy_serve_gpu(internode->proxy, gpu->bus_id, &net->nic));
    MSCC_TRY(mscc_proxy_fifo(internode->proxy, MSCC_CUDA, &fifo));
    MSCC_TRY(mscc_cuda_map_exported(gpu, fifo, &net->fifo));
    MSCC_TRY(mscc_pool_take_on_gpu(gpu, sizeof *access->state, (void **)&access->state));
    access->port =
        (mscc_proxy_port){.fifo = (mscc_fifo *)net->fifo.base, .state = &access->state->port};
    net->host_fifo = net->fifo.host_base;
    mscc_has_new_port = true;
    mscc_lock();
    const mscc_status status = mscc_start_waker(mscc_cuda_keep_proxies_awake);
    mscc_announce_news();
    mscc_unlock();
    return status;
}

mscc_status mscc_cuda_open_port(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_cuda_net *net = &engine->net;
    pthread_mutex_lock(&net->lock);
    const mscc_status status = net->runner.access.port.fifo ? MSCC_OK : open_port(comm, net, gpu);
    pthread_mutex_unlock(&net->lock);
    return status;
}

static bool make_staging_in_gpu(const mscc_comm *comm, mscc_cuda_net *net, const mscc_gpu *gpu,
                                mscc_proxy_memory *staging) {
    const mscc_internode *internode = comm->internode;
    const mscc_net_layout *layout = &net->runner.layout;
    mscc_region region;
    if (!comm->settings.gpudirect || internode->net->uses_sockets) return false;
    mscc_status status = mscc_make_gpudirect_region(gpu, internode->net, net->nic, &comm->settings,
                                                    layout->bytes, &net->slots, &region);
    if (status == MSCC_OK)
        status =
            mscc_proxy_make_staging(internode->proxy, MSCC_CUDA, layout->words, region, staging);
    if (region.dma_buf >= 0) close(region.dma_buf);
    if (status == MSCC_OK) return true;
    mscc_log(mscc_level_of_fallback(status), "rank %d stages in host memory, without GPUDirect: %s",
             mscc_own_global_rank(comm), mscc_last_error());
    mscc_cuda_ipc.release(&net->slots);
    return false;
}

static mscc_status make_tables(mscc_comm *comm, mscc_cuda_net *net, const mscc_gpu *gpu) {
    mscc_net_runner *runner = &net->runner;
    const size_t lists_bytes = mscc_bytes_of_lists(runner->nodes);
    const size_t order_bytes = (size_t)comm->size * sizeof *runner->order;
    net->waited_bytes = (size_t)comm->size * sizeof *net->waited_copy;
    net->table_bytes = lists_bytes + net->waited_bytes + order_bytes;
    MSCC_TRY(mscc_pool_take_on_gpu(gpu, net->table_bytes, (void **)&runner->lists));
    runner->access.waited = (uint64_t *)((char *)runner->lists + lists_bytes);
    uint16_t *order = (uint16_t *)(runner->access.waited + comm->size);
    runner->order = order;
    MSCC_TRY(mscc_gpu_copy(gpu, order, runner->nodes->order, order_bytes));
    MSCC_TRY(mscc_pool_take_pinned(gpu, net->waited_bytes, (void **)&net->waited_copy));
    comm->net_waited[MSCC_CUDA] = net->waited_copy;
    return mscc_make_schedule_cache(runner);
}

static mscc_status make_staging(const mscc_comm *comm, mscc_cuda_net *net, const mscc_gpu *gpu) {
    mscc_net_runner *runner = &net->runner;
    mscc_proxy_memory staging;
    runner->traits.is_across_bus = !make_staging_in_gpu(comm, net, gpu, &staging);
    if (runner->traits.is_across_bus) {
        MSCC_TRY(mscc_proxy_make_staging(
            comm->internode->proxy, MSCC_CUDA, runner->layout.words,
            (mscc_region){.bytes = runner->layout.bytes, .dma_buf = -1}, &staging));
    }
    MSCC_TRY(mscc_cuda_map_exported(gpu, staging, &net->staging));
    runner->access.words = (uint64_t *)net->staging.base;
    runner->access.slots = runner->traits.is_across_bus
                               ? (char *)(runner->access.words + runner->layout.words)
                               : net->slots.base;
    return MSCC_OK;
}

mscc_status mscc_cuda_set_up_net(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_cuda_net *net = &engine->net;
    mscc_net_runner *runner = &net->runner;
    const uint32_t most_teams = comm->local_size > 1 ? MOST_TEAMS : MOST_TEAMS_ALONE;
    MSCC_TRY(mscc_cuda_open_port(comm, engine, gpu));
    runner->nodes = &comm->internode->nodes;
    runner->context = &engine->context;
    runner->layout =
        mscc_lay_out_net(runner->nodes, MSCC_CUDA, (size_t)comm->settings.staging_bytes);
    runner->traits.most_teams = MSCC_MIN_OF(engine->context.grid.waiting, most_teams);
    MSCC_TRY(make_tables(comm, net, gpu));
    MSCC_TRY(mscc_pool_take_pinned(gpu, sizeof(mscc_status_block),
                                   (void **)&runner->access.status_block));
    MSCC_TRY(make_staging(comm, net, gpu));
    mscc_watchdog_watch(comm, &net->watch, runner->access.status_block, NULL, MSCC_CUDA,
                        MSCC_WATCHES_NET_PEERS);
    return MSCC_OK;
}

void mscc_cuda_release_net(mscc_cuda_net *net) {
    mscc_pinned_shm.release(&net->fifo);
    mscc_pinned_shm.release(&net->staging);
    mscc_pinned_shm.release(&net->pool);
    mscc_cuda_ipc.release(&net->slots);
    mscc_pool_return(net->runner.access.state);
    mscc_pool_return(net->runner.access.status_block);
    mscc_pool_return(net->runner.lists);
    mscc_pool_return(net->waited_copy);
    free(net->runner.cache);
    pthread_mutex_destroy(&net->lock);
}
