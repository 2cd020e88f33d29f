/* The watchdog: turns what teams and peers report into the group's error, one for each
 * communicator. Under the service lock, unless a function says otherwise. */
#pragma once

#include "comm/comm.h"

#define MSCC_CAUSE_WITHIN (300 * MSCC_MS)      /* for a peer's error, which has the real cause */
#define MSCC_LAST_WORDS_WITHIN (500 * MSCC_MS) /* for a departed peer's data */
#define MSCC_STILL_WAITING (250 * MSCC_MS)     /* after a team last reported a wait */

/* A batch of receives from one peer has an even ticket: giving it up harms no other call. */
static inline bool mscc_is_in_use(const mscc_watchdog_entry *watch, uint64_t ticket) {
    return ticket == MSCC_IN_USE || ticket <= watch->in_use;
}

static inline bool mscc_is_unused_receive(const mscc_watchdog_entry *watch, uint64_t ticket) {
    return ticket % 2 == 0 && !mscc_is_in_use(watch, ticket);
}

static inline bool mscc_has_fault(const mscc_watchdog_entry *watch) {
    return __atomic_load_n(&watch->status_block->fault.kind, __ATOMIC_ACQUIRE) != MSCC_FAULT_NONE;
}

/* Fails the communicator on all ranks, with this thread's message. The first error stays. */
void mscc_watchdog_fail(mscc_comm *comm, mscc_status status);

/* The same, but it takes the lock itself. The program has yet to collect the error. */
void mscc_watchdog_report(mscc_comm *comm, mscc_status status);

/* These two take the lock themselves, and return the group's error to a caller who passes it on to
 * the program. The first is for a failure on that caller's thread; the second waits for the reason
 * why a call gave up. */
mscc_status mscc_watchdog_fail_here(mscc_comm *comm, mscc_status status);
mscc_status mscc_watchdog_explain(mscc_comm *comm, bool collect);

enum { MSCC_WATCHES_LOCAL_PEERS = -1, MSCC_WATCHES_NET_PEERS = -2 };

/* Starts watching the waits of collectives that report to `status_block`. `whom` is one of the two
 * values above. `stream_barrier` may be NULL. Takes the lock itself. */
void mscc_watchdog_watch(mscc_comm *comm, mscc_watchdog_entry *watch,
                         mscc_status_block *status_block, mscc_stream_barrier *stream_barrier,
                         mscc_engine engine, int whom);

/* The same for a GPU's transfers with `peer`. */
void mscc_watchdog_watch_transfers(mscc_comm *comm, mscc_watchdog_entry *watch,
                                   mscc_status_block *status_block, int peer,
                                   mscc_direction direction);

/* The same for the waits of users' channels with `peer`. There a peer has gone only once its net
 * connections, which the second counts, have ended. Both take the lock themselves. */
void mscc_watchdog_watch_channels(mscc_comm *comm, mscc_watchdog_entry *watch,
                                  mscc_status_block *status_block, mscc_engine engine, int peer);
void mscc_watchdog_count_net_connection(mscc_comm *comm, int peer, int change);

/* From now on, an error returned to this thread does not count as collected. Needs no lock. */
void mscc_watchdog_work_for_kernels(void);

/* The group rank that an entry of the status block stands for. */
int mscc_watched_rank(const mscc_comm *comm, const mscc_watchdog_entry *watch, uint32_t local_rank);

/* Tells the teams whether to give up, and who has gone. */
void mscc_watchdog_inform(const mscc_comm *comm, const mscc_watchdog_entry *watch);

/* Releases a stream that waits at the entry's stream barrier, if it has one. Needs no lock. */
void mscc_watchdog_open_stream_barrier(const mscc_watchdog_entry *watch);

/* Whether the program has collected, from any communicator, that a peer is lost. */
bool mscc_watchdog_has_told_a_loss(void);

/* Allocates mscc_comm.faults; release it with free(). Needs no lock. */
struct mscc_fault_state *mscc_watchdog_create(void);

/* For a failed communicator: its COMM_ERROR or CANCEL, and whether Ctrl-C was the cause. */
mscc_message mscc_message_of_comm_error(const mscc_comm *comm, mscc_kind kind);
bool mscc_watchdog_was_interrupted(const mscc_comm *comm);

void mscc_tell_observer(mscc_notice notice);

/* A LEAVE, from the communicator with this id. */
mscc_message mscc_message_of_leaving(uint64_t id, bool aborted);

void mscc_watchdog_on_comm_error(mscc_comm *comm, const mscc_comm_error *error);
void mscc_watchdog_on_departure(mscc_comm *comm, int peer, mscc_presence presence);
/* Follows a peer's departure, once nothing more can come from it. */
void mscc_watchdog_on_gone(mscc_comm *comm, int peer);
/* The same for a mask of the classes of its calls. */
void mscc_watchdog_on_finished(mscc_comm *comm, int peer, uint32_t classes);
/* Adds it to mscc_comm_lost_ranks. */
void mscc_watchdog_on_loss(mscc_comm *comm, int peer);
/* Another rank says that one has gone. */
void mscc_watchdog_on_report(mscc_comm *comm, mscc_departure departure);
void mscc_watchdog_on_destroy(mscc_comm *comm);
void mscc_watchdog_tick(void);

/* Time-outs of calls that make no progress (timeouts.c). This one runs at every tick. */
void mscc_judge_stall(mscc_comm *comm, mscc_watchdog_entry *watch, int64_t now);

/* Whether a kernel has been seen waiting for a rank of `process` after the time `since`. */
bool mscc_gpu_has_awaited(uint64_t process, int64_t since);

/* Whether a kernel is waiting for any rank, and has been for over a tick and `nanoseconds`. */
bool mscc_gpu_is_stalled(int64_t nanoseconds);
