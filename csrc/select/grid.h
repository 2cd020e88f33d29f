/* A group's topology, and how many blocks its kernels may have, from what each rank says of its
 * GPU. */
#pragma once

#include "select/context.h"
#include "select/links.h"

/* How many of the job's ranks use the GPU of `rank`: at least 1. */
int mscc_ranks_on_gpu(const mscc_gpu_info gpus[], int world, int rank);

mscc_topology mscc_topology_of(const mscc_links *links);

/* How many blocks a rank may keep waiting for a late one. Blocks take a multiprocessor each while
 * there are free ones, and the late rank may first have to run a kernel whose clusters need eight
 * whole neighbouring ones, as cuBLAS's do. Half of a GPU always has such a group. */
uint32_t mscc_waiting_blocks(int multiprocessors, int ranks_per_gpu);

mscc_grid mscc_agree_on_grid(const mscc_gpu_info gpus[], const mscc_topology *topology,
                             int64_t setting);

/* How much of `setting` a rank should stage in: what stays in its share of the GPU's cache. */
size_t mscc_agree_on_staging(const mscc_gpu_info gpus[], int world, mscc_grid grid, size_t setting);
