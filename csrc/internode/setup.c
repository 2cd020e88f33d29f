#include "internode/internode.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/system.h"
#include "bootstrap/node_list.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "internode/net_vote.h"
#include "proxy/client.h"

typedef struct setup_state {
    mscc_comm *comm;
    mscc_link *root;
    uint64_t bootstrap_id;
    int64_t since;
} setup_state;

static void send_to_root(const setup_state *self, mscc_message *message) {
    message->from = (uint32_t)self->comm->rank;
    message->to = self->bootstrap_id;
    mscc_link_send(self->root, message, -1);
}

static mscc_status await_root(const setup_state *self, mscc_kind kind, mscc_message *message) {
    return mscc_oob_await_root(self->comm, self->root, kind, MSCC_SETTING_UP, self->since, message);
}

static mscc_status allocate(mscc_comm *comm) {
    const size_t size = (size_t)comm->size;
    mscc_internode *internode =
        calloc(1, sizeof *internode + size * (sizeof(mscc_rank_address) + sizeof(uint64_t) +
                                              sizeof(uint16_t) + sizeof(atomic_bool)));
    if (!internode) return mscc_fail_errno("allocate a communicator");
    mscc_remote *remote = &internode->remote;
    remote->addresses = (mscc_rank_address *)(internode + 1);
    internode->waited = (uint64_t *)(remote->addresses + size);
    internode->node_of = (uint16_t *)(internode->waited + size);
    remote->has_sent = (atomic_bool *)(internode->node_of + size);
    remote->entered[MSCC_HOST] = remote->entered[MSCC_CUDA] = 1;
    comm->internode = internode;
    comm->remote = remote;
    return mscc_proxy_create(comm, &internode->proxy);
}

static mscc_status learn_nodes(const setup_state *self) {
    const mscc_comm *comm = self->comm;
    mscc_internode *internode = comm->internode;
    for (int rank = 0; rank < comm->size;) {
        mscc_message page;
        MSCC_TRY(await_root(self, MSCC_NODES, &page));
        if (!mscc_node_page_unpack(&page.nodes, internode->node_of, comm->size, &rank))
            return mscc_fail(MSCC_ERR_PEER, "the group's list of nodes is damaged");
    }
    MSCC_TRY(mscc_nodes_create(&internode->nodes, internode->node_of, comm->size, comm->rank));
    const mscc_nodes *nodes = &internode->nodes;
    if (nodes->count > 1 && nodes->local_rank == comm->local_rank &&
        mscc_ranks_on(nodes, nodes->node) == comm->local_size) {
        return MSCC_OK;
    }
    return mscc_fail(MSCC_ERR_PEER, "the group's list of nodes is damaged");
}

static mscc_status learn_rail_peers(const setup_state *self) {
    mscc_internode *internode = self->comm->internode;
    const mscc_nodes *nodes = &internode->nodes;
    int peers[MSCC_MOST_RAIL_PEERS], count = mscc_list_rail_peers(nodes, peers);
    /* A rank off the rails needs a way to tell other nodes that its rail rank has died. */
    if (count == 0) peers[count++] = mscc_rank_at(nodes, (nodes->node + 1) % nodes->count, 0);
    for (int first = 0; first < count; first += MSCC_MAX_RANKS) {
        const int end = MSCC_MIN_OF(count, first + MSCC_MAX_RANKS);
        mscc_message message = {.kind = MSCC_LOOK_UP};
        for (int i = first; i < end; i++) mscc_ranks_add(&message.look_up, peers[i]);
        send_to_root(self, &message);
        MSCC_TRY(await_root(self, MSCC_ADDRESSES, &message));
        for (int i = first; i < end; i++)
            internode->remote.addresses[peers[i]] = message.addresses.of[i - first];
    }
    return MSCC_OK;
}

/* The most preferred net that every rank can use. */
static mscc_status agree_on_net(setup_state *self) {
    mscc_net_vote vote;
    mscc_message message;
    for (mscc_net_vote_begin(self->comm, &vote);;) {
        message = (mscc_message){.kind = MSCC_READY, .ready = vote.own};
        send_to_root(self, &message);
        MSCC_TRY(await_root(self, MSCC_GO, &message));
        if (!mscc_needs_test(&message.go)) return mscc_net_vote_end(self->comm, &vote, &message.go);
        MSCC_TRY(mscc_net_vote_test(self->comm, &vote, mscc_best_net(&message.go)));
        self->since = mscc_now();
    }
}

