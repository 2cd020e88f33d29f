#include "engine/cuda/module.h"

#include <limits.h>

#include "base/system.h"

/* The build compiles kernels/entry/kernels.cu into the file that MSCC_FATBIN names. */
__asm__(
    ".pushsection .nv_fatbin, \"a\"\n"
    ".balign 16\n"
    "mscc_fatbin: .incbin \"" MSCC_FATBIN
    "\"\n"
    ".popsection");
extern const unsigned char mscc_fatbin[] __attribute__((visibility("hidden")));

/* Programmatic dependent launch came with sm_90, and to graphs with CUDA 12.3. The code must have
 * been compiled for it too, and not translated from an older architecture's. */
static mscc_status learn_overlap(CUfunction function, bool *can_overlap) {
    int driver = 0, architecture = 0;
    MSCC_TRY(MSCC_CU(DriverGetVersion, &driver));
    MSCC_TRY(MSCC_CU(FuncGetAttribute, &architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION, function));
    *can_overlap = driver >= 12030 && mscc_cu.GraphAddEdges && architecture >= 90;
    return MSCC_OK;
}

static mscc_status load(const mscc_gpu *gpu, mscc_module *module) {
    CUmodule image = NULL;
    int fewest = INT_MAX;
    module->gpu = gpu;
    MSCC_TRY(MSCC_CU(CtxGetStreamPriorityRange, NULL, &module->top_priority));
    MSCC_TRY(MSCC_CU(DeviceGetAttribute, &module->multiprocessors,
                     CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu->device));
    MSCC_TRY(MSCC_CU(ModuleLoadData, &image, mscc_fatbin));
    for (int kernel = 0; kernel < MSCC_KERNELS; kernel++) {
        int blocks = 0;
        MSCC_TRY(MSCC_CU(ModuleGetFunction, &module->functions[kernel], image,
                         mscc_kernels[kernel].name));
        /* Asking also makes a lazy driver load the function. */
        MSCC_TRY(MSCC_CU(OccupancyMaxActiveBlocksPerMultiprocessor, &blocks,
                         module->functions[kernel], MSCC_BLOCK_THREADS, 0));
        fewest = MSCC_MIN_OF(fewest, blocks);
    }
    MSCC_TRY(learn_overlap(module->functions[0], &module->can_overlap));
    module->resident_blocks = fewest * module->multiprocessors;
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

static mscc_status launch_function(const mscc_gpu *gpu, CUfunction function, mscc_launch launch,
                                   unsigned shared_bytes, void **arguments) {
    CUlaunchAttribute attributes[3] = {0}, *next = attributes;
    if (launch.overlap) {
        next->id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        next++->value.programmaticStreamSerializationAllowed = 1;
    }
    if (launch.priority != 0) {
        next->id = CU_LAUNCH_ATTRIBUTE_PRIORITY;
        next++->value.priority = launch.priority;
    }
    /* A fence in the user's kernels then need not wait for our stores to other GPUs. */
    if (gpu->major >= 9) {
        next->id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
        next++->value.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
    }
    const CUlaunchConfig config = {.gridDimX = launch.blocks,
                                   .gridDimY = 1,
                                   .gridDimZ = 1,
                                   .blockDimX = launch.threads,
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .sharedMemBytes = shared_bytes,
                                   .hStream = launch.stream,
                                   .attrs = attributes,
                                   .numAttrs = (unsigned)(next - attributes)};
    return MSCC_CU(LaunchKernelEx, &config, function, arguments, NULL);
}

mscc_status mscc_module_launch(const mscc_module *module, mscc_launch launch, void **arguments) {
    launch.overlap &= module->can_overlap;
    return launch_function(module->gpu, module->functions[launch.kernel], launch, 0, arguments);
}

mscc_status mscc_launch_foreign(const mscc_gpu *gpu, CUfunction function, mscc_launch launch,
                                unsigned shared_bytes, void **arguments) {
    if (launch.overlap) MSCC_TRY(learn_overlap(function, &launch.overlap));
    return launch_function(gpu, function, launch, shared_bytes, arguments);
}

int mscc_has_cuda(void) {
    return 1;
}
