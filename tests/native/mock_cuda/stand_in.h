/* A stand-in for the CUDA driver, for ranks that are threads. Its GPUs' memory is the host's, its
 * kernels run in host form before their launch returns, unless they fail and hold their stream, and
 * it holds callers to the documented order of the multicast calls. Link with --wrap for dlopen,
 * dlsym and dlclose. */
#pragma once

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"
#include "kernels/entry/shared_gpu.h"
#include "kernels/nvls/all_reduce.h"
#include "kernels/p2p/transfers.h"
#include "transport/cuda/driver.h"

enum { GPUS = 8, GRANULE = 2 << 20, MOST_RANGES = 512 };

/* What a test may set while no rank is in a call. */
static struct {
    const char *function; /* fails on `gpu`, on the `countdown`th call from now */
    int gpu, countdown;
    bool lacks_multicast, adds_wrongly; /* both only on `gpu` */
    bool is_one_gpu;
} quirk;

static atomic_int live_handles, live_ranges, live_bindings, live_pins, streams, switch_launches;
static atomic_int pre_barriers;
static int multiprocessors = 4; /* a test may set it before the first use of a GPU */

/* A handle is a descriptor. That of a multicast object is one of these, which is how the host form
 * of the multimem instructions wants it. */
typedef struct object {
    mscc_host_multicast all;
    uint64_t magic, bytes;
    atomic_uint added, bound; /* masks of GPUs */
} object;

#define OBJECT_MAGIC 0x7473616369746c75

static struct range {
    CUdeviceptr base;
    size_t bytes;
    int gpu, file; /* the second is what is mapped there, or -1 */
} ranges[MOST_RANGES];
static pthread_mutex_t ranges_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local CUcontext current;
static _Thread_local CUstreamCaptureMode capture_mode;

/* In any other mode, a call could invalidate a capture on another of the user's threads. */
static int own_gpu(void) {
    CHECK(current != NULL && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    return (int)(intptr_t)current - 1;
}

static bool is_due(const char *function) {
    return quirk.function && own_gpu() == quirk.gpu && strcmp(function, quirk.function) == 0 &&
           --quirk.countdown == 0;
}

#define MAY_FAIL \
    if (is_due(__func__)) return CUDA_ERROR_UNKNOWN

/* ---- Devices and streams --------------------------------------------------------------------- */

static CUresult succeed(void) {
    return CUDA_SUCCESS;
}

static CUresult DriverGetVersion(int *version) {
    *version = 13000;
    return CUDA_SUCCESS;
}

static CUresult GetErrorString(CUresult result, const char **text) {
    *text = result == CUDA_ERROR_UNKNOWN ? "as the test wished" : "the stand-in refuses";
    return CUDA_SUCCESS;
}

static CUresult DeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

static CUresult DeviceGetCount(int *count) {
    *count = GPUS;
    return CUDA_SUCCESS;
}

static CUresult DeviceGetAttribute(int *value, int name, CUdevice device) {
    *value = name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? multiprocessors
             : name == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE      ? 32 << 20
             : name == 132 ? !(quirk.lacks_multicast && device == quirk.gpu)
                           : 1;
    return CUDA_SUCCESS;
}

static CUresult DeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memset(uuid, quirk.is_one_gpu ? 1 : 1 + device, sizeof *uuid);
    return CUDA_SUCCESS;
}

static CUresult DeviceTotalMem(size_t *bytes) {
    *bytes = 1ull << 34;
    return CUDA_SUCCESS;
}

static CUresult DevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(intptr_t)(device + 1);
    return CUDA_SUCCESS;
}

static CUresult CtxGetCurrent(CUcontext *context) {
    *context = current;
    return CUDA_SUCCESS;
}

static CUresult CtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

static CUresult CtxGetDevice(CUdevice *device) {
    CHECK(current != NULL);
    *device = (int)(intptr_t)current - 1;
    return CUDA_SUCCESS;
}

static CUresult ThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    const CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

static CUresult make_token(void **token) {
    static atomic_intptr_t tokens;
    *token = (void *)(++tokens * 16);
    return CUDA_SUCCESS;
}

static CUresult StreamCreateWithPriority(void **stream) {
    streams++;
    return make_token(stream);
}

