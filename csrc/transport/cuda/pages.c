#include "transport/cuda/pages.h"

#include <fcntl.h>

#include "base/system.h"
#include "transport/cuda/driver.h"

/* CU_MEM_HANDLE_TYPE_FABRIC, which CUDA has from 12.3 on. Such a handle is 64 bytes. */
#define FABRIC ((CUmemAllocationHandleType)8)

bool mscc_pages_find_range(int device, uint64_t address, mscc_allocation *range,
                           uint64_t *page_bytes) {
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    *range = (mscc_allocation){0};
    void *values[] = {&range->base, &range->bytes};
    size_t mapped = 0;
    MSCC_GUARD(guard, device);
    const bool found =
        guard.gpu &&
        mscc_cu.PointerGetAttributes(MSCC_COUNT(names), names, values, address) == CUDA_SUCCESS &&
        mscc_cu.MemGetAddressRange(NULL, &mapped, address) == CUDA_SUCCESS;
    *page_bytes = mapped;
    return found && mapped != 0;
}

uint64_t mscc_pages_retain(int device, uint64_t address) {
    CUmemGenericAllocationHandle memory = 0;
    MSCC_GUARD(guard, device);
    if (!guard.gpu) return 0;
    return mscc_cu.MemRetainAllocationHandle(&memory, (void *)address) == CUDA_SUCCESS ? memory : 0;
}

void mscc_pages_release(int device, uint64_t memory) {
    MSCC_GUARD(guard, device);
    if (guard.gpu) mscc_cu.MemRelease(memory);
}

/* Where the machine has an NVLink fabric, torch makes its pages for that kind of handle alone. */
mscc_status mscc_pages_export(int device, uint64_t memory, uint64_t bytes, mscc_handle *handle) {
    *handle = (mscc_handle){.device = device, .descriptor = -1};
    MSCC_TRY_GUARD(guard, device);
    int descriptor = -1;
    const mscc_status status = MSCC_CU(MemExportToShareableHandle, &descriptor, memory,
                                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (status != MSCC_OK)
        return MSCC_CU(MemExportToShareableHandle, handle->opaque, memory, FABRIC, 0);
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    handle->bytes = bytes;
    handle->descriptor = descriptor;
    return MSCC_OK;
}

mscc_status mscc_pages_reserve(int device, uint64_t bytes, uint64_t *address) {
    MSCC_TRY_GUARD(guard, device);
    return MSCC_CU(MemAddressReserve, (CUdeviceptr *)address, bytes, 0, 0, 0);
}

static mscc_status import_page(const mscc_handle *handle, CUmemGenericAllocationHandle *memory) {
    if (handle->bytes == 0)
        return MSCC_CU(MemImportFromShareableHandle, memory, (void *)handle->opaque, FABRIC);
    return MSCC_CU(MemImportFromShareableHandle, memory, (void *)(intptr_t)handle->descriptor,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}

/* From then on the mapping alone keeps the page allocated. */
mscc_status mscc_pages_map(int device, uint64_t address, uint64_t bytes,
                           const mscc_handle *handle) {
    MSCC_TRY_GUARD(guard, device);
    CUmemGenericAllocationHandle memory = 0;
    MSCC_TRY(import_page(handle, &memory));
    mscc_status status = MSCC_CU(MemMap, address, bytes, 0, memory, 0);
    mscc_cu.MemRelease(memory);
    MSCC_TRY(status);
    status = mscc_gpu_grant_access(guard.gpu, address, bytes);
    if (status != MSCC_OK) mscc_cu.MemUnmap(address, bytes);
    return status;
}

void mscc_pages_unmap(int device, uint64_t address, uint64_t bytes) {
    MSCC_GUARD(guard, device);
    if (guard.gpu) mscc_cu.MemUnmap(address, bytes);
}

void mscc_pages_free_range(int device, uint64_t address, uint64_t bytes) {
    MSCC_GUARD(guard, device);
    if (guard.gpu) mscc_cu.MemAddressFree(address, bytes);
}
