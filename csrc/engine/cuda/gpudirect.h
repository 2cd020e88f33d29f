/* Whether an adapter may reach a GPU's memory. */
#pragma once

#include "transport/cuda/driver.h"
#include "transport/net/net.h"

/* Makes `bytes` bytes in the GPU and tests them with data, if the settings allow GPUDirect between
 * the two. `region` is then ready to be registered, and the caller closes any `dma_buf`. After a
 * failure nothing is left. Under a device guard. */
mscc_status mscc_make_gpudirect_region(const mscc_gpu *gpu, const mscc_net *net,
                                       const mscc_nic *nic, const mscc_settings *settings,
                                       size_t bytes, mscc_segment *segment, mscc_region *region);