static CUresult StreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status) {
    (void)stream;
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static CUresult MemcpyAsync(void *to, const void *from, size_t bytes) {
    memmove(to, from, bytes);
    return CUDA_SUCCESS;
}

static CUresult MemsetD8Async(void *at, unsigned char value, size_t bytes) {
    memset(at, value, bytes);
    return CUDA_SUCCESS;
}

static CUresult MemAlloc(void **at, size_t bytes) {
    *at = malloc(bytes);
    return CUDA_SUCCESS;
}

static CUresult MemAllocAsync(void **at, size_t bytes) {
    *at = malloc(bytes);
    return CUDA_SUCCESS;
}

static CUresult MemFreeAsync(void *at) {
    free(at);
    return CUDA_SUCCESS;
}

static CUresult MemHostRegister(void) {
    live_pins++;
    return CUDA_SUCCESS;
}

static CUresult MemHostUnregister(void) {
    live_pins--;
    return CUDA_SUCCESS;
}

static CUresult MemHostGetDevicePointer(void **address, void *at) {
    *address = at;
    return CUDA_SUCCESS;
}

static CUresult MemGetAllocationGranularity(size_t *granule) {
    *granule = GRANULE;
    return CUDA_SUCCESS;
}

static int new_handle(size_t bytes) {
    const int file = memfd_create("stand-in", MFD_CLOEXEC);
    CHECK(bytes % GRANULE == 0 && ftruncate(file, (off_t)bytes) == 0);
    live_handles++;
    return file;
}

static CUresult MemCreate(CUmemGenericAllocationHandle *handle, size_t bytes) {
    MAY_FAIL;
    *handle = new_handle(bytes);
    return CUDA_SUCCESS;
}

static CUresult MemRelease(CUmemGenericAllocationHandle handle) {
    CHECK(close((int)handle) == 0);
    live_handles--;
    return CUDA_SUCCESS;
}

static CUresult MemExportToShareableHandle(int *descriptor, CUmemGenericAllocationHandle handle) {
    MAY_FAIL;
    *descriptor = dup((int)handle);
    return CUDA_SUCCESS;
}

static CUresult MemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *given) {
    MAY_FAIL;
    const int copy = dup((int)(intptr_t)given);
    CHECK(copy >= 0);
    *handle = copy;
    live_handles++;
    return CUDA_SUCCESS;
}

/* The range that holds `address`; for 0, a free entry. Under the lock. */
static struct range *range_of(CUdeviceptr address) {
    for (struct range *range = ranges; range < ranges + MOST_RANGES; range++) {
        if (address == 0 ? range->base == 0 : address - range->base < range->bytes) return range;
    }
    return NULL;
}

void AnnotateIgnoreWritesBegin(const char *file, int line) __attribute__((weak));
void AnnotateIgnoreWritesEnd(const char *file, int line) __attribute__((weak));

/* ThreadSanitizer counts a new mapping as a write to all of it. A kernel learns the address from a
 * peer's header, which is written through one mapping of the scratch and read through another,
 * and the sanitizer cannot see that order. */
static void *map_unwritten(void *base, size_t bytes, int flags, int descriptor) {
    if (AnnotateIgnoreWritesBegin) AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
    void *mapped = mmap(base, bytes, PROT_NONE, flags, descriptor, 0);
    if (AnnotateIgnoreWritesEnd) AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    return mapped;
}

static CUresult MemAddressReserve(CUdeviceptr *base, size_t bytes) {
    MAY_FAIL;
    char *wide = map_unwritten(NULL, bytes + GRANULE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    const size_t skew = -(uintptr_t)wide % GRANULE;
    munmap(wide, skew);
    munmap(wide + skew + bytes, GRANULE - skew);
    pthread_mutex_lock(&ranges_lock);
    *range_of(0) = (struct range){*base = (CUdeviceptr)wide + skew, bytes, own_gpu(), -1};
    pthread_mutex_unlock(&ranges_lock);
    live_ranges++;
    return CUDA_SUCCESS;
}

static CUresult MemAddressFree(CUdeviceptr base, size_t bytes) {
    pthread_mutex_lock(&ranges_lock);
    struct range *range = range_of(base);
    CHECK(range && range->base == base && range->bytes == bytes);
    if (range->file >= 0) close(range->file);
    *range = (struct range){0};
    pthread_mutex_unlock(&ranges_lock);
    live_ranges--;
    return munmap((void *)base, bytes);
}

static CUresult MemMap(void *base, size_t bytes, size_t offset,
                       CUmemGenericAllocationHandle handle) {
    MAY_FAIL;
    struct stat file;
    CHECK(fstat((int)handle, &file) == 0 && offset + bytes <= (size_t)file.st_size);
    CHECK(map_unwritten(base, bytes, MAP_SHARED | MAP_FIXED, (int)handle) == base);
    pthread_mutex_lock(&ranges_lock);
    struct range *range = range_of((CUdeviceptr)base);
    if (range->file >= 0) close(range->file);
    range->file = dup((int)handle);
    pthread_mutex_unlock(&ranges_lock);
    return CUDA_SUCCESS;
}

/* Here a range has only one page. */
static CUresult MemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address) {
    pthread_mutex_lock(&ranges_lock);
    CHECK(!base && range_of(address));
    *bytes = range_of(address)->bytes;
    pthread_mutex_unlock(&ranges_lock);
    return CUDA_SUCCESS;
}

