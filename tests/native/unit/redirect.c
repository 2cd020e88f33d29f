/* Redirects this program's own calls of a function of the C library. */
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/imported_symbols.h"
#include "check.h"

static _Atomic(void *) original;

static pid_t hook(void) {
    return ((pid_t(*)(void))original)() + 1;
}

int main(void) {
    pid_t (*real)(void) = (pid_t(*)(void))dlsym(RTLD_NEXT, "getpgrp");
    for (int twice = 0; twice < 2; twice++) {
        OK(mscc_redirect_import(NULL, "getpgrp", (void *)hook, &original));
        CHECK(getpgrp() == real() + 1 && getpgrp() == real() + 1);
    }
    /* This one is imported, but the hook has another to pass calls on to. */
    CHECK(mscc_redirect_import(NULL, "getpid", (void *)hook, &original) == MSCC_ERR_UNSUPPORTED);
    CHECK(getpid() == syscall(SYS_getpid));
    CHECK(mscc_redirect_import(NULL, "absent", (void *)hook, &original) == MSCC_ERR_UNSUPPORTED);
    CHECK(mscc_redirect_import("libabsent.so", "f", (void *)hook, &original) == MSCC_ERR_ARGUMENT);
    puts("passed");
    return 0;
}
