/* What a tuning table is keyed by. */
#pragma once

#include "comm/comm.h"
#include "tuning/tuning_table.h"

/* `gpu` is the CUDA engine's, once that has its scratch, or NULL for the host. */
mscc_hardware mscc_hardware_of(const mscc_comm *comm, const mscc_select_context *gpu,
                               const char *gpu_name);
