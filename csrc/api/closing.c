/* mscc_comm_close. comm/closing.h says why it tells its peers. */
#include "comm/closing.h"

#include "engine/engine.h"

/* Ranks that all exit with a send pending post it at slightly different times. The last must not
 * be refused because its receiver is already waiting to close. Other nodes hear late anyway. */
#define SENDS_ACCEPTED_FOR (500 * MSCC_MS)

/* Tells each peer which classes of calls are finished. True once nothing is left to wait for. */
static bool poll_closing(mscc_comm *comm) {
    const uint32_t host_receives = 1u << mscc_class_of(MSCC_HOST, MSCC_RECV);
    const uint32_t receives = host_receives | 1u << mscc_class_of(MSCC_CUDA, MSCC_RECV);
    if (mscc_comm_is_idle(comm)) return true;
    const uint32_t collectives = mscc_pending_collectives(comm);
    const bool is_early = mscc_now() - comm->closing_since < SENDS_ACCEPTED_FOR;
    uint32_t all = 0;
    for (int peer = 0; peer < comm->size; peer++) {
        const uint32_t pending = collectives | mscc_pending_transfers(comm, peer);
        const uint32_t untold = is_early && comm->members[peer].local_rank >= 0 ? receives : 0;
        mscc_closing_tell(comm, peer, MSCC_ALL_CLASSES & ~(pending | untold));
        all |= pending;
    }
    mscc_closing_note_receives(comm, (all & ~receives) == 0);
    const int64_t moved_at = MSCC_MAX_OF(mscc_host_transfers_moved_at(comm), comm->closing_since);
    return (all & ~host_receives) == 0 && mscc_now() - moved_at >= MSCC_RECEIVE_GRACE;
}

int mscc_comm_close(mscc_comm *comm, int64_t limit_ms) {
    if (!comm || comm->inherited || comm->status != MSCC_OK) return true;
    const int64_t deadline = mscc_deadline_in(limit_ms);
    if (comm->closing_since == 0) {
        mscc_cuda_engine_drain(comm, 0); /* graph replays that record no event */
        comm->closing_since = mscc_now();
    }
    for (int64_t pause = 1000; comm->status == MSCC_OK && !poll_closing(comm);
         pause = MSCC_MIN_OF(2 * pause, 5 * MSCC_MS)) {
        if (mscc_now() >= deadline) return false;
        mscc_sleep(pause);
    }
    return true;
}
