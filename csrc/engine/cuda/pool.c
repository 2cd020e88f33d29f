#include "engine/cuda/pool.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef enum sort { STREAM, HIGH_PRIORITY_STREAM, PINNED, ON_GPU } sort;

typedef struct entry {
    struct entry *next;
    const mscc_gpu *gpu;
    sort sort;
    size_t bytes;
    void *item;
    bool taken;
} entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static entry *entries;

/* The service thread keeps reading this memory while the process exits or resets the device, when
 * CUDA unmaps its own allocations. So we map it ourselves, shared so that a fork cannot move it. */
static mscc_status make_pinned(size_t bytes, void **item) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return mscc_fail_errno("allocate pinned memory");
    CUdeviceptr on_gpu = 0;
    mscc_status status = MSCC_CU(MemHostRegister, pages, bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    if (status == MSCC_OK) status = MSCC_CU(MemHostGetDevicePointer, &on_gpu, pages, 0);
    if (status == MSCC_OK && on_gpu != (CUdeviceptr)pages)
        status = mscc_fail(MSCC_ERR_UNSUPPORTED,
                           "this GPU cannot use the host's address for pinned memory");
    if (status == MSCC_OK) {
        *item = pages;
    } else {
        mscc_cu.MemHostUnregister(pages);
        munmap(pages, bytes);
    }
    return status;
}

static mscc_status make(sort wanted, size_t bytes, void **item) {
    if (wanted == PINNED) return make_pinned(bytes, item);
    if (wanted == ON_GPU) return MSCC_CU(MemAlloc, (CUdeviceptr *)item, bytes);
    int lowest = 0, highest = 0;
    MSCC_TRY(MSCC_CU(CtxGetStreamPriorityRange, &lowest, &highest));
    return MSCC_CU(StreamCreateWithPriority, (CUstream *)item, CU_STREAM_NON_BLOCKING,
                   wanted == HIGH_PRIORITY_STREAM ? highest : 0);
}

static mscc_status take(const mscc_gpu *gpu, sort wanted, size_t bytes, void **item) {
    pthread_mutex_lock(&lock);
    entry *found = entries;
    while (found &&
           (found->taken || found->gpu != gpu || found->sort != wanted || found->bytes != bytes))
        found = found->next;
    if (found) found->taken = true;
    pthread_mutex_unlock(&lock);
    if (found) {
        *item = found->item;
        return MSCC_OK;
    }

    MSCC_TRY(make(wanted, bytes, item));
    entry *added = malloc(sizeof *added);
    if (!added) return MSCC_OK; /* it works, and will only never be reused */
    pthread_mutex_lock(&lock);
    *added = (entry){
        .next = entries, .gpu = gpu, .sort = wanted, .bytes = bytes, .item = *item, .taken = true};
    entries = added;
    pthread_mutex_unlock(&lock);
    return MSCC_OK;
}

mscc_status mscc_pool_take_stream(const mscc_gpu *gpu, bool high_priority, CUstream *stream) {
    return take(gpu, high_priority ? HIGH_PRIORITY_STREAM : STREAM, 0, (void **)stream);
}

mscc_status mscc_pool_take_pinned(const mscc_gpu *gpu, size_t bytes, void **memory) {
    MSCC_TRY(take(gpu, PINNED, bytes, memory));
    memset(*memory, 0, bytes);
    return MSCC_OK;
}

mscc_status mscc_pool_take_on_gpu(const mscc_gpu *gpu, size_t bytes, void **memory) {
    MSCC_TRY(take(gpu, ON_GPU, bytes, memory));
    return mscc_gpu_zero(gpu, *memory, bytes);
}

void mscc_pool_return(void *item) {
    pthread_mutex_lock(&lock);
    for (entry *known = entries; known && item; known = known->next) {
        if (known->item == item) known->taken = false;
    }
    pthread_mutex_unlock(&lock);
}

mscc_status mscc_make_private(const mscc_gpu *gpu, size_t bytes, mscc_segment *segment) {
    if (segment->base && !segment->is_vacant) return MSCC_OK;
    if (!gpu->has_virtual_memory) {
        *segment = (mscc_segment){.bytes = bytes, .device = gpu->ordinal};
        return mscc_pool_take_on_gpu(gpu, bytes, (void **)&segment->base);
    }
    int descriptor = -1;
    const mscc_status status = mscc_cuda_ipc.create(gpu->ordinal, bytes, segment, &descriptor);
    if (status == MSCC_OK) close(descriptor);
    if (status != MSCC_OK) mscc_cuda_vacate_to_placeholder(segment);
    return status;
}

static bool is_virtual(const mscc_segment *segment) {
    const mscc_gpu *gpu = NULL;
    return segment->base && mscc_gpu_open(segment->device, &gpu) == MSCC_OK &&
           gpu->has_virtual_memory;
}

mscc_status mscc_vacate_private(mscc_segment *segment) {
    return is_virtual(segment) ? mscc_cuda_vacate_to_placeholder(segment) : MSCC_OK;
}

void mscc_release_private(mscc_segment *segment) {
    if (is_virtual(segment)) return mscc_cuda_ipc.release(segment);
    mscc_pool_return(segment->base);
}
