/* What the channel cache needs of CUDA. None of it may be called under the service lock. */
#pragma once

#include "kernels/args/call.h"
#include "transport/mem/transport.h"

typedef int mscc_free_function(void *data); /* cudaFree */

typedef struct mscc_cache_driver {
    /* For memory from cudaMalloc, which is mapped whole. */
    const mscc_transport *whole;

    /* For memory whose allocator maps pages into a range of addresses that it has reserved. None of
     * these waits for the device. The first sets all but the id of the range around `address`. */
    bool (*find_range)(int device, uint64_t address, mscc_allocation *range, uint64_t *page_bytes);
    uint64_t (*retain_page)(int device, uint64_t address); /* its memory, or 0 */
    void (*release_page)(int device, uint64_t memory);
    mscc_status (*export_page)(int device, uint64_t memory, uint64_t bytes, mscc_handle *handle);
    mscc_status (*reserve)(int device, uint64_t bytes, uint64_t *address);
    mscc_status (*map_page)(int device, uint64_t address, uint64_t bytes,
                            const mscc_handle *handle);
    void (*unmap_page)(int device, uint64_t address, uint64_t bytes);
    void (*free_range)(int device, uint64_t address, uint64_t bytes);

    /* Zeroes the refs of a slot in the GPU's table, and waits until that is done. */
    void (*clear_slot)(int device, mscc_mapping slot[MSCC_MAX_RANKS]);
    /* Whether no communicator has a call pending there. Never waits. */
    bool (*is_idle)(int device);
    /* Calls `function` with the device's context, and disturbs no capture. */
    void (*free_on)(int device, mscc_free_function *function, void *data);
} mscc_cache_driver;

/* The CUDA engine sets it when the library is loaded, and tests set their own. Otherwise NULL. */
extern const mscc_cache_driver *mscc_cache_gpu;
