/* A barrier among the teams that have the same number on each rank. */
#pragma once

#include "kernels/protocol/header.h"

MSCC_FN void mscc_send_signal(const mscc_team *team, uint32_t peer, uint32_t step, bool wrote) {
    mscc_packet *signal = &mscc_ll_buffer_of(team, peer)->signal[team->index][team->call->rank];
    if (wrote) {
        mscc_store_release(signal, mscc_pack(step, team->flag));
    } else {
        mscc_store_after_reads(signal, mscc_pack(step, team->flag));
    }
}

/* These two are for the control warp's lanes. */
MSCC_FN void mscc_signal_peers(const mscc_team *team, uint32_t peers, uint32_t step, bool wrote) {
    MSCC_FOR_PEERS (peer, team) {
        if (peers >> peer & 1) mscc_send_signal(team, peer, step, wrote);
    }
    mscc_notify(team->call, peers);
}

MSCC_FN void mscc_await_barrier(mscc_team *team, uint32_t peers, uint32_t step) {
    const mscc_call *call = team->call;
    mscc_spin spin = mscc_new_spin();
    uint32_t missing;
    do {
        missing = 0;
        MSCC_FOR_PEERS (peer, team) {
            if (!(peers >> peer & 1)) continue;
            const mscc_packet signal = mscc_load_acquire(mscc_signal_from(team, peer));
            if (mscc_flag_of(signal) != team->flag || (uint32_t)signal < step) {
                missing |= 1u << peer;
            } else if (MSCC_RARELY((uint32_t)signal == MSCC_POISON)) {
                mscc_report(call, mscc_number(team), MSCC_FAULT_POISONED, peer);
                team->failed = true;
                return;
            }
        }
    } while (missing != 0 && mscc_keep_waiting(team, &spin, missing));
}

/* Barrier number `step` of this call, from 1, with the same team of each rank in `peers`. After the
 * next mscc_sync each knows that the other has finished its reads and, if it `wrote` data for
 * peers, sees that data: this sync orders all lanes before the signals, each signal pairs with a
 * peer's acquire, and the next sync extends those to all lanes. */
MSCC_FN void mscc_peer_barrier(mscc_team *team, uint32_t peers, uint32_t step, bool wrote) {
    if (!mscc_sync(team) || !mscc_in_control_warp()) return;
    peers &= ~mscc_self(team->call);
    mscc_signal_peers(team, peers, step, wrote);
    mscc_await_barrier(team, peers, step);
}