static CUresult MemRetainAllocationHandle(CUmemGenericAllocationHandle *handle,
                                          CUdeviceptr address) {
    pthread_mutex_lock(&ranges_lock);
    const struct range *range = range_of(address);
    if (range) *handle = dup(range->file);
    pthread_mutex_unlock(&ranges_lock);
    live_handles += range != NULL;
    return range ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult MemSetAccess(void *base, size_t bytes) {
    MAY_FAIL;
    return mprotect(base, bytes, PROT_READ | PROT_WRITE);
}

static CUresult MemUnmap(void *base, size_t bytes) {
    CHECK(mmap(base, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == base);
    return CUDA_SUCCESS;
}

static CUresult PointerGetAttributes(unsigned count, const CUpointer_attribute *names,
                                     void **values, CUdeviceptr address) {
    pthread_mutex_lock(&ranges_lock);
    const struct range *range = range_of(address);
    for (unsigned i = 0; range && i < count; i++) {
        if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(int *)values[i] = CU_MEMORYTYPE_DEVICE;
        if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)values[i] = range->gpu;
        if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) *(uint64_t *)values[i] = range->base;
        if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE) *(uint64_t *)values[i] = range->bytes;
    }
    pthread_mutex_unlock(&ranges_lock);
    return CUDA_SUCCESS;
}

/* ---- Multicast ------------------------------------------------------------------------------- */

static void close_object(object **opened) {
    munmap(*opened, sizeof(object));
}

#define OPEN_OBJECT(name, handle)                         \
    __attribute__((cleanup(close_object))) object *name = \
        mmap(NULL, sizeof(object), PROT_READ | PROT_WRITE, MAP_SHARED, (int)(handle), 0)

static CUresult MulticastGetGranularity(size_t *granule) {
    MAY_FAIL;
    return MemGetAllocationGranularity(granule);
}

static CUresult MulticastCreate(CUmemGenericAllocationHandle *handle,
                                const mscc_multicast_properties *properties) {
    MAY_FAIL;
    if (properties->devices < 2) return CUDA_ERROR_INVALID_VALUE;
    OPEN_OBJECT(made, *handle = new_handle(properties->bytes));
    *made = (object){
        .all.ranks = properties->devices, .magic = OBJECT_MAGIC, .bytes = properties->bytes};
    return CUDA_SUCCESS;
}

static CUresult MulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device) {
    MAY_FAIL;
    OPEN_OBJECT(shared, handle);
    CHECK(shared->magic == OBJECT_MAGIC);
    CHECK(!(atomic_fetch_or(&shared->added, 1u << device) >> device & 1));
    return CUDA_SUCCESS;
}

/* The real one would block for ever where a GPU has not been added. */
static CUresult MulticastBindAddr(CUmemGenericAllocationHandle handle, size_t offset, char *memory,
                                  size_t bytes) {
    MAY_FAIL;
    OPEN_OBJECT(shared, handle);
    const unsigned own = 1u << own_gpu();
    CHECK(__builtin_popcount(shared->added) == (int)shared->all.ranks && shared->added & own);
    CHECK(offset == 0 && bytes == shared->bytes && (uintptr_t)memory % GRANULE == 0);
    shared->all.of[__builtin_popcount(shared->added & (own - 1))] = memory;
    shared->bound |= own;
    live_bindings++;
    return CUDA_SUCCESS;
}

static CUresult MulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice device) {
    OPEN_OBJECT(shared, handle);
    CHECK(atomic_fetch_and(&shared->bound, ~(1u << device)) >> device & 1);
    live_bindings--;
    return CUDA_SUCCESS;
}

/* ---- Kernels: a function is its name --------------------------------------------------------- */

