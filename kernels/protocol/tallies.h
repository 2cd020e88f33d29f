/* Counts what the host cannot see. No team waits for these additions. */
#pragma once

#include "kernels/prims/basics.h"

/* For one lane of a kernel. */
MSCC_FN void mscc_count_replay(const mscc_call *call) {
    if (call->replayed == 0) return;
    mscc_tally(&call->state->tallies.replayed_calls, 1);
    mscc_tally(&call->state->tallies.replayed_bytes, call->replayed - 1);
}

/* Follows each poll of a wait for several ranks, of which those of `arrived` have just ended it.
 * True if this team should add the wait's time to theirs: the first few polls are not timed, and
 * team 0 counts for all. */
MSCC_FN bool mscc_was_slow(const mscc_team *team, mscc_spin *spin, uint32_t arrived) {
    mscc_start_clock(spin);
    return MSCC_RARELY(spin->since != 0) && arrived != 0 && team->index == 0;
}
