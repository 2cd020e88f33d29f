/* A communicator's failure state, shared by this folder. Under the service lock, except for what is
 * atomic. */
#pragma once

#include "comm/waits.h"

typedef struct mscc_fault_state {
    _Atomic(mscc_watchdog_entry *) watches; /* only ever grows at its head */
    char error[MSCC_MESSAGE_BYTES];
    bool interrupted; /* the cause is an interrupt, on this rank or another */
    bool collected;   /* the program has been told the group's error */
    int64_t suspect_since;
    int lost; /* the first rank that died or aborted, if any has */
    int deaths_told, departures_told, losses_told; /* to other nodes */
    int held_up_by; /* a rank that a collective was waiting for, and when */
    int64_t held_up_at;
    bool has_closing_peers;            /* whose CLOSING has yet to be applied to gone_as */
    atomic_bool is_left_with_receives; /* it is closing, and only receives are pending */
    mscc_ranks absent;                 /* at the bootstrap, as last reported by its root */
    struct mscc_oob_entry *mailbox;
    mscc_open_wait waits[MSCC_OPEN_WAITS];
    struct {
        mscc_failure_handler handler;
        void *context;
        int64_t since;      /* when a stream was first held, or 0 */
        bool may_be_unused; /* only receives hold one, and their senders left in order */
        int64_t exposed_at; /* since when a failed call's output can be read, or 0 */
        _Atomic uint64_t unused_failures, first_unused;
    } hold;
} mscc_fault_state;

/* When we first learnt that a rank had died or aborted, or 0. Under the lock. */
static inline int64_t mscc_first_loss_at(const mscc_comm *comm) {
    return comm->members[comm->faults->lost].lost_at;
}
