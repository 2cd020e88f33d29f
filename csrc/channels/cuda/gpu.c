/* The CUDA side of users' channels and kernels. */
#include <dlfcn.h>
#include <unistd.h>

#include "channels/objects.h"
#include "engine/cuda/gpudirect.h"
#include "engine/cuda/module.h"
#include "engine/cuda/pool.h"
#include "transport/net/trial.h"

mscc_status mscc_gpu_transport(bool pinned, const mscc_transport **transport) {
    *transport = pinned ? &mscc_pinned_shm : &mscc_cuda_ipc;
    return MSCC_OK;
}

/* A process that has GPU memory has loaded and started the driver. */
int mscc_gpu_holding(const void *data, size_t *room) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver) return MSCC_CPU;
    __typeof__(mscc_cu.PointerGetAttributes) ask;
    *(void **)&ask = dlsym(driver, "cuPointerGetAttributes");
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    int type = 0, device = MSCC_CPU;
    uint64_t base = 0, bytes = 0;
    const bool known =
        ask && ask(MSCC_COUNT(names), names, (void *[]){&type, &device, &base, &bytes},
                   (CUdeviceptr)data) == CUDA_SUCCESS;
    dlclose(driver);
    *room = base + bytes - (uint64_t)data;
    return known && type == CU_MEMORYTYPE_DEVICE ? device : MSCC_CPU;
}

void mscc_gpu_share_in_process(const mscc_segment *segment) {
    MSCC_GUARD(guard, segment->device);
    if (guard.gpu)
        mscc_gpu_grant_peer_access(guard.gpu, (CUdeviceptr)segment->base, segment->bytes);
}

void mscc_gpu_drain(int device) {
    if (device == MSCC_CPU) return;
    MSCC_GUARD(guard, device);
    if (guard.gpu) mscc_cu.CtxSynchronize();
}

mscc_status mscc_gpu_try_adapter(int device, const mscc_net *net, const mscc_nic *nic,
                                 const mscc_settings *settings, mscc_segment *segment,
                                 mscc_region *region) {
    MSCC_TRY_GUARD(guard, device);
    return mscc_make_gpudirect_region(guard.gpu, net, nic, settings, 2 * (size_t)MSCC_TRIAL_BYTES,
                                      segment, region);
}

/* CUDA exports whole pages of the host's size. */
mscc_region mscc_gpu_region_of(int device, char *data, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), offset = (uintptr_t)data % page;
    mscc_region region = {
        .bytes = bytes, .on_gpu = true, .device = device, .dma_buf = -1, .dma_buf_offset = offset};
    region.data = data;
    MSCC_GUARD(guard, device);
    if (guard.gpu)
        region.dma_buf =
            mscc_cuda_dma_buf(guard.gpu, data - offset, mscc_round_up(offset + bytes, page));
    return region;
}

mscc_status mscc_copier_open(mscc_copier *copier, int device) {
    copier->device = device;
    MSCC_TRY_GUARD(guard, device);
    return mscc_pool_take_stream(guard.gpu, true, (CUstream *)&copier->stream);
}

mscc_status mscc_copier_start(mscc_copier *copier, void *to, const void *from, size_t bytes) {
    copier->busy = true;
    MSCC_TRY_GUARD(guard, copier->device);
    return mscc_copy_on_stream(to, from, bytes, copier->stream);
}

mscc_status mscc_copier_finish(mscc_copier *copier) {
    if (!copier->busy) return MSCC_OK;
    copier->busy = false;
    MSCC_TRY_GUARD(guard, copier->device);
    return MSCC_CU(StreamSynchronize, copier->stream);
}

void mscc_copier_close(mscc_copier *copier) {
    mscc_copier_finish(copier);
    mscc_pool_return(copier->stream);
}

/* ---- Kernels --------------------------------------------------------------------------------- */

mscc_status mscc_kernel_load(int device, const void *image, const char *name, void **kernel) {
    if (!image || !name || !kernel) return mscc_fail_null("image, name or kernel");
    MSCC_TRY_GUARD(guard, device);
    CUmodule module = NULL;
    int blocks = 0;
    MSCC_TRY(MSCC_CU(ModuleLoadData, &module, image));
    if (mscc_cu.ModuleGetFunction((CUfunction *)kernel, module, name) != CUDA_SUCCESS) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "there is no kernel %s; begin it with MSCC_GLOBAL",
                         name);
    }
    /* Asking makes a lazy driver load the function. */
    return MSCC_CU(OccupancyMaxActiveBlocksPerMultiprocessor, &blocks, *kernel, 1, 0);
}

mscc_status mscc_kernel_launch(void *kernel, const mscc_launch_options *given, void **arguments) {
    if (!kernel || !given) return mscc_fail_null("kernel or options");
    mscc_launch_options options;
    MSCC_TRY(mscc_read_struct(&options, sizeof options, given, "mscc_launch_options"));
    const mscc_launch launch = {.blocks = options.blocks,
                                .threads = options.threads,
                                .stream = options.stream,
                                .overlap = options.overlap != 0};
    MSCC_TRY_GUARD(guard, options.device);
    return mscc_launch_foreign(guard.gpu, kernel, launch, options.shared_bytes, arguments);
}
