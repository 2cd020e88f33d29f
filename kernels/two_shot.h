/* Two shots, for relays: one shot leaves each rank with its slice of the result, and a second one
 * passes the slices on.
 *
 * Cost: two trips over the link. An all-reduce of B bytes on N ranks sends 4B / N to each peer. */
#pragma once

#include "kernels/one_shot.h"

/* Follows mscc_one_shot. */
MSCC_FN void mscc_second_shot(mscc_team *team) {
    const mscc_call *call = team->call;
    const uint32_t peers = ~mscc_self(call);
    if (!mscc_sync(team)) return;
    MSCC_FOR_CREWS (crew, call->targets & peers) {
        mscc_packet_put(team, crew, 1, call->route[call->rank].recv, call->slice);
    }
    mscc_notify(call, call->targets & peers);
    MSCC_FOR_CREWS (crew, call->packet_recvs & peers) {
        const mscc_route *route = &call->route[crew.peer];
        mscc_packet_get(team, crew, 1, route->recv, route->recv_bytes);
    }
}
