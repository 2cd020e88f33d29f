/* Multicast objects, in the documented order of calls. They work between the GPUs of one process.
 */
#include <sys/mman.h>

#include "driver.h"
#include "kernels/prims/multimem.h"
#include "transport/cuda/driver.h"

/* The memory of a handle, which is how the host form of the multimem instructions wants it. */
typedef struct object {
    mscc_host_multicast all;
    uint64_t magic, bytes;
    pid_t process;
    atomic_uint added, bound; /* masks of GPUs */
} object;

#define OBJECT_MAGIC 0x7473616369746c75

static void close_object(object **opened) {
    munmap(*opened, sizeof(object));
}

#define OPEN_OBJECT(name, handle)                         \
    __attribute__((cleanup(close_object))) object *name = \
        mmap(NULL, sizeof(object), PROT_READ | PROT_WRITE, MAP_SHARED, (int)(handle), 0)

EXPORT(cuMulticastGetGranularity, size_t *granule, const void *properties, int recommended) {
    MAY_FAIL;
    (void)properties;
    *granule = recommended ? 8 * (size_t)GRANULE : GRANULE;
    return CUDA_SUCCESS;
}

EXPORT(cuMulticastCreate, uint64_t *handle, const mscc_multicast_properties *properties) {
    MAY_FAIL;
    if (properties->devices < 2) return CUDA_ERROR_INVALID_VALUE;
    OPEN_OBJECT(made, *handle = (uint64_t)new_handle(gpu_of(own_device()), properties->bytes));
    *made = (object){.all.ranks = properties->devices,
                     .magic = OBJECT_MAGIC,
                     .bytes = properties->bytes,
                     .process = getpid()};
    return CUDA_SUCCESS;
}

EXPORT(cuMulticastAddDevice, uint64_t handle, CUdevice device) {
    MAY_FAIL;
    OPEN_OBJECT(shared, handle);
    REQUIRE(shared->magic == OBJECT_MAGIC);
    if (shared->process != getpid()) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(!(atomic_fetch_or(&shared->added, 1u << device) >> device & 1));
    return CUDA_SUCCESS;
}

/* The real one would block for ever where a GPU has not been added. */
EXPORT(cuMulticastBindAddr, uint64_t handle, size_t offset, char *memory, size_t bytes) {
    MAY_FAIL;
    OPEN_OBJECT(shared, handle);
    const unsigned own = 1u << own_device();
    REQUIRE(__builtin_popcount(shared->added) == (int)shared->all.ranks && shared->added & own);
    REQUIRE(shared->bytes % (8 * (size_t)GRANULE) == 0); /* as recommended */
    REQUIRE(offset == 0 && bytes <= shared->bytes && ((uintptr_t)memory | bytes) % GRANULE == 0);
    check_access(gpu_of(own_device()), memory, bytes);
    shared->all.of[__builtin_popcount(shared->added & (own - 1))] = memory;
    shared->bound |= own;
    counts.bindings++;
    return CUDA_SUCCESS;
}

EXPORT(cuMulticastUnbind, uint64_t handle, CUdevice device) {
    OPEN_OBJECT(shared, handle);
    REQUIRE(atomic_fetch_and(&shared->bound, ~(1u << device)) >> device & 1);
    counts.bindings--;
    return CUDA_SUCCESS;
}

void require_all_bound(const void *multicast) {
    const object *shared = multicast;
    REQUIRE(shared->bound == shared->added);
}
