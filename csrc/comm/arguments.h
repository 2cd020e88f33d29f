/* Checks of a call's arguments. Each failure names the argument, and has touched nothing. */
#pragma once

#include "comm/comm.h"
#include "select/tiling.h"

#define MSCC_LARGEST_COUNT ((1ULL << 48) - 1)

/* Accepts NULL. */
mscc_status mscc_read_call_options(const mscc_call_options *given, mscc_call_options *options);

mscc_status mscc_check_dtype(mscc_dtype dtype);
mscc_status mscc_check_reduction(mscc_dtype dtype, mscc_reduction reduction);
/* For a pre-multiplied sum without `factor_at`: returns the factor as mscc_call holds it. */
mscc_status mscc_check_factor(const mscc_call_options *options, mscc_dtype dtype, uint64_t *factor);
mscc_status mscc_check_rank(const mscc_comm *comm, int rank, const char *name);
mscc_status mscc_check_block(mscc_block block, mscc_dtype dtype, const char *name,
                             mscc_range *range);
mscc_status mscc_check_not_suspended(const mscc_comm *comm); /* for a call on a GPU */
mscc_status mscc_check_transfer_peer(const mscc_comm *comm, mscc_direction direction, int peer,
                                     mscc_engine engine);
