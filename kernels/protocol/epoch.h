/* A communicator's calls are numbered on the device, since a graph replays the same arguments. That
 * number, the epoch, gives a call its packets' flag and one of the two LL buffers.
 *
 * Two buffers are enough: a rank writes to one again two calls later. By then it has every rank's
 * header of the call in between, and a rank completes a header only after its previous call. */
#pragma once

#include "kernels/protocol/wait.h"

MSCC_FN mscc_ll_buffer *mscc_ll_buffer_of(const mscc_team *team, uint32_t rank) {
    return (mscc_ll_buffer *)(team->call->route[rank].scratch + team->ll_buffer_at);
}

/* The scratch of this rank that `sender` writes to. */
MSCC_FN char *mscc_inbox(const mscc_team *team, uint32_t sender) {
    const mscc_call *call = team->call;
    const bool in_other = team->spec.level == MSCC_RAGGED && call->in_other >> sender & 1;
    return in_other ? call->other_scratch : call->own.scratch;
}

MSCC_FN mscc_ll_buffer *mscc_ll_buffer_from(const mscc_team *team, uint32_t sender) {
    return (mscc_ll_buffer *)(mscc_inbox(team, sender) + team->ll_buffer_at);
}

MSCC_FN const mscc_packet *mscc_signal_from(const mscc_team *team, uint32_t sender) {
    return &mscc_ll_buffer_from(team, sender)->signal[team->index][sender];
}

/* The teams' shares add up to MSCC_EPOCH_UNIT, so a counter's quotient changes with the last of
 * them, and all teams of a call read the same number whatever the size of the grid. */
MSCC_FN uint64_t mscc_epoch_share(const mscc_team *team) {
    return team->index == 0 ? MSCC_EPOCH_UNIT + 1u - team->call->teams : 1;
}

/* Adds to one of the state's counters, and returns its earlier value. An atomic addition costs the
 * host as much as a short sum, and a lone team there needs none. */
MSCC_FN uint64_t mscc_count(const mscc_team *team, uint64_t *counter, uint64_t value) {
    if (mscc_lanes() > 1 || team->call->teams > 1) return mscc_add(counter, value);
    const uint64_t earlier = mscc_load_relaxed(counter);
    mscc_store_relaxed(counter, earlier + value);
    return earlier;
}

/* On a GPU the leader is in the last warp but one, so its loads overlap the control warp's. */
MSCC_FN bool mscc_is_leader(void) {
    return mscc_lane() == (mscc_lanes() > 64 ? mscc_lanes() - 64 : 0);
}

/* For a `pre_entered` call, this only reads back the epoch that an earlier kernel claimed. */
MSCC_FN mscc_epoch mscc_claim_epoch(const mscc_team *team, bool pre_entered) {
    mscc_state *state = team->call->state;
    mscc_epoch epoch = {0, 0, 0};
    if (!mscc_is_leader()) return epoch;
    epoch.entered = pre_entered ? mscc_load_relaxed(&state->left)
                                : mscc_count(team, &state->entered, mscc_epoch_share(team));
    const mscc_ll16 both = mscc_ll16_load(&state->left);
    epoch.left = both.low;
    epoch.failed = both.high;
    return epoch;
}

/* Whether the communicator had already failed, or another call was still running. */
MSCC_FN bool mscc_is_refused(mscc_epoch epoch) {
    return (epoch.failed | (epoch.entered ^ epoch.left) / MSCC_EPOCH_UNIT) != 0;
}

/* Reading these again, after work that needs all of a GPU's registers, keeps them out of those. */
MSCC_FN void mscc_recall_epoch(mscc_team *team) {
    team->flag = team->shared->flag;
    team->ll_buffer_at = team->shared->ll_buffer_at;
}

/* Shares the epoch with all lanes. False if the call is refused. */
MSCC_FN bool mscc_enter(mscc_team *team, mscc_epoch epoch) {
    mscc_team_shared *shared = team->shared;
    bool refused = false;
    if (mscc_is_leader()) {
        const uint32_t number = (uint32_t)(epoch.entered / MSCC_EPOCH_UNIT);
        shared->epoch = epoch;
        shared->flag = number % MSCC_FLAG_PERIOD + 1;
        shared->ll_buffer_at =
            MSCC_DOORBELL_BYTES + number % 2 * team->call->layout.ll_buffer_bytes;
        refused = mscc_is_refused(epoch);
    }
    team->failed = mscc_any_of(team, refused);
    mscc_recall_epoch(team);
    return !team->failed;
}

MSCC_COLD void mscc_report_refusal(const mscc_call *call, mscc_epoch epoch) {
    if (!mscc_is_leader() || !mscc_is_refused(epoch)) return;
    mscc_report(call, epoch.entered / MSCC_EPOCH_UNIT,
                epoch.failed ? MSCC_FAULT_ABORTED : MSCC_FAULT_OVERLAP, call->rank);
}

/* For a team that entered while the call before it could still be running, once that should be
 * over. The other lanes learn the answer with the next mscc_sync. */
MSCC_FN void mscc_check_epoch(mscc_team *team) {
    if (!mscc_is_leader()) return;
    const mscc_ll16 both = mscc_ll16_load(&team->call->state->left);
    const mscc_epoch epoch = {team->shared->epoch.entered, both.low, both.high};
    if (MSCC_USUALLY(!mscc_is_refused(epoch))) return;
    mscc_report_refusal(team->call, epoch);
    team->failed = true;
}
