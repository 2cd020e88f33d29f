/* This library has NCCL's soname, so the loader takes it for every request by that name. Programs
 * also open NCCL by its path or its full version. They get this library too, instead of quietly
 * running on a second one. The opening of the CUDA driver is also the time to hook allocators. */
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#include "mscc.h"
#include "nccl/abi.h"

static bool names(const char *path, const char *stem) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const size_t length = strlen(stem);
    return strncmp(name, stem, length) == 0 && (name[length] == '\0' || name[length] == '.');
}

/* The CUDA runtime opens the driver before its first allocation. Either of these may be absent, or
 * have a runtime of its own, and its memory then stays on the staged path. */
static void hook_allocators(void) {
    mscc_hook_allocator("libc10_cuda.so");
    mscc_hook_allocator(NULL);
}

/* The real function looks in its caller's RUNPATH, and finds that caller by the return address. So
 * this one must end in a tail call. */
#if __has_attribute(musttail)
#define ENDS_IN_A_JUMP
#define JUMP __attribute__((musttail)) return
#else
#define ENDS_IN_A_JUMP __attribute__((optimize("O2", "optimize-sibling-calls")))
#define JUMP return
#endif

typedef void *opener(const char *path, int flags);

NCCL_API ENDS_IN_A_JUMP void *dlopen(const char *path, int flags) {
    static _Atomic(opener *) real;
    if (!real) real = (opener *)dlsym(RTLD_NEXT, "dlopen");
    opener *next = real;
    if (path && names(path, "libcuda.so")) hook_allocators();
    JUMP next(path && names(path, "libnccl.so") ? "libnccl.so.2" : path, flags);
}
