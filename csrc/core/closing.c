#include "core/closing.h"

#include "core/engine.h"
#include "core/health.h"

enum { ALL_CLASSES = (1 << MSCC_CALL_CLASSES) - 1 };

void mscc_closing_on_message(mscc_comm *comm, int peer, uint64_t finished) {
    comm->members[peer].finished |= (uint32_t)finished & ALL_CLASSES;
    comm->members[peer].finished_at = mscc_now();
    comm->has_closing_peers = true;
}

/* Between nodes the news can overtake the data of those last calls. */
static void believe_peers(mscc_comm *comm, int64_t now) {
    comm->has_closing_peers = false;
    for (int peer = 0; peer < comm->size; peer++) {
        const mscc_member *member = &comm->members[peer];
        const int64_t last_sign = MSCC_MAX_OF(member->finished_at, member->heard_at);
        if (member->finished == 0) continue;
        if (member->place >= 0 || now - last_sign > MSCC_LAST_WORDS_WITHIN) {
            mscc_health_on_finished(comm, peer, member->finished);
        } else {
            comm->has_closing_peers = true;
        }
    }
}

static void cancel_unused_receives(mscc_comm *comm, int64_t now) {
    for (mscc_watch *watch = comm->watches; watch; watch = watch->next) {
        const uint64_t ticket = __atomic_load_n(&watch->beacon->waiting_ticket, __ATOMIC_RELAXED);
        const int64_t idle = now - MSCC_MAX_OF(watch->progressed_at, comm->closing_since);
        const bool is_waiting = now - watch->sighted[0] < MSCC_STILL_WAITING;
        if (!is_waiting || idle < MSCC_RECEIVE_GRACE || !mscc_is_unused_receive(watch, ticket))
            continue;
        watch->cancelled = true;
        mscc_health_inform(comm, watch);
    }
}

void mscc_closing_tick(void) {
    const int64_t now = mscc_now();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        if (comm->has_closing_peers) believe_peers(comm, now);
        if (comm->is_left_with_receives) cancel_unused_receives(comm, now);
    }
}

/* A peer of another node gets a link once it waits for us. */
static void tell(mscc_comm *comm, int peer, uint32_t finished) {
    mscc_member *member = &comm->members[peer];
    mscc_lock();
    if (finished != member->told_finished && (member->link || peer == comm->group_rank)) {
        member->told_finished = finished;
        mscc_comm_send(comm, peer, &(mscc_message){.kind = MSCC_CLOSING, .finished = finished}, -1);
        if (peer == comm->group_rank) mscc_closing_on_message(comm, peer, finished);
    }
    mscc_unlock();
}

/* One round. True once nothing is left to wait for. */
static bool take_stock(mscc_comm *comm) {
    const uint32_t host_receives = 1u << mscc_class_of(MSCC_HOST, MSCC_RECV);
    const uint32_t receives = host_receives | 1u << mscc_class_of(MSCC_CUDA, MSCC_RECV);
    if (mscc_comm_is_idle(comm)) return true;
    const uint32_t collectives = mscc_pending_collectives(comm);
    uint32_t all = 0;
    for (int peer = 0; peer < comm->size; peer++) {
        const uint32_t pending = collectives | mscc_pending_transfers(comm, peer);
        tell(comm, peer, ALL_CLASSES & ~pending);
        all |= pending;
    }
    comm->is_left_with_receives = (all & ~receives) == 0;
    const int64_t moved_at = MSCC_MAX_OF(mscc_host_transfers_moved_at(comm), comm->closing_since);
    return (all & ~host_receives) == 0 && mscc_now() - moved_at >= MSCC_RECEIVE_GRACE;
}

int mscc_comm_close(mscc_comm *comm, int64_t limit_ms) {
    if (!comm || comm->inherited || comm->status != MSCC_OK) return true;
    const int64_t deadline = mscc_deadline_in(limit_ms);
    if (comm->closing_since == 0) {
        mscc_cuda_engine_drain(comm, 0); /* for the replays that no event follows */
        comm->closing_since = mscc_now();
    }
    for (int64_t pause = 1000; comm->status == MSCC_OK && !take_stock(comm);
         pause = MSCC_MIN_OF(2 * pause, 5 * MSCC_MS)) {
        if (mscc_now() >= deadline) return false;
        mscc_sleep(pause);
    }
    return true;
}
