/* Shared host memory that kernels can reach: the scratch of GPUs that cannot reach each other. */
#include <unistd.h>

#include "transport/cuda/driver.h"
#include "transport/mem/transport.h"

static void pinned_release(mscc_segment *segment) {
    mscc_device_guard guard;
    if (segment->host_base && mscc_gpu_enter(segment->device, &guard) == MSCC_OK) {
        mscc_cu.MemHostUnregister(segment->host_base);
        mscc_gpu_leave(&guard);
    }
    mscc_shm.release(segment);
}

/* Releases the segment if it fails. */
static mscc_status pin(mscc_segment *segment) {
    CUdeviceptr base = 0;
    mscc_device_guard guard;
    mscc_status status = mscc_gpu_enter(segment->device, &guard);
    if (status == MSCC_OK) {
        status = MSCC_CU(MemHostRegister, segment->host_base, segment->bytes,
                         CU_MEMHOSTREGISTER_DEVICEMAP);
        if (status == MSCC_OK)
            status = MSCC_CU(MemHostGetDevicePointer, &base, segment->host_base, 0);
        mscc_gpu_leave(&guard);
    }
    segment->base = (char *)base;
    if (status != MSCC_OK) pinned_release(segment);
    return status;
}

static mscc_status pinned_create(int device, size_t bytes, mscc_segment *segment, int *descriptor) {
    int file = -1;
    MSCC_TRY(mscc_shm.create(device, bytes, segment, &file));
    const mscc_status status = pin(segment);
    if (status == MSCC_OK) {
        *descriptor = file;
    } else {
        close(file);
    }
    return status;
}

static mscc_status pinned_attach(int device, size_t bytes, int descriptor, mscc_segment *segment) {
    MSCC_TRY(mscc_shm.attach(device, bytes, descriptor, segment));
    return pin(segment);
}

/* It cannot map users' allocations. */
static bool identify_nothing(int device, uint64_t address, mscc_allocation *allocation) {
    (void)device, (void)address, (void)allocation;
    return false;
}

static mscc_status export_nothing(int device, const mscc_allocation *allocation,
                                  mscc_handle *handle) {
    (void)device, (void)allocation, (void)handle;
    return mscc_fail(MSCC_ERR_UNSUPPORTED, "this memory cannot be mapped by peers");
}

static mscc_status import_nothing(int device, const mscc_handle *handle, bool same_process,
                                  uint64_t *address) {
    (void)device, (void)handle, (void)same_process, (void)address;
    return mscc_fail(MSCC_ERR_UNSUPPORTED, "a peer's memory cannot be mapped here");
}

static void close_nothing(int device, uint64_t address) {
    (void)device, (void)address;
}

const mscc_transport mscc_pinned_shm = {
    .name = "pinned_shm",
    .create = pinned_create,
    .attach = pinned_attach,
    .release = pinned_release,
    .release_waits = true,
    .identify = identify_nothing,
    .export_handle = export_nothing,
    .import_handle = import_nothing,
    .close_import = close_nothing,
};