mscc_status mscc_internode_setup(mscc_comm *comm, mscc_link *root, uint64_t bootstrap_id,
                                 int64_t since) {
    setup_state self = {comm, root, bootstrap_id, since};
    MSCC_TRY(mscc_service_check_net());
    MSCC_TRY(allocate(comm));
    MSCC_TRY(learn_nodes(&self));
    MSCC_TRY(learn_rail_peers(&self));
    MSCC_TRY(agree_on_net(&self));
    /* Control links to rail peers connect all ranks, so a group's error reaches every one. */
    for (int peer = 0; peer < comm->size; peer++) mscc_remote_watch(comm, peer);
    return MSCC_OK;
}

size_t mscc_scratch_over_nodes(const mscc_comm *comm, mscc_engine engine,
                               const mscc_select_context *context, size_t bytes) {
    if (!comm->internode) return bytes;
    const mscc_net_layout layout =
        mscc_lay_out_net(&comm->internode->nodes, engine, (size_t)comm->settings.staging_bytes);
    return MSCC_MAX_OF(bytes, context->layout.staging_at + layout.node_bytes);
}

static mscc_status make_host_runner(mscc_comm *comm) {
    mscc_internode *internode = comm->internode;
    mscc_net_runner *runner = &internode->runner;
    mscc_proxy_memory fifo, staging;
    *runner = (mscc_net_runner){.nodes = &internode->nodes,
                                .layout = mscc_lay_out_net(&internode->nodes, MSCC_HOST, 0),
                                .traits.most_teams = 1,
                                .order = internode->nodes.order};
    MSCC_TRY(mscc_make_schedule_cache(runner));
    MSCC_TRY(mscc_proxy_fifo(internode->proxy, MSCC_HOST, &fifo));
    MSCC_TRY(mscc_proxy_make_staging(internode->proxy, MSCC_HOST, runner->layout.words,
                                     (mscc_region){.bytes = runner->layout.bytes, .dma_buf = -1},
                                     &staging));
    runner->access = (mscc_net_access){
        .port = {(mscc_fifo *)fifo.base, &internode->state.port, mscc_proxy_help, internode->proxy},
        .state = &internode->state,
        .status_block = &internode->status_block,
        .slots = staging.base + runner->layout.words * sizeof(uint64_t),
        .words = (uint64_t *)staging.base,
        .waited = internode->waited};
    mscc_watchdog_watch(comm, &internode->watch, &internode->status_block, NULL, MSCC_HOST,
                        MSCC_WATCHES_NET_PEERS);
    comm->net_waited[MSCC_HOST] = internode->waited;
    return MSCC_OK;
}

mscc_status mscc_internode_start(mscc_comm *comm) {
    mscc_internode *internode = comm->internode;
    MSCC_TRY(mscc_proxy_start(internode->proxy, internode->net, internode->nic));
    MSCC_TRY(make_host_runner(comm));
    const mscc_net_interface *iface = mscc_service_net_interface();
    mscc_log(MSCC_LOG_INFO, "rank %d is on node %d of %d, and reaches the others over %s (%s)",
             mscc_own_global_rank(comm), internode->nodes.node, internode->nodes.count,
             internode->net->name,
             internode->net->uses_sockets ? iface->interface : internode->nic->name);
    return MSCC_OK;
}

void mscc_internode_set_addresses(mscc_comm *comm, const mscc_rank_address all[]) {
    mscc_lock();
    memcpy(comm->remote->addresses, all, (size_t)comm->size * sizeof *all);
    comm->remote->has_all_addresses = true;
    mscc_unlock();
    mscc_proxy_wake(comm->internode->proxy);
}

void mscc_internode_destroy(mscc_comm *comm) {
    mscc_internode *internode = comm->internode;
    if (!internode) return;
    mscc_proxy_destroy(internode->proxy);
    mscc_nodes_destroy(&internode->nodes);
    free(internode->runner.cache);
    free(internode);
    comm->internode = NULL;
    comm->remote = NULL;
}
