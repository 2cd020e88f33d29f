/* Direct: a rank reads its peers' own tensors, and in a relay writes its slice straight into their
 * outputs. The greetings say that the inputs are ready and where they are; one meeting at the end
 * says that nobody needs them any more. In place is safe because only a slice's owner touches it.
 *
 * Cost: two trips over the link and no copy. An all-reduce of B bytes on N ranks reads B / N from
 * each peer and writes B / N to each. */
#pragma once

#include "kernels/algorithms/simple.h"

/* A team's way through the tiles of a range. After its first it draws them from a counter, so that
 * a slow team takes fewer, and all stay close together in memory. A range of several rounds has all
 * teams at both of its ends, so they all meet whoever has touched it. */
typedef struct mscc_tour {
    uint64_t at;
    uint32_t turn, drawn;
} mscc_tour;

/* Asks for the next tile now, so that the answer comes during the work on this one. */
MSCC_FN bool mscc_begin_tile(const mscc_team *team, mscc_tour *tour, uint64_t bytes) {
    const mscc_call *call = team->call;
    if (tour->at >= bytes) return false;
    if (call->draws != 0 && mscc_is_doorkeeper())
        tour->drawn = mscc_draw(&call->state->drawn, call->draws - 1);
    return true;
}

MSCC_FN void mscc_end_tile(mscc_team *team, mscc_tour *tour) {
    const mscc_call *call = team->call;
    tour->at = UINT64_MAX;
    if (call->draws == 0) return;
    uint32_t *drawn = &team->notes->drawn[tour->turn ^= 1];
    if (mscc_is_doorkeeper()) *drawn = tour->drawn;
    mscc_any(false);
    tour->at = call->stride + (uint64_t)*drawn * call->tile;
}

#define MSCC_FOR_TOUR(tour, team, bytes)                                        \
    for (mscc_tour tour = {(uint64_t)(team)->index * (team)->call->tile, 0, 0}; \
         mscc_begin_tile(team, &(tour), bytes); mscc_end_tile(team, &(tour)))

MSCC_FN void mscc_direct_move(mscc_team *team) {
    const mscc_call *call = team->call;
    MSCC_FOR_TOUR (tour, team, call->longest) {
        const uint64_t at = tour.at;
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
    MSCC_FOR_TOUR (tour, team, call->slice) {
        const uint64_t at = tour.at;
        const mscc_spread outputs = {recvs, at, NULL, mscc_targets(team), aligned, false};
        const mscc_spread inputs = {sends, at, NULL, mscc_sources(team), aligned, false};
        mscc_combine(team, outputs, NULL, inputs, mscc_clip(call->slice, at, call->tile));
    }
}

MSCC_FN bool mscc_direct(mscc_team *team, uint32_t obstacles) {
    const mscc_call *call = team->call;
    if (obstacles % MSCC_UNALIGNED != 0) return false; /* some rank's tensor is not mapped */
    if (mscc_only_moves(team)) {
        mscc_direct_move(team);
    } else {
        mscc_direct_combine(team, obstacles % MSCC_UNSTARTED == 0);
    }
    mscc_invite(team, obstacles);
    const uint32_t partners = mscc_partners_at(team, (uint64_t)team->index * call->tile);
    mscc_meet(team, partners, 1, call->pattern == MSCC_RELAY);
    return true;
}

/* The same for a short sum with nothing in its way. A GPU is slow to fetch instructions that it
 * jumps to, so this leaves out all that it would jump over. */
MSCC_FN void mscc_direct_shortly(mscc_team *team) {
    const mscc_call *call = team->call;
    const uint32_t at = team->index * call->tile;
    const mscc_spread outputs = {
        team->notes->heard[MSCC_SAYS_RECV], at, NULL, mscc_targets(team), true, false};
    const mscc_spread inputs = {
        team->notes->heard[MSCC_SAYS_SEND], at, NULL, mscc_sources(team), true, false};
    const uint32_t bytes = mscc_clip((uint32_t)call->slice, at, call->tile);
    mscc_combine(team, outputs, NULL, inputs, bytes / MSCC_VECTOR * MSCC_VECTOR);
    mscc_meet(team, mscc_routes(team, call->bulk_recvs), 1, call->pattern == MSCC_RELAY);
}
