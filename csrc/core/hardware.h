/* What a tuning table is keyed by. */
#pragma once

#include "core/comm.h"
#include "core/tuning_table.h"

/* For MSCC_CUDA, once that engine has its scratch. */
mscc_hardware mscc_hardware_of(const mscc_comm *comm, mscc_engine engine);
