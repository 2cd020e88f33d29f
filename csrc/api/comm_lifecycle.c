/* Creating, draining and destroying a communicator. */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "channels/objects.h"
#include "comm/arguments.h"
#include "comm/oob.h"
#include "comm/shrinking.h"
#include "comm/store_errors.h"
#include "comm/stream_holds.h"
#include "comm/watchdog.h"
#include "engine/engine.h"
#include "internode/internode.h"
#include "regcache/regcache.h"
#include "tuning/tuning.h"

static mscc_status check_parent(const mscc_comm_options *options) {
    const mscc_comm *parent = options->parent;
    if (parent->inherited)
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "a forked process cannot use its parent's group");
    if (!options->parent_ranks) return mscc_fail(MSCC_ERR_ARGUMENT, "parent_ranks is NULL");
    for (int rank = 0; rank < options->world_size; rank++) {
        const int given = options->parent_ranks[rank];
        MSCC_TRY(mscc_check_rank(parent, given, "an entry of parent_ranks"));
        if ((given == parent->rank) == (rank == options->rank)) continue;
        return mscc_fail(MSCC_ERR_ARGUMENT, "parent_ranks must have %d at place %d, and only there",
                         parent->rank, options->rank);
    }
    return MSCC_OK;
}

static mscc_status check_options(const mscc_comm_options *options) {
    if (options->world_size < 1) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "world_size is %d", options->world_size);
    }
    if (options->world_size > MSCC_LARGEST_GROUP) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "world_size is %d; a group has at most %d ranks",
                         options->world_size, MSCC_LARGEST_GROUP);
    }
    if (options->rank < 0 || options->rank >= options->world_size) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "rank is %d; it must be from 0 to %d", options->rank,
                         options->world_size - 1);
    }
    if (options->timeout_ms < 0) return mscc_fail(MSCC_ERR_ARGUMENT, "timeout_ms is negative");
    if (!!options->store + !!options->id + !!options->address + !!options->root +
            !!options->parent !=
        1) {
        return mscc_fail(
            MSCC_ERR_ARGUMENT,
            "give either a store or an id or an address or a root or a parent, and no two");
    }
    if (options->token && !options->address)
        return mscc_fail(MSCC_ERR_ARGUMENT, "a token is for an address; an id has its own secret");
    if (options->store && (!options->store->set || !options->store->get)) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "the store lacks its set or its get function");
    }
    for (int rank = 0; options->job_ranks && rank < options->world_size; rank++) {
        if (options->job_ranks[rank] >= 0) continue;
        return mscc_fail(MSCC_ERR_ARGUMENT, "job_ranks[%d] is negative", rank);
    }
    if (options->replaces_parent && !options->parent)
        return mscc_fail(MSCC_ERR_ARGUMENT, "replaces_parent is set, but parent is NULL");
    return options->parent ? check_parent(options) : MSCC_OK;
}

static void free_comm(mscc_comm *comm) {
    mscc_tuning_destroy(comm->tuning);
    free(comm->full_name);
    free(comm->description);
    free(comm->faults);
    free(comm);
}

static void destroy(mscc_comm *comm) {
    mscc_comm_close(comm, -1);
    /* A failed communicator's calls give up at once, unless the user's own work is in their way. */
    while (!mscc_host_engine_drain(comm, mscc_now() + 100 * MSCC_MS)) continue;
    mscc_host_transfers_destroy(comm);
    const bool gpu_is_idle = mscc_cuda_engine_drain(comm, mscc_now() + 500 * MSCC_MS);

    if (comm->internode) mscc_proxy_stop(comm->internode->proxy);

    mscc_lock();
    mscc_watchdog_on_destroy(comm);
    mscc_holds_on_destroy(comm, !gpu_is_idle);
    const bool has_used_cache = comm->cache != NULL;
    mscc_cache_leave(comm);
    mscc_comm **at = &mscc_comms;
    while (*at != comm) at = &(*at)->next;
    *at = comm->next;
    mscc_message leave = mscc_message_of_leaving(comm->id, false);
    mscc_comm_send_to_all(comm, &leave, -1);
    mscc_oob_discard(comm);
    for (int peer = 0; peer < comm->size; peer++) {
        mscc_link_release(comm->members[peer].link);
        free(comm->members[peer].status);
        comm->members[peer].status = NULL;
    }
    mscc_unlock();

    mscc_channel_state_release(comm->state);
    mscc_internode_destroy(comm);
    mscc_host_engine_destroy(comm);
    mscc_cuda_engine_destroy(comm, gpu_is_idle);
    if (has_used_cache) mscc_cache_flush();
    mscc_cuda_settle();
    free_comm(comm);
}

static int global_rank_of(const mscc_comm_options *options, int rank) {
    if (options->job_ranks) return options->job_ranks[rank];
    return options->parent ? options->parent->members[options->parent_ranks[rank]].global_rank
                           : rank;
}

