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

MSCC_FN void mscc_push_post(mscc_team *team, uint32_t tile, uint64_t at) {
    const mscc_call *call = team->call;
    uint32_t receivers = mscc_sends_at(team, at) & ~mscc_self(call);
    if (mscc_posts_once(call)) receivers &= 0u - receivers;
    MSCC_FOR_WARP_GROUPS (group, receivers) {
        const mscc_route *route = &call->route[group.peer];
        mscc_copy(
            group, mscc_pushed_to(team, tile, mscc_posts_once(call) ? call->rank : group.peer),
            route->send + at, mscc_clip(route->send_bytes, at, call->tile), MSCC_INTO_STAGING);
    }
}

/* Copies out what each of `senders` has pushed: its range, or else its `results`. */
MSCC_FN void mscc_push_collect(mscc_team *team, uint32_t tile, uint64_t at, uint32_t senders,
                               bool results) {
    const mscc_call *call = team->call;
    const bool once = results ? call->all_via_host : mscc_posts_once(call);
    MSCC_FOR_WARP_GROUPS (group, mscc_recvs_at(team, at) & senders) {
        const mscc_route *route = &call->route[group.peer];
        const char *pushed =
            mscc_pushed_by(team, tile, group.peer, once) + (results ? mscc_results_at(call) : 0);
        mscc_copy(group, route->recv + at, group.peer == call->rank ? route->send + at : pushed,
                  mscc_clip(route->recv_bytes, at, call->tile), MSCC_OUT_OF_STAGING);
    }
}

MSCC_FN void mscc_push_combine(mscc_team *team, uint32_t tile, uint64_t at) {
    const mscc_call *call = team->call;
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
    if (at >= call->slice) return;
    mscc_combine(team, results, targets & mscc_self(call) ? call->own.recv + at : NULL, terms,
                 mscc_clip(call->slice, at, call->tile));
}

enum { MSCC_PUSH_POST, MSCC_PUSH_TAKE, MSCC_PUSH_COLLECT };

/* Stage number n of a step is on the tile that was posted n steps earlier. */
MSCC_FN void mscc_push_stage(mscc_team *team, uint32_t stage, uint32_t step, uint64_t posted) {
    const mscc_call *call = team->call;
    const uint64_t at = posted - stage * call->stride;
    const bool results = stage == MSCC_PUSH_COLLECT;
    if (step < stage || at >= call->longest) return;
    if (stage == MSCC_PUSH_POST) {
        mscc_push_post(team, step, at);
    } else if (results || mscc_only_moves(team)) {
        mscc_push_collect(team, step - stage, at, results ? ~mscc_self(call) : ~0u, results);
    } else {
        mscc_push_combine(team, step - stage, at);
    }
}

/* Posting writes over a link and collecting may read over it, so every other team goes through the
 * stages backwards. That keeps both directions busy. */
MSCC_FN bool mscc_push(mscc_team *team, uint32_t peer_flags) {
    (void)peer_flags;
    const mscc_call *call = team->call;
    const bool rsag = call->pattern == MSCC_RSAG;
    const uint32_t last = rsag ? MSCC_PUSH_COLLECT : MSCC_PUSH_TAKE;
    const uint64_t first = (uint64_t)team->index * call->tile;
    if (first >= call->longest) return true;
    MSCC_FOR_PEERS (peer, team) {
        team->shared->scratch[peer] = (uint64_t)call->route[peer].scratch;
        team->shared->unpacked[peer] =
            (uint64_t)mscc_pushed_by(team, 0, peer, mscc_posts_once(call));
    }
    uint32_t step = 0;
    MSCC_FOR_TILES (at, team, call->longest + last * call->stride) {
        if (step != 0) {
            mscc_peer_barrier(team, mscc_partners_at(team, rsag ? first : at - call->stride), step,
                              true);
            if (!mscc_sync(team)) break;
        }
        MSCC_ROLLED
        for (uint32_t i = 0; i <= last; i++)
            mscc_push_stage(team, team->index % 2 == 0 ? i : last - i, step, at);
        step++;
    }
    return true;
}
