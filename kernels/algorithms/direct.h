/* Direct: a rank reads its peers' own tensors, and in RSAG writes its slice straight into their
 * outputs. The headers say that the inputs are ready and where they are; one barrier at the end
 * says that nobody needs them any more. In place is safe because only a slice's owner touches it.
 *
 * Cost: two trips over the link and no copy. An all-reduce of B bytes on N ranks reads B / N from
 * each peer and writes B / N to each. */
#pragma once

#include "kernels/algorithms/simple.h"

/* Hands a team its tiles of a range. After the first they come from a shared counter, so a slow
 * team takes fewer, and all stay close together in memory. A range of several rounds uses all teams
 * on both ranks, so the final barriers cover every team that has touched it. */
typedef struct mscc_tile_scheduler {
    uint64_t at;
    uint32_t turn, drawn;
} mscc_tile_scheduler;

/* Asks for the next tile now, so that the answer comes during the work on this one. */
MSCC_FN bool mscc_begin_tile(const mscc_team *team, mscc_tile_scheduler *scheduler,
                             uint64_t bytes) {
    const mscc_call *call = team->call;
    if (scheduler->at >= bytes) return false;
    if (call->scheduled_tiles != 0 && mscc_is_leader())
        scheduler->drawn = mscc_draw(&call->state->drawn, call->scheduled_tiles - 1);
    return true;
}

MSCC_FN void mscc_end_tile(mscc_team *team, mscc_tile_scheduler *scheduler) {
    const mscc_call *call = team->call;
    scheduler->at = UINT64_MAX;
    if (call->scheduled_tiles == 0) return;
    uint32_t *drawn = &team->shared->drawn[scheduler->turn ^= 1];
    if (mscc_is_leader()) *drawn = scheduler->drawn;
    mscc_any(false);
    scheduler->at = call->stride + (uint64_t)*drawn * call->tile;
}

#define MSCC_FOR_SCHEDULED_TILES(scheduler, team, bytes)                                       \
    for (mscc_tile_scheduler scheduler = {(uint64_t)(team)->index * (team)->call->tile, 0, 0}; \
         mscc_begin_tile(team, &(scheduler), bytes); mscc_end_tile(team, &(scheduler)))

MSCC_FN void mscc_direct_move(mscc_team *team) {
    const mscc_call *call = team->call;
    MSCC_FOR_SCHEDULED_TILES (scheduler, team, call->longest) {
        const uint64_t at = scheduler.at;
        MSCC_FOR_WARP_GROUPS (group, mscc_recvs_at(team, at)) {
            const mscc_route *route = &call->route[group.peer];
            const char *from = (const char *)team->shared->peer_header[MSCC_HDR_SEND][group.peer];
            mscc_copy(group, route->recv + at, from + at,
                      mscc_clip(route->recv_bytes, at, call->tile), MSCC_UNSTAGED);
        }
    }
}

/* A rank sends itself a header too, so `peer_header` has its own ranges like any other's. */
MSCC_FN void mscc_direct_combine(mscc_team *team, bool aligned) {
    const mscc_call *call = team->call;
    const uint64_t *sends = team->shared->peer_header[MSCC_HDR_SEND];
    const uint64_t *recvs = team->shared->peer_header[MSCC_HDR_RECV];
    MSCC_FOR_SCHEDULED_TILES (scheduler, team, call->slice) {
        const uint64_t at = scheduler.at;
        const mscc_pointer_set outputs = {recvs, at, NULL, mscc_targets(team), aligned, false};
        const mscc_pointer_set inputs = {sends, at, NULL, mscc_sources(team), aligned, false};
        mscc_combine(team, outputs, NULL, inputs, mscc_clip(call->slice, at, call->tile));
    }
}

MSCC_FN bool mscc_direct(mscc_team *team, uint32_t peer_flags) {
    const mscc_call *call = team->call;
    if (peer_flags % MSCC_UNALIGNED != 0) return false; /* some rank's tensor is not mapped */
    if (mscc_only_moves(team)) {
        mscc_direct_move(team);
    } else {
        mscc_direct_combine(team, peer_flags % MSCC_UNSTARTED == 0);
    }
    mscc_allow_dependents(team, peer_flags);
    const uint32_t peers = mscc_partners_at(team, (uint64_t)team->index * call->tile);
    mscc_peer_barrier(team, peers, 1, call->pattern == MSCC_RSAG);
    return true;
}

/* The same for a short, mapped and aligned sum. A GPU is slow to fetch instructions that it jumps
 * to, so this leaves out all that it would jump over. */
MSCC_FN void mscc_direct_one_round(mscc_team *team) {
    const mscc_call *call = team->call;
    const uint32_t at = team->index * call->tile;
    const mscc_pointer_set outputs = {
        team->shared->peer_header[MSCC_HDR_RECV], at, NULL, mscc_targets(team), true, false};
    const mscc_pointer_set inputs = {
        team->shared->peer_header[MSCC_HDR_SEND], at, NULL, mscc_sources(team), true, false};
    const uint32_t bytes = mscc_clip((uint32_t)call->slice, at, call->tile);
    mscc_combine(team, outputs, NULL, inputs, bytes / MSCC_VECTOR * MSCC_VECTOR);
    mscc_peer_barrier(team, mscc_routes(team, call->simple_recvs), 1, call->pattern == MSCC_RSAG);
}
