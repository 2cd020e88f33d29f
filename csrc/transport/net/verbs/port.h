/* This node's verbs devices, and the ports that ranks have chosen. Neither is ever freed. */
#pragma once

#include "transport/net/verbs/async_events.h"
#include "transport/net/verbs/gid_choice.h"
#include "transport/net/verbs/library.h"
#include "transport/net/verbs/verbs.h"

#ifdef MSCC_WITH_VERBS
/* What the settings ask of a port's queue pairs. */
typedef struct mscc_ib_options {
    uint8_t traffic_class, service_level, timeout, retries;
    uint16_t pkey_index;
    bool relaxed_ordering, ece;
} mscc_ib_options;

typedef struct mscc_ib_port {
    mscc_nic_port common; /* first, so that each converts to the other */
    struct ibv_context *context;
    mscc_ib_events *events; /* of its device */
    uint8_t number, gid_index;
    mscc_ib_options options;
    mscc_gid_kind gid_kind;
    struct mscc_ib_port *next;
} mscc_ib_port;

static inline const mscc_ib_port *mscc_ib_port_of(const mscc_port_queue *queue) {
    return (const mscc_ib_port *)queue->port;
}

/* Where InfiniBand routers forward by LID, a GID's prefix holds the LID that other subnets use to
 * reach the port. Elsewhere this is 0. */
static inline uint16_t mscc_routed_lid(const uint8_t gid[16]) {
    return (uint16_t)(gid[4] << 8 | gid[5]);
}

/* The port's state and address as they are now: a subnet manager may change them. */
mscc_status mscc_ib_port_query(const mscc_ib_port *port, struct ibv_port_attr *state,
                               union ibv_gid *gid);
#endif
