#include "bootstrap/bootstrap.h"

#include <stdio.h>
#include <string.h>

#include "bootstrap/root.h"
#include "comm/oob.h"
#include "comm/shrinking.h"
#include "comm/store_errors.h"
#include "comm/watchdog.h"
#include "select/signature.h"

#define MAGIC "mscc-id"
#define REACH_WITHIN (3000 * MSCC_MS) /* then the store may have a newer root address */

/* The content of an mscc_unique_id, and of our key in a store. A store may still hold the root
 * address of an earlier communicator; that root is then gone, or no longer knows the bootstrap id.
 * The layout is the same in every version, so that a rank can detect a version mismatch. */
typedef struct root_address {
    char magic[8];
    uint64_t protocol_version;
    uint64_t bootstrap_id;
    mscc_address service;
} root_address;

_Static_assert(sizeof(root_address) <= sizeof(mscc_unique_id), "an id holds a root address");

/* This process's, with a new bootstrap id. */
static mscc_status make_root_address(root_address *made) {
    *made = (root_address){.magic = MAGIC, .protocol_version = MSCC_PROTOCOL_VERSION};
    MSCC_TRY(mscc_random(&made->bootstrap_id, sizeof made->bootstrap_id));
    mscc_lock();
    const mscc_status status = mscc_service_start(&made->service);
    mscc_unlock();
    return status;
}

static mscc_status open_root(const root_address *own, const mscc_membership *of_child) {
    mscc_lock();
    const mscc_status status = mscc_bootstrap_open(own->bootstrap_id, of_child);
    mscc_unlock();
    return status;
}

/* A group that is known to stay within one node opens no port. The launcher's variables say so only
 * for the job itself and its parts: an id, or any other group, may bring in another job. */
static bool may_span_nodes(const mscc_comm *comm, const mscc_comm_options *options,
                           const char *host_id) {
    if (options->parent) return options->parent->remote != NULL;
    const bool within_job =
        options->store && (comm->scope == MSCC_PART_OF_JOB ||
                           (comm->scope == MSCC_WHOLE_JOB && comm->size == mscc_launched_ranks()));
    return comm->size > 1 &&
           (!within_job || !mscc_job_is_on_one_node() || *host_id || comm->size > MSCC_MAX_RANKS);
}

static mscc_status create_id(mscc_unique_id *out, bool opens) {
    if (!out) return mscc_fail(MSCC_ERR_ARGUMENT, "out is NULL");
    root_address made;
    mscc_service_listen_net(NULL, NULL);
    MSCC_TRY(make_root_address(&made));
    if (opens) MSCC_TRY(open_root(&made, NULL));
    memset(out, 0, sizeof *out);
    memcpy(out, &made, sizeof made);
    return MSCC_OK;
}

mscc_status mscc_unique_id_create(mscc_unique_id *out) {
    return create_id(out, true);
}

mscc_status mscc_root_id_create(mscc_unique_id *out) {
    return create_id(out, false);
}

typedef struct attempt {
    mscc_nodes_step *for_nodes;
    mscc_comm *comm;
    mscc_peer_info info;
    int64_t since;
    bool may_be_stale; /* the failure may be due to a stale root address */
    bool can_retry;
    char unreached[MSCC_ENDPOINT_TEXT]; /* a remote root that the latest attempt missed */
    mscc_rank_table rank_table;
} attempt;

static mscc_status apply_rank_table(attempt *self) {
    mscc_comm *comm = self->comm;
    const mscc_rank_table *rank_table = &self->rank_table;
    const int count = (int)rank_table->count;
    int own = 0;
    while (own < count && rank_table->infos[own].rank != comm->rank) own++;
    if (own == count || rank_table->infos[count - 1].rank >= comm->size)
        return mscc_fail(MSCC_ERR_PEER, "the group's rank table is damaged");
    comm->creation->all_prepare = true;
    for (int local_rank = 0; local_rank < count; local_rank++) {
        comm->creation->all_prepare &= rank_table->infos[local_rank].prepares != 0;
        comm->local_addresses[local_rank] = rank_table->infos[local_rank].address;
        comm->local_to_rank[local_rank] = rank_table->infos[local_rank].rank;
        mscc_local_member(comm, local_rank)->local_rank = local_rank;
        mscc_local_member(comm, local_rank)->id = rank_table->infos[local_rank].comm;
    }
    comm->local_rank = own;
    comm->local_size = count;
    comm->machine_ranks = (int)rank_table->on_machine;
    return MSCC_OK;
}

