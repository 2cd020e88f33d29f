/* The CUDA driver, loaded at first use, and the GPUs that this process has used. */
#pragma once

#include <cuda.h>
#include <stdbool.h>

#include "base/pci.h"
#include "base/status.h"
#include "transport/mem/transport.h"

/* CUgraphEdgeData, which headers before 12.3 lack. */
typedef struct mscc_graph_edge {
    unsigned char from_port, to_port, type, reserved[5];
} mscc_graph_edge;

/* CUmulticastObjectProp, which those before 12.1 lack. */
typedef struct mscc_multicast_properties {
    unsigned devices;
    size_t bytes;
    unsigned long long handle_types, flags;
} mscc_multicast_properties;

typedef struct mscc_driver {
#define MSCC_NEWER_DRIVER MSCC_DRIVER
#define MSCC_DRIVER(field, symbol, ...) CUresult (*field)(__VA_ARGS__);
#include "transport/cuda/driver.def"
#undef MSCC_DRIVER
#undef MSCC_NEWER_DRIVER
} mscc_driver;

/* Filled once any GPU has been opened. */
extern mscc_driver mscc_cu;

/* MSCC_OK, or a failure whose message names `function`. */
mscc_status mscc_cuda_status(CUresult result, const char *function);

#define MSCC_CU(function, ...) mscc_cuda_status(mscc_cu.function(__VA_ARGS__), "cu" #function)

typedef struct mscc_gpu {
    int ordinal;
    CUdevice device;
    CUcontext context; /* the primary one, kept for the life of the process */
    CUstream stream;   /* private, for set-up and for reading counters */
    char bus_id[32];
    mscc_pci_path pci;
    int major;                         /* of its compute capability */
    bool has_virtual_memory, has_rdma; /* that can be shared as a descriptor; to such memory */
    bool is_coherent; /* it shares the page tables of its CPU, as over NVLink-C2C */
} mscc_gpu;

mscc_status mscc_gpu_open(int64_t ordinal, const mscc_gpu **gpu);

/* Until the end of its block, the thread has the GPU's context and is in relaxed capture mode, so
 * that nothing we do disturbs a capture. Guards may nest. */
typedef struct mscc_device_guard {
    mscc_status status;
    const mscc_gpu *gpu; /* NULL unless `status` is MSCC_OK */
    CUcontext context;
    CUstreamCaptureMode mode;
} mscc_device_guard;

mscc_device_guard mscc_gpu_enter(int64_t ordinal);
void mscc_gpu_leave(mscc_device_guard *guard);

#define MSCC_GUARD(guard, device) \
    __attribute__((cleanup(mscc_gpu_leave))) mscc_device_guard guard = mscc_gpu_enter(device)
#define MSCC_TRY_GUARD(guard, device) \
    MSCC_GUARD(guard, device);        \
    MSCC_TRY((guard).status)

/* Lets the GPU read and write what has been mapped there. */
mscc_status mscc_gpu_grant_access(const mscc_gpu *gpu, CUdeviceptr address, size_t bytes);

/* The same for the other GPUs of this process that can have peer access to it. */
void mscc_gpu_grant_peer_access(const mscc_gpu *gpu, CUdeviceptr address, size_t bytes);

mscc_status mscc_copy_on_stream(void *to, const void *from, size_t bytes, void *stream);

/* Both work on the private stream, and wait for it. */
mscc_status mscc_gpu_copy(const mscc_gpu *gpu, void *to, const void *from, size_t bytes);
mscc_status mscc_gpu_zero(const mscc_gpu *gpu, void *at, size_t bytes);

/* Makes at least `bytes` zeroed bytes that an adapter may be able to reach. Needs a device guard.
 * `*dma_buf` becomes a descriptor for them that the caller closes, if the driver supports dma-buf;
 * otherwise the adapter needs the peer-memory module. mscc_cuda_ipc releases the segment, after a
 * failure too. */
mscc_status mscc_cuda_create_for_nic(const mscc_gpu *gpu, size_t bytes, mscc_segment *segment,
                                     int *dma_buf);

/* Both give back the memory of a segment of mscc_cuda_ipc and keep its addresses, at which that
 * transport can later create or attach other memory. They accept a zeroed segment. After the second
 * kernels may still touch those addresses: all lead to one granule that the process keeps. */
void mscc_cuda_vacate(mscc_segment *segment);
mscc_status mscc_cuda_vacate_to_placeholder(mscc_segment *segment);

/* A dma-buf for whole pages of GPU memory, or -1 if there can be none. */
int mscc_cuda_dma_buf(const mscc_gpu *gpu, const char *data, size_t bytes);