/* While a child is being created, its messages name ranks as its parent's do. */
static mscc_scope scope_at_first(const mscc_comm_options *options) {
    if (options->beyond_job) return MSCC_BEYOND_JOB;
    if (options->job_ranks) return MSCC_PART_OF_JOB;
    if (options->parent)
        return mscc_is_in_job(options->parent) ? MSCC_PART_OF_JOB : MSCC_BEYOND_JOB;
    return options->store ? MSCC_WHOLE_JOB : MSCC_UNKNOWN_JOB;
}

/* Under the lock. */
static void renumber_child(mscc_comm *comm, const mscc_comm_options *options) {
    const mscc_scope scope = options->parent->scope;
    if (options->job_ranks || scope == MSCC_PART_OF_JOB) return;
    for (int rank = 0; rank < comm->size; rank++) comm->members[rank].global_rank = rank;
    if (options->beyond_job) return;
    for (mscc_comm *other = mscc_comms; other && scope == MSCC_WHOLE_JOB; other = other->next) {
        if (mscc_is_in_job(other)) other->scope = MSCC_BEYOND_JOB;
    }
    comm->scope = scope;
}

static mscc_status replace_text(char **text, const char *given) {
    char *copy = strdup(given ? given : *text ? *text : "");
    if (!copy) return mscc_fail_errno("allocate a communicator");
    free(*text);
    *text = copy;
    return MSCC_OK;
}

mscc_status mscc_comm_rename(mscc_comm *comm, const char *name, const char *description) {
    if (!comm) return mscc_fail(MSCC_ERR_ARGUMENT, "comm is NULL");
    mscc_lock();
    mscc_status status = replace_text(&comm->full_name, name);
    if (status == MSCC_OK) status = replace_text(&comm->description, description);
    if (name) mscc_copy_name(comm->name, name);
    mscc_unlock();
    return status;
}

static mscc_status allocate(const mscc_comm_options *options, mscc_creation *creation,
                            mscc_comm **out) {
    mscc_settings settings;
    uint64_t id = 0;
    MSCC_TRY(mscc_settings_read(options->defaults, &settings));
    MSCC_TRY(mscc_random(&id, sizeof id));
    mscc_tuning *tuning = NULL;
    MSCC_TRY(mscc_tuning_read(&settings, &tuning));
    mscc_comm *comm = calloc(1, sizeof *comm + (size_t)options->world_size * sizeof(mscc_member));
    if (!comm) {
        mscc_tuning_destroy(tuning);
        return mscc_fail_errno("allocate a communicator");
    }
    comm->tuning = tuning;
    comm->faults = mscc_watchdog_create();
    comm->state = mscc_channel_state_create();
    if (!comm->faults || !comm->state ||
        mscc_comm_rename(comm, options->name, options->description) != MSCC_OK) {
        mscc_channel_state_release(comm->state);
        free_comm(comm);
        return mscc_fail_errno("allocate a communicator");
    }
    comm->id = id;
    comm->refcount = 1;
    comm->destroy = destroy;
    comm->rank = options->rank;
    comm->size = options->world_size;
    comm->members = (mscc_member *)(comm + 1);
    for (int rank = 0; rank < comm->size; rank++) {
        comm->members[rank].global_rank = global_rank_of(options, rank);
        comm->members[rank].local_rank = -1;
    }
    mscc_set_origin(comm, options);
    comm->scope = scope_at_first(options);
    comm->high_priority = options->high_priority != 0;
    comm->settings = settings;
    comm->creation = creation;
    mscc_comm_set_timeout(comm, options->timeout_ms);
    mscc_lock();
    comm->next = mscc_comms;
    mscc_comms = comm;
    mscc_unlock();
    *out = comm;
    return MSCC_OK;
}

/* A rank that has failed may look dead to us, so prefer the error that it posted in the store. */
static mscc_status fail_to_create(mscc_comm *comm, mscc_status status) {
    mscc_comm_error posted;
    if (status == MSCC_ERR_PEER && mscc_store_errors_read(comm->creation->errors, &posted)) {
        mscc_lock();
        mscc_watchdog_on_comm_error(comm, &posted);
        mscc_unlock();
    }
    status = mscc_watchdog_fail_here(comm, status);
    /* A timeout is not posted: a late rank may join the next attempt, and must not see it. */
    if (status != MSCC_ERR_TIMEOUT && !mscc_watchdog_was_interrupted(comm)) {
        mscc_store_errors_post(comm->creation->errors, status, mscc_last_error());
    }
    return status;
}

/* Over several nodes, a first collective tells every rank how to reach every other. */
static mscc_status exchange_addresses(mscc_comm *comm) {
    mscc_rank_address own = {.comm = comm->id}, *all = malloc((size_t)comm->size * sizeof own);
    if (!all) return mscc_fail_errno("allocate a communicator");
    mscc_lock();
    mscc_status status = mscc_service_start(&own.service);
    mscc_unlock();
    if (status == MSCC_OK) status = mscc_all_gather(comm, &own, all, sizeof own, MSCC_UINT8, NULL);
    if (status == MSCC_OK) mscc_internode_set_addresses(comm, all);
    free(all);
    return status;
}