static mscc_membership members_of(const mscc_comm *comm) {
    mscc_membership members = {0};
    for (int rank = 0; rank < comm->size; rank++) {
        const mscc_member *member = &comm->members[rank];
        const int32_t number = comm->origin_hash != 0 ? member->origin_rank : member->global_rank;
        members.hash = mscc_hash_more(members.hash, &number, sizeof number);
        if (rank < (int)MSCC_COUNT(members.first)) members.first[rank] = member->global_rank;
    }
    return members;
}

static mscc_status run_bootstrap(attempt *self, mscc_link *root, uint64_t bootstrap_id) {
    mscc_comm *comm = self->comm;
    mscc_message message = {.kind = MSCC_JOIN, .to = bootstrap_id};
    message.join =
        (mscc_join){.world = (uint64_t)comm->size, .members = members_of(comm), .info = self->info};
    mscc_link_send(root, &message, -1);
    const mscc_status status =
        mscc_oob_await_root(comm, root, MSCC_RANK_TABLE, MSCC_JOINING, self->since, &message);
    self->may_be_stale =
        comm->status == MSCC_OK && status != MSCC_OK &&
        (status == MSCC_ERR_ARGUMENT || (mscc_link_is_lost(root) && !mscc_oob_knows_absent(comm)));
    MSCC_TRY(status);
    self->rank_table = message.rank_table;
    MSCC_TRY(apply_rank_table(self));
    comm->hash = self->rank_table.hash;
    if (!*comm->name) snprintf(comm->name, sizeof comm->name, "%06x", (unsigned)(comm->hash >> 40));
    return comm->local_size == comm->size ? MSCC_OK
                                          : self->for_nodes(comm, root, bootstrap_id, self->since);
}

static mscc_status join(attempt *self, mscc_link *root, uint64_t bootstrap_id) {
    mscc_comm *comm = self->comm;
    mscc_oob_discard(comm); /* of an earlier attempt */
    const mscc_status status = run_bootstrap(self, root, bootstrap_id);
    if (status == MSCC_OK || self->may_be_stale) return status;
    mscc_watchdog_fail(comm, status);
    mscc_message message = mscc_message_of_comm_error(comm, MSCC_CANCEL);
    message.from = (uint32_t)comm->rank;
    message.to = bootstrap_id;
    mscc_link_send(root, &message, -1);
    return comm->status;
}

/* We join only once the root has answered, so that a retry cannot make us join twice. */
static mscc_status reach_net(attempt *self, const mscc_address *address, mscc_link **root) {
    const int64_t began = mscc_now();
    MSCC_TRY(mscc_service_check_net());
    mscc_service_spell(address, self->unreached);
    const mscc_status status = mscc_link_open_net(address, root);
    /* Waiting cannot create a route to the root. It helps only if the root address is stale. */
    if (status == MSCC_ERR_SYSTEM && (!self->can_retry || began - self->since > REACH_WITHIN)) {
        *self->unreached = '\0';
        return mscc_fail(status, "cannot reach rank %d: %s", self->comm->members[0].global_rank,
                         mscc_last_error());
    }
    while (status == MSCC_OK && !mscc_link_has_reached(*root) && !mscc_link_is_lost(*root) &&
           !(self->can_retry && mscc_now() - began > REACH_WITHIN)) {
        MSCC_TRY(mscc_oob_await(self->comm, MSCC_JOINING, MSCC_ONLY(0), self->since, INT64_MAX));
    }
    self->may_be_stale = status != MSCC_OK || !mscc_link_has_reached(*root);
    if (self->may_be_stale)
        return mscc_fail(MSCC_ERR_PEER, "the process that made the group's id cannot be reached");
    *self->unreached = '\0';
    return MSCC_OK;
}

static mscc_status reach_local(attempt *self, const mscc_address *address, mscc_link **root) {
    const mscc_status status = mscc_link_open(address, root);
    self->may_be_stale = status == MSCC_ERR_PEER || status == MSCC_ERR_TIMEOUT;
    if (status == MSCC_ERR_PEER) mscc_set_error("the process that made the group's id has gone");
    return status;
}

