/* The service thread's clock over the teams' waits, and the faults that only a long wait shows.
 * Under the service lock. */
#pragma once

#include "comm/comm.h"

/* At every tick. */
void mscc_judge_stall(mscc_comm *comm, mscc_watchdog_entry *watch, int64_t now);

/* Whether a kernel has been seen waiting for a rank of `process` after the time `since`. */
bool mscc_gpu_has_awaited(uint64_t process, int64_t since);

/* Whether one has been waiting for any rank for over a tick and that long, and still is. */
bool mscc_gpu_is_stalled(int64_t nanoseconds);
