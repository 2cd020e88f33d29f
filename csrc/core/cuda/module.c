#include "core/cuda/module.h"

#include <limits.h>

#include "base/system.h"

/* The build compiles kernels/cuda/kernels.cu into the file that MSCC_FATBIN names. */
__asm__(
    ".pushsection .nv_fatbin, \"a\"\n"
    ".balign 16\n"
    "mscc_fatbin: .incbin \"" MSCC_FATBIN
    "\"\n"
    ".popsection");
extern const unsigned char mscc_fatbin[] __attribute__((visibility("hidden")));

static mscc_status load(const mscc_gpu *gpu, mscc_module *module) {
    static const char *const names[MSCC_KERNELS] = {
        [MSCC_KERNEL_PACKETS] = "mscc_packets",
        [MSCC_KERNEL_SUM_BFLOAT16] = "mscc_packets_sum_bfloat16",
        [MSCC_KERNEL_SUM_FLOAT16] = "mscc_packets_sum_float16",
        [MSCC_KERNEL_SUM_FLOAT32] = "mscc_packets_sum_float32",
        [MSCC_KERNEL_BULK] = "mscc_bulk",
        [MSCC_KERNEL_TRANSFERS] = "mscc_transfers",
        [MSCC_KERNEL_COPY_WORD] = "mscc_copy_word",
    };
    CUmodule image = NULL;
    int multiprocessors = 0, fewest = INT_MAX;
    MSCC_TRY(MSCC_CU(DeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                     gpu->device));
    MSCC_TRY(MSCC_CU(ModuleLoadData, &image, mscc_fatbin));
    for (int kernel = 0; kernel < MSCC_KERNELS; kernel++) {
        int blocks = 0;
        MSCC_TRY(MSCC_CU(ModuleGetFunction, &module->functions[kernel], image, names[kernel]));
        /* Asking also makes a lazy driver load the function. */
        MSCC_TRY(MSCC_CU(OccupancyMaxActiveBlocksPerMultiprocessor, &blocks,
                         module->functions[kernel], MSCC_BLOCK_THREADS, 0));
        fewest = MSCC_MIN_OF(fewest, blocks);
    }
    module->resident_blocks = fewest * multiprocessors;
    return MSCC_OK;
}

mscc_status mscc_module_load(const mscc_gpu *gpu, const mscc_module **module) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static mscc_module modules[MSCC_MAX_GPUS];
    mscc_module *own = &modules[gpu->ordinal];
    pthread_mutex_lock(&lock);
    const mscc_status status = own->resident_blocks != 0 ? MSCC_OK : load(gpu, own);
    pthread_mutex_unlock(&lock);
    *module = own;
    return status;
}

mscc_status mscc_module_launch(const mscc_module *module, mscc_kernel kernel, unsigned blocks,
                               unsigned threads, CUstream stream, void **arguments) {
    return MSCC_CU(LaunchKernel, module->functions[kernel], blocks, 1, 1, threads, 1, 1, 0, stream,
                   arguments, NULL);
}

mscc_kernel mscc_kernel_for(const mscc_call *call) {
    if (call->family == MSCC_BULK) return MSCC_KERNEL_BULK;
    if (!call->reduces)
        return MSCC_KERNEL_SUM_FLOAT32; /* all move bytes alike; this one is small */
    if (call->reduction != MSCC_SUM) return MSCC_KERNEL_PACKETS;
    if (call->dtype == MSCC_BFLOAT16) return MSCC_KERNEL_SUM_BFLOAT16;
    if (call->dtype == MSCC_FLOAT16) return MSCC_KERNEL_SUM_FLOAT16;
    return call->dtype == MSCC_FLOAT32 ? MSCC_KERNEL_SUM_FLOAT32 : MSCC_KERNEL_PACKETS;
}

int mscc_has_cuda(void) {
    return 1;
}
