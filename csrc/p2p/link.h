/* The memory of a p2p link. Whichever end needs it first allocates it and sends it to the other out
 * of band, so neither waits for its peer to make a call, and no third rank takes part. */
#pragma once

#include "proxy/ring_sizes.h"

/* What the end that allocates a link chooses. */
typedef struct mscc_p2p_link_size {
    uint32_t transport;  /* an index into mscc_p2p_link_spec.transports */
    uint32_t ring_shift; /* it has 1 << ring_shift rings: one on the host */
} mscc_p2p_link_size;

typedef struct mscc_p2p_link_spec {
    mscc_engine engine;
    int device, peer;                        /* `peer` is a local rank */
    mscc_direction direction;                /* of this end */
    const mscc_transport *const *transports; /* in an order that both ends share */
    uint32_t transport_count;
    mscc_p2p_link_size preferred;
} mscc_p2p_link_spec;

/* Whether either end has begun to make the link. */
bool mscc_p2p_link_exists(const mscc_comm *comm, const mscc_p2p_link_spec *spec);

/* Not for the receiving end of a rank's link to itself, which is the sending end's memory. */
mscc_status mscc_p2p_link_open(mscc_comm *comm, const mscc_p2p_link_spec *spec,
                               mscc_p2p_link_size *size, mscc_segment *segment);
