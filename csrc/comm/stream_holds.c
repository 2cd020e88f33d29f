#include "comm/stream_holds.h"

#include <unistd.h>

#include "base/log.h"
#include "comm/fault_state.h"
#include "comm/watchdog.h"

#define TELL_WITHIN (10000 * MSCC_MS)

static mscc_watchdog_entry *orphans;

static void hold_from(const mscc_watchdog_entry *watch, uint64_t ticket) {
    __atomic_store_n(&watch->status_block->holds_from, ticket, __ATOMIC_RELAXED);
}

/* The ticket of the call that is holding its stream, or 0. Kernels keep setting the mark. */
static uint64_t take_mark(const mscc_watchdog_entry *watch) {
    const uint64_t ticket = __atomic_load_n(&watch->status_block->held, __ATOMIC_RELAXED);
    const uint64_t least = __atomic_load_n(&watch->status_block->holds_from, __ATOMIC_RELAXED);
    if (ticket != 0) __atomic_store_n(&watch->status_block->held, 0, __ATOMIC_RELAXED);
    return least != 0 && ticket >= least ? ticket : 0;
}

void mscc_holds_arm(const mscc_comm *comm, const mscc_watchdog_entry *watch) {
    if (watch->engine != MSCC_CUDA || !comm->settings.exit_on_error) return;
    take_mark(watch);
    hold_from(watch, 1);
}

static void release(mscc_comm *comm) {
    for (const mscc_watchdog_entry *watch = comm->faults->watches; watch; watch = watch->next)
        hold_from(watch, 0);
    comm->faults->hold.since = 0;
    mscc_announce_news();
}

static void end_process(const mscc_comm *comm) {
    mscc_log(MSCC_LOG_ERROR,
             "ending rank %d, because it would use the output of a failed call, and nobody "
             "collected the error (MSCC_EXIT_ON_ERROR=off prevents this): %s",
             mscc_own_global_rank(comm), comm->faults->error);
    _exit(1);
}

static void read_marks(mscc_comm *comm, int64_t now) {
    for (mscc_watchdog_entry *watch = comm->faults->watches; watch; watch = watch->next) {
        if (watch->engine == MSCC_HOST && watch->for_channels && mscc_has_fault(watch) &&
            comm->faults->hold.exposed_at == 0) {
            comm->faults->hold.exposed_at = now;
        }
        const uint64_t ticket = take_mark(watch);
        if (ticket == 0) continue;
        /* Set first: a concurrent mscc_await_transfers then sees it, or we see its `in_use`. */
        if (watch->first_failed == 0) watch->first_failed = ticket;
        if (!mscc_is_in_use(watch, ticket)) {
            if (comm->faults->hold.unused_failures == 0 || ticket < comm->faults->hold.first_unused)
                comm->faults->hold.first_unused = ticket;
            comm->faults->hold.unused_failures++;
            hold_from(watch, ticket + 1);
            continue;
        }
        watch->in_use = MSCC_IN_USE;
        const mscc_member *peer = &comm->members[mscc_watched_rank(comm, watch, 0)];
        const bool may_be_unused =
            watch->kind == MSCC_RECV && (mscc_left_in_order(peer->presence) || peer->finished != 0);
        comm->faults->hold.may_be_unused =
            may_be_unused && (comm->faults->hold.since == 0 || comm->faults->hold.may_be_unused);
        if (comm->faults->hold.since == 0) comm->faults->hold.since = now;
    }
}

static bool is_a_known_loss(const mscc_comm *comm) {
    return comm->status == MSCC_ERR_PEER && mscc_watchdog_has_told_a_loss();
}

/* A program without a handler does not say what it waits for. It may never look at a receive whose
 * sender has left, or be saving its state after it has seen the same loss elsewhere. It then gets
 * the time that the call could have waited anyway. */
static bool may_be_at_work(const mscc_comm *comm) {
    return !comm->faults->hold.handler &&
           (comm->faults->hold.may_be_unused || is_a_known_loss(comm));
}

