/* This library has NCCL's soname, so the loader takes it for every request by that name. Programs
 * also open NCCL by its path or its full version. They get this library too, instead of quietly
 * running on a second one. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "nccl/abi.h"

static bool names_nccl(const char *path) {
    static const char stem[] = "libnccl.so";
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const size_t length = sizeof stem - 1;
    return strncmp(name, stem, length) == 0 && (name[length] == '\0' || name[length] == '.');
}

/* The real function looks in its caller's RUNPATH, and finds that caller by the return address. So
 * this one must end in a jump. */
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
    JUMP next(path && names_nccl(path) ? "libnccl.so.2" : path, flags);
}
