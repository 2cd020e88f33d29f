/* Direct: a rank reads its peers' own tensors, and in a relay writes its slice straight into their
 * outputs. The greetings say that the inputs are ready and where they are; one meeting at the end
 * says that nobody needs them any more. In place is safe because only a slice's owner touches it.
 *
 * Cost: two trips over the link and no copy. An all-reduce of B bytes on N ranks reads B / N from
 * each peer and writes B / N to each. */
#pragma once

#include "kernels/bulk.h"

MSCC_FN void mscc_direct_move(mscc_team *team) {
    const mscc_call *call = team->call;
    MSCC_FOR_TILES (at, team, call->longest) {
        MSCC_FOR_CREWS (crew, mscc_recvs_at(team, at)) {
            const mscc_route *route = &call->route[crew.peer];
            const char *from = (const char *)team->notes->heard[MSCC_SAYS_SEND][crew.peer];
            mscc_copy(crew, route->recv + at, from + at,
                      mscc_clip(route->recv_bytes, at, call->tile), MSCC_UNSTAGED);
        }
    }
}

/* A rank greets itself too, so the notes have its own ranges like any other's. */
MSCC_FN void mscc_direct_combine(mscc_team *team, bool aligned) {
    const mscc_call *call = team->call;
    const uint64_t *sends = team->notes->heard[MSCC_SAYS_SEND];
    const uint64_t *recvs = team->notes->heard[MSCC_SAYS_RECV];
    MSCC_FOR_TILES (at, team, call->slice) {
        const mscc_spread outputs = {recvs, at, NULL, mscc_targets(team), aligned, false};
        const mscc_spread inputs = {sends, at, NULL, mscc_sources(team), aligned, false};
        mscc_combine(team, outputs, NULL, inputs, mscc_clip(call->slice, at, call->tile));
    }
}

MSCC_FN void mscc_direct(mscc_team *team, bool aligned) {
    const mscc_call *call = team->call;
    if (mscc_only_moves(team)) {
        mscc_direct_move(team);
    } else {
        mscc_direct_combine(team, aligned);
    }
    const uint32_t partners = mscc_partners_at(team, (uint64_t)team->index * call->tile);
    mscc_meet(team, partners, 1, call->pattern == MSCC_RELAY);
}
