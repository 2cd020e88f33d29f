/* Where a team's staging slots lie. kernels/algorithms/staged.h says how they are used. */
#pragma once

#include "kernels/prims/basics.h"

/* A GPU starts early only on host memory, which its special kernels do not serve. */
MSCC_FN bool mscc_is_early(const mscc_team *team) {
    return (mscc_lanes() == 1 || !mscc_is_full(team)) && team->call->early;
}

/* The offset, in any rank's scratch, of what this team posts there for `receiver` in `step`. */
MSCC_FN uint64_t mscc_slot(const mscc_team *team, uint32_t step, uint32_t receiver) {
    const mscc_call *call = team->call;
    const uint32_t set = mscc_is_early(team) && step == 0 ? team->flag % 2 - 2 : step % 2;
    const uint32_t slot = (team->index * 2 + set) * call->world + receiver;
    return call->layout.staging_at + slot * call->layout.staging_slot;
}

MSCC_FN char *mscc_own_slot(const mscc_team *team, uint32_t step, uint32_t receiver) {
    return team->call->own.scratch + mscc_slot(team, step, receiver);
}

/* The slot in which any rank posts for `receiver`. A range that all get is posted once. */
MSCC_FN uint32_t mscc_slot_for(const mscc_call *call, uint32_t receiver) {
    return call->same_send ? 0 : receiver;
}
