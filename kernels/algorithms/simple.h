/* What the direct and staged algorithms share: which routes a tile belongs to. */
#pragma once

#include "kernels/prims/primitives.h"
#include "kernels/protocol/barrier.h"

/* Those of `ranks` whose routes, this rank's sends or else its receives, reach `at`. In an even
 * call all count as long as the longest, and RSAG's shorter slices have empty tiles. */
MSCC_FN uint32_t mscc_routes_at(const mscc_team *team, uint32_t ranks, bool sends, uint64_t at) {
    const mscc_call *call = team->call;
    if (mscc_is_full(team) || !call->per_pair)
        return at < call->longest ? mscc_routes(team, ranks) : 0;
    uint32_t reaching = 0;
    MSCC_ROLLED
    for (uint32_t peer = 0; peer < call->world; peer++) {
        const mscc_route *route = &call->route[peer];
        reaching |= (uint32_t)(at < (sends ? route->send_bytes : route->recv_bytes)) << peer;
    }
    return ranks & reaching;
}

MSCC_FN uint32_t mscc_sends_at(const mscc_team *team, uint64_t at) {
    return mscc_routes_at(team, team->call->simple_sends, true, at);
}

MSCC_FN uint32_t mscc_recvs_at(const mscc_team *team, uint64_t at) {
    return mscc_routes_at(team, team->call->simple_recvs, false, at);
}

/* The peers in the barrier for the tile at `at`. Each of them has this rank in its own set. */
MSCC_FN uint32_t mscc_partners_at(const mscc_team *team, uint64_t at) {
    const mscc_call *call = team->call;
    if (!mscc_is_full(team) && call->pattern == MSCC_RSAG)
        return at < call->longest ? mscc_everyone(call) : 0;
    return mscc_sends_at(team, at) | mscc_recvs_at(team, at);
}

/* The ranks whose ranges make this rank's slice, and those that get it. */
MSCC_FN uint32_t mscc_sources(const mscc_team *team) {
    return mscc_reduces(team) ? mscc_routes(team, mscc_everyone(team->call))
                              : 1u << team->call->root;
}

MSCC_FN uint32_t mscc_targets(const mscc_team *team) {
    return team->call->pattern == MSCC_RSAG ? team->call->targets : mscc_self(team->call);
}
