/* Memory, and who may touch it. A GPU's memory is a memory file that has the GPU in its name. */
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "driver.h"

typedef enum range_kind { UNKNOWN, RESERVED, ALLOCATED, OPENED, PINNED } range_kind;

typedef struct range {
    range_kind kind;
    uintptr_t base;
    size_t bytes;
    int device;      /* that made it */
    int file, owner; /* what is mapped there, or -1, and its GPU; for pinned memory, its socket */
    unsigned rights; /* a mask of GPUs */
    bool loses_writes;
    uint64_t id;
} range;

enum { MOST_RANGES = 2048 };

static range ranges[MOST_RANGES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_ulong changes = 1;

/* These two take the lock, which `changed` gives up. */
static range *range_at(uintptr_t address) {
    pthread_mutex_lock(&lock);
    for (range *known = ranges; known < ranges + MOST_RANGES; known++) {
        if (address - known->base < known->bytes) return known;
    }
    return NULL;
}

static void changed(void) {
    atomic_fetch_add_explicit(&changes, 1, memory_order_relaxed);
    pthread_mutex_unlock(&lock);
}

static range look_up(uintptr_t address) {
    const range *known = range_at(address), found = known ? *known : (range){UNKNOWN};
    pthread_mutex_unlock(&lock);
    return found;
}

static void add_range(range added) {
    range *free_entry = ranges;
    pthread_mutex_lock(&lock);
    while (free_entry->kind != UNKNOWN) REQUIRE(++free_entry < ranges + MOST_RANGES);
    added.id = changes;
    added.device = own_device();
    *free_entry = added;
    changed();
}

static range remove_range(uintptr_t base, range_kind kind) {
    range *known = range_at(base);
    REQUIRE(known && known->base == base && known->kind == kind);
    const range removed = *known;
    *known = (range){UNKNOWN};
    changed();
    return removed;
}

static int new_file(int gpu, size_t bytes, bool rdma) {
    char name[32];
    snprintf(name, sizeof name, "gpu%d%s", gpu, rdma ? "rdma" : "");
    const int file = memfd_create(name, MFD_CLOEXEC);
    REQUIRE(ftruncate(file, (off_t)bytes) == 0);
    return file;
}

/* What follows "gpu" in its name. */
static const char *name_of(int file, char name[64]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    memset(name, 0, 64);
    REQUIRE(readlink(link, name, 63) > 0 && strstr(name, "gpu"));
    return strstr(name, "gpu") + 3;
}

static int owner_of(int file) {
    return (int)strtol(name_of(file, (char[64]){0}), NULL, 10);
}

void AnnotateIgnoreWritesBegin(const char *file, int line) __attribute__((weak));
void AnnotateIgnoreWritesEnd(const char *file, int line) __attribute__((weak));

/* ThreadSanitizer counts a new mapping as a write to all of it. A kernel learns the address from a
 * peer's header, which is written through one mapping of the scratch and read through another,
 * and the sanitizer cannot see that order. */
static char *map(uintptr_t base, size_t bytes, int rights, int flags, int file) {
    if (AnnotateIgnoreWritesBegin) AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
    char *mapped = mmap((void *)base, bytes, rights, flags | (base ? MAP_FIXED : 0), file, 0);
    if (AnnotateIgnoreWritesEnd) AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    REQUIRE(mapped != MAP_FAILED);
    return mapped;
}

/* ---- Virtual memory -------------------------------------------------------------------------- */

int new_handle(int gpu, size_t bytes) {
    REQUIRE(bytes % GRANULE == 0);
    counts.handles++;
    return new_file(gpu, bytes, false);
}

EXPORT(cuMemGetAllocationGranularity, size_t *granule) {
    *granule = GRANULE;
    return has_virtual_memory() ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

EXPORT(cuMemCreate, uint64_t *handle, size_t bytes, const CUmemAllocationProp *properties) {
    MAY_FAIL;
    REQUIRE(has_virtual_memory() && bytes % GRANULE == 0);
    counts.handles++;
    *handle = (uint64_t)new_file(gpu_of(properties->location.id), bytes,
                                 properties->allocFlags.gpuDirectRDMACapable);
    return CUDA_SUCCESS;
}

EXPORT(cuMemRelease, uint64_t handle) {
    REQUIRE(close((int)handle) == 0);
    counts.handles--;
    return CUDA_SUCCESS;
}

EXPORT(cuMemExportToShareableHandle, int *descriptor, uint64_t handle) {
    MAY_FAIL;
    *descriptor = dup((int)handle);
    return CUDA_SUCCESS;
}

EXPORT(cuMemImportFromShareableHandle, uint64_t *handle, intptr_t descriptor) {
    MAY_FAIL;
    const int copy = dup((int)descriptor);
    REQUIRE(copy >= 0);
    *handle = (uint64_t)copy;
    counts.handles++;
    return CUDA_SUCCESS;
}

EXPORT(cuMemAddressReserve, uintptr_t *base, size_t bytes) {
    MAY_FAIL;
    char *wide = map(0, bytes + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    const size_t skew = -(uintptr_t)wide % GRANULE;
    munmap(wide, skew);
    munmap(wide + skew + bytes, GRANULE - skew);
    *base = (uintptr_t)wide + skew;
    add_range((range){RESERVED, *base, bytes, .file = -1});
    counts.ranges++;
    return CUDA_SUCCESS;
}

EXPORT(cuMemAddressFree, uintptr_t base, size_t bytes) {
    const range removed = remove_range(base, RESERVED);
    REQUIRE(removed.bytes == bytes && removed.file < 0);
    counts.ranges--;
    return munmap((void *)base, bytes);
}

/* Here a range has only one page. */
EXPORT(cuMemMap, uintptr_t base, size_t bytes, size_t offset, uint64_t handle) {
    MAY_FAIL;
    struct stat file;
    REQUIRE(fstat((int)handle, &file) == 0 && offset == 0 && bytes <= (size_t)file.st_size);
    range *known = range_at(base);
    REQUIRE(known && known->kind == RESERVED && (known->base == base) == (known->file < 0));
    if (known->base != base) { /* the same granule again, which nothing here touches */
        changed();
        return CUDA_SUCCESS;
    }
    map(base, bytes, PROT_NONE, MAP_SHARED, (int)handle);
    known->file = dup((int)handle);
    known->owner = owner_of(known->file);
    changed();
    return CUDA_SUCCESS;
}

EXPORT(cuMemSetAccess, uintptr_t base, size_t bytes, const CUmemAccessDesc *access) {
    MAY_FAIL;
    const int gpu = gpu_of(access->location.id);
    range *known = range_at(base);
    REQUIRE(known && known->file >= 0 && gpu >= 0);
    const CUresult result = connect_peers(gpu, known->owner);
    if (result == CUDA_SUCCESS && known->rights == 0) {
        /* Reads work, and so does reading back, but the owner sees nothing. */
        known->loses_writes = gpu != known->owner && pair_of(gpu, known->owner) == DROPS_DATA;
        map(base, bytes, PROT_READ | PROT_WRITE, known->loses_writes ? MAP_PRIVATE : MAP_SHARED,
            known->file);
    }
    if (result == CUDA_SUCCESS) known->rights |= 1u << gpu;
    changed();
    return result;
}

EXPORT(cuMemUnmap, uintptr_t base, size_t bytes) {
    range *known = range_at(base);
    REQUIRE(known && known->kind == RESERVED);
    map(base, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (known->file >= 0) close(known->file);
    known->file = -1;
    known->rights = 0;
    changed();
    return CUDA_SUCCESS;
}

EXPORT(cuMemGetAddressRange_v2, uintptr_t *base, size_t *bytes, uintptr_t address) {
    const range known = look_up(address);
    REQUIRE(!base && known.kind != UNKNOWN);
    *bytes = known.bytes;
    return CUDA_SUCCESS;
}

EXPORT(cuMemRetainAllocationHandle, uint64_t *handle, uintptr_t address) {
    const range *known = range_at(address);
    const bool is_mapped = known && known->kind == RESERVED && known->file >= 0;
    if (is_mapped) *handle = (uint64_t)dup(known->file);
    pthread_mutex_unlock(&lock);
    counts.handles += is_mapped;
    return is_mapped ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* ---- cudaMalloc and IPC: whoever has opened an allocation holds a lock on its file ------------
 */

EXPORT(cuMemAlloc_v2, uintptr_t *base, size_t bytes) {
    const int gpu = gpu_of(own_device()), file = new_file(gpu, bytes, false);
    *base = (uintptr_t)map(0, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    add_range((range){ALLOCATED, *base, bytes, .file = file, .owner = gpu, .rights = 1u << gpu});
    return CUDA_SUCCESS;
}

EXPORT(cuMemFree_v2, uintptr_t base) {
    const range removed = remove_range(base, ALLOCATED);
    const bool no_peer_has_it_open = flock(removed.file, LOCK_EX | LOCK_NB) == 0;
    REQUIRE(no_peer_has_it_open);
    close(removed.file);
    return munmap((void *)base, removed.bytes);
}

EXPORT(cudaMalloc, uintptr_t *base, size_t bytes) {
    return stand_in_cuMemAlloc_v2(base, bytes);
}

EXPORT(cudaFree, uintptr_t base) {
    return stand_in_cuMemFree_v2(base);
}

EXPORT(cuIpcGetMemHandle, CUipcMemHandle *handle, uintptr_t base) {
    const range known = look_up(base);
    REQUIRE(known.kind == ALLOCATED && known.base == base);
    snprintf(handle->reserved, sizeof handle->reserved, "/proc/%d/fd/%d", getpid(), known.file);
    return CUDA_SUCCESS;
}

EXPORT(cuIpcOpenMemHandle_v2, uintptr_t *base, CUipcMemHandle handle, unsigned flags) {
    const int gpu = gpu_of(own_device()), file = open(handle.reserved, O_RDWR | O_CLOEXEC);
    struct stat status;
    if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && fstat(file, &status) == 0);
    const int owner = owner_of(file);
    const CUresult result = enable_access(gpu, owner);
    if (result != CUDA_SUCCESS) return close(file), result;
    may_wait_for_kernels(gpu);
    REQUIRE(flock(file, LOCK_SH | LOCK_NB) == 0);
    const size_t bytes = (size_t)status.st_size;
    *base = (uintptr_t)map(0, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    add_range((range){OPENED, *base, bytes, .file = file, .owner = owner, .rights = 1u << gpu});
    return CUDA_SUCCESS;
}

EXPORT(cuIpcCloseMemHandle, uintptr_t base) {
    may_wait_for_kernels(gpu_of(own_device()));
    const range removed = remove_range(base, OPENED);
    disable_access(gpu_of(removed.device), removed.owner);
    munmap((void *)base, removed.bytes);
    return close(removed.file);
}

EXPORT(cuPointerGetAttributes, unsigned count, const CUpointer_attribute *names, void **values,
       uintptr_t address) {
    const range known = look_up(address);
    for (unsigned i = 0; known.kind != UNKNOWN && known.kind != PINNED && i < count; i++) {
        int *small = values[i];
        uint64_t *large = values[i];
        if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *small = CU_MEMORYTYPE_DEVICE;
        if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *small = known.device;
        if (names[i] == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
            *small = known.kind == ALLOCATED;
        if (names[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID) *large = known.id;
        if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) *large = known.base;
        if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE) *large = known.bytes;
    }
    return CUDA_SUCCESS;
}

/* ---- Pinned memory --------------------------------------------------------------------------- */

EXPORT(cuMemHostRegister_v2, void *pages, size_t bytes) {
    may_wait_for_kernels(-1);
    add_range((range){PINNED, (uintptr_t)pages, bytes, .file = -1,
                      .owner = socket_of_host_memory(pages), .rights = ~0u});
    counts.pins++;
    return CUDA_SUCCESS;
}

EXPORT(cuMemHostUnregister, uintptr_t base) {
    may_wait_for_kernels(-1);
    remove_range(base, PINNED);
    counts.pins--;
    return CUDA_SUCCESS;
}

EXPORT(cuMemHostGetDevicePointer_v2, uintptr_t *on_gpu, uintptr_t address) {
    REQUIRE(look_up(address).kind == PINNED);
    *on_gpu = address;
    return CUDA_SUCCESS;
}

/* ---- Kernels' accesses ----------------------------------------------------------------------- */

/* Taking the lock each time would be slow, and would hide races from ThreadSanitizer. */
static const range *recall(const void *at) {
    enum { RECENT = 32 };
    static _Thread_local range recent[RECENT];
    static _Thread_local unsigned long as_of, next;
    const unsigned long now = atomic_load_explicit(&changes, memory_order_relaxed);
    if (now != as_of) memset(recent, 0, sizeof recent);
    as_of = now;
    for (const range *known = recent; known < recent + RECENT; known++) {
        if ((uintptr_t)at - known->base < known->bytes) return known;
    }
    range *found = &recent[next++ % RECENT];
    *found = look_up((uintptr_t)at);
    if (found->kind == UNKNOWN) *found = (range){UNKNOWN, (uintptr_t)at & ~(uintptr_t)4095, 4096};
    return found;
}

static bool may_touch(int gpu, const range *known) {
    return known->rights >> gpu & 1 || (known->kind == ALLOCATED && is_enabled(gpu, known->owner));
}

void check_access(int gpu, const void *at, size_t bytes) {
    const range *known = recall(at);
    if (known->kind == UNKNOWN) return;
    REQUIRE(may_touch(gpu, known));
    REQUIRE((uintptr_t)at + bytes <= known->base + known->bytes);
}

static void add(atomic_ulong *counter, size_t bytes) {
    atomic_fetch_add_explicit(counter, bytes, memory_order_relaxed);
}

void count_access(int gpu, const void *at, size_t bytes, bool writes, bool is_flag) {
    if (bytes == 0) return;
    check_access(gpu, at, bytes);
    const range *known = recall(at);
    const bool on_host = known->kind == PINNED;
    if (known->kind == UNKNOWN || (!on_host && known->owner == gpu)) return;
    const stand_in_link link = on_host                                ? STAND_IN_HOST
                               : pair_of(gpu, known->owner) == NVLINK ? STAND_IN_NVLINK
                                                                      : STAND_IN_PCIE;
    add(is_flag ? &(writes ? traffic->flags_written : traffic->flags_read)[link]
                : &(writes ? traffic->written : traffic->read)[link],
        bytes);
    if (writes && known->loses_writes) add(&traffic->lost, bytes);
    /* Host memory that nobody has placed lies on the first socket. */
    const int own = socket_of_gpu(gpu),
              its = on_host ? known->owner > 0 : socket_of_gpu(known->owner);
    if (!is_flag && link != STAND_IN_NVLINK && own != its)
        add(&traffic->from_socket[writes ? own : its], bytes);
}

bool stand_in_has_access(int device, const void *address) {
    const range known = look_up((uintptr_t)address);
    return may_touch(gpu_of(device), &known);
}

bool stand_in_is_rdma_capable(const void *address) {
    return strstr(name_of(look_up((uintptr_t)address).file, (char[64]){0}), "rdma") != NULL;
}
