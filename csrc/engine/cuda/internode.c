/* The CUDA engine's side of the network: its port, and the scratch of collectives over several
 * nodes. None of it waits for a peer. */
#include <unistd.h>

#include "base/log.h"
#include "comm/watchdog.h"
#include "engine/cuda/engine.h"
#include "engine/cuda/pool.h"
#include "internode/internode.h"
#include "transport/cuda/driver.h"
#include "transport/net/trial.h"

/* Enough to keep a PCIe link busy. */
enum { MOST_TEAMS = 16 };

mscc_status mscc_cuda_map_exported(const mscc_gpu *gpu, mscc_proxy_memory memory,
                                   mscc_segment *segment) {
    return mscc_pinned_shm.attach(gpu->ordinal, memory.bytes, memory.descriptor, segment);
}

static mscc_status open_port(const mscc_comm *comm, mscc_cuda_net *net, const mscc_gpu *gpu) {
    const mscc_internode *internode = comm->internode;
    mscc_step_ops *ops = &net->ops;
    mscc_proxy_memory fifo;
    MSCC_TRY(mscc_proxy_serve_gpu(internode->proxy, gpu->bus_id, &net->nic));
    MSCC_TRY(mscc_proxy_fifo(internode->proxy, MSCC_CUDA, &fifo));
    MSCC_TRY(mscc_cuda_map_exported(gpu, fifo, &net->fifo));
    MSCC_TRY(mscc_pool_take_on_gpu(gpu, sizeof *ops->state, (void **)&ops->state));
    ops->port = (mscc_proxy_port){.fifo = (mscc_fifo *)net->fifo.base, .state = &ops->state->port};
    return MSCC_OK;
}

mscc_status mscc_cuda_open_port(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_cuda_net *net = &engine->net;
    pthread_mutex_lock(&net->lock);
    const mscc_status status = net->ops.port.fifo ? MSCC_OK : open_port(comm, net, gpu);
    pthread_mutex_unlock(&net->lock);
    return status;
}

static mscc_status read_gpu(const void *gpu, void *to, const void *from, size_t bytes) {
    return mscc_gpu_copy(gpu, to, from, bytes);
}

static mscc_status try_gpudirect(const mscc_comm *comm, mscc_cuda_net *net, const mscc_gpu *gpu,
                                 mscc_region *region, mscc_proxy_memory *net_buffers) {
    const mscc_internode *internode = comm->internode;
    MSCC_TRY(mscc_check_gpudirect_distance(net->nic, &gpu->pci, gpu->is_coherent, &comm->settings));
    MSCC_TRY(
        mscc_cuda_create_for_nic(gpu, net->ops.layout.slots_bytes, &net->slots, &region->dma_buf));
    region->data = net->slots.base;
    region->bytes = net->slots.bytes;
    MSCC_TRY(mscc_test_gpudirect(internode->net, net->nic, *region, read_gpu, gpu));
    return mscc_proxy_make_net_buffers(internode->proxy, MSCC_CUDA, 0, region, net_buffers);
}

/* Only a failure that is no matter of the machine's design is worth a warning. */
static bool make_net_buffers_in_gpu(const mscc_comm *comm, mscc_cuda_net *net, const mscc_gpu *gpu,
                                    mscc_proxy_memory *net_buffers) {
    mscc_region region = {.on_gpu = true, .device = gpu->ordinal, .dma_buf = -1};
    if (!comm->settings.gpudirect || comm->internode->net->uses_sockets) return false;
    const mscc_status status = try_gpudirect(comm, net, gpu, &region, net_buffers);
    if (region.dma_buf >= 0) close(region.dma_buf);
    if (status == MSCC_OK) return true;
    mscc_log(status == MSCC_ERR_UNSUPPORTED ? MSCC_LOG_INFO : MSCC_LOG_WARNING,
             "rank %d stages in host memory, without GPUDirect: %s", mscc_own_global_rank(comm),
             mscc_last_error());
    mscc_cuda_ipc.release(&net->slots);
    return false;
}

mscc_status mscc_cuda_set_up_net(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_cuda_net *net = &engine->net;
    mscc_step_ops *ops = &net->ops;
    mscc_proxy_memory net_buffers;
    MSCC_TRY(mscc_cuda_open_port(comm, engine, gpu));
    ops->nodes = &comm->internode->nodes;
    ops->layout = mscc_lay_out_net_buffers(ops->nodes, MSCC_CUDA);
    ops->most_teams = MSCC_MIN_OF(engine->context.grid.waiting, (uint32_t)MOST_TEAMS);
    ops->node_state = engine->context.state;
    MSCC_TRY(mscc_make_private(gpu, ops->layout.work_bytes, &net->work));
    net->waited_bytes = (size_t)comm->size * sizeof *ops->waited;
    MSCC_TRY(mscc_pool_take_on_gpu(gpu, net->waited_bytes, (void **)&ops->waited));
    MSCC_TRY(mscc_pool_take_pinned(gpu, net->waited_bytes, (void **)&net->waited_copy));
    comm->net_waited[MSCC_CUDA] = net->waited_copy;
    MSCC_TRY(mscc_pool_take_pinned(gpu, sizeof(mscc_status_block), (void **)&ops->status_block));
    if (!make_net_buffers_in_gpu(comm, net, gpu, &net_buffers)) {
        MSCC_TRY(mscc_proxy_make_net_buffers(comm->internode->proxy, MSCC_CUDA,
                                             ops->layout.slots_bytes, NULL, &net_buffers));
    }
    MSCC_TRY(mscc_cuda_map_exported(gpu, net_buffers, &net->net_buffers));
    ops->work = net->work.base;
    ops->words = (uint64_t *)net->net_buffers.base;
    ops->slots = net->slots.base ? net->slots.base : (char *)(ops->words + MSCC_NET_STAGING_WORDS);
    mscc_watchdog_watch(comm, &net->watch, ops->status_block, NULL, MSCC_CUDA,
                        MSCC_WATCHES_NET_PEERS);
    return MSCC_OK;
}

void mscc_cuda_release_net(mscc_cuda_net *net) {
    mscc_pinned_shm.release(&net->fifo);
    mscc_pinned_shm.release(&net->net_buffers);
    mscc_release_private(&net->work);
    mscc_pool_return(net->ops.state);
    mscc_pool_return(net->ops.waited);
    mscc_pool_return(net->waited_copy);
    mscc_cuda_ipc.release(&net->slots);
    mscc_pool_return(net->ops.status_block);
    pthread_mutex_destroy(&net->lock);
}
