/* Shared host memory that kernels can reach: the scratch of GPUs that cannot reach each other. */
#include <unistd.h>

#include "base/system.h"
#include "transport/cuda/driver.h"
#include "transport/mem/transport.h"

static void pinned_release(mscc_segment *segment) {
    if (segment->host_base) {
        MSCC_GUARD(guard, segment->device);
        if (guard.gpu) mscc_cu.MemHostUnregister(segment->host_base);
    }
    mscc_shm.release(segment);
}

/* Releases the segment if it fails. */
static mscc_status pin(mscc_segment *segment) {
    CUdeviceptr base = 0;
    MSCC_GUARD(guard, segment->device);
    mscc_status status = guard.status;
    if (status == MSCC_OK) {
        status = MSCC_CU(MemHostRegister, segment->host_base, segment->bytes,
                         CU_MEMHOSTREGISTER_DEVICEMAP);
    }
    if (status == MSCC_OK) status = MSCC_CU(MemHostGetDevicePointer, &base, segment->host_base, 0);
    segment->base = (char *)base;
    if (status != MSCC_OK) pinned_release(segment);
    return status;
}

static mscc_status pinned_create(int device, size_t bytes, mscc_segment *segment, int *descriptor) {
    int file = -1;
    const mscc_gpu *gpu = NULL;
    MSCC_TRY(mscc_gpu_open(device, &gpu));
    MSCC_TRY(mscc_shm.create(device, bytes, segment, &file));
    mscc_memory_keep_near(segment->host_base, segment->bytes, gpu->pci.numa_node);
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

const mscc_transport mscc_pinned_shm = {
    .name = "pinned_shm",
    .create = pinned_create,
    .attach = pinned_attach,
    .release = pinned_release,
};
