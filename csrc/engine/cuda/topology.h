/* What this process knows of its GPUs, and of their links to others. */
#pragma once

#include "comm/comm.h"
#include "engine/cuda/module.h"
#include "select/links.h"

/* Whether the GPU runs several processes' kernels side by side. */
bool mscc_is_under_mps(const mscc_gpu *gpu);

/* All but the place, which is slower to find. Under a device guard. */
mscc_status mscc_gpu_info_of(const mscc_module *module, mscc_gpu_info *info);
mscc_gpu_place mscc_gpu_place_of(const mscc_gpu *gpu);

/* What the settings, the topology and this process's earlier tests have against peer access. */
mscc_obstacle mscc_known_obstacle(const mscc_settings *settings, int world,
                                  const mscc_gpu_info *own, const mscc_gpu_info *other);

/* Remembers, for all groups, that data did not arrive between the two. Warns once. */
void mscc_note_lost_data(const mscc_gpu_info *own, const mscc_gpu_info *other);

/* Fills in the GPUs of all local ranks, together with them. Under a device guard. */
mscc_status mscc_gather_gpus(mscc_comm *comm, const mscc_module *module, mscc_links *links);