static CUresult ModuleGetFunction(const char **function, CUmodule module, const char *name) {
    (void)module;
    *function = name;
    return CUDA_SUCCESS;
}

static CUresult answer_two(int *value) {
    *value = 2;
    return CUDA_SUCCESS;
}

typedef struct kernel {
    const char *name;
    union {
        mscc_call call;
        mscc_switch_call through_switch;
        mscc_batch_call batch;
    };
    int gpu;
    atomic_uint started;
    uint32_t blocks;
    pthread_t threads[64];
} kernel;

static atomic_int holding[GPUS]; /* kernels that have outlasted their launch */

static void *run_block(void *argument) {
    kernel *self = argument;
    mscc_team_shared shared;
    mscc_team team = {&self->call, &shared, MSCC_ANY_SPEC, self->started++};
    if (strstr(self->name, "switch")) {
        const int dtype = strstr(self->name, "bfloat16")  ? MSCC_BFLOAT16
                          : strstr(self->name, "float16") ? MSCC_FLOAT16
                                                          : MSCC_FLOAT32;
        team.spec = (mscc_kernel_spec){dtype, MSCC_SWITCH_RANKS, MSCC_RAGGED};
        mscc_run_switch(&team, &self->through_switch);
    } else if (strstr(self->name, "transfers")) {
        mscc_batch_shared batch_shared;
        mscc_run_batch(&self->batch, &batch_shared, team.index, false);
    } else if (strstr(self->name, "pre_barrier")) {
        mscc_run_pre_barrier(&team);
    } else {
        mscc_run(&team, MSCC_SERVES_ALL);
    }
    return NULL;
}

/* False if the kernel has come to hold its stream, which only a `status_block` can show. */
static bool finish(kernel *self, const mscc_status_block *status_block) {
    for (; self->blocks > 0; self->blocks--) {
        struct timespec soon;
        do {
            if (status_block && mscc_load_relaxed(&status_block->held) != 0) return false;
            clock_gettime(CLOCK_REALTIME, &soon);
            soon.tv_nsec += 1000000;
            soon = (struct timespec){soon.tv_sec + soon.tv_nsec / 1000000000,
                                     soon.tv_nsec % 1000000000};
        } while (pthread_timedjoin_np(self->threads[self->blocks - 1], NULL, &soon) != 0);
    }
    free(self);
    return true;
}

static void *finish_later(void *argument) {
    kernel *self = argument;
    const int gpu = self->gpu;
    finish(self, NULL);
    holding[gpu]--;
    return NULL;
}

static void run_kernel(const char *name, const void *argument, uint32_t blocks) {
    const bool is_batch = strstr(name, "transfers") != NULL;
    kernel *self = calloc(1, sizeof *self);
    CHECK(self && blocks <= 64);
    memcpy(&self->call, argument,
           is_batch                 ? sizeof self->batch
           : strstr(name, "switch") ? sizeof self->through_switch
                                    : sizeof self->call);
    self->name = name;
    self->gpu = own_gpu();
    self->blocks = blocks;
    for (uint32_t i = 0; i < blocks; i++)
        CHECK(pthread_create(&self->threads[i], NULL, run_block, self) == 0);
    if (finish(self,
               is_batch ? self->batch.channel[0].status_block : &self->call.control->status_block))
        return;
    pthread_t thread;
    holding[own_gpu()]++;
    CHECK(pthread_create(&thread, NULL, finish_later, self) == 0 && pthread_detach(thread) == 0);
}

static CUresult EventQuery(void) {
    return holding[own_gpu()] == 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

static CUresult StreamSynchronize(void) {
    while (EventQuery() != CUDA_SUCCESS) usleep(1000);
    return CUDA_SUCCESS;
}

static void probe(const mscc_switch_channel *channel, uint64_t offset) {
    const object *shared = (const object *)channel->multicast;
    CHECK(shared->bound == shared->added);
    if (!quirk.adds_wrongly || own_gpu() != quirk.gpu) mscc_probe_switch(channel, offset);
}

enum { TOP_PRIORITY = -5 };

static CUresult CtxGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    *greatest = TOP_PRIORITY;
    return CUDA_SUCCESS;
}

/* A pre-barrier kernel and the call that it goes before have the top priority, and others their
 * stream's. */
