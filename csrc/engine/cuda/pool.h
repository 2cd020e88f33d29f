/* Things that are reused and never given back to CUDA: freeing their memory waits for the device,
 * and torch's allocator may remember a stream for ever. Take them under a device guard. */
#pragma once

#include "transport/cuda/driver.h"

mscc_status mscc_pool_take_stream(const mscc_gpu *gpu, bool high_priority, CUstream *stream);

/* `bytes` zeroed bytes that the host and the GPU reach at the same address. */
mscc_status mscc_pool_take_pinned(const mscc_gpu *gpu, size_t bytes, void **memory);

/* `bytes` zeroed bytes of the GPU's own, for less than is worth a segment. */
mscc_status mscc_pool_take_on_gpu(const mscc_gpu *gpu, size_t bytes, void **memory);

/* Takes back any kind. Accepts NULL. */
void mscc_pool_return(void *item);

/* Zeroed memory that no peer maps. Only virtual memory can be freed without waiting for the device,
 * so any other is pooled. Vacating is mscc_cuda_vacate_to_placeholder, and leaves pooled memory as
 * it is. Making undoes that. The last two accept a zeroed segment. */
mscc_status mscc_make_private(const mscc_gpu *gpu, size_t bytes, mscc_segment *segment);
mscc_status mscc_vacate_private(mscc_segment *segment);
void mscc_release_private(mscc_segment *segment);
