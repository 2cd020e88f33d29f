/* The memory of a p2p link. Whichever end needs it first allocates it and sends it to the other out
 * of band, so neither waits for its peer to make a call, and no third rank takes part. */
#pragma once

#include "proxy/ring_sizes.h"

typedef struct mscc_p2p_link_spec {
    mscc_engine engine;
    int device, peer;         /* `peer` is a local rank */
    mscc_direction direction; /* of this end */
    const mscc_transport *transport;
    uint32_t ring_shift; /* if this end allocates it, it has 1 << ring_shift rings */
} mscc_p2p_link_spec;

/* Whether either end has begun to make the link. */
bool mscc_p2p_link_exists(const mscc_comm *comm, const mscc_p2p_link_spec *spec);

/* Not for the receiving end of a rank's link to itself, which is the sending end's memory. */
mscc_status mscc_p2p_link_open(mscc_comm *comm, const mscc_p2p_link_spec *spec,
                               uint32_t *ring_shift, mscc_segment *segment);
