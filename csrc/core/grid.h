/* How many blocks a group's kernels may have, from what each rank says of its GPU. */
#pragma once

#include <stdint.h>

typedef struct mscc_gpu_card {
    char uuid[16];
    int32_t resident_blocks, visible_gpus, job_size;
} mscc_gpu_card;

/* How many of the job's ranks use the GPU of `rank`. Both results are at least 1. */
int mscc_sharers_of(const mscc_gpu_card cards[], int world, int rank);
uint32_t mscc_agree_on_blocks(const mscc_gpu_card cards[], int world, int64_t setting);