/* Under the lock. */
static mscc_status join_root(attempt *self, const root_address *id) {
    const mscc_comm *comm = self->comm;
    const bool is_local = id->service.node == self->info.address.node;
    const bool understood = id->protocol_version == MSCC_PROTOCOL_VERSION;
    mscc_link *root = NULL;
    self->may_be_stale = false;
    if (memcmp(id->magic, MAGIC, sizeof id->magic) != 0) {
        self->may_be_stale = true;
        return mscc_fail(MSCC_ERR_ARGUMENT, "the id is not one that mscc_unique_id_create made");
    }
    comm->creation->errors->bootstrap_id = id->bootstrap_id;
    mscc_status status = is_local     ? reach_local(self, &id->service, &root)
                         : understood ? reach_net(self, &id->service, &root)
                                      : MSCC_OK;
    if (status == MSCC_OK) {
        status = understood ? join(self, root, id->bootstrap_id)
                            : mscc_fail(MSCC_ERR_MISMATCH,
                                        "libmscc is version " MSCC_VERSION
                                        " on rank %d but another on rank %d; "
                                        "give all ranks the same install",
                                        mscc_own_global_rank(comm), comm->members[0].global_rank);
    }
    mscc_link_release(root);
    return status;
}

static mscc_status lock_and_join(attempt *self, const root_address *id) {
    mscc_lock();
    const mscc_status status = join_root(self, id);
    mscc_unlock();
    return status;
}

/* `store` may be NULL. */
static mscc_status open_and_join(attempt *self, const root_address *own, const mscc_store *store) {
    const mscc_membership members = members_of(self->comm);
    mscc_lock();
    mscc_bootstrap_note_attempt(own->bootstrap_id, &members, false);
    mscc_unlock();
    MSCC_TRY(open_root(own, self->comm->creation->options->parent ? &members : NULL));
    const mscc_status status =
        !store || store->set(store->context, MSCC_ROOT_ADDRESS_KEY, own, sizeof *own) == 0
            ? lock_and_join(self, own)
            : mscc_fail(MSCC_ERR_SYSTEM, "cannot write to the store");
    if (status == MSCC_OK) return MSCC_OK;
    /* The bootstrap must be cancelled even if we could not reach its root through a socket. */
    mscc_lock();
    mscc_watchdog_fail(self->comm, status);
    mscc_message cancel = mscc_message_of_comm_error(self->comm, MSCC_CANCEL);
    cancel.to = own->bootstrap_id;
    mscc_bootstrap_on_cancel(NULL, &cancel);
    mscc_bootstrap_note_attempt(own->bootstrap_id, &members, true);
    mscc_unlock();
    return status;
}

/* Between two attempts to join a root that has yet to open the bootstrap. */
static mscc_status await_root(attempt *self, int64_t *pause) {
    mscc_lock();
    const mscc_status status =
        mscc_oob_await(self->comm, MSCC_JOINING, MSCC_ONLY(0), self->since, 0);
    mscc_unlock();
    MSCC_TRY(status);
    mscc_sleep(*pause + self->comm->size * MSCC_STORE_TURN);
    *pause = MSCC_MIN_OF(*pause * 2, 20 * MSCC_MS);
    return MSCC_OK;
}

static mscc_status fetch_and_join(attempt *self, const mscc_store *store) {
    for (int64_t pause = MSCC_MS / 10;;) {
        root_address found = {0};
        size_t bytes = 0;
        if (store->get(store->context, MSCC_ROOT_ADDRESS_KEY, &found, sizeof found, &bytes) != 0) {
            return mscc_fail(MSCC_ERR_SYSTEM,
                             "cannot read from the store; has its host, often rank 0, died?");
        }
        const mscc_status status = lock_and_join(self, &found);
        if (status == MSCC_OK || !self->may_be_stale) return status;
        MSCC_TRY(await_root(self, &pause));
    }
}

/* Every rank can work out where rank 0 is, and the bootstrap's id, so nothing has to reach them
 * first: that needs neither a store nor a parent that works. */
static mscc_status derive_root(const mscc_comm_options *options, root_address *root) {
    const mscc_comm *parent = options->parent;
    if (parent) {
        mscc_lock();
        *root = (root_address){MAGIC, MSCC_PROTOCOL_VERSION, mscc_hash_for_child(options),
                               *mscc_service_address_of(parent, options->parent_ranks[0])};
        mscc_unlock();
    } else {
        memcpy(root, options->root, sizeof *root);
    }
    root->bootstrap_id = mscc_hash_more(root->bootstrap_id, &options->key, sizeof options->key);
    if (memcmp(root->magic, MAGIC, sizeof root->magic) == 0) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "the root's id is not one that mscc_root_id_create made");
}

