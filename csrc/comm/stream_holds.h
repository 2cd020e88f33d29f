/* Keeps the output of a failed call from being read as a result.
 *
 * A CUDA call fails long after it has returned, and the program would synchronise and read on. So a
 * kernel that has given up does not end (mscc_hold_stream) until the program has been told: by the
 * communicator's handler or, without one, by any function that returns the failure. A program that
 * cannot be told is ended. Nothing else ends a process.
 *
 * Under the service lock, unless a function says otherwise. */
#pragma once

#include "comm/comm.h"

/* Makes the entry's kernels hold their stream after a failure, from now on. */
void mscc_holds_arm(const mscc_comm *comm, const mscc_watchdog_entry *watch);

/* Waits until the program has been told, if it has to be. `abandons_calls` says that GPU calls are
 * still pending, and will fail. Releases the lock meanwhile. */
void mscc_holds_on_destroy(mscc_comm *comm, bool abandons_calls);

/* Watches, or stops watching, the status block of a destroyed communicator whose kernels a graph
 * still has. Both take the lock themselves. */
void mscc_holds_adopt(const mscc_comm *comm, mscc_watchdog_entry *watch);
void mscc_holds_disown(mscc_watchdog_entry *watch);

void mscc_holds_on_fork(void);
void mscc_holds_tick(void);
