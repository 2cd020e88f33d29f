#include "core/cache/driver.h"
#include "core/cuda/cuda_engine.h"
#include "transport/cuda/pages.h"

static void clear_slot(int device, mscc_mapping slot[MSCC_MAX_RANKS]) {
    mscc_visit visit;
    if (mscc_gpu_enter(device, &visit) != MSCC_OK) return;
    mscc_cu.MemsetD2D32Async((CUdeviceptr)&slot->ref, sizeof *slot, 0, 1, MSCC_MAX_RANKS,
                             visit.gpu->stream);
    mscc_cu.StreamSynchronize(visit.gpu->stream);
    mscc_gpu_leave(&visit);
}

static void free_on(int device, mscc_free_function *function, void *data) {
    mscc_visit visit;
    if (mscc_gpu_enter(device, &visit) != MSCC_OK) return;
    function(data);
    mscc_gpu_leave(&visit);
}

const mscc_cache_driver *mscc_cache_gpu = &(const mscc_cache_driver){
    .whole = &mscc_cuda_ipc,
    .find_range = mscc_pages_find_range,
    .export_page = mscc_pages_export,
    .reserve = mscc_pages_reserve,
    .map_page = mscc_pages_map,
    .unmap_page = mscc_pages_unmap,
    .free_range = mscc_pages_free_range,
    .clear_slot = clear_slot,
    .is_idle = mscc_cuda_device_is_idle,
    .free_on = free_on,
};
