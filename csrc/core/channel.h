/* The memory of a point-to-point channel. Whichever end needs it first makes it and mails it to the
 * other, so neither ever waits for its peer to make a call, and no third rank takes part. */
#pragma once

#include "core/engine.h"

typedef struct mscc_channel_spec {
    mscc_engine engine;
    int device, peer;
    mscc_direction direction; /* of this end */
    /* Those that the channel may use, in an order that both ends share, and our choice among them.
     */
    const mscc_transport *const *transports;
    uint32_t transport_count, preferred;
} mscc_channel_spec;

/* The data bytes of each of a channel's rings, and the size of all its memory. */
uint32_t mscc_channel_capacity(const mscc_comm *comm, mscc_engine engine);
size_t mscc_channel_bytes(const mscc_comm *comm, mscc_engine engine);

/* Whether either end has begun to make the channel. */
bool mscc_channel_exists(const mscc_comm *comm, const mscc_channel_spec *spec);

/* Not for the receiving end of a rank's channel to itself, which is the sending end's memory. */
mscc_status mscc_channel_open(mscc_comm *comm, const mscc_channel_spec *spec,
                              const mscc_transport **transport, mscc_segment *segment);
