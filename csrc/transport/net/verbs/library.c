#include "transport/net/verbs/library.h"

#ifdef MSCC_WITH_VERBS
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <sys/resource.h>

#include "base/log.h"
#include "base/text.h"

mscc_ibv_functions mscc_ibv;

/* Before Linux 5.12, a fork can leave the adapter with pages that the parent no longer sees. Our
 * own memory is never inherited, but only libibverbs can see to that for its queues. */
static void prepare_for_forks(void *library) {
    enum { NOT_PREPARED = 0 }; /* IBV_FORK_DISABLED, which older headers lack */
    int (*state)(void) = NULL;
    *(void **)&state = dlvsym(library, "ibv_is_fork_initialized", "IBVERBS_1.13");
    if ((state && state() != NOT_PREPARED) || mscc_ibv.fork_init() == 0) return;
    mscc_log(MSCC_LOG_WARNING,
             "verbs could not be made safe against fork(), perhaps because another library used "
             "it first; set RDMAV_FORK_SAFE=1 if this process forks, as data loaders do");
}

mscc_status mscc_ibv_load(void) {
    static bool loaded;
    if (loaded) return MSCC_OK;
    void *library = dlopen("libibverbs.so.1", RTLD_NOW);
    if (!library) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "%s; install rdma-core (on Debian, libibverbs1 and ibverbs-providers)",
                         dlerror());
    }
#define LOAD(name, version)                                                                  \
    *(void **)&mscc_ibv.name = dlvsym(library, "ibv_" #name, "IBVERBS_" version);            \
    if (!mscc_ibv.name) {                                                                    \
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "libibverbs lacks ibv_%s; update it", #name); \
    }
    MSCC_IBV_FUNCTIONS(LOAD)
#undef LOAD
    *(void **)&mscc_ibv.reg_mr_iova2 = dlvsym(library, "ibv_reg_mr_iova2", "IBVERBS_1.8");
    *(void **)&mscc_ibv.query_ece = dlvsym(library, "ibv_query_ece", "IBVERBS_1.10");
    *(void **)&mscc_ibv.set_ece = dlvsym(library, "ibv_set_ece", "IBVERBS_1.10");
    *(void **)&mscc_ibv.reg_dmabuf_mr = dlvsym(library, "ibv_reg_dmabuf_mr", "IBVERBS_1.12");
    prepare_for_forks(library);
    loaded = true;
    return MSCC_OK;
}

/* Queues count as locked memory too. The kernel says EPERM where the limit is zero. */
void mscc_ibv_set_error(int code, const char *action, const char *adapter) {
    struct rlimit limit;
    if ((code == ENOMEM || code == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur != RLIM_INFINITY) {
        mscc_set_error(
            "cannot %s on %s: this process may lock only %llu KiB of memory; raise the limit "
            "(ulimit -l unlimited, or docker run --ulimit memlock=-1), or set MSCC_NET=tcp",
            action, adapter, (unsigned long long)limit.rlim_cur >> 10);
        return;
    }
    const char *whole = mscc_say(MSCC_TEXT(256), "%s on %s", action, adapter);
    errno = code;
    mscc_set_errno_error(whole);
}
#endif
