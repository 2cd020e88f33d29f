#include "transport/cuda/driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

mscc_driver mscc_cu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool loaded;
static mscc_gpu gpus[MSCC_MAX_GPUS];
static atomic_bool opened[MSCC_MAX_GPUS];

/* The driver has no code of its own for this, and may even call it a lack of memory. */
static bool lacks_descriptors(void) {
    int pair[2];
    if (pipe2(pair, O_CLOEXEC) != 0) return errno == EMFILE || errno == ENFILE;
    close(pair[0]);
    close(pair[1]);
    return false;
}

mscc_status mscc_cuda_status(CUresult result, const char *function) {
    if (result == CUDA_SUCCESS) return MSCC_OK;
    const char *text = NULL, *remedy = "";
    mscc_cu.GetErrorString(result, &text);
    if (result == CUDA_ERROR_OPERATING_SYSTEM || lacks_descriptors()) {
        remedy = "; raise the limit on open files (ulimit -n)";
    } else if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        remedy = "; free GPU memory (torch.cuda.empty_cache()), or lower MSCC_STAGING_BYTES";
    } else if (result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
        remedy = "; libmscc needs sm_80 or later, and a build whose CUDAARCHS covers this GPU";
    } else if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION || result == CUDA_ERROR_INVALID_IMAGE) {
        remedy =
            "; the kernels may come from a CUDA toolkit that is newer than the driver: update the "
            "driver, or build them with a toolkit of the CUDA version that nvidia-smi shows";
    }
    return mscc_fail(MSCC_ERR_CUDA, "%s failed: %s%s", function, text ? text : "unknown error",
                     remedy);
}

