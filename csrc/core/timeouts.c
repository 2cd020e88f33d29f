/* A communicator's timeout, and what lengthens it for a while. */
#include "core/engine.h"

static int64_t clamp(int64_t milliseconds) {
    return MSCC_MAX_OF(MSCC_MIN_OF(milliseconds, MSCC_LONGEST_MS), -MSCC_LONGEST_MS);
}

void mscc_comm_set_timeout(mscc_comm *comm, int64_t timeout_ms) {
    comm->timeout_ms = timeout_ms > 0 ? timeout_ms : comm->settings.timeout_ms;
}

void mscc_comm_extend_timeout(mscc_comm *comm, int64_t change_ms) {
    comm->extra_ms += clamp(change_ms);
}

void mscc_comm_add_ephemeral_timeout(mscc_comm *comm, int64_t extra_ms) {
    if (extra_ms <= 0) return;
    mscc_lock();
    comm->ephemeral.new_ms += clamp(extra_ms);
    comm->extra_ms += clamp(extra_ms);
    comm->has_ephemeral = true;
    mscc_unlock();
}

/* The service thread cannot ask a GPU, so the end of a call is noticed when a later one is made. */
void mscc_use_ephemeral_timeout(mscc_comm *comm, bool by_transfer) {
    const bool all_over = mscc_comm_is_idle(comm);
    const bool collectives_over = all_over || mscc_pending_collectives(comm) == 0;
    mscc_lock();
    if (comm->ephemeral.by_transfer ? all_over : collectives_over) {
        comm->extra_ms -= comm->ephemeral.used_ms;
        comm->ephemeral.used_ms = 0;
        comm->ephemeral.by_transfer = false;
    }
    comm->ephemeral.by_transfer |= by_transfer && comm->ephemeral.new_ms != 0;
    comm->ephemeral.used_ms += comm->ephemeral.new_ms;
    comm->ephemeral.new_ms = 0;
    comm->has_ephemeral = comm->ephemeral.used_ms != 0;
    mscc_unlock();
}
