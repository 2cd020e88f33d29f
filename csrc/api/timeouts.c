/* A communicator's timeout, and what lengthens it for a while. */
#include "engine/engine.h"

static int64_t clamp(int64_t milliseconds) {
    return MSCC_MAX_OF(MSCC_MIN_OF(milliseconds, MSCC_LONGEST_MS), -MSCC_LONGEST_MS);
}

void mscc_comm_set_timeout(mscc_comm *comm, int64_t timeout_ms) {
    comm->timeouts.base_ms = timeout_ms > 0 ? timeout_ms : comm->settings.timeout_ms;
}

void mscc_comm_extend_timeout(mscc_comm *comm, int64_t change_ms) {
    comm->timeouts.extra_ms += clamp(change_ms);
}

void mscc_comm_add_ephemeral_timeout(mscc_comm *comm, int64_t extra_ms) {
    if (extra_ms <= 0) return;
    mscc_lock();
    comm->timeouts.ephemeral.new_ms += clamp(extra_ms);
    comm->timeouts.extra_ms += clamp(extra_ms);
    comm->timeouts.has_ephemeral = true;
    mscc_unlock();
}

/* The service thread makes no CUDA call, so a call's end is noticed only when the next is made. */
void mscc_use_ephemeral_timeout(mscc_comm *comm, bool by_transfer) {
    const bool all_over = mscc_comm_is_idle(comm);
    const bool collectives_over = all_over || mscc_pending_collectives(comm) == 0;
    mscc_lock();
    if (comm->timeouts.ephemeral.by_transfer ? all_over : collectives_over) {
        comm->timeouts.extra_ms -= comm->timeouts.ephemeral.used_ms;
        comm->timeouts.ephemeral.used_ms = 0;
        comm->timeouts.ephemeral.by_transfer = false;
    }
    comm->timeouts.ephemeral.by_transfer |= by_transfer && comm->timeouts.ephemeral.new_ms != 0;
    comm->timeouts.ephemeral.used_ms += comm->timeouts.ephemeral.new_ms;
    comm->timeouts.ephemeral.new_ms = 0;
    comm->timeouts.has_ephemeral = comm->timeouts.ephemeral.used_ms != 0;
    mscc_unlock();
}
