/* What the steps that wait for other nodes share. */
#pragma once

#include "kernels/args/internode.h"
#include "kernels/protocol/wait.h"

/* Whom a step may wait for, and where it reports. */
typedef struct mscc_partners {
    const mscc_call *call;
    const mscc_net_staging_state *state;
    mscc_status_block *status_block;
    const mscc_net_peer *partner;
} mscc_partners;

/* True, on all its lanes, for the last team through. It has seen all that the others did. */
MSCC_FN bool mscc_is_last_through(mscc_net_staging_state *state, mscc_phase phase, uint32_t teams) {
    uint64_t *through = &state->through[phase];
    mscc_any(false);
    const bool last = mscc_lane() == 0 && mscc_add_ordered(through, 1) + 1 == teams;
    if (last) mscc_store_relaxed(through, 0);
    return mscc_any(last);
}

/* Records this rank's first fault. The steps after this one see it, and output NaN. */
MSCC_COLD void mscc_report_exchange(mscc_partners step, uint32_t kind, uint32_t member,
                                    mscc_signature theirs) {
    const mscc_call *call = step.call;
    if (mscc_atomic_exchange(&call->state->failed, MSCC_FAILED) == MSCC_FAILED) return;
    const mscc_fault fault = {
        kind, 0,          {step.partner[member].expects, call->signature.kind}, theirs, member, 0,
        0,    MSCC_IN_USE};
    mscc_store_relaxed(&step.status_block->ranks[member], step.partner[member].rank);
    mscc_write_fault(step.status_block, fault);
}

/* As mscc_look_for_faults. The rail peers change from step to step, so we tell the host their
 * ranks, and it answers with those that have gone. */
MSCC_COLD uint32_t mscc_look_for_partners(mscc_partners step, uint32_t missing, uint32_t gone) {
    mscc_status_block *status_block = step.status_block;
    if (mscc_load_relaxed(&step.call->state->failed) != 0) return MSCC_GIVE_UP;
    uint32_t culprit = 0, now_gone = MSCC_HAS_LOOKED;
    MSCC_FOR_RANKS (member, missing) {
        const uint64_t rank = step.partner[member].rank;
        mscc_store_relaxed(&status_block->ranks[member], rank);
        now_gone |= (uint32_t)(mscc_load_acquire(&status_block->gone_ranks[member]) == rank + 1)
                    << member;
        if (gone >> member & 1) culprit = member;
    }
    mscc_fence();
    const mscc_fault_kind fault =
        mscc_check_status_block(status_block, mscc_load_relaxed(&step.state->exchanges),
                                step.call->signature.kind, missing, &gone);
    if (fault == MSCC_FAULT_NONE) return now_gone;
    mscc_report_exchange(step, fault, culprit, step.call->signature);
    return MSCC_GIVE_UP;
}
