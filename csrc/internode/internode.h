/* What a communicator has in addition when its ranks are on several nodes. */
#pragma once

#include "comm/remote_status.h"
#include "internode/hierarchical.h"
#include "proxy/proxy.h"

typedef struct mscc_internode {
    uint16_t *node_of;
    mscc_nodes nodes;
    const mscc_net *net;
    const mscc_nic *nic;
    mscc_proxy *proxy;
    mscc_remote remote;

    /* The host engine's. */
    mscc_net_runner runner;
    mscc_net_state state;
    uint64_t *waited;
    mscc_status_block status_block;
    mscc_watchdog_entry watch;
} mscc_internode;

/* The second half of the bootstrap, if the rank table shows several nodes: learns the nodes and the
 * rail peers, and agrees on a net. Under the service lock, which it releases meanwhile. */
mscc_status mscc_internode_setup(mscc_comm *comm, mscc_link *root, uint64_t bootstrap_id,
                                 int64_t since);

/* The size of a scratch for `engine`, which has `bytes` within one node. */
size_t mscc_scratch_over_nodes(const mscc_comm *comm, mscc_engine engine,
                               const mscc_select_context *context, size_t bytes);

/* Starts the proxy, once the host engine exists. */
mscc_status mscc_internode_start(mscc_comm *comm);

/* Takes every rank's address, and lets in the peers' sends that have waited for it. */
void mscc_internode_set_addresses(mscc_comm *comm, const mscc_rank_address all[]);

/* After the communicator has left the service's list, and before its engines go. */
void mscc_internode_destroy(mscc_comm *comm);
