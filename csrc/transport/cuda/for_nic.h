/* GPU memory for GPUDirect RDMA. */
#pragma once

#include "transport/cuda/driver.h"
#include "transport/mem/transport.h"

/* Makes at least `bytes` zeroed bytes that an adapter may be able to reach. Needs a device guard.
 * `*dma_buf` becomes a descriptor for them that the caller closes, if the driver supports dma-buf;
 * otherwise the adapter needs the peer-memory module. mscc_cuda_ipc releases the segment, after a
 * failure too. */
mscc_status mscc_cuda_create_for_nic(const mscc_gpu *gpu, size_t bytes, mscc_segment *segment,
                                     int *dma_buf);
