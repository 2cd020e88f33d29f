/* Staged: the direct algorithm, a tile at a time, on copies in scratch that peers always map.
 *
 * In each step a team posts a tile of every route in its own staging slots, passes a peer barrier,
 * and reads what its peers posted. In RSAG a rank leaves its tile of the slice in the slot with its
 * own number, and peers collect that after the next barrier. That slot may be in a peer's scratch:
 * the peer has posted in it, and leaves it alone between the two barriers.
 *
 * Steps alternate between two sets of slots, so a slot is rewritten only after a barrier or sync
 * that its readers reached when done with it. Between calls the headers do the same.
 *
 * A call that has a single team, and knows that it will be staged, may start early and save a trip:
 * it posts the first tile before it has its peers' headers. That takes two more sets, which lie
 * before the others and alternate like the LL buffers. On the host the header then follows the
 * tile, and serves as its barrier. A GPU's header has no fence, so a signal follows.
 *
 * Cost: the link carries what it does in the direct algorithm, plus a trip for each step. Every
 * byte that is sent is also copied once within the rank. */
#pragma once

#include "kernels/algorithms/simple.h"
#include "kernels/protocol/staging.h"

/* Whether a slice's owner writes its result over what each target posted for it. A cache line then
 * carries data both ways and moves between cores less often, which saves a CPU more than the extra
 * copies cost. */
MSCC_FN bool mscc_answers_each(const mscc_team *team) {
    return mscc_lanes() == 1 && mscc_reduces(team);
}

/* Where this rank finds the tile of the slice that `owner` has made. Without mscc_answers_each all
 * ranks read one slot, which with two ranks is still in the reader's scratch. */
MSCC_FN char *mscc_slice_slot(const mscc_team *team, uint32_t step, uint32_t owner) {
    const uint32_t keeper = mscc_answers_each(team) ? team->call->rank
                            : mscc_world(team) == 2 ? owner ^ 1
                                                    : owner;
    return team->call->route[keeper].scratch + mscc_slot(team, step, owner);
}

MSCC_FN void mscc_staged_post(mscc_team *team, uint32_t step, uint64_t at) {
    const mscc_call *call = team->call;
    uint32_t receivers = mscc_sends_at(team, at) & ~mscc_self(call);
    if (call->same_send) receivers &= 0u - receivers;
    MSCC_FOR_WARP_GROUPS (group, receivers) {
        const mscc_route *route = &call->route[group.peer];
        char *slot = mscc_own_slot(team, step, mscc_slot_for(call, group.peer));
        mscc_copy(group, slot, route->send + at, mscc_clip(route->send_bytes, at, call->tile),
                  MSCC_INTO_STAGING);
    }
}

/* The first warp waits for the fence, while the control warp polls for the headers. */
MSCC_FN void mscc_staged_post_and_signal(mscc_team *team) {
    const uint32_t peers = mscc_partners_at(team, 0) & ~mscc_self(team->call);
    mscc_staged_post(team, 0, 0);
    if (!mscc_sync(team)) return;
    MSCC_FOR_LANES (peer, team->call->world) {
        if (peers >> peer & 1) mscc_send_signal(team, peer, 1, true);
    }
    mscc_notify(team->call, peers);
}

/* Posts the tile at `at` unless that has been done, and waits for the peers' tiles. */
MSCC_FN bool mscc_staged_exchange(mscc_team *team, uint32_t step, uint64_t at, uint32_t partners) {
    const mscc_call *call = team->call;
    if (step == 0 && mscc_is_early(team)) {
        if (call->via_host && mscc_in_control_warp())
            mscc_await_barrier(team, partners & ~mscc_self(call), 1);
    } else if (step != 0 || mscc_reduces(team) || !call->gathers) {
        mscc_staged_post(team, step, at);
        mscc_peer_barrier(team, partners, step + 1, true);
    }
    return mscc_sync(team);
}

/* Copies out what each of `senders` posted for this rank, or else its tile of its `slice`. */
MSCC_FN void mscc_staged_collect(mscc_team *team, uint32_t step, uint64_t at, uint32_t senders,
                                 bool slice) {
    const mscc_call *call = team->call;
    mscc_copy_batch copies;
    mscc_open_copy_batch(&copies);
    MSCC_FOR_WARP_GROUPS (group, mscc_recvs_at(team, at) & senders) {
        const mscc_route *route = &call->route[group.peer];
        const char *posted =
            route->scratch + mscc_slot(team, step, mscc_slot_for(call, call->rank));
        const char *from = slice                      ? mscc_slice_slot(team, step, group.peer)
                           : group.peer == call->rank ? route->send + at
                                                      : posted;
        mscc_collect(&copies, group, route->recv + at, from,
                     mscc_clip(route->recv_bytes, at, call->tile));
    }
    mscc_close_copy_batch(&copies);
}

MSCC_FN void mscc_staged_combine(mscc_team *team, uint32_t step, uint64_t at) {
    const mscc_call *call = team->call;
    const uint32_t targets = mscc_targets(team);
    const uint64_t *scratches = team->shared->scratch;
    const uint32_t served = mscc_answers_each(team) ? targets : targets & mscc_self(call);
    const mscc_pointer_set output = {
        scratches,
        mscc_answers_each(team) ? mscc_slot(team, step, call->rank) : 0,
        call->own.recv + at,
        served,
        true,
        true};
    const mscc_pointer_set inputs = {scratches,
                                     mscc_slot(team, step, mscc_slot_for(call, call->rank)),
                                     call->own.send + at,
                                     mscc_sources(team),
                                     true,
                                     true};
    char *for_peers = targets & ~served ? mscc_slice_slot(team, step, call->rank) : NULL;
    if (at >= call->slice) return;
    mscc_combine(team, output, for_peers, inputs, mscc_clip(call->slice, at, call->tile));
}

MSCC_FN bool mscc_staged(mscc_team *team, uint32_t peer_flags) {
    (void)peer_flags;
    const mscc_call *call = team->call;
    const bool rsag = call->pattern == MSCC_RSAG;
    const uint64_t first = (uint64_t)team->index * call->tile;
    if (first >= call->longest) return true;
    MSCC_FOR_PEERS (peer, team) team->shared->scratch[peer] = (uint64_t)call->route[peer].scratch;
    uint32_t step = 0;
    /* RSAG takes one more step, to collect the last tile. */
    MSCC_FOR_TILES (at, team, call->longest + (rsag ? call->stride : 0)) {
        /* With two ranks, other lanes may still be collecting from the slot that comes next. */
        if (rsag && step >= 2 && mscc_world(team) == 2) mscc_sync(team);
        if (!mscc_staged_exchange(team, step, at, mscc_partners_at(team, rsag ? first : at))) break;
        if (mscc_only_moves(team)) {
            mscc_staged_collect(team, step, at, mscc_everyone(call), false);
        } else {
            mscc_staged_combine(team, step, at);
        }
        if (rsag && step > 0) {
            mscc_staged_collect(team, step - 1, at - call->stride, ~mscc_self(call), true);
        }
        step++;
    }
    return true;
}
