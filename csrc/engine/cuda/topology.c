#include "engine/cuda/topology.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "comm/oob.h"
#include "transport/cuda/nvml.h"

_Static_assert(sizeof(mscc_gpu_info) <= MSCC_OOB_PAYLOAD_BYTES, "it is sent in one message");

bool mscc_is_under_mps(const mscc_gpu *gpu) {
    enum { MPS_ENABLED = 133 }; /* CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which CUDA has from 12.3 on */
    int mps = 0;
    if (mscc_cu.DeviceGetAttribute(&mps, MPS_ENABLED, gpu->device) == CUDA_SUCCESS) return mps;
    const char *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY") ?: "/tmp/nvidia-mps";
    return access(MSCC_PATH("%s/control", pipes), F_OK) == 0;
}

mscc_status mscc_gpu_info_of(const mscc_module *module, mscc_gpu_info *info) {
    const mscc_gpu *gpu = module->gpu;
    *info = (mscc_gpu_info){.multiprocessors = module->multiprocessors,
                            .resident_blocks = module->resident_blocks,
                            .job_size = mscc_job_size(),
                            .process = mscc_is_under_mps(gpu) ? 0 : getpid(),
                            .major = gpu->major,
                            .has_virtual_memory = gpu->has_virtual_memory};
    MSCC_TRY(MSCC_CU(DeviceGetUuid, (CUuuid *)info->uuid, gpu->device));
    MSCC_TRY(MSCC_CU(DeviceGetAttribute, &info->cache_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
                     gpu->device));
    return MSCC_CU(DeviceGetCount, &info->visible_gpus);
}

/* From a text such as "0000:3B:00.0". */
static uint32_t bus_id_of(const char *text) {
    uint32_t fields[3] = {0};
    for (size_t i = 0; i < MSCC_COUNT(fields) && *text; i++) {
        char *end = NULL;
        fields[i] = (uint32_t)strtoul(text, &end, 16);
        text = end + (*end != '\0');
    }
    return mscc_pack_bus_id(fields[0], fields[1], fields[2]);
}

/* A path starts with the host bridge and the root port. GPUs that share both meet in a switch. */
static uint64_t root_port_of(const char *path) {
    const char *port = strchr(path, '/'), *end = port ? strchr(port + 1, '/') : NULL;
    return end ? mscc_hash_more(0, path, (size_t)(end - path)) | 1 : 0;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

mscc_gpu_place mscc_gpu_place_of(const mscc_gpu *gpu) {
    static mscc_gpu_place places[MSCC_MAX_GPUS];
    static bool known[MSCC_MAX_GPUS];
    mscc_gpu_place *place = &places[gpu->ordinal];
    pthread_mutex_lock(&lock);
    if (!known[gpu->ordinal]) {
        place->root_port = root_port_of(gpu->pci.path);
        place->socket = gpu->pci.socket;
        place->bus_id = bus_id_of(gpu->bus_id);
        place->nvlinks =
            mscc_nvml_list_nvlinks(gpu->bus_id, MSCC_NVSWITCH, place->nvlink_to, MSCC_MOST_NVLINKS);
        known[gpu->ordinal] = true;
    }
    pthread_mutex_unlock(&lock);
    return *place;
}

/* ---- Pairs that lose data -------------------------------------------------------------------- */

static struct broken_pair {
    struct broken_pair *next;
    mscc_gpu_info own, other;
} *broken_pairs;

static bool is_broken(const mscc_gpu_info *own, const mscc_gpu_info *other) {
    pthread_mutex_lock(&lock);
    const struct broken_pair *pair = broken_pairs;
    while (pair && !(mscc_is_same_gpu(&pair->own, own) && mscc_is_same_gpu(&pair->other, other)))
        pair = pair->next;
    pthread_mutex_unlock(&lock);
    return pair != NULL;
}

void mscc_note_lost_data(const mscc_gpu_info *own, const mscc_gpu_info *other) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&warned)) {
        mscc_log(MSCC_LOG_WARNING,
                 "between some GPUs %s, so they go through host memory; IOMMU or ACS settings are "
                 "the usual cause, and `python -m torch_mscc verify` lists the pairs",
                 mscc_obstacle_text(MSCC_DATA_LOST));
    }
    struct broken_pair *added = is_broken(own, other) ? NULL : malloc(sizeof *added);
    if (!added) return; /* a pair that is not remembered is tested again */
    pthread_mutex_lock(&lock);
    *added = (struct broken_pair){broken_pairs, *own, *other};
    broken_pairs = added;
    pthread_mutex_unlock(&lock);
}

mscc_obstacle mscc_known_obstacle(const mscc_settings *settings, int world,
                                  const mscc_gpu_info *own, const mscc_gpu_info *other) {
    if (!settings->peer_access) return MSCC_TURNED_OFF;
    if (is_broken(own, other)) return MSCC_DATA_LOST;
    return mscc_obstacle_between(own, other, world, (mscc_p2p_level)settings->p2p_level);
}

/* ---- A group's GPUs -------------------------------------------------------------------------- */

mscc_status mscc_gather_gpus(mscc_comm *comm, const mscc_module *module, mscc_links *links) {
    mscc_gpu_info own;
    links->world = comm->local_size;
    MSCC_TRY(mscc_gpu_info_of(module, &own));
    MSCC_TRY(mscc_oob_allgather(comm, MSCC_OOB_CUDA, &own, links->gpus, sizeof own));
    bool one_gpu = true;
    for (int peer = 0; peer < links->world; peer++)
        one_gpu &= mscc_is_same_gpu(&own, &links->gpus[peer]);
    if (one_gpu) return MSCC_OK;
    own.place = mscc_gpu_place_of(module->gpu);
    return mscc_oob_allgather(comm, MSCC_OOB_CUDA, &own, links->gpus, sizeof own);
}
