/* The waits and checks of users' channels. They report as a collective's do: see wait.h. */
#pragma once

#include "kernels/args/semaphore.h"
#include "kernels/protocol/status_block.h"

/* Records the first fault, and returns false. */
MSCC_COLD bool mscc_refuse(mscc_channel_status *channel_status, uint32_t fault_kind,
                           uint64_t offset, uint64_t bytes, uint64_t size) {
    if (mscc_load_relaxed(&channel_status->failed) != 0 ||
        mscc_atomic_exchange(&channel_status->failed, 1) != 0)
        return false;
    const mscc_fault fault = {fault_kind, offset,     {bytes, MSCC_AWAITS_SIGNAL}, {size, 0}, 0, 0,
                              0,          MSCC_IN_USE};
    mscc_write_fault(&channel_status->status_block, fault);
    mscc_hold_stream(&channel_status->status_block, MSCC_IN_USE);
    return false;
}

MSCC_FN bool mscc_is_usable(const mscc_semaphore_handle *semaphore) {
    return mscc_has_layout(semaphore->layout, &semaphore->channel_status->status_block);
}

MSCC_FN bool mscc_fits(const mscc_semaphore_handle *semaphore, mscc_span span, uint64_t offset,
                       uint64_t bytes) {
    if (!mscc_is_usable(semaphore)) return false;
    if (MSCC_USUALLY(offset <= span.bytes && bytes <= span.bytes - offset)) return true;
    mscc_refuse(semaphore->channel_status, MSCC_FAULT_RANGE, offset, bytes, span.bytes);
    return false;
}

MSCC_FN bool mscc_has_packet(const mscc_semaphore_handle *semaphore, mscc_span span,
                             uint64_t index) {
    if (!mscc_is_usable(semaphore)) return false;
    const bool aligned = (uint64_t)span.data % sizeof(mscc_packet) == 0;
    if (MSCC_USUALLY(aligned && index < span.bytes / sizeof(mscc_packet))) return true;
    mscc_refuse(semaphore->channel_status, aligned ? MSCC_FAULT_RANGE : MSCC_FAULT_UNALIGNED,
                index * sizeof(mscc_packet), sizeof(mscc_packet), span.bytes);
    return false;
}

/* Returns whether the peer has gone, or MSCC_GIVE_UP. Waits have no call number, so the moment when
 * one became slow stands for it. A proxy notices by itself that a peer has gone. */
MSCC_COLD uint32_t mscc_look_for_channel_faults(mscc_channel_status *channel_status, uint32_t what,
                                                int64_t since, uint32_t gone) {
    if (what == MSCC_AWAITS_PROXY) gone &= MSCC_HAS_LOOKED;
    const mscc_fault_kind fault =
        mscc_check_status_block(&channel_status->status_block, (uint64_t)since, what, 1, &gone);
    if (fault == MSCC_FAULT_NONE) return gone;
    mscc_refuse(channel_status, fault, 0, 0, 0);
    return MSCC_GIVE_UP;
}

/* After a poll that found nothing. False if the wait must give up. */
MSCC_FN bool mscc_wait_on(const mscc_semaphore_handle *semaphore, uint32_t what, uint32_t *doorbell,
                          mscc_spin *spin) {
    if (!MSCC_RARELY(mscc_pause(doorbell, spin))) return true;
    spin->gone = mscc_look_for_channel_faults(semaphore->channel_status, what,
                                              mscc_slow_since(spin), spin->gone);
    return spin->gone != MSCC_GIVE_UP;
}
