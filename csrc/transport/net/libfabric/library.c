#include "transport/net/libfabric/library.h"

#ifdef MSCC_WITH_LIBFABRIC
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "transport/net/rdma/provider.h"

mscc_fi_functions mscc_fi;

static struct fi_info *found;
static char excuse[512];

static atomic_int callers;
static atomic_bool is_unloading;
static pid_t loader; /* a forked child has none of the threads that `callers` counts */

bool mscc_fi_enter(void) {
    callers++;
    return !is_unloading;
}

void mscc_fi_leave(const bool *entered) {
    (void)entered;
    callers--;
}

/* It runs after the program's own exit handlers, which may still communicate, and before the
 * destructors of a library that was loaded later. */
__attribute__((destructor)) static void stop_calling(void) {
    is_unloading = true;
    const int64_t deadline = mscc_deadline_in(1000);
    while (callers != 0 && loader == getpid() && mscc_now() < deadline) mscc_sleep(MSCC_MS / 10);
}

static mscc_status load(void) {
    loader = getpid();
    void *library = dlopen("libfabric.so.1", RTLD_NOW);
    if (!library) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "%s; install libfabric, or add its folder to LD_LIBRARY_PATH", dlerror());
    }
#define LOAD(name)                                                                         \
    *(void **)&mscc_fi.name = dlsym(library, "fi_" #name);                                 \
    if (!mscc_fi.name) {                                                                   \
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "libfabric lacks fi_%s; update it", #name); \
    }
    MSCC_FI_FUNCTIONS(LOAD)
#undef LOAD
    return MSCC_OK;
}

bool mscc_fi_is_for_adapter(const char *provider) {
    return strcmp(provider, "efa") == 0 || strcmp(provider, "cxi") == 0;
}

/* libfabric lists verbs ahead of Slingshot, and a node may have both. Reaching GPUs is no reason to
 * take a lesser provider. */
static int search_best_of(struct fi_info *all, uint32_t version, struct fi_info *hints) {
    char *best = all->fabric_attr->prov_name;
    for (const struct fi_info *info = all; info && !mscc_fi_is_for_adapter(best);
         info = info->next) {
        if (mscc_fi_is_for_adapter(info->fabric_attr->prov_name))
            best = info->fabric_attr->prov_name;
    }
    hints->fabric_attr->prov_name = best;
    int result = -FI_ENODATA;
    hints->caps |= FI_HMEM;
    if (version >= MSCC_FI_FOR_GPUS)
        result = mscc_fi.getinfo(version, NULL, NULL, 0, hints, &found);
    hints->caps &= ~FI_HMEM;
    if (result != 0) result = mscc_fi.getinfo(version, NULL, NULL, 0, hints, &found);
    hints->fabric_attr->prov_name = NULL;
    mscc_fi.freeinfo(all);
    return result;
}

/* We ask for no order, and accept every mode of registration that EFA or Slingshot needs. */
static mscc_status search(void) {
    const uint32_t version = MSCC_MIN_OF(mscc_fi.version(), (uint32_t)MSCC_FI_HEADERS);
    struct fi_info *hints = mscc_fi.dupinfo(NULL);
    if (!hints) return mscc_fail_errno("list libfabric's providers");
    hints->caps = FI_MSG | FI_RMA | FI_LOCAL_COMM | FI_REMOTE_COMM;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->size = MSCC_SEND_REQUESTS;
    hints->rx_attr->size = MSCC_FI_RECEIVES;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                                  FI_MR_ENDPOINT | FI_MR_HMEM;
    struct fi_info *all = NULL;
    int result = mscc_fi.getinfo(version, NULL, NULL, 0, hints, &all);
    if (result == 0) result = search_best_of(all, version, hints);
    mscc_fi.freeinfo(hints);
    if (result == 0) return MSCC_OK;
    found = NULL;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "libfabric has no provider for reliable messages and RMA (%s); see fi_info, "
                     "and check FI_PROVIDER",
                     mscc_fi.strerror(-result));
}

/* Libraries that some builds link, for PSM, take over Ctrl-C and crashes as they are loaded. */
static void load_and_search(void) {
    static const int taken[] = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
    struct sigaction handlers[MSCC_COUNT(taken)];
    for (size_t i = 0; i < MSCC_COUNT(taken); i++) sigaction(taken[i], NULL, &handlers[i]);
    if (load() != MSCC_OK || search() != MSCC_OK)
        snprintf(excuse, sizeof excuse, "%.500s", mscc_last_error());
    for (size_t i = 0; i < MSCC_COUNT(taken); i++) sigaction(taken[i], &handlers[i], NULL);
}

mscc_status mscc_fi_list(struct fi_info **domains) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_and_search);
    *domains = found;
    return found ? MSCC_OK : mscc_fail(MSCC_ERR_UNSUPPORTED, "%s", excuse);
}

mscc_status mscc_fi_check(ssize_t result, const char *action, const char *adapter) {
    if (result == 0) return MSCC_OK;
    return mscc_fail(MSCC_ERR_SYSTEM, "cannot %s on %s: %s; %s", action, adapter,
                     mscc_fi.strerror((int)-result),
                     result == -FI_ENOMEM ? "check the limit on locked memory (ulimit -l)"
                                          : "FI_LOG_LEVEL=warn says more");
}
#endif
