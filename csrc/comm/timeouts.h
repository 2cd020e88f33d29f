/* Timeouts of the teams' waits, kept by the service thread, and the faults that only a long wait
 * shows. Under the service lock. */
#pragma once

#include "comm/comm.h"

/* At every tick. */
void mscc_judge_stall(mscc_comm *comm, mscc_watchdog_entry *watch, int64_t now);

/* Whether a kernel has been seen waiting for a rank of `process` after the time `since`. */
bool mscc_gpu_has_awaited(uint64_t process, int64_t since);

/* Whether a kernel is waiting for any rank, and has been for over a tick and `nanoseconds`. */
bool mscc_gpu_is_stalled(int64_t nanoseconds);
