/* What the kernels that wait for other nodes share. */
#pragma once

#include "kernels/args/internode.h"
#include "kernels/protocol/wait.h"

/* Whom a wait may be for, by the bits of its masks, and where it reports. */
typedef struct mscc_partners {
    const mscc_call *call;
    const mscc_net_access *net;
    const uint16_t *ranks;
} mscc_partners;

/* True, on all its lanes, for the last team through. It has seen all that the others did. */
MSCC_FN bool mscc_is_last_through(uint64_t *through, uint32_t teams) {
    mscc_any(false);
    const bool last = mscc_lane() == 0 && (teams == 1 || mscc_add_ordered(through, 1) + 1 == teams);
    if (last && teams != 1) mscc_store_relaxed(through, 0);
    return mscc_any(last);
}

/* Records this rank's first fault. Only a mismatch has a `count` of its own and `theirs`. */
MSCC_COLD void mscc_report_partner(mscc_partners partners, uint32_t kind, uint32_t member,
                                   uint64_t count, mscc_signature theirs) {
    const mscc_call *call = partners.call;
    mscc_status_block *status_block = partners.net->status_block;
    if (mscc_atomic_exchange(&call->state->failed, MSCC_FAILED) == MSCC_FAILED) return;
    const mscc_fault fault = {kind, 0,          {count, call->signature.kind}, theirs, member, 0,
                              0,    MSCC_IN_USE};
    mscc_store_relaxed(&status_block->ranks[member], partners.ranks[member]);
    mscc_write_fault(status_block, fault);
}

/* False, with a fault reported, unless `header` has the call's kind and `count`. */
MSCC_FN bool mscc_check_partner(mscc_partners partners, uint32_t member, const void *header,
                                uint64_t count) {
    const mscc_ll16 said = mscc_ll16_load((const mscc_packet *)header);
    if (said.low == count && said.high == partners.call->signature.kind) return true;
    const mscc_signature theirs = {said.low, (uint32_t)said.high};
    mscc_report_partner(partners, MSCC_FAULT_MISMATCH, member, count, theirs);
    return false;
}

/* As mscc_look_for_faults. The partners change from wait to wait, so we tell the host their ranks,
 * and it answers with those that have gone. */
MSCC_COLD uint32_t mscc_look_for_partners(mscc_partners partners, uint64_t number, uint32_t missing,
                                          uint32_t gone) {
    const mscc_call *call = partners.call;
    mscc_status_block *status_block = partners.net->status_block;
    if (mscc_load_relaxed(&call->state->failed) != 0) return MSCC_GIVE_UP;
    uint32_t culprit = 0, now_gone = MSCC_HAS_LOOKED;
    MSCC_FOR_RANKS (member, missing) {
        const uint64_t rank = partners.ranks[member];
        mscc_store_relaxed(&status_block->ranks[member], rank);
        now_gone |= (uint32_t)(mscc_load_acquire(&status_block->gone_ranks[member]) == rank + 1)
                    << member;
        if (gone >> member & 1) culprit = member;
    }
    mscc_fence();
    const mscc_fault_kind fault =
        mscc_check_status_block(status_block, number, call->signature.kind, missing, &gone);
    if (fault == MSCC_FAULT_NONE) return now_gone;
    mscc_report_partner(partners, fault, culprit, call->signature.count, call->signature);
    return MSCC_GIVE_UP;
}

/* A wait of a team that polls for several things in turn. */
typedef struct mscc_idle {
    mscc_spin spin;
    int64_t timed;          /* how much of it has been counted */
    uint32_t partners_gone; /* as `gone` in the spin, which is for local ranks */
} mscc_idle;

MSCC_FN mscc_idle mscc_new_idle(void) {
    const mscc_idle idle = {mscc_new_spin(), 0, 0};
    return idle;
}

/* Follows each pause. Returns the nanoseconds that have passed since the last, apart from the first
 * few polls. */
MSCC_FN uint64_t mscc_time_idle(mscc_idle *idle) {
    mscc_start_clock(&idle->spin);
    const int64_t before = idle->timed;
    idle->timed = idle->spin.since == 0 ? 0 : mscc_slow_for(&idle->spin);
    return idle->timed > before ? (uint64_t)(idle->timed - before) : 0;
}

MSCC_FN void mscc_time_partners(mscc_partners partners, uint32_t missing, uint64_t nanoseconds) {
    if (nanoseconds == 0) return;
    MSCC_FOR_RANKS (member, missing)
        mscc_tally(&partners.net->waited[partners.ranks[member]], nanoseconds);
}
