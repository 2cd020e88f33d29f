/* Our kernels, on one GPU. */
#pragma once

#include "kernels/call.h"
#include "transport/cuda/driver.h"

typedef enum mscc_kernel {
    MSCC_KERNEL_PACKETS,
    MSCC_KERNEL_SUM_BFLOAT16,
    MSCC_KERNEL_SUM_FLOAT16,
    MSCC_KERNEL_SUM_FLOAT32,
    MSCC_KERNEL_BULK,
    MSCC_KERNEL_TRANSFERS,
    MSCC_KERNEL_COPY_WORD,
    MSCC_KERNELS,
} mscc_kernel;

typedef struct mscc_module {
    CUfunction functions[MSCC_KERNELS];
    int resident_blocks; /* of any of them, on the whole GPU */
} mscc_module;

/* Loads every kernel now, during a visit to `gpu`: loading one later would wait for whatever is
 * running, which may be a kernel of ours that waits for a peer. */
mscc_status mscc_module_load(const mscc_gpu *gpu, const mscc_module **module);

mscc_status mscc_module_launch(const mscc_module *module, mscc_kernel kernel, unsigned blocks,
                               unsigned threads, CUstream stream, void **arguments);

mscc_kernel mscc_kernel_for(const mscc_call *call);
