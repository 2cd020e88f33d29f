/* Push: the staged algorithm with every slot at its reader, so that a rank only writes to its
 * peers. Over PCIe a write is posted, while a read waits for a whole round trip.
 *
 * A tile takes up to three steps, with a peer barrier after each, and a step works on three tiles:
 *
 *   post      write each peer's range to that peer's slots
 *   take      copy or reduce what has come; in RSAG, write the result to every peer's slots too
 *   collect   in RSAG, copy the peers' results out of this rank's slots
 *
 * Tiles alternate between two sets of slots. What is written in one step is read in the next, so
 * its reader has come to a barrier before it is written again. Between calls the headers do the
 * same.
 *
 * Host memory is as far from its owner as from any other GPU. There, what several ranks read is
 * written once, to the writer's own slots.
 *
 * Cost: the link carries what it does in the staged algorithm, with one barrier for each tile. */
#pragma once

#include "kernels/algorithms/staged.h"

MSCC_FN char *mscc_pushed_to(const mscc_team *team, uint32_t tile, uint32_t receiver) {
    return team->call->route[receiver].scratch + mscc_slot(team, tile, team->call->rank);
}

MSCC_FN char *mscc_pushed_by(const mscc_team *team, uint32_t tile, uint32_t sender, bool once) {
    char *scratch = once ? team->call->route[sender].scratch : mscc_inbox(team, sender);
    return scratch + mscc_slot(team, tile, sender);
}

MSCC_FN bool mscc_posts_once(const mscc_call *call) {
    return call->all_via_host && call->same_send;
}

/* In RSAG a slot has terms, and then results. */
MSCC_FN uint32_t mscc_results_at(const mscc_call *call) {
    return call->layout.staging_slot / 2;
}

/* Posts tile number `step`, at `at`, and copies out what peers have pushed of an earlier one: their
 * results in RSAG, or their ranges in a move. */
MSCC_FN void mscc_push_exchange(mscc_team *team, uint32_t step, uint64_t at) {
    const mscc_call *call = team->call;
    const bool results = call->pattern == MSCC_RSAG;
    const uint32_t lag = results ? 2 : 1;
    const uint64_t earlier = at - lag * call->stride;
    const uint32_t self = mscc_self(call);
    uint32_t receivers = mscc_sends_at(team, at) & ~self, senders = 0;
    if (mscc_posts_once(call)) receivers &= 0u - receivers;
    if (step >= lag && (results || mscc_only_moves(team)))
        senders = mscc_recvs_at(team, earlier) & ~(results ? self : 0);
    const bool read_once = results ? call->all_via_host : mscc_posts_once(call);
    MSCC_FOR_WARP_GROUPS (group, receivers | senders) {
        const uint32_t peer = group.peer;
        const mscc_route *route = &call->route[peer];
        const char *pushed = mscc_pushed_by(team, step - lag, peer, read_once) +
                             (results ? mscc_results_at(call) : 0);
        mscc_copying in = {NULL, NULL, 0}, out = {NULL, NULL, 0};
        if (senders >> peer & 1) {
            in.to = route->recv + earlier;
            in.from = peer == call->rank ? route->send + earlier : pushed;
            in.bytes = mscc_clip(route->recv_bytes, earlier, call->tile);
        }
        if (receivers >> peer & 1) {
            out.to = mscc_pushed_to(team, step, mscc_posts_once(call) ? call->rank : peer);
            out.from = route->send + at;
            out.bytes = mscc_clip(route->send_bytes, at, call->tile);
        }
        mscc_copy_both_ways(group, in, out);
    }
}

MSCC_FN void mscc_push_combine(mscc_team *team, uint32_t tile, uint64_t at) {
    const mscc_call *call = team->call;
    if (at >= call->slice) return;
    const uint32_t targets = mscc_targets(team), peers = targets & ~mscc_self(call);
    const mscc_pointer_set terms = {team->shared->unpacked,
                                    mscc_slot(team, tile, 0) - mscc_slot(team, 0, 0),
                                    call->own.send + at,
                                    mscc_sources(team),
                                    true,
                                    true};
    const mscc_pointer_set results = {team->shared->scratch,
                                      mscc_slot(team, tile, call->rank) + mscc_results_at(call),
                                      NULL,
                                      call->all_via_host && peers != 0 ? mscc_self(call) : peers,
                                      true,
                                      false};
    mscc_combine(team, results, targets & mscc_self(call) ? call->own.recv + at : NULL, terms,
                 mscc_clip(call->slice, at, call->tile));
}

MSCC_FN bool mscc_push(mscc_team *team, uint32_t peer_flags) {
    (void)peer_flags;
    const mscc_call *call = team->call;
    const bool rsag = call->pattern == MSCC_RSAG;
    const uint64_t first = (uint64_t)team->index * call->tile;
    if (first >= call->longest) return true;
    MSCC_FOR_PEERS (peer, team) {
        team->shared->scratch[peer] = (uint64_t)call->route[peer].scratch;
        team->shared->unpacked[peer] =
            (uint64_t)mscc_pushed_by(team, 0, peer, mscc_posts_once(call));
    }
    uint32_t step = 0;
    MSCC_FOR_TILES (at, team, call->longest + (rsag ? 2 : 1) * call->stride) {
        if (step != 0) {
            mscc_peer_barrier(team, mscc_partners_at(team, rsag ? first : at - call->stride), step,
                              true);
            if (!mscc_sync(team)) break;
        }
        mscc_push_exchange(team, step, at);
        if (step != 0 && !mscc_only_moves(team))
            mscc_push_combine(team, step - 1, at - call->stride);
        step++;
    }
    return true;
}
