#include "comm/closing.h"

#include "comm/fault_state.h"
#include "comm/watchdog.h"

void mscc_closing_on_message(mscc_comm *comm, int peer, uint64_t finished) {
    comm->members[peer].finished |= (uint32_t)finished & MSCC_ALL_CLASSES;
    comm->members[peer].finished_at = mscc_now();
    comm->faults->has_closing_peers = true;
}

/* From another node a CLOSING can overtake the data of the last calls, so it applies later. */
static void apply_closings(mscc_comm *comm, int64_t now) {
    comm->faults->has_closing_peers = false;
    for (int peer = 0; peer < comm->size; peer++) {
        const mscc_member *member = &comm->members[peer];
        const int64_t last_sign = MSCC_MAX_OF(member->finished_at, member->heard_at);
        if (member->finished == 0) continue;
        if (member->local_rank >= 0 || now - last_sign > MSCC_LAST_WORDS_WITHIN) {
            mscc_watchdog_on_finished(comm, peer, member->finished);
        } else {
            comm->faults->has_closing_peers = true;
        }
    }
}

static void cancel_unused_receives(mscc_comm *comm, int64_t now) {
    for (mscc_watchdog_entry *watch = comm->faults->watches; watch; watch = watch->next) {
        const uint64_t ticket =
            __atomic_load_n(&watch->status_block->waiting_ticket, __ATOMIC_RELAXED);
        const int64_t idle = now - MSCC_MAX_OF(watch->progressed_at, comm->closing_since);
        const bool is_waiting = now - watch->sighted[0] < MSCC_STILL_WAITING;
        if (!is_waiting || idle < MSCC_RECEIVE_GRACE || !mscc_is_unused_receive(watch, ticket))
            continue;
        watch->cancelled = true;
        mscc_watchdog_inform(comm, watch);
    }
}

void mscc_closing_tick(void) {
    const int64_t now = mscc_now();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        if (comm->faults->has_closing_peers) apply_closings(comm, now);
        if (comm->faults->is_left_with_receives) cancel_unused_receives(comm, now);
    }
}

/* A peer on another node has a link only once it waits for us, and is told then. */
void mscc_closing_tell(mscc_comm *comm, int peer, uint32_t finished) {
    mscc_member *member = &comm->members[peer];
    mscc_lock();
    if (finished != member->told_finished && (member->link || peer == comm->rank)) {
        member->told_finished = finished;
        mscc_comm_send(comm, peer, &(mscc_message){.kind = MSCC_CLOSING, .finished = finished}, -1);
        if (peer == comm->rank) mscc_closing_on_message(comm, peer, finished);
    }
    mscc_unlock();
}

void mscc_closing_note_receives(mscc_comm *comm, bool alone_are_left) {
    comm->faults->is_left_with_receives = alone_are_left;
}
