/* One shot: every rank puts each range to its receiver as packets, and takes what arrives.
 *
 * Cost: one trip over the link. An all-reduce of B bytes sends 2B to each peer. */
#pragma once

#include "kernels/packets.h"

MSCC_FN void mscc_one_shot_send(mscc_team *team) {
    const mscc_call *call = team->call;
    MSCC_FOR_CREWS (crew, call->packet_sends) {
        const mscc_route *route = &call->route[crew.peer];
        mscc_packet_put(team, crew, 0, route->send, route->send_bytes);
    }
    mscc_notify(call, mscc_everyone(call)); /* for the greeting too */
}

MSCC_FN void mscc_one_shot_collect(mscc_team *team) {
    const mscc_call *call = team->call;
    MSCC_FOR_CREWS (crew, call->packet_recvs) {
        const mscc_route *route = &call->route[crew.peer];
        mscc_packet_get(team, crew, 0, route->recv, route->recv_bytes);
    }
}

MSCC_FN void mscc_one_shot(mscc_team *team) {
    const mscc_call *call = team->call;
    mscc_one_shot_send(team);
    mscc_sync(team); /* in place, all of the input is read before any of it is overwritten */
    mscc_hear_for_packets(team);
    if (call->reduces) {
        mscc_packet_reduce(team, call->route[call->rank].recv, call->slice);
    } else if (call->pattern == MSCC_MOVE) {
        mscc_one_shot_collect(team);
    } else {
        MSCC_FOR_CREWS (crew, 1u << call->root) {
            mscc_packet_get(team, crew, 0, call->route[call->rank].recv, call->slice);
        }
    }
}
