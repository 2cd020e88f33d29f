/* No wait is endless. Every polling loop now and then calls mscc_check_status_block, which tells
 * the service thread what it awaits and obeys the abort word. That thread keeps the time, since a
 * deadline in the arguments would be frozen into a graph. */
#pragma once

#include "kernels/prims/basics.h"
#include "kernels/protocol/status_block.h"

/* Records a collective's fault for the host, if it is this rank's first. Only a mismatch has a
 * `count` of its own and `theirs`. */
MSCC_FN void mscc_report_with(const mscc_call *call, uint64_t number, uint32_t kind, uint32_t peer,
                              uint64_t count, mscc_signature theirs) {
    if (mscc_atomic_exchange(&call->state->failed, MSCC_FAILED) == MSCC_FAILED) return;
    const mscc_fault fault = {kind, number,     {count, call->signature.kind}, theirs, peer, 0,
                              0,    MSCC_IN_USE};
    mscc_write_fault(&call->control->status_block, fault);
}

MSCC_COLD void mscc_report(const mscc_call *call, uint64_t number, uint32_t kind, uint32_t peer) {
    mscc_report_with(call, number, kind, peer, call->signature.count, call->signature);
}

/* Returns the ranks that have gone, or MSCC_GIVE_UP. */
MSCC_COLD uint32_t mscc_look_for_faults(const mscc_call *call, uint64_t number, uint32_t missing,
                                        uint32_t gone) {
    if (mscc_load_relaxed(&call->state->failed) != 0) return MSCC_GIVE_UP;
    const mscc_fault_kind fault = mscc_check_status_block(&call->control->status_block, number,
                                                          call->signature.kind, missing, &gone);
    if (fault == MSCC_FAULT_NONE) return gone;
    uint32_t culprit = 0;
    MSCC_FOR_RANKS (peer, missing & gone) culprit = peer;
    mscc_report(call, number, fault, culprit);
    return MSCC_GIVE_UP;
}

/* Follows an mscc_pause that says to look for faults. False once this lane has given up. */
MSCC_FN bool mscc_may_wait_on(mscc_team *team, mscc_spin *spin, uint32_t missing) {
    spin->gone = mscc_look_for_faults(team->call, mscc_number(team), missing, spin->gone);
    team->failed |= spin->gone == MSCC_GIVE_UP;
    return !team->failed;
}

/* Both of those, after a poll that found nothing from the ranks of `missing`. */
MSCC_FN bool mscc_keep_waiting(mscc_team *team, mscc_spin *spin, uint32_t missing) {
    return !MSCC_RARELY(mscc_pause(team->call->own.scratch, spin)) ||
           mscc_may_wait_on(team, spin, missing);
}

/* mscc_any, also in a single-word kernel, whose control warp reaches it by another code path. */
MSCC_FN bool mscc_any_of(const mscc_team *team, bool mine) {
    return team->spec.level == MSCC_SINGLE_WORD ? mscc_any_apart(mine) : mscc_any(mine);
}

/* Waits for all lanes of the team. False, on all of them, if any has given up. */
MSCC_FN bool mscc_sync(mscc_team *team) {
    team->failed = mscc_any_of(team, team->failed);
    return !team->failed;
}