static bool is_overdue(const mscc_comm *comm, int64_t now) {
    const int64_t held_for = now - comm->faults->hold.since;
    return held_for > TELL_WITHIN &&
           (!may_be_at_work(comm) || held_for / MSCC_MS > mscc_timeout_of(comm, 0));
}

static void settle(mscc_comm *comm, int64_t now) {
    const mscc_failure_handler handler = comm->faults->hold.handler;
    if (handler ? handler(comm->faults->hold.context, comm->status, comm->faults->error,
                          comm->has_unseen_work)
                : comm->faults->collected || comm->draining != 0) {
        release(comm);
    } else if (is_overdue(comm, now)) {
        end_process(comm);
    }
}

static bool is_exposed(const mscc_comm *comm) {
    return comm->faults->hold.exposed_at != 0 && comm->status != MSCC_OK &&
           !comm->faults->collected && !is_a_known_loss(comm) && comm->settings.exit_on_error;
}

void mscc_holds_tick(void) {
    const int64_t now = mscc_now();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        read_marks(comm, now);
        if (comm->faults->hold.since != 0 && comm->status != MSCC_OK) settle(comm, now);
        if (is_exposed(comm) && now - comm->faults->hold.exposed_at > TELL_WITHIN)
            end_process(comm);
    }
    for (const mscc_watchdog_entry *watch = orphans; watch; watch = watch->next) {
        if (take_mark(watch) == 0) continue;
        mscc_log(MSCC_LOG_ERROR,
                 "ending the process: a graph was replayed after its group had been "
                 "destroyed, so its results are wrong");
        _exit(1);
    }
}

void mscc_holds_on_destroy(mscc_comm *comm, bool abandons_calls) {
    read_marks(comm, mscc_now());
    if (is_exposed(comm)) end_process(comm);
    if (abandons_calls && comm->faults->hold.since == 0 && comm->settings.exit_on_error)
        comm->faults->hold.since = mscc_now();
    const bool is_due = comm->faults->hold.since != 0 && comm->status != MSCC_OK;
    if (is_due && !comm->faults->hold.handler && !comm->faults->collected && !may_be_at_work(comm))
        end_process(comm);
    while (is_due && comm->faults->hold.handler && comm->faults->hold.since != 0)
        mscc_await_news(INT64_MAX);
    release(comm);
}

void mscc_holds_adopt(const mscc_comm *comm, mscc_watchdog_entry *watch) {
    mscc_lock();
    mscc_holds_arm(comm, watch);
    watch->next = orphans;
    orphans = watch;
    mscc_unlock();
}

void mscc_holds_disown(mscc_watchdog_entry *watch) {
    mscc_lock();
    mscc_watchdog_entry **at = &orphans;
    while (*at && *at != watch) at = &(*at)->next;
    if (*at) *at = watch->next;
    mscc_unlock();
}

void mscc_holds_on_fork(void) {
    orphans = NULL;
}

mscc_unused_failures mscc_comm_unused_failures(mscc_comm *comm) {
    const uint64_t count = comm->faults->hold.unused_failures;
    return (mscc_unused_failures){count, comm->faults->hold.first_unused};
}

void mscc_comm_require_check(mscc_comm *comm) {
    mscc_lock();
    if (comm->faults->hold.exposed_at == 0 && comm->status != MSCC_OK)
        comm->faults->hold.exposed_at = mscc_now();
    mscc_unlock();
}

void mscc_comm_set_failure_handler(mscc_comm *comm, mscc_failure_handler handler, void *context) {
    mscc_lock();
    comm->faults->hold.handler = handler;
    comm->faults->hold.context = context;
    mscc_unlock();
}

void mscc_hold_streams_again(void) {
    mscc_lock();
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        for (const mscc_watchdog_entry *watch = comm->faults->watches; watch; watch = watch->next)
            mscc_holds_arm(comm, watch);
    }
    mscc_unlock();
}
