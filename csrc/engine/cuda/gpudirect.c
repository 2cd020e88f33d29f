#include "engine/cuda/gpudirect.h"

#include <unistd.h>

#include "transport/net/trial.h"

static mscc_status read_gpu(const void *gpu, void *to, const void *from, size_t bytes) {
    return mscc_gpu_copy(gpu, to, from, bytes);
}

mscc_status mscc_make_gpudirect_region(const mscc_gpu *gpu, const mscc_net *net,
                                       const mscc_nic *nic, const mscc_settings *settings,
                                       size_t bytes, mscc_segment *segment, mscc_region *region) {
    *region = (mscc_region){.on_gpu = true, .device = gpu->ordinal, .dma_buf = -1};
    MSCC_TRY(mscc_check_gpudirect_distance(nic, &gpu->pci, gpu->is_coherent, settings));
    mscc_status status = mscc_cuda_create_for_nic(gpu, bytes, segment, &region->dma_buf);
    region->data = segment->base;
    region->bytes = segment->bytes;
    if (status == MSCC_OK) status = mscc_test_gpudirect(net, nic, *region, read_gpu, gpu);
    if (status == MSCC_OK) return MSCC_OK;
    if (region->dma_buf >= 0) close(region->dma_buf);
    region->dma_buf = -1;
    mscc_cuda_ipc.release(segment);
    return status;
}
