/* Algorithms by name: the library's, and users' own. */
#pragma once

#include "comm/comm.h"
#include "select/tiling.h"

/* Puts the choice of the options, or else of the selector, in a request whose `invocation` has its
 * buffers and count. A failure has touched nothing. */
mscc_status mscc_choose_algorithm(const mscc_comm *comm, const mscc_call_options *options,
                                  mscc_request *request);

/* In its engine's turn. A failure is the communicator's, and it has reported it. */
mscc_status mscc_run_users_algorithm(mscc_comm *comm, const mscc_request *request);

/* Fails on a thread that is running an algorithm of `comm`: its call would wait for itself. */
mscc_status mscc_check_not_in_algorithm(const mscc_comm *comm);

/* False if the library has no algorithm of that name for the collective. */
bool mscc_find_algo(mscc_collective collective, const char *name, mscc_algo *algo);

/* `blocks`, or 0 where a limit on them has no meaning. */
uint32_t mscc_blocks_for(const mscc_comm *comm, mscc_engine engine, bool is_plan, uint32_t blocks);

/* Fails with a message that names an algorithm to use instead. */
mscc_status mscc_refuse_switch(mscc_algo algo, const char *reason);
