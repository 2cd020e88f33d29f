/* Devices, contexts and peer access. A context is 1 + its device. */
#include "driver.h"

stand_in_quirks quirks;
stand_in_counts counts;

static int visible[STAND_IN_GPUS], visible_count;
static _Thread_local intptr_t current;
static _Thread_local CUstreamCaptureMode capture_mode;

static void list_visible(void) {
    char *list = getenv("CUDA_VISIBLE_DEVICES");
    while (visible_count < gpus_of_machine() && (!list || *list)) {
        visible[visible_count] = list ? (int)strtol(list, &list, 10) : visible_count;
        visible_count++;
        if (list && *list == ',') list++;
    }
}

EXPORT(cuInit, void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    return pthread_once(&once, list_visible);
}

int gpu_of(int device) {
    return device >= 0 && device < visible_count ? visible[device] : -1;
}

int own_device(void) {
    REQUIRE(current != 0);
    return (int)current - 1;
}

/* In any other mode, the library's call could invalidate a capture on another thread. */
bool is_due(const char *function) {
    if (!quirks.function) return false;
    REQUIRE(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    return own_device() == quirks.gpu && strcmp(function, quirks.function) == 0 &&
           --quirks.countdown == 0;
}

EXPORT(cuDriverGetVersion, int *version) {
    *version = 13000;
    return CUDA_SUCCESS;
}

EXPORT(cuGetErrorString, CUresult result, const char **text) {
    *text = result == CUDA_ERROR_UNKNOWN ? "as the test wished" : "the stand-in refuses";
    return CUDA_SUCCESS;
}

EXPORT(cuDeviceGet, CUdevice *device, int ordinal) {
    *device = ordinal;
    return gpu_of(ordinal) >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

EXPORT(cuDeviceGetCount, int *count) {
    *count = visible_count;
    return CUDA_SUCCESS;
}

EXPORT(cuDeviceGetAttribute, int *value, int name, CUdevice device) {
    enum { MULTICAST_SUPPORTED = 132, MPS_ENABLED = 133 };
    switch (name) {
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = quirks.multiprocessors ?: 4; break;
        case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 4 << 20; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
        case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
            *value = has_virtual_memory();
            break;
        case MULTICAST_SUPPORTED:
            *value = has_switch() && !(quirks.lacks_multicast && device == quirks.gpu);
            break;
        case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        case MPS_ENABLED: *value = 0; break;
        default: *value = 1;
    }
    return CUDA_SUCCESS;
}

EXPORT(cuDeviceGetName, char *name, int capacity) {
    snprintf(name, (size_t)capacity, "Stand-in");
    return CUDA_SUCCESS;
}

EXPORT(cuDeviceGetUuid_v2, CUuuid *uuid, CUdevice device) {
    memset(uuid, quirks.is_one_gpu ? 1 : 1 + gpu_of(device), sizeof *uuid);
    return CUDA_SUCCESS;
}

EXPORT(cuDeviceGetPCIBusId, char *text, int capacity, CUdevice device) {
    write_bus_id(text, (size_t)capacity, gpu_of(device));
    return CUDA_SUCCESS;
}

EXPORT(cuDeviceTotalMem_v2, size_t *bytes) {
    *bytes = 1ull << 34;
    return CUDA_SUCCESS;
}

/* ---- Contexts -------------------------------------------------------------------------------- */

EXPORT(cuDevicePrimaryCtxRetain, intptr_t *context, CUdevice device) {
    REQUIRE(gpu_of(device) >= 0);
    *context = device + 1;
    return CUDA_SUCCESS;
}

EXPORT(cuCtxGetCurrent, intptr_t *context) {
    *context = current;
    return CUDA_SUCCESS;
}

EXPORT(cuCtxSetCurrent, intptr_t context) {
    current = context;
    return CUDA_SUCCESS;
}

EXPORT(cuCtxGetDevice, CUdevice *device) {
    *device = own_device();
    return CUDA_SUCCESS;
}

EXPORT(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode) {
    const CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

/* ---- Peer access ----------------------------------------------------------------------------- */

static atomic_uint connected[STAND_IN_GPUS];
static atomic_int enabled[STAND_IN_GPUS][STAND_IN_GPUS];

EXPORT(cuDeviceCanAccessPeer, int *possible, CUdevice device, CUdevice other) {
    *possible = device != other && pair_of(gpu_of(device), gpu_of(other)) != NO_ACCESS;
    return CUDA_SUCCESS;
}

CUresult connect_peers(int gpu, int other) {
    REQUIRE(gpu >= 0 && other >= 0);
    if (gpu == other || has_switch()) return CUDA_SUCCESS;
    if (pair_of(gpu, other) == NO_ACCESS) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (__builtin_popcount(connected[gpu] | 1u << other) > 8) return CUDA_ERROR_TOO_MANY_PEERS;
    connected[gpu] |= 1u << other;
    return CUDA_SUCCESS;
}

CUresult enable_access(int gpu, int other) {
    const CUresult result = connect_peers(gpu, other);
    if (result != CUDA_SUCCESS) return result;
    if (gpu != other && !is_enabled(gpu, other)) {
        counts.enabled_beside_kernels += is_running_kernel(gpu);
        may_wait_for_kernels(gpu);
    }
    enabled[gpu][other]++;
    return CUDA_SUCCESS;
}

void disable_access(int gpu, int other) {
    enabled[gpu][other]--;
}

bool is_enabled(int gpu, int other) {
    return atomic_load_explicit(&enabled[gpu][other], memory_order_relaxed) != 0;
}

EXPORT(cuCtxEnablePeerAccess, intptr_t context) {
    const int gpu = gpu_of(own_device()), other = gpu_of((int)context - 1);
    if (is_enabled(gpu, other)) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    return enable_access(gpu, other);
}

/* ---- What the library looks up, and has no reason to call here ------------------------------- */

#define UNEXPECTED(symbol) \
    EXPORT(symbol, void) { \
        REQUIRE(!#symbol); \
    }

UNEXPECTED(cuGraphAddEmptyNode)
UNEXPECTED(cuGraphKernelNodeGetParams_v2)
UNEXPECTED(cuMemGetHandleForAddressRange)
UNEXPECTED(cuStreamWaitValue32_v2)
