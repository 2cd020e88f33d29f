/* The life of a communicator. */
#include "core/comm.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/system.h"
#include "core/bootstrap.h"
#include "core/cache.h"
#include "core/engine.h"
#include "core/health.h"
#include "core/mail.h"

mscc_comm *mscc_comms;

mscc_comm *mscc_comm_find(uint64_t id) {
    mscc_comm *comm = mscc_comms;
    while (comm && comm->id != id) comm = comm->next;
    return comm;
}

void mscc_comm_send(mscc_comm *comm, int peer, mscc_message *message, int descriptor) {
    message->from = (uint32_t)comm->rank;
    message->to = comm->ids[peer];
    if (comm->links[peer]) mscc_link_send(comm->links[peer], message, descriptor);
}

void mscc_comm_send_to_all(mscc_comm *comm, mscc_message *message, int descriptor) {
    for (int peer = 0; peer < comm->world; peer++) mscc_comm_send(comm, peer, message, descriptor);
}

int64_t mscc_comm_deadline(const mscc_comm *comm) {
    return mscc_deadline_in(comm->timeout_ms);
}

int mscc_job_size(void) {
    int largest = 1;
    mscc_lock();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        largest = MSCC_MAX_OF(largest, comm->world);
    }
    mscc_unlock();
    return largest;
}

static mscc_status check_options(const mscc_comm_options *options) {
    if (options->world_size < 1) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "world_size is %d", options->world_size);
    }
    if (options->world_size > MSCC_MAX_RANKS) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "world_size is %d; a group has at most %d ranks",
                         options->world_size, MSCC_MAX_RANKS);
    }
    if (options->rank < 0 || options->rank >= options->world_size) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "rank is %d; it must be from 0 to %d", options->rank,
                         options->world_size - 1);
    }
    if (options->timeout_ms < 0) return mscc_fail(MSCC_ERR_ARGUMENT, "timeout_ms is negative");
    if (!options->store == !options->id) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "give either a store or an id, and not both");
    }
    if (options->store && (!options->store->set || !options->store->get)) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "the store lacks its set or its get function");
    }
    return MSCC_OK;
}

mscc_status mscc_comm_create(const mscc_comm_options *given, mscc_comm **out) {
    if (!given || !out) return mscc_fail(MSCC_ERR_ARGUMENT, "options or out is NULL");
    mscc_comm_options options;
    mscc_settings settings;
    MSCC_TRY(mscc_read_struct(&options, sizeof options, given, "mscc_comm_options"));
    MSCC_TRY(check_options(&options));
    MSCC_TRY(mscc_settings_read(&settings));
    uint64_t id = 0;
    MSCC_TRY(mscc_random(&id, sizeof id));

    mscc_comm *comm = calloc(1, sizeof *comm);
    if (!comm) return mscc_fail_errno("allocate a communicator");
    comm->id = id;
    comm->rank = options.rank;
    comm->world = options.world_size;
    comm->high_priority = options.high_priority != 0;
    comm->settings = settings;
    mscc_comm_set_timeout(comm, options.timeout_ms);
    mscc_lock();
    comm->next = mscc_comms;
    mscc_comms = comm;
    mscc_unlock();

    mscc_status status = mscc_bootstrap(comm, options.store, options.id);
    if (status == MSCC_OK) status = mscc_host_engine_create(comm);
    if (status == MSCC_OK) status = mscc_host_transfers_create(comm);
    if (status != MSCC_OK) {
        status = mscc_health_fail_set_up(comm, status);
        mscc_comm_destroy(comm);
        return status;
    }
    mscc_log(MSCC_LOG_INFO, "rank %d of %d has joined", comm->rank, comm->world);
    *out = comm;
    return MSCC_OK;
}

void mscc_comm_destroy(mscc_comm *comm) {
    if (!comm || comm->inherited) return;
    /* A failed communicator's calls give up at once, unless the user's own work is in their way. */
    while (!mscc_host_engine_drain(comm, mscc_now() + 100 * MSCC_MS)) continue;
    mscc_host_transfers_destroy(comm);
    while (!mscc_cuda_engine_drain(comm, mscc_now() + 500 * MSCC_MS) && comm->status == MSCC_OK) {
        continue;
    }

    mscc_lock();
    mscc_health_on_destroy(comm);
    mscc_comm **at = &mscc_comms;
    while (*at != comm) at = &(*at)->next;
    *at = comm->next;
    mscc_comm_send_to_all(comm, &(mscc_message){.kind = MSCC_LEAVE}, -1);
    mscc_cache_leave(comm);
    mscc_mail_discard(comm);
    for (int peer = 0; peer < comm->world; peer++) mscc_link_release(comm->links[peer]);
    mscc_unlock();

    mscc_host_engine_destroy(comm);
    mscc_cuda_engine_destroy(comm);
    mscc_cache_tidy();
    free(comm);
}

mscc_status mscc_comm_drain(mscc_comm *comm, int64_t limit_ms) {
    if (!comm) return mscc_fail(MSCC_ERR_ARGUMENT, "comm is NULL");
    if (comm->inherited) return MSCC_OK;
    const int64_t deadline = mscc_deadline_in(limit_ms);
    const bool idle = mscc_host_engine_drain(comm, deadline) &&
                      mscc_host_transfers_drain(comm, deadline) &&
                      mscc_cuda_engine_drain(comm, deadline);
    MSCC_TRY(mscc_comm_check(comm));
    if (idle) return MSCC_OK;
    return mscc_fail(MSCC_ERR_TIMEOUT, "calls are still pending on rank %d after %lld ms",
                     comm->rank, (long long)limit_ms);
}

int mscc_comm_rank(const mscc_comm *comm) {
    return comm->rank;
}

int mscc_comm_world_size(const mscc_comm *comm) {
    return comm->world;
}

void mscc_comm_set_timeout(mscc_comm *comm, int64_t timeout_ms) {
    comm->timeout_ms = timeout_ms > 0 ? timeout_ms : comm->settings.timeout_ms;
}
