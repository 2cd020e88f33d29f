/* GPU memory. Our own segments are virtual-memory allocations, because releasing those never waits
 * for the device. Users' allocations come from our heap, or from cudaMalloc: those travel as CUDA
 * IPC handles. */
#include <fcntl.h>
#include <string.h>

#include "base/system.h"
#include "transport/cuda/driver.h"
#include "transport/mem/heap.h"

static CUmemAllocationProp properties_for(const mscc_gpu *gpu) {
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->device},
        .allocFlags.gpuDirectRDMACapable = gpu->has_rdma,
    };
}

static mscc_status round_to_granules(const mscc_gpu *gpu, size_t *bytes) {
    const CUmemAllocationProp properties = properties_for(gpu);
    size_t granule = 0;
    if (!gpu->has_virtual_memory) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "the driver has no virtual-memory management for cuda:%d, so its memory "
                         "cannot be shared; ordinary tensors work without that",
                         gpu->ordinal);
    }
    MSCC_TRY(MSCC_CU(MemGetAllocationGranularity, &granule, &properties,
                     CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    *bytes = mscc_round_up(*bytes, granule);
    return MSCC_OK;
}

void mscc_cuda_vacate(mscc_segment *segment) {
    if (!segment->base) return;
    MSCC_GUARD(guard, segment->device);
    if (guard.gpu) mscc_cu.MemUnmap((CUdeviceptr)segment->base, segment->bytes);
    segment->is_vacant = true;
}

static void ipc_release(mscc_segment *segment) {
    if (!segment->base) return;
    MSCC_GUARD(guard, segment->device);
    if (!guard.gpu) return;
    mscc_cuda_vacate(segment);
    mscc_cu.MemAddressFree((CUdeviceptr)segment->base, segment->bytes);
    *segment = (mscc_segment){0};
}

static mscc_status make_placeholder(const mscc_gpu *gpu, size_t granule,
                                    CUmemGenericAllocationHandle *memory) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUmemGenericAllocationHandle made[MSCC_MAX_GPUS];
    const CUmemAllocationProp properties = properties_for(gpu);
    pthread_mutex_lock(&lock);
    const mscc_status status =
        made[gpu->ordinal] ? MSCC_OK
                           : MSCC_CU(MemCreate, &made[gpu->ordinal], granule, &properties, 0);
    *memory = made[gpu->ordinal];
    pthread_mutex_unlock(&lock);
    return status;
}

mscc_status mscc_cuda_vacate_to_placeholder(mscc_segment *segment) {
    if (!segment->base) return MSCC_OK;
    MSCC_TRY_GUARD(guard, segment->device);
    CUmemGenericAllocationHandle memory = 0;
    size_t granule = 1;
    MSCC_TRY(round_to_granules(guard.gpu, &granule));
    mscc_cuda_vacate(segment); /* first, since the GPU may be full */
    MSCC_TRY(make_placeholder(guard.gpu, granule, &memory));
    for (size_t at = 0; at < segment->bytes; at += granule)
        MSCC_TRY(MSCC_CU(MemMap, (CUdeviceptr)segment->base + at, granule, 0, memory, 0));
    return mscc_gpu_grant_access(guard.gpu, (CUdeviceptr)segment->base, segment->bytes);
}

/* The mapping keeps the memory alive, so the caller may release `memory` afterwards. */
static mscc_status map(const mscc_gpu *gpu, CUmemGenericAllocationHandle memory, size_t bytes,
                       mscc_segment *segment) {
    CUdeviceptr base = (CUdeviceptr)segment->base;
    mscc_cuda_vacate(segment);
    if (!base) MSCC_TRY(MSCC_CU(MemAddressReserve, &base, bytes, 0, 0, 0));
    *segment = (mscc_segment){.base = (char *)base, .bytes = bytes, .device = gpu->ordinal};
    MSCC_TRY(MSCC_CU(MemMap, base, bytes, 0, memory, 0));
    return mscc_gpu_grant_access(gpu, base, bytes);
}

/* After a failure to map. Graphs may have the addresses of a segment that was vacant. */
static void undo(mscc_segment *segment, bool was_vacant) {
    (was_vacant ? mscc_cuda_vacate : ipc_release)(segment);
}