static void check_priority(const CUlaunchConfig *config, const char *name) {
    static _Thread_local bool follows_pre_barrier;
    const bool is_pre_barrier = strstr(name, "pre_barrier") != NULL;
    int priority = 0;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PRIORITY)
            priority = config->attrs[i].value.priority;
    }
    CHECK(priority == (is_pre_barrier || follows_pre_barrier ? TOP_PRIORITY : 0));
    follows_pre_barrier = is_pre_barrier;
    pre_barriers += is_pre_barrier;
}

static CUresult LaunchKernelEx(const CUlaunchConfig *config, const char *name, void **arguments) {
    check_priority(config, name);
    MAY_FAIL;
    if (strcmp(name, "mscc_copy_word") == 0) {
        **(uint64_t **)arguments[0] = **(uint64_t **)arguments[1];
    } else if (strcmp(name, "mscc_switch_probe") == 0) {
        probe(arguments[0], *(uint64_t *)arguments[1]);
    } else {
        switch_launches += strstr(name, "switch") != NULL;
        run_kernel(name, arguments[0], config->gridDimX);
    }
    return CUDA_SUCCESS;
}

/* ---- The library ----------------------------------------------------------------------------- */

static void unexpected(void) {
    CHECK(!"the stand-in has this function");
}

/* Functions leave out trailing parameters that they have no use for. */
#define HAS(function) {#function, function}
static const struct {
    const char *name;
    void *function;
} functions[] = {
    HAS(DriverGetVersion),
    HAS(GetErrorString),
    HAS(DeviceGet),
    HAS(DeviceGetCount),
    HAS(DeviceGetAttribute),
    HAS(DeviceGetUuid),
    HAS(DeviceTotalMem),
    HAS(DevicePrimaryCtxRetain),
    HAS(CtxGetCurrent),
    HAS(CtxSetCurrent),
    HAS(CtxGetDevice),
    HAS(ThreadExchangeStreamCaptureMode),
    HAS(CtxGetStreamPriorityRange),
    HAS(MemAlloc),
    HAS(MemAllocAsync),
    HAS(MemFreeAsync),
    HAS(StreamCreateWithPriority),
    HAS(StreamGetCaptureInfo),
    HAS(MemcpyAsync),
    HAS(MemsetD8Async),
    HAS(MemHostRegister),
    HAS(MemHostUnregister),
    HAS(MemHostGetDevicePointer),
    HAS(MemGetAllocationGranularity),
    HAS(MemCreate),
    HAS(MemRelease),
    HAS(MemExportToShareableHandle),
    HAS(MemImportFromShareableHandle),
    HAS(MemAddressReserve),
    HAS(MemAddressFree),
    HAS(MemMap),
    HAS(MemGetAddressRange),
    HAS(MemRetainAllocationHandle),
    HAS(MemSetAccess),
    HAS(MemUnmap),
    HAS(PointerGetAttributes),
    HAS(MulticastGetGranularity),
    HAS(MulticastCreate),
    HAS(MulticastAddDevice),
    HAS(MulticastBindAddr),
    HAS(MulticastUnbind),
    HAS(ModuleGetFunction),
    HAS(LaunchKernelEx),
    HAS(EventQuery),
    HAS(StreamSynchronize),
    {"EventCreate", make_token},
    {"ModuleLoadData", make_token},
    {"FuncGetAttribute", answer_two},
    {"OccupancyMaxActiveBlocksPerMultiprocessor", answer_two},
    {"DeviceGetP2PAttribute", answer_two},
};

static const char does_nothing[] =
    " Init CtxSynchronize CtxEnablePeerAccess StreamWaitEvent EventDestroy EventRecord ";

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_dlopen(const char *name, int flags);
void *__real_dlsym(void *library, const char *symbol);
int __real_dlclose(void *library);

void *__wrap_dlopen(const char *name, int flags) {
    return strcmp(name, "libcuda.so.1") == 0 ? &quirk : __real_dlopen(name, flags);
}

int __wrap_dlclose(void *library) {
    return library == &quirk ? 0 : __real_dlclose(library);
}

void *__wrap_dlsym(void *library, const char *symbol) {
    if (library != &quirk) return __real_dlsym(library, symbol);
    char name[64], spaced[70];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(symbol + 2, "_"), symbol + 2);
    snprintf(spaced, sizeof spaced, " %s ", name);
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        if (strcmp(name, functions[i].name) == 0) return functions[i].function;
    }
    return strstr(does_nothing, spaced) ? (void *)succeed : (void *)unexpected;
}
// NOLINTEND(bugprone-reserved-identifier)
