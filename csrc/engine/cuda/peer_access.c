#include "engine/cuda/peer_access.h"

#include <stdlib.h>

#include "base/log.h"
#include "comm/oob.h"
#include "regcache/regcache.h"

static mscc_status launch_copy(const mscc_module *module, uint64_t *to, const uint64_t *from) {
    const mscc_launch launch = {
        .kernel = mscc_copy_word, .blocks = 1, .threads = 1, .stream = module->gpu->stream};
    return mscc_module_launch(module, launch, (void *[]){&to, &from});
}

mscc_status mscc_copy_word_on_gpu(const mscc_module *module, uint64_t *to, const uint64_t *from) {
    MSCC_TRY(launch_copy(module, to, from));
    return MSCC_CU(StreamSynchronize, module->gpu->stream);
}

mscc_status mscc_all_say(mscc_comm *comm, bool *yes) {
    const uint8_t own = *yes;
    uint8_t votes[MSCC_MAX_RANKS];
    MSCC_TRY(mscc_oob_allgather(comm, MSCC_OOB_CUDA, &own, votes, sizeof own));
    *yes = memchr(votes, 0, (size_t)comm->local_size) == NULL;
    return MSCC_OK;
}

mscc_status mscc_test_access(mscc_comm *comm, const mscc_module *module, mscc_probe *const probes[],
                             uint32_t peers, uint32_t *failed) {
    const mscc_gpu *gpu = module->gpu;
    mscc_probe *own = probes[comm->local_rank], seen = {.stamp = comm->id};
    MSCC_TRY(mscc_gpu_copy(gpu, &own->stamp, &seen.stamp, sizeof seen.stamp));
    MSCC_TRY(mscc_all_say(comm, &(bool){true}));
    MSCC_FOR_RANKS (peer, peers) {
        MSCC_TRY(launch_copy(module, &probes[peer]->written_by[comm->local_rank], &own->stamp));
        MSCC_TRY(launch_copy(module, &own->read_from[peer], &probes[peer]->stamp));
    }
    MSCC_TRY(MSCC_CU(StreamSynchronize, gpu->stream));
    MSCC_TRY(mscc_all_say(comm, &(bool){true}));
    MSCC_TRY(mscc_gpu_copy(gpu, &seen, own, sizeof seen));
    *failed = 0;
    MSCC_FOR_RANKS (peer, peers) {
        const uint64_t stamp = mscc_local_member(comm, (int)peer)->id;
        *failed |= (uint32_t)(seen.written_by[peer] != stamp || seen.read_from[peer] != stamp)
                   << peer;
    }
    return MSCC_OK;
}

/* ---- cudaMalloc memory -------------------------------------------------------------------------
 *
 * The driver enables peer access when the first such mapping of a GPU is opened, which may wait for
 * the device, and disables it when the last is closed. So each GPU has a word of that memory, which
 * a process maps once, while none of its calls is pending, and for good. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct own_word {
    mscc_access_offer offer;
    uint64_t *read; /* beside it, for what a test has read */
    struct reached {
        struct reached *next;
        mscc_gpu_info gpu;
    } *reached;
} words[MSCC_MAX_GPUS];

/* These three are under the lock. */
static mscc_status make_word(const mscc_gpu *gpu, struct own_word *own) {
    /* A smaller allocation would share its page with the program's, which peers would then map. */
    enum { PAGE = 2 << 20 };
    mscc_allocation allocation = {.bytes = PAGE};
    mscc_address address;
    mscc_lock();
    const mscc_status status = mscc_service_start(&address);
    mscc_unlock();
    MSCC_TRY(status);
    own->offer.process = address.process;
    MSCC_TRY(mscc_random(&own->offer.stamp, sizeof own->offer.stamp));
    MSCC_TRY(MSCC_CU(MemAlloc, (CUdeviceptr *)&allocation.base, PAGE));
    own->read = (uint64_t *)allocation.base + 1;
    MSCC_TRY(mscc_gpu_copy(gpu, own->read - 1, &own->offer.stamp, sizeof own->offer.stamp));
    mscc_handle handle;
    MSCC_TRY(mscc_cuda_ipc.export_handle(gpu->ordinal, &allocation, &handle));
    own->offer.handle = handle;
    return MSCC_OK;
}

static bool has_reached(const struct own_word *own, const mscc_gpu_info *gpu) {
    const struct reached *known = own->reached;
    while (known && !mscc_is_same_gpu(&known->gpu, gpu)) known = known->next;
    return known != NULL;
}

static mscc_status reach(const mscc_module *module, const mscc_access_offer *theirs,
                         const mscc_gpu_info *info) {
    const mscc_gpu *gpu = module->gpu;
    struct own_word *own = &words[gpu->ordinal];
    uint64_t address = 0, seen = 0;
    if (has_reached(own, info)) return MSCC_OK;
    if (theirs->handle.base == 0 || own->offer.handle.base == 0)
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "a rank's GPU has no CUDA IPC");
    MSCC_TRY(mscc_cuda_ipc.import_handle(gpu->ordinal, &theirs->handle,
                                         theirs->process == own->offer.process, &address));
    MSCC_TRY(mscc_copy_word_on_gpu(module, own->read, (const uint64_t *)address));
    MSCC_TRY(mscc_gpu_copy(gpu, &seen, own->read, sizeof seen));
    if (seen != theirs->stamp)
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "%s", mscc_obstacle_text(MSCC_DATA_LOST));
    struct reached *added = malloc(sizeof *added);
    if (!added) return mscc_fail_errno("allocate a communicator");
    *added = (struct reached){own->reached, *info};
    own->reached = added;
    return MSCC_OK;
}

mscc_status mscc_exchange_offers(mscc_comm *comm, const mscc_module *module,
                                 const mscc_links *links, mscc_access *access) {
    struct own_word *own = &words[module->gpu->ordinal];
    pthread_mutex_lock(&lock);
    if (!own->read && make_word(module->gpu, own) != MSCC_OK)
        mscc_log(MSCC_LOG_INFO, "peers cannot map cudaMalloc memory: %s", mscc_last_error());
    const mscc_access_offer ours = own->offer;
    for (int peer = 0; peer < links->world; peer++) {
        const mscc_gpu_info *gpu = &links->gpus[peer];
        if (!mscc_is_same_gpu(gpu, &links->gpus[comm->local_rank]) && !has_reached(own, gpu))
            access->waiting |= 1u << peer;
    }
    pthread_mutex_unlock(&lock);
    mscc_cache_allow_opening(comm, access->waiting == 0);
    return mscc_oob_allgather(comm, MSCC_OOB_CUDA, &ours, access->offers, sizeof ours);
}

void mscc_enable_peer_access(const mscc_comm *comm, const mscc_module *module,
                             const mscc_links *links, mscc_access *access, int64_t deadline) {
    if (access->waiting == 0 || !mscc_hold_launches(module->gpu->ordinal, deadline)) return;
    mscc_status status = MSCC_OK;
    pthread_mutex_lock(&lock);
    MSCC_FOR_RANKS (peer, access->waiting) {
        if (status == MSCC_OK) status = reach(module, &access->offers[peer], &links->gpus[peer]);
    }
    pthread_mutex_unlock(&lock);
    mscc_resume_launches();
    access->waiting = 0;
    mscc_cache_allow_opening(comm, status == MSCC_OK);
    if (status == MSCC_OK) return;
    mscc_log(MSCC_LOG_WARNING,
             "group %s copies large tensors through scratch, since rank %d cannot enable peer "
             "access for them: %s",
             comm->name, mscc_own_global_rank(comm), mscc_last_error());
}