static mscc_status join_known_root(attempt *self, const mscc_comm_options *options) {
    root_address root;
    MSCC_TRY(derive_root(options, &root));
    if (options->rank == 0 && root.service.process != self->info.address.process)
        return mscc_fail(MSCC_ERR_ARGUMENT, "the root's id must be that of rank 0's process");
    if (options->rank == 0) return open_and_join(self, &root, NULL);
    for (int64_t pause = MSCC_MS / 10;;) {
        const mscc_status status = lock_and_join(self, &root);
        if (status == MSCC_OK || !self->may_be_stale) return status;
        if (status != MSCC_ERR_ARGUMENT && status != MSCC_ERR_TIMEOUT) {
            mscc_lock();
            mscc_watchdog_on_loss(self->comm, 0);
            mscc_unlock();
            return mscc_fail(status,
                             "rank %d has ended or cannot be reached, so no group can have it",
                             self->comm->members[0].global_rank);
        }
        MSCC_TRY(await_root(self, &pause));
    }
}

/* Under the lock. Goes on after a failure, so that every reachable peer hears of it. */
static mscc_status link_to_local_peers(attempt *self) {
    mscc_comm *comm = self->comm;
    mscc_status outcome = MSCC_OK;
    for (int local_rank = 0; local_rank < comm->local_size; local_rank++) {
        if (local_rank == comm->local_rank) continue;
        const int peer = comm->local_to_rank[local_rank];
        const mscc_address *address = &self->rank_table.infos[local_rank].address;
        mscc_link *link = NULL;
        mscc_status status;
        while ((status = mscc_link_open(address, &link)) == MSCC_ERR_TIMEOUT) {
            MSCC_TRY(mscc_oob_await(comm, MSCC_SETTING_UP, MSCC_ONLY(peer), self->since, MSCC_MS));
        }
        comm->members[peer].link = link;
        if (status == MSCC_ERR_PEER) mscc_describe_set_up_departure(comm, peer, MSCC_HAS_DIED);
        if (status != MSCC_OK) outcome = status;
    }
    return outcome;
}

static mscc_status find_root_and_join(attempt *self, const mscc_comm_options *options) {
    if (options->id) {
        root_address given;
        memcpy(&given, options->id, sizeof given);
        return lock_and_join(self, &given);
    }
    if (!options->store) return join_known_root(self, options);
    self->can_retry = true;
    if (options->rank != 0) return fetch_and_join(self, options->store);
    root_address own;
    MSCC_TRY(make_root_address(&own));
    return open_and_join(self, &own, options->store);
}

mscc_status mscc_bootstrap(mscc_comm *comm, const mscc_comm_options *options, const char *interface,
                           mscc_nodes_step *for_nodes) {
    const char *host_id = options->host_id ? options->host_id : mscc_setting_text("MSCC_HOST_ID");
    attempt self = {.for_nodes = for_nodes, .comm = comm, .since = mscc_now()};
    self.info = (mscc_peer_info){.comm = comm->id,
                                 .version = MSCC_VERSION,
                                 .host = mscc_hash(host_id),
                                 .rank = comm->rank,
                                 .global_rank = mscc_own_global_rank(comm),
                                 .prepares = options->prepare_device != 0,
                                 .settings = comm->settings};
    mscc_lock();
    mscc_status status = mscc_service_start(&self.info.address);
    mscc_unlock();
    MSCC_TRY(status);
    if (may_span_nodes(comm, options, host_id))
        mscc_service_listen_net(options->rendezvous_host, interface);
    mscc_lock();
    mscc_service_start(&self.info.address);
    mscc_unlock();
    comm->recorder = mscc_own_flight_recorder();
    const mscc_signature creation = {0, mscc_pack_kind(MSCC_OP_CREATE, 0, MSCC_SUM, 0, false)};
    mscc_comm_note_call(comm, MSCC_HOST, creation, 0, 0, false);

    status = find_root_and_join(&self, options);
    if (status != MSCC_OK && *self.unreached) {
        mscc_set_error("%s; rank %d got no answer from %s: " MSCC_NETWORK_ADVICE, mscc_last_error(),
                       mscc_own_global_rank(comm), self.unreached);
    }
    MSCC_TRY(status);
    mscc_lock();
    status = link_to_local_peers(&self);
    mscc_unlock();
    return status;
}
