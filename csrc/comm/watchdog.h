/* Turns what teams and peers report into one group's error for each communicator. Under the service
 * lock, unless a function says otherwise. */
#pragma once

#include "comm/comm.h"

#define MSCC_CAUSE_WITHIN (300 * MSCC_MS) /* for the group's error of a peer that knows better */
#define MSCC_LAST_WORDS_WITHIN                                                               \
    (500 * MSCC_MS)                        /* for data that news of its sender has overtaken \
                                            */
#define MSCC_STILL_WAITING (250 * MSCC_MS) /* after a team has said that it is */

/* A ticket is even for receives from one peer, which can be given up without harm to other calls.
 */
static inline bool mscc_is_in_use(const mscc_watchdog_entry *watch, uint64_t ticket) {
    return ticket == MSCC_IN_USE || ticket <= watch->in_use;
}

static inline bool mscc_is_unused_receive(const mscc_watchdog_entry *watch, uint64_t ticket) {
    return ticket % 2 == 0 && !mscc_is_in_use(watch, ticket);
}

static inline bool mscc_has_fault(const mscc_watchdog_entry *watch) {
    return __atomic_load_n(&watch->status_block->fault.kind, __ATOMIC_ACQUIRE) != MSCC_FAULT_NONE;
}

/* Fails the communicator, on all its ranks, with this thread's message. The first group's error
 * stays. */
void mscc_watchdog_fail(mscc_comm *comm, mscc_status status);

/* The same, but it takes the lock itself. The program has yet to collect the error. */
void mscc_watchdog_report(mscc_comm *comm, mscc_status status);

/* These two take the lock themselves, and return the group's error to a caller who passes it on to
 * the program. The first is for a failure on that caller's thread; the second waits for the reason
 * why a call gave up. */
mscc_status mscc_watchdog_fail_here(mscc_comm *comm, mscc_status status);
mscc_status mscc_watchdog_explain(mscc_comm *comm, bool collect);

enum { MSCC_WATCHES_LOCAL_PEERS = -1, MSCC_WATCHES_PARTNERS = -2 };

/* Starts watching the waits of collectives that report to `status_block`. They are for `whom`: one
 * of those. `stream_barrier` may be NULL. Takes the lock itself. */
void mscc_watchdog_watch(mscc_comm *comm, mscc_watchdog_entry *watch,
                         mscc_status_block *status_block, mscc_stream_barrier *stream_barrier,
                         mscc_engine engine, int whom);

/* The same for a GPU's transfers with `peer`. */
void mscc_watchdog_watch_transfers(mscc_comm *comm, mscc_watchdog_entry *watch,
                                   mscc_status_block *status_block, int peer,
                                   mscc_direction direction);

/* The same for the waits of users' channels with `peer`. For those a peer has gone only once its
 * pipes have ended, which the second counts. Both take the lock themselves. */
void mscc_watchdog_watch_channels(mscc_comm *comm, mscc_watchdog_entry *watch,
                                  mscc_status_block *status_block, mscc_engine engine, int peer);
void mscc_watchdog_count_net_connection(mscc_comm *comm, int peer, int change);

/* From now on a group's error that this thread is told does not count as collected. Needs no lock.
 */
void mscc_watchdog_work_for_kernels(void);

/* The rank that a place of the status block stands for. */
int mscc_watched_rank(const mscc_comm *comm, const mscc_watchdog_entry *watch, uint32_t local_rank);

/* Tells the teams whether to give up, and who has gone. */
void mscc_watchdog_inform(const mscc_comm *comm, const mscc_watchdog_entry *watch);

/* Lets a stream go on that waits at the watch's stream barrier, if it has one. Needs no lock. */
void mscc_watchdog_open_stream_barrier(const mscc_watchdog_entry *watch);

/* Whether the program has collected, from any communicator, that a peer is lost. */
bool mscc_watchdog_has_told_a_loss(void);

/* For mscc_comm.faults, which free() ends. Needs no lock. */
struct mscc_fault_state *mscc_watchdog_create(void);

/* Of a communicator that has failed: a Group's error or a CANCEL, and whether Ctrl-C was the cause.
 */
mscc_message mscc_message_of_comm_error(const mscc_comm *comm, mscc_kind kind);
bool mscc_watchdog_was_interrupted(const mscc_comm *comm);

/* A LEAVE. */
mscc_message mscc_message_of_leaving(bool aborted);

void mscc_watchdog_on_comm_error(mscc_comm *comm, const mscc_comm_error *comm_error);
void mscc_watchdog_on_departure(mscc_comm *comm, int peer, mscc_presence presence);
/* Follows its departure, once nothing more can come from it. */
void mscc_watchdog_on_gone(mscc_comm *comm, int peer);
/* The same for a mask of the classes of its calls. */
void mscc_watchdog_on_finished(mscc_comm *comm, int peer, uint32_t classes);
/* Another rank says that one has gone. */
void mscc_watchdog_on_report(mscc_comm *comm, mscc_departure departure);
void mscc_watchdog_on_destroy(mscc_comm *comm);
void mscc_watchdog_tick(void);