static mscc_status load_driver(void) {
    if (loaded) return MSCC_OK;
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return mscc_fail(MSCC_ERR_UNSUPPORTED, "no CUDA driver: %s", dlerror());
#define MSCC_DRIVER(field, symbol, ...)                                                 \
    *(void **)&mscc_cu.field = dlsym(library, #symbol);                                 \
    if (!mscc_cu.field) {                                                               \
        return mscc_fail(MSCC_ERR_UNSUPPORTED,                                          \
                         "the CUDA driver lacks %s; it must support CUDA 12", #symbol); \
    }
#define MSCC_NEWER_DRIVER(field, symbol, ...) *(void **)&mscc_cu.field = dlsym(library, #symbol);
#include "transport/cuda/driver.def"
#undef MSCC_DRIVER
#undef MSCC_NEWER_DRIVER
    MSCC_TRY(MSCC_CU(Init, 0));
    loaded = true;
    return MSCC_OK;
}

/* A CUdevice is its ordinal. */
mscc_status mscc_current_device(int *device) {
    if (!device) return mscc_fail(MSCC_ERR_ARGUMENT, "device is NULL");
    pthread_mutex_lock(&lock);
    const mscc_status status = load_driver();
    pthread_mutex_unlock(&lock);
    MSCC_TRY(status);
    CUcontext context = NULL;
    *device = 0;
    MSCC_TRY(MSCC_CU(CtxGetCurrent, &context));
    return context ? MSCC_CU(CtxGetDevice, device) : MSCC_OK;
}

static mscc_status begin_guard(const mscc_gpu *gpu, mscc_device_guard *guard) {
    MSCC_TRY(MSCC_CU(CtxGetCurrent, &guard->context));
    if (guard->context != gpu->context) MSCC_TRY(MSCC_CU(CtxSetCurrent, gpu->context));
    guard->gpu = gpu;
    guard->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    mscc_cu.ThreadExchangeStreamCaptureMode(&guard->mode);
    return MSCC_OK;
}

static int attribute_of(const mscc_gpu *gpu, CUdevice_attribute name) {
    int value = 0;
    mscc_cu.DeviceGetAttribute(&value, (int)name, gpu->device);
    return value;
}

static mscc_status describe(mscc_gpu *gpu) {
    MSCC_TRY(MSCC_CU(DeviceGetPCIBusId, gpu->bus_id, sizeof gpu->bus_id, gpu->device));
    gpu->pci = mscc_pci_path_at("/sys", gpu->bus_id);
    gpu->major = attribute_of(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    gpu->has_virtual_memory =
        attribute_of(gpu, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
        attribute_of(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    gpu->has_rdma = attribute_of(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    gpu->is_coherent =
        attribute_of(gpu, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES);
    return MSCC_OK;
}

static mscc_status open_gpu(int ordinal) {
    if (opened[ordinal]) return MSCC_OK;
    MSCC_TRY(load_driver());
    int count = 0;
    MSCC_TRY(MSCC_CU(DeviceGetCount, &count));
    if (ordinal >= count) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "device is %d, but this process sees %d GPUs", ordinal,
                         count);
    }
    mscc_gpu *gpu = &gpus[ordinal];
    gpu->ordinal = ordinal;
    MSCC_TRY(MSCC_CU(DeviceGet, &gpu->device, ordinal));
    MSCC_TRY(describe(gpu));
    MSCC_TRY(MSCC_CU(DevicePrimaryCtxRetain, &gpu->context, gpu->device));
    mscc_device_guard guard = {0};
    MSCC_TRY(begin_guard(gpu, &guard));
    const mscc_status status =
        MSCC_CU(StreamCreateWithPriority, &gpu->stream, CU_STREAM_NON_BLOCKING, 0);
    mscc_gpu_leave(&guard);
    opened[ordinal] = status == MSCC_OK;
    return status;
}

mscc_status mscc_gpu_open(int64_t ordinal, const mscc_gpu **gpu) {
    if (ordinal < 0 || ordinal >= MSCC_MAX_GPUS) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "device is %lld, which is no CUDA ordinal",
                         (long long)ordinal);
    }
    *gpu = &gpus[ordinal];
    if (opened[ordinal]) return MSCC_OK;
    pthread_mutex_lock(&lock);
    const mscc_status status = open_gpu((int)ordinal);
    pthread_mutex_unlock(&lock);
    return status;
}

mscc_device_guard mscc_gpu_enter(int64_t ordinal) {
    const mscc_gpu *gpu = NULL;
    mscc_device_guard guard = {.status = mscc_gpu_open(ordinal, &gpu)};
    if (guard.status == MSCC_OK) guard.status = begin_guard(gpu, &guard);
    return guard;
}

void mscc_gpu_leave(mscc_device_guard *guard) {
    if (!guard->gpu) return;
    mscc_cu.ThreadExchangeStreamCaptureMode(&guard->mode);
    if (guard->context != guard->gpu->context) mscc_cu.CtxSetCurrent(guard->context);
}

static CUresult grant(CUdevice device, CUdeviceptr address, size_t bytes) {
    const CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                                    .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return mscc_cu.MemSetAccess(address, bytes, &access, 1);
}

mscc_status mscc_gpu_grant_access(const mscc_gpu *gpu, CUdeviceptr address, size_t bytes) {
    return mscc_cuda_status(grant(gpu->device, address, bytes), "cuMemSetAccess");
}

/* A GPU on PCIe has at most eight peers, so the driver may refuse some. */
void mscc_gpu_grant_peer_access(const mscc_gpu *gpu, CUdeviceptr address, size_t bytes) {
    int count = 0;
    mscc_cu.DeviceGetCount(&count);
    for (CUdevice other = 0; other < count; other++) {
        int possible = 0;
        if (other != gpu->device) mscc_cu.DeviceCanAccessPeer(&possible, other, gpu->device);
        if (possible) grant(other, address, bytes);
    }
}

mscc_status mscc_copy_on_stream(void *to, const void *from, size_t bytes, void *stream) {
    return MSCC_CU(MemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

mscc_status mscc_gpu_copy(const mscc_gpu *gpu, void *to, const void *from, size_t bytes) {
    MSCC_TRY(mscc_copy_on_stream(to, from, bytes, gpu->stream));
    return MSCC_CU(StreamSynchronize, gpu->stream);
}

mscc_status mscc_gpu_zero(const mscc_gpu *gpu, void *at, size_t bytes) {
    MSCC_TRY(MSCC_CU(MemsetD8Async, (CUdeviceptr)at, 0, bytes, gpu->stream));
    return MSCC_CU(StreamSynchronize, gpu->stream);
}
