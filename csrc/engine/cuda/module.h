/* Our kernels, on one GPU. */
#pragma once

#include "kernels/prims/team.h"
#include "select/kernel_table.h"
#include "transport/cuda/driver.h"

typedef struct mscc_module {
    const mscc_gpu *gpu;
    CUfunction functions[MSCC_KERNELS];
    int multiprocessors;
    int resident_blocks; /* how many blocks of any of them fit on the GPU at once */
    int top_priority;
    bool can_overlap; /* programmatic dependent launch (PDL) works, in graphs too */
} mscc_module;

/* Loads every kernel now, under a device guard: loading one later would wait for whatever is
 * running, which may be a kernel of ours that waits for a peer. */
mscc_status mscc_module_load(const mscc_gpu *gpu, const mscc_module **module);

typedef struct mscc_launch {
    mscc_kernel kernel;
    unsigned blocks, threads;
    CUstream stream;
    bool overlap; /* if the module can; only for a kernel that calls mscc_await_stream */
    int priority; /* as of a stream; 0 leaves it the stream's own */
} mscc_launch;

mscc_status mscc_module_launch(const mscc_module *module, mscc_launch launch, void **arguments);

/* The same for a user's kernel, in place of the launch's. */
mscc_status mscc_launch_foreign(const mscc_gpu *gpu, CUfunction function, mscc_launch launch,
                                unsigned shared_bytes, void **arguments);
