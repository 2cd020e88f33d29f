/* How a call of the SIMPLE protocol begins: these steps, in the order in which they stand here.
 *
 * Only team 0 checks whether all peers map this call's buffers, so a mapping confirmed in
 * mid-launch cannot split the teams: all teams of all ranks read the same headers, and all run
 * direct or all run staged. */
#pragma once

#include "kernels/protocol/header.h"
#include "kernels/protocol/peer_pointers.h"

MSCC_FN mscc_header_extras mscc_simple_extras(const mscc_team *team) {
    const mscc_call *call = team->call;
    const bool full = mscc_is_full(team);
    const mscc_header_extras extras = {
        !full && call->per_pair, call->may_map,
        !full && mscc_reduces(team) && call->reduction == MSCC_PREMUL_SUM};
    return extras;
}

typedef struct mscc_opening {
    bool entered, sends_header, all_mapped;
} mscc_opening;

/* All that the header needs is fetched while the kernel before may still be running. Epochs stay in
 * order, since a kernel lets dependents launch only after all its teams have theirs. */
MSCC_FN mscc_opening mscc_enter_simple(mscc_team *team, bool pre_entered) {
    if (pre_entered) mscc_await_stream();
    mscc_epoch epoch = mscc_claim_epoch(team, pre_entered);
    epoch.left = epoch.entered; /* mscc_check_epoch looks again */
    const bool sends_header = mscc_sends_header(team) && !pre_entered;
    const bool all_mapped = sends_header && team->call->may_map && mscc_prepare_peer_ptrs(team);
    const mscc_opening opening = {mscc_enter(team, epoch), sends_header, all_mapped};
    return opening;
}

/* Waits for the stream, and sends the header unless that has been done. False if the call is
 * refused. */
MSCC_FN bool mscc_open_simple(mscc_team *team, mscc_opening opening) {
    if (opening.entered && opening.sends_header) mscc_begin_header(team, mscc_simple_extras(team));
    if (opening.entered) mscc_announce_start(team);
    mscc_await_stream();
    if (!opening.entered) return false;
    if (opening.sends_header) mscc_end_header(team, mscc_simple_extras(team), opening.all_mapped);
    mscc_check_epoch(team);
    return true;
}

MSCC_FN bool mscc_relays_headers(const mscc_team *team) {
    return !mscc_is_full(team) && team->call->via_host && !mscc_simple_extras(team).factor;
}

MSCC_FN uint32_t mscc_wait_simple_headers(mscc_team *team) {
    if (!mscc_relays_headers(team) || team->index == 0)
        return mscc_wait_peer_flags(team, mscc_simple_extras(team), true);
    if (mscc_in_control_warp()) team->failed |= !mscc_await_team_0(*team);
    return 0;
}

/* Turns each lane's `*peer_flags` into those of all peers. False if the team has given up. */
MSCC_FN bool mscc_share_headers(mscc_team *team, uint32_t *peer_flags) {
    const mscc_call *call = team->call;
    if (mscc_in_control_warp()) {
        const uint32_t all = mscc_sum_over_peers(*peer_flags);
        if (mscc_lane() == mscc_lanes() - 1) team->shared->peer_flags = all;
    }
    if (!mscc_sync(team)) return false;
    if (mscc_relays_headers(team) && team->index == 0 && call->teams > 1 && mscc_is_leader())
        mscc_release_other_teams(team);
    *peer_flags = team->shared->peer_flags;
    /* A dependent holds its multiprocessors while it waits, so a long call lets it launch late. */
    enum { FEW_ROUNDS = 4 };
    if (call->longest <= FEW_ROUNDS * call->stride) mscc_allow_dependents(team, *peer_flags);
    return true;
}
