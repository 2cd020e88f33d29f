#include "engine/cuda/engine.h"
#include "regcache/driver.h"
#include "transport/cuda/pages.h"

static void clear_slot(int device, mscc_mapping slot[MSCC_MAX_RANKS]) {
    mscc_device_guard guard;
    if (mscc_gpu_enter(device, &guard) != MSCC_OK) return;
    mscc_cu.MemsetD2D32Async((CUdeviceptr)&slot->ref, sizeof *slot, 0, 1, MSCC_MAX_RANKS,
                             guard.gpu->stream);
    mscc_cu.StreamSynchronize(guard.gpu->stream);
    mscc_gpu_leave(&guard);
}

static void free_on(int device, mscc_free_function *function, void *data) {
    mscc_device_guard guard;
    if (mscc_gpu_enter(device, &guard) != MSCC_OK) return;
    function(data);
    mscc_gpu_leave(&guard);
}

static const mscc_cache_driver driver = {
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

__attribute__((constructor)) static void set_driver(void) {
    mscc_cache_gpu = &driver;
}