static mscc_status finish_creation(mscc_comm *comm) {
    const mscc_creation *creation = comm->creation;
    mscc_lock();
    comm->creation = NULL;
    mscc_unlock();
    if (!creation->all_prepare) return MSCC_OK;
    const mscc_status status = mscc_comm_prepare(comm, (int)creation->options->prepare_device - 1);
    if (status != MSCC_OK) mscc_watchdog_fail_here(comm, status); /* peers may not know */
    return status;
}

static mscc_status create(const mscc_comm_options *options, const char *interface,
                          mscc_store_errors *errors, mscc_comm **out) {
    mscc_comm *comm = NULL;
    mscc_creation creation = {errors, options, false};
    mscc_status status = allocate(options, &creation, &comm);
    if (status != MSCC_OK) {
        const int rank = global_rank_of(options, options->rank);
        mscc_store_errors_post(
            errors, MSCC_ERR_PEER,
            mscc_say(MSCC_TEXT(MSCC_MESSAGE_BYTES), "rank %d: %s", rank, mscc_last_error()));
        return status;
    }
    status = mscc_host_transfers_create(comm);
    if (status == MSCC_OK) status = mscc_bootstrap(comm, options, interface, mscc_internode_setup);
    const int64_t joined_at = mscc_now(); /* no rank finishes the next step before this */
    if (status == MSCC_OK) status = mscc_host_engine_create(comm);
    if (status == MSCC_OK && comm->internode) status = mscc_internode_start(comm);
    if (status == MSCC_OK && comm->internode) status = exchange_addresses(comm);
    if (status == MSCC_OK && comm->tuning)
        status = mscc_tuning_settle(comm, MSCC_HOST, mscc_hardware_of(comm, NULL, NULL));
    status = status == MSCC_OK ? finish_creation(comm) : fail_to_create(comm, status);
    mscc_end_shrinking(comm, options, status != MSCC_OK);
    if (status != MSCC_OK) {
        mscc_comm_destroy(comm);
        return status;
    }
    mscc_lock();
    if (options->parent) renumber_child(comm, options);
    const bool is_a_job = comm->scope != MSCC_PART_OF_JOB && comm->scope != MSCC_BEYOND_JOB;
    mscc_unlock();
    if (is_a_job) mscc_store_errors_forget_before(joined_at);
    mscc_log(MSCC_LOG_INFO, "rank %d has joined group %s, which has %d", mscc_own_global_rank(comm),
             comm->name, comm->size);
    *out = comm;
    return MSCC_OK;
}

mscc_status mscc_comm_create(const mscc_comm_options *given, mscc_comm **out) {
    if (!given || !out) return mscc_fail(MSCC_ERR_ARGUMENT, "options or out is NULL");
    mscc_comm_options options;
    MSCC_TRY(mscc_read_struct(&options, sizeof options, given, "mscc_comm_options"));
    MSCC_TRY(check_options(&options));
    mscc_rendezvous *rendezvous = NULL;
    const char *interface = NULL;
    mscc_status status =
        options.address ? mscc_rendezvous_open(&options, &interface, &rendezvous) : MSCC_OK;
    if (status == MSCC_OK) {
        mscc_store_errors errors = mscc_store_errors_open(options.store, options.name);
        status = create(&options, interface, &errors, out);
        mscc_store_errors_close(&errors);
    }
    return mscc_rendezvous_close(rendezvous, status);
}

void mscc_comm_destroy(mscc_comm *comm) {
    mscc_comm_release(comm);
}

mscc_status mscc_comm_drain(mscc_comm *comm, int64_t limit_ms) {
    if (!comm) return mscc_fail(MSCC_ERR_ARGUMENT, "comm is NULL");
    if (comm->inherited) return MSCC_OK;
    const int64_t deadline = mscc_deadline_in(limit_ms);
    comm->draining++;
    const bool idle = mscc_host_engine_drain(comm, deadline) &&
                      mscc_host_transfers_drain(comm, deadline) &&
                      mscc_cuda_engine_drain(comm, deadline);
    const mscc_status status = mscc_comm_check(comm);
    comm->draining--;
    if (status != MSCC_OK || idle) return status;
    return mscc_fail(MSCC_ERR_TIMEOUT,
                     "calls are still pending on rank %d after the timeout of %lld ms",
                     mscc_own_global_rank(comm), (long long)limit_ms);
}

int mscc_comm_is_idle(mscc_comm *comm) {
    return comm->inherited || (mscc_host_engine_drain(comm, 0) &&
                               mscc_host_transfers_drain(comm, 0) && mscc_cuda_is_idle(comm));
}

uint64_t mscc_comm_hash(const mscc_comm *comm) {
    return comm->hash;
}

int mscc_comm_rank(const mscc_comm *comm) {
    return comm->rank;
}

int mscc_comm_world_size(const mscc_comm *comm) {
    return comm->size;
}

int mscc_comm_ranks_on_node(const mscc_comm *comm) {
    return comm->local_size;
}
