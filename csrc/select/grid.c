#include "select/grid.h"

#include "base/system.h"

/* Ranks outside this group may not have chosen their GPUs yet, so they are taken to be spread as
 * the group's are, or else evenly. They matter only under MPS: otherwise each process has the whole
 * GPU in its time slice. */
int mscc_ranks_on_gpu(const mscc_gpu_info gpus[], int world, int rank) {
    const mscc_gpu_info *gpu = &gpus[rank];
    const uint64_t job = (uint64_t)MSCC_MAX_OF(gpu->job_size, world);
    uint64_t in_group = 0;
    for (int peer = 0; peer < world; peer++) in_group += mscc_is_same_gpu(&gpus[peer], gpu);
    if (in_group > 1) return (int)mscc_divide_up(in_group * job, (uint64_t)world);
    if (job == (uint64_t)world || gpu->process != 0 || gpu->visible_gpus <= 1) return 1;
    return (int)mscc_divide_up(job, (uint64_t)gpu->visible_gpus);
}

mscc_topology mscc_topology_of(const mscc_links *links) {
    const mscc_gpu_info *gpus = links->gpus;
    mscc_topology topology = mscc_topology_of_links(links);
    for (int rank = 0; rank < links->world; rank++) {
        topology.ranks_per_gpu =
            MSCC_MAX_OF(topology.ranks_per_gpu, mscc_ranks_on_gpu(gpus, links->world, rank));
        for (int peer = 0; peer < rank; peer++) {
            topology.time_sliced |= mscc_is_same_gpu(&gpus[rank], &gpus[peer]) &&
                                    gpus[rank].process != gpus[peer].process;
        }
    }
    return topology;
}

uint32_t mscc_waiting_blocks(int multiprocessors, int ranks_per_gpu) {
    return ranks_per_gpu > 1 ? (uint32_t)MSCC_MAX_OF(multiprocessors / 2 / (ranks_per_gpu - 1), 1)
                             : MSCC_MAX_TEAMS;
}

/* Blocks that wait for each other must all be resident. A kernel takes at most half of its rank's
 * share, so that a second group and a pending receive fit beside it. */
mscc_grid mscc_agree_on_grid(const mscc_gpu_info gpus[], const mscc_topology *topology,
                             int64_t setting) {
    const bool alone = topology->world == 1 && topology->ranks_per_gpu == 1;
    int64_t most =
        setting != 0 ? setting : mscc_model_blocks(alone ? MSCC_NVLINK_4 : topology->fabric);
    uint32_t waiting = MSCC_MAX_TEAMS;
    for (int rank = 0; rank < topology->world; rank++) {
        const int ranks_per_gpu = mscc_ranks_on_gpu(gpus, topology->world, rank);
        most = MSCC_MIN_OF(most, gpus[rank].resident_blocks / ranks_per_gpu / 2);
        if (topology->time_sliced) continue; /* a rank has the whole GPU in its time slice */
        waiting =
            MSCC_MIN_OF(waiting, mscc_waiting_blocks(gpus[rank].multiprocessors, ranks_per_gpu));
    }
    most = MSCC_MAX_OF(most, 1);
    return (mscc_grid){(uint32_t)most, MSCC_MIN_OF((uint32_t)most, waiting)};
}

/* A third of the cache is left to the tensors that pass through it. Slots of less than a round
 * would lose more in barriers than they gain. */
size_t mscc_agree_on_staging(const mscc_gpu_info gpus[], int world, mscc_grid grid,
                             size_t setting) {
    const size_t least = 2 * (size_t)grid.most * (size_t)world * MSCC_ROUND;
    for (int rank = 0; rank < world; rank++) {
        const int share =
            MSCC_MAX_OF(gpus[rank].cache_bytes, 0) / mscc_ranks_on_gpu(gpus, world, rank);
        setting = MSCC_MIN_OF(setting, MSCC_MAX_OF((size_t)share * 2 / 3, least));
    }
    return setting;
}
