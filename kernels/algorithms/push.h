/* Push: an all-reduce that only writes to its peers. Over PCIe a write is posted, while a read
 * waits for a whole round trip.
 *
 * For each tile, a team writes every peer's slice into that peer's staging slots. After a barrier
 * it reduces its own slice, and writes the result to its output and to every peer's slots. After
 * another it copies the peers' results out of its own slots.
 *
 * Terms and results have a set of slots each. Whoever reads one set has come to the other set's
 * barrier before anybody writes to the first again. Between calls the headers do the same.
 *
 * Cost: the link carries what it does in the staged algorithm, with two barriers for each tile
 * instead of one. */
#pragma once

#include "kernels/algorithms/staged.h"

enum { MSCC_PUSHED_TERMS, MSCC_PUSHED_RESULTS };

MSCC_FN void mscc_push_terms(mscc_team *team, uint32_t peers, uint64_t at) {
    const mscc_call *call = team->call;
    MSCC_FOR_WARP_GROUPS (group, peers) {
        const mscc_route *route = &call->route[group.peer];
        char *slot = route->scratch + mscc_slot(team, MSCC_PUSHED_TERMS, call->rank);
        mscc_copy(group, slot, route->send + at, mscc_clip(route->send_bytes, at, call->tile),
                  MSCC_INTO_STAGING);
    }
}

MSCC_FN void mscc_push_result(mscc_team *team, uint32_t peers, uint64_t at) {
    const mscc_call *call = team->call;
    const uint64_t slot = mscc_slot(team, MSCC_PUSHED_RESULTS, call->rank);
    const mscc_pointer_set terms = {team->shared->unpacked, 0,    call->own.send + at,
                                    mscc_everyone(call),    true, true};
    const mscc_pointer_set slots = {team->shared->scratch, slot, NULL, peers, true, false};
    if (at >= call->slice) return;
    mscc_combine(team, slots, call->own.recv + at, terms, mscc_clip(call->slice, at, call->tile));
}

MSCC_FN void mscc_collect_results(mscc_team *team, uint32_t peers, uint64_t at) {
    const mscc_call *call = team->call;
    MSCC_FOR_WARP_GROUPS (group, peers) {
        const mscc_route *route = &call->route[group.peer];
        mscc_copy(group, route->recv + at, mscc_own_slot(team, MSCC_PUSHED_RESULTS, group.peer),
                  mscc_clip(route->recv_bytes, at, call->tile), MSCC_OUT_OF_STAGING);
    }
}

MSCC_FN bool mscc_push(mscc_team *team, uint32_t peer_flags) {
    (void)peer_flags;
    if (!mscc_reduces(team)) return false; /* leaves it out of the kernels that only move */
    const mscc_call *call = team->call;
    const uint32_t peers = mscc_everyone(call) & ~mscc_self(call);
    MSCC_FOR_PEERS (peer, team) {
        team->shared->scratch[peer] = (uint64_t)call->route[peer].scratch;
        team->shared->unpacked[peer] = (uint64_t)mscc_own_slot(team, MSCC_PUSHED_TERMS, peer);
    }
    uint32_t barriers = 0;
    MSCC_FOR_TILES (at, team, call->longest) {
        mscc_push_terms(team, peers, at);
        mscc_peer_barrier(team, peers, ++barriers, true);
        if (!mscc_sync(team)) break;
        mscc_push_result(team, peers, at);
        mscc_peer_barrier(team, peers, ++barriers, true);
        if (!mscc_sync(team)) break;
        mscc_collect_results(team, peers, at);
    }
    return true;
}