static mscc_status ipc_create(int device, size_t bytes, mscc_segment *segment, int *descriptor) {
    MSCC_TRY_GUARD(guard, device);
    const CUmemAllocationProp properties = properties_for(guard.gpu);
    CUmemGenericAllocationHandle memory = 0;
    MSCC_TRY(round_to_granules(guard.gpu, &bytes));
    MSCC_TRY(MSCC_CU(MemCreate, &memory, bytes, &properties, 0));
    const bool was_vacant = segment->is_vacant;
    mscc_status status = map(guard.gpu, memory, bytes, segment);
    if (status == MSCC_OK) status = mscc_gpu_zero(guard.gpu, segment->base, bytes);
    if (status == MSCC_OK) {
        status = MSCC_CU(MemExportToShareableHandle, descriptor, memory,
                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    }
    if (status == MSCC_OK) fcntl(*descriptor, F_SETFD, FD_CLOEXEC);
    mscc_cu.MemRelease(memory);
    if (status != MSCC_OK) undo(segment, was_vacant);
    return status;
}

int mscc_cuda_dma_buf(const mscc_gpu *gpu, const char *data, size_t bytes) {
    int has_dma_buf = 0, descriptor = -1;
    mscc_cu.DeviceGetAttribute(&has_dma_buf, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, gpu->device);
    const bool is_exported =
        has_dma_buf &&
        mscc_cu.MemGetHandleForAddressRange(&descriptor, (CUdeviceptr)data, bytes,
                                            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) == CUDA_SUCCESS;
    return is_exported ? descriptor : -1;
}

mscc_status mscc_cuda_create_for_nic(const mscc_gpu *gpu, size_t bytes, mscc_segment *segment,
                                     int *dma_buf) {
    const CUmemAllocationProp properties = properties_for(gpu);
    CUmemGenericAllocationHandle memory = 0;
    if (!gpu->has_rdma) return mscc_fail(MSCC_ERR_UNSUPPORTED, "this GPU has no GPUDirect RDMA");
    MSCC_TRY(round_to_granules(gpu, &bytes));
    MSCC_TRY(MSCC_CU(MemCreate, &memory, bytes, &properties, 0));
    const mscc_status status = map(gpu, memory, bytes, segment);
    mscc_cu.MemRelease(memory);
    MSCC_TRY(status);
    MSCC_TRY(mscc_gpu_zero(gpu, segment->base, bytes));
    *dma_buf = mscc_cuda_dma_buf(gpu, segment->base, bytes);
    return MSCC_OK;
}

static mscc_status ipc_attach(int device, size_t bytes, int descriptor, mscc_segment *segment) {
    MSCC_TRY_GUARD(guard, device);
    CUmemGenericAllocationHandle memory = 0;
    MSCC_TRY(round_to_granules(guard.gpu, &bytes));
    MSCC_TRY(MSCC_CU(MemImportFromShareableHandle, &memory, (void *)(intptr_t)descriptor,
                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    const bool was_vacant = segment->is_vacant;
    const mscc_status status = map(guard.gpu, memory, bytes, segment);
    mscc_cu.MemRelease(memory);
    if (status != MSCC_OK) undo(segment, was_vacant);
    return status;
}

/* Memory that can be remapped under a graph (expandable segments, stream-ordered pools, managed
 * memory) is not capable of CUDA IPC, and so is never identified. */
static bool ipc_identify(int device, uint64_t address, mscc_allocation *allocation) {
    if (mscc_heap_identify(device, address, allocation)) return true;
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_BUFFER_ID,      CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    };
    int capable = 0, owner = -1;
    *allocation = (mscc_allocation){0};
    void *values[] = {&allocation->id, &allocation->base, &allocation->bytes, &capable, &owner};
    MSCC_GUARD(guard, device);
    if (!guard.gpu) return false;
    const CUresult result = mscc_cu.PointerGetAttributes(MSCC_COUNT(names), names, values, address);
    return result == CUDA_SUCCESS && capable && owner == device && allocation->bytes != 0;
}

static mscc_status ipc_export(int device, const mscc_allocation *allocation, mscc_handle *handle) {
    if (mscc_heap_owns(allocation)) return mscc_heap_export(device, allocation, handle);
    _Static_assert(sizeof(CUipcMemHandle) == sizeof handle->opaque, "a handle holds one of CUDA's");
    MSCC_TRY_GUARD(guard, device);
    *handle = (mscc_handle){.base = allocation->base, .device = device};
    return MSCC_CU(IpcGetMemHandle, (CUipcMemHandle *)handle->opaque, allocation->base);
}

static mscc_status reach_own_gpu(const mscc_gpu *gpu, int64_t ordinal) {
    if (ordinal == gpu->ordinal) return MSCC_OK;
    const mscc_gpu *owner = NULL;
    MSCC_TRY(mscc_gpu_open(ordinal, &owner));
    const CUresult result = mscc_cu.CtxEnablePeerAccess(owner->context, 0);
    if (result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) return MSCC_OK;
    return mscc_cuda_status(result, "cuCtxEnablePeerAccess");
}

static mscc_status ipc_import(int device, const mscc_handle *handle, bool same_process,
                              uint64_t *address) {
    if (handle->bytes != 0) return mscc_heap_import(&mscc_cuda_ipc, device, handle, address);
    CUipcMemHandle ipc;
    memcpy(&ipc, handle->opaque, sizeof ipc);
    CUdeviceptr mapped = handle->base;
    MSCC_TRY_GUARD(guard, device);
    const mscc_status status =
        same_process ? reach_own_gpu(guard.gpu, handle->device)
                     : MSCC_CU(IpcOpenMemHandle, &mapped, ipc, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    *address = mapped;
    return status;
}

static void ipc_close_import(int device, uint64_t address) {
    if (mscc_heap_close_import(address)) return;
    MSCC_GUARD(guard, device);
    if (guard.gpu) mscc_cu.IpcCloseMemHandle(address);
}

const mscc_transport mscc_cuda_ipc = {
    .name = "cuda_ipc",
    .create = ipc_create,
    .attach = ipc_attach,
    .release = ipc_release,
    .identify = ipc_identify,
    .export_handle = ipc_export,
    .import_handle = ipc_import,
    .close_import = ipc_close_import,
};
