/* What a wait tells the service thread, and reads from it. */
#pragma once

#include "kernels/prims/basics.h"

MSCC_FN void mscc_write_fault(mscc_status_block *status_block, mscc_fault fault) {
    status_block->fault.number = fault.number;
    status_block->fault.ours = fault.ours;
    status_block->fault.theirs = fault.theirs;
    status_block->fault.peer = fault.peer;
    status_block->fault.our_tag = fault.our_tag;
    status_block->fault.their_tag = fault.their_tag;
    status_block->fault.ticket = fault.ticket;
    mscc_store_release(&status_block->fault.kind, fault.kind);
}

/* Beside the ranks that have gone: this is not the wait's first check. */
#define MSCC_HAS_LOOKED (1u << MSCC_MAX_RANKS)

/* Says that call `number` is waiting for the ranks of `missing`, and returns why it should give up,
 * if it should. A peer that has gone may have left all that we need, so its departure is a fault
 * only if a poll that was made after we learnt of it has found nothing: `*gone` carries that
 * knowledge from one check to the next. It is 0 for a new wait, which counts as progress. */
MSCC_FN mscc_fault_kind mscc_check_status_block(mscc_status_block *status_block, uint64_t number,
                                                uint32_t kind, uint32_t missing, uint32_t *gone) {
    if (mscc_load_relaxed(&status_block->abort) != 0) return MSCC_FAULT_ABORTED;
    if (missing & *gone) return MSCC_FAULT_GONE;
    if (!(*gone & MSCC_HAS_LOOKED)) mscc_store_relaxed(&status_block->progressed, 1);
    mscc_store_relaxed(&status_block->waiting_kind, kind);
    MSCC_FOR_RANKS (peer, missing) {
        mscc_store_relaxed(&status_block->awaited[peer], number + 1);
    }
    *gone = (uint32_t)mscc_load_acquire(&status_block->gone) | MSCC_HAS_LOOKED;
    return MSCC_FAULT_NONE;
}

/* For one lane of a team that has given up. Its kernel, and so its stream, goes on only once the
 * program has been told: see comm/stream_holds.h. */
MSCC_COLD void mscc_hold_stream(mscc_status_block *status_block, uint64_t ticket) {
    mscc_spin spin = mscc_new_spin();
    uint32_t doorbell = 0; /* nobody rings it */
    for (uint64_t least;
         (least = mscc_load_relaxed(&status_block->holds_from)) != 0 && least <= ticket;) {
        mscc_store_relaxed(&status_block->held, ticket);
        while (!mscc_pause(&doorbell, &spin)) continue;
    }
}

#define MSCC_GIVE_UP 0xffffffffu

MSCC_COLD void mscc_refuse_layout(mscc_status_block *status_block) {
    const mscc_fault fault = {MSCC_FAULT_LAYOUT, MSCC_LAYOUT_VERSION, {0, 0}, {0, 0}, 0, 0, 0,
                              MSCC_IN_USE};
    mscc_write_fault(status_block, fault);
    mscc_hold_stream(status_block, MSCC_IN_USE);
}

/* Whether a handle is from a library with this kernel's layout. If not, it fails the communicator.
 */
MSCC_FN bool mscc_has_layout(uint64_t layout, mscc_status_block *status_block) {
    if (MSCC_USUALLY(layout == MSCC_LAYOUT_VERSION)) return true;
    mscc_refuse_layout(status_block);
    return false;
}
