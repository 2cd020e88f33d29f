/* The CUDA engine's side of the network: its port, and the scratch of collectives over several
 * nodes. None of it waits for a peer. */
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"
#include "comm/watchdog.h"
#include "engine/cuda/engine.h"
#include "engine/cuda/pool.h"
#include "internode/internode.h"
#include "transport/cuda/for_nic.h"
#include "transport/net/verbs/device_select.h"

/* Enough to keep a PCIe link busy. */
enum { MOST_TEAMS = 16 };

mscc_status mscc_cuda_map_lent(const mscc_gpu *gpu, mscc_lent_memory lent, mscc_segment *segment) {
    return mscc_pinned_shm.attach(gpu->ordinal, lent.bytes, lent.descriptor, segment);
}

static mscc_status make_private(const mscc_gpu *gpu, size_t bytes, mscc_segment *segment) {
    int descriptor = -1;
    MSCC_TRY(mscc_cuda_ipc.create(gpu->ordinal, bytes, segment, &descriptor));
    close(descriptor);
    return MSCC_OK;
}

static mscc_status open_port(const mscc_comm *comm, mscc_cuda_far *far, const mscc_gpu *gpu) {
    const mscc_cluster *cluster = comm->cluster;
    mscc_stepper *stepper = &far->stepper;
    mscc_lent_memory fifo;
    char pci_address[32];
    MSCC_TRY(MSCC_CU(DeviceGetPCIBusId, pci_address, sizeof pci_address, gpu->device));
    const mscc_nic *nic = NULL;
    MSCC_TRY(mscc_proxy_serve_gpu(cluster->proxy, pci_address, &nic));
    const int numa_node = mscc_place_of_gpu("/sys", pci_address).numa_node;
    far->nic_is_near = numa_node < 0 || nic->numa_node < 0 || numa_node == nic->numa_node;
    MSCC_TRY(mscc_proxy_fifo(cluster->proxy, MSCC_CUDA, &fifo));
    MSCC_TRY(mscc_cuda_map_lent(gpu, fifo, &far->fifo));
    MSCC_TRY(make_private(gpu, sizeof(mscc_dock_state), &far->state));
    stepper->state = (mscc_dock_state *)far->state.base;
    stepper->port =
        (mscc_port){.fifo = (mscc_fifo *)far->fifo.base, .state = &stepper->state->port};
    return MSCC_OK;
}

mscc_status mscc_cuda_open_port(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_cuda_far *far = &engine->far;
    pthread_mutex_lock(&far->lock);
    const mscc_status status = far->stepper.port.fifo ? MSCC_OK : open_port(comm, far, gpu);
    pthread_mutex_unlock(&far->lock);
    return status;
}

static bool make_docks_in_gpu(const mscc_comm *comm, mscc_cuda_far *far, const mscc_gpu *gpu,
                              mscc_lent_memory *docks) {
    mscc_region region = {.on_gpu = true, .dma_buf = -1};
    if (!comm->settings.gpudirect || comm->cluster->net->uses_sockets) return false;
    /* Between two processors' PCIe trees a peer's accesses are slow, or do not work. */
    mscc_status status =
        far->nic_is_near
            ? mscc_cuda_create_for_nic(gpu, far->stepper.layout.slots_bytes, &far->slots,
                                       &region.dma_buf)
            : mscc_fail(MSCC_ERR_UNSUPPORTED, "its adapter is in another NUMA node than its GPU");
    region.data = far->slots.base;
    region.bytes = far->slots.bytes;
    if (status == MSCC_OK)
        status = mscc_proxy_make_docks(comm->cluster->proxy, MSCC_CUDA, 0, &region, docks);
    if (region.dma_buf >= 0) close(region.dma_buf);
    if (status == MSCC_OK) return true;
    mscc_log(MSCC_LOG_INFO, "rank %d stages in host memory, without GPUDirect: %s",
             mscc_own_job_rank(comm), mscc_last_error());
    mscc_cuda_ipc.release(&far->slots);
    return false;
}

mscc_status mscc_cuda_set_up_far(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_cuda_far *far = &engine->far;
    mscc_stepper *stepper = &far->stepper;
    mscc_lent_memory docks;
    MSCC_TRY(mscc_cuda_open_port(comm, engine, gpu));
    stepper->nodes = &comm->cluster->nodes;
    stepper->layout = mscc_lay_out_docks(stepper->nodes, MSCC_CUDA);
    stepper->most_teams = MSCC_MIN_OF(engine->site.grid.waiting, (uint32_t)MOST_TEAMS);
    stepper->node_state = engine->site.state;
    MSCC_TRY(make_private(gpu, stepper->layout.work_bytes, &far->work));
    MSCC_TRY(mscc_pool_take_pinned(gpu, sizeof(mscc_beacon), (void **)&stepper->beacon));
    if (!make_docks_in_gpu(comm, far, gpu, &docks)) {
        MSCC_TRY(mscc_proxy_make_docks(comm->cluster->proxy, MSCC_CUDA, stepper->layout.slots_bytes,
                                       NULL, &docks));
    }
    MSCC_TRY(mscc_cuda_map_lent(gpu, docks, &far->docks));
    stepper->work = far->work.base;
    stepper->words = (uint64_t *)far->docks.base;
    stepper->slots = far->slots.base ? far->slots.base : (char *)(stepper->words + MSCC_DOCK_WORDS);
    mscc_health_watch(comm, &far->watch, stepper->beacon, NULL, MSCC_CUDA, MSCC_WATCHES_PARTNERS);
    return MSCC_OK;
}

void mscc_cuda_release_far(mscc_cuda_far *far) {
    mscc_pinned_shm.release(&far->fifo);
    mscc_pinned_shm.release(&far->docks);
    mscc_cuda_ipc.release(&far->state);
    mscc_cuda_ipc.release(&far->work);
    mscc_cuda_ipc.release(&far->slots);
    mscc_pool_return(far->stepper.beacon);
    pthread_mutex_destroy(&far->lock);
}
