/* Every call begins with a header from each rank to each: its signature, and where the receiver
 * has mapped its tensors. So ranks that disagree get an error instead of a wrong result.
 *
 * What every collective does, whatever its algorithm:
 *
 *   mscc_claim_epoch    start fetching the call's epoch (epoch.h)
 *   mscc_enter          share it with all lanes; loads in between overlap the fetch
 *   mscc_send_header    team 0 does, to every rank
 *   mscc_wait_headers   every team checks all headers
 *   mscc_peer_barrier   as often as the algorithm needs (barrier.h)
 *   mscc_finish         count the call, or give up in a way that peers notice (finish.h) */
#pragma once

#include "kernels/prims/arithmetic.h"
#include "kernels/protocol/epoch.h"
#include "kernels/protocol/tallies.h"

#define MSCC_POISON 0xffffffffu      /* no signature's kind, and no step */
#define MSCC_ALL_MAPPED (1ull << 32) /* beside the kind: all of this rank's ranges are mapped */
#define MSCC_BALANCE_AT 33           /* and above that, what fits of mscc_call.balance */

/* What a header has beside a signature. */
typedef struct mscc_header_extras {
    bool per_pair, addresses, factor;
} mscc_header_extras;

MSCC_FN uint64_t mscc_count_for(const mscc_call *call, bool per_pair, uint64_t route_bytes) {
    return per_pair ? route_bytes >> call->element_shift : call->signature.count;
}

MSCC_FN uint64_t mscc_factor_bits(const mscc_call *call) {
    return call->factor_at ? mscc_read_factor(call->dtype, call->factor_at) : call->factor;
}

MSCC_FN bool mscc_sends_header(const mscc_team *team) {
    return mscc_in_control_warp() & (team->index == 0);
}

/* Whether this call zeroes its LL buffer at its end, so that no flag survives until it repeats. */
MSCC_FN bool mscc_wipes(const mscc_team *team) {
    return team->flag >= MSCC_FLAG_PERIOD - 1;
}

/* Where ranks share a GPU, the last team of a kernel to enter tells all ranks that all its blocks
 * have started. No rank waits for that, since teams may have to run in waves, so it could come
 * after a wipe. */
MSCC_FN void mscc_announce_start(const mscc_team *team) {
    const mscc_call *call = team->call;
    if (mscc_lanes() == 1 || !mscc_in_control_warp()) return;
    const uint64_t entered = team->shared->epoch.entered + mscc_epoch_share(team);
    if ((entered % MSCC_EPOCH_UNIT != 0) | !call->announces | call->pre_entered | mscc_wipes(team))
        return;
    MSCC_FOR_PEERS (peer, team) {
        mscc_store_relaxed(mscc_ll_buffer_of(team, peer)->header[call->rank][MSCC_HDR_STARTED],
                           mscc_pack(0, team->flag));
    }
}

/* These three are for the lanes of mscc_sends_header. The fields that begin a header mean nothing
 * without its end, so they may go while this rank's previous call is still running. */
MSCC_FN void mscc_begin_header(mscc_team *team, mscc_header_extras extras) {
    const mscc_call *call = team->call;
    MSCC_FOR_PEERS (peer, team) {
        mscc_packet(*fields)[2] = mscc_ll_buffer_of(team, peer)->header[call->rank];
        const uint64_t count = mscc_count_for(call, extras.per_pair, call->route[peer].send_bytes);
        mscc_ll16_store(fields[MSCC_HDR_COUNT], mscc_ll16_of(count, team->flag));
        if (!extras.addresses) continue;
        mscc_ll16_store(fields[MSCC_HDR_SEND],
                        mscc_ll16_of(team->shared->peer_ptr[0][peer], team->flag));
        mscc_ll16_store(fields[MSCC_HDR_RECV],
                        mscc_ll16_of(team->shared->peer_ptr[1][peer], team->flag));
    }
}

MSCC_FN void mscc_end_header(mscc_team *team, mscc_header_extras extras, bool all_mapped) {
    const mscc_call *call = team->call;
    const uint64_t balance = extras.per_pair ? call->balance : 0;
    const uint64_t kind =
        call->signature.kind | (all_mapped ? MSCC_ALL_MAPPED : 0) | balance << MSCC_BALANCE_AT;
    MSCC_FOR_PEERS (peer, team) {
        mscc_packet(*fields)[2] = mscc_ll_buffer_of(team, peer)->header[call->rank];
        if (extras.factor) {
            mscc_ll16_store(fields[MSCC_HDR_FACTOR],
                            mscc_ll16_of(mscc_factor_bits(call), team->flag));
        }
        mscc_ll16_store_on_entry(fields[MSCC_HDR_KIND], mscc_ll16_of(kind, team->flag));
    }
}

MSCC_FN void mscc_send_header(mscc_team *team, mscc_header_extras extras, bool all_mapped) {
    mscc_begin_header(team, extras);
    mscc_end_header(team, extras, all_mapped);
}

MSCC_FN const mscc_packet *mscc_field(const mscc_team *team, uint32_t peer, uint32_t field) {
    return mscc_ll_buffer_from(team, peer)->header[peer][field];
}

/* Waits for the peer's whole signature, so that the message can show both sides. */
MSCC_COLD void mscc_report_mismatch(mscc_team team, uint32_t peer) {
    const mscc_call *call = team.call;
    mscc_spin spin = mscc_new_spin();
    mscc_ll16 kind, count;
    bool poisoned, whole;
    do {
        kind = mscc_ll16_load(mscc_field(&team, peer, MSCC_HDR_KIND));
        count = mscc_ll16_load(mscc_field(&team, peer, MSCC_HDR_COUNT));
        poisoned = kind.low == mscc_pack(MSCC_POISON, team.flag);
        whole = poisoned || (mscc_ll16_has(kind, team.flag) && mscc_ll16_has(count, team.flag));
    } while (!whole && mscc_keep_waiting(&team, &spin, 1u << peer));
    const uint64_t ours = mscc_count_for(call, call->per_pair, call->route[peer].recv_bytes);
    const mscc_signature theirs = {mscc_ll16_data(count), (uint32_t)kind.low};
    if (!whole) return;
    mscc_report_with(call, mscc_number(&team), poisoned ? MSCC_FAULT_POISONED : MSCC_FAULT_MISMATCH,
                     peer, ours, theirs);
}

/* Only the receiver of a pair sees that their sizes differ. The others see that the balances do not
 * add up, and wait for the group's error instead of returning a result. */
MSCC_COLD void mscc_await_comm_error(mscc_team team) {
    mscc_spin spin = mscc_new_spin();
    while (!team.failed && mscc_keep_waiting(&team, &spin, mscc_everyone(team.call))) continue;
}

/* Saves one field of a peer's header in shared state. 0 if it has arrived. */
MSCC_FN uint32_t mscc_read_field(mscc_team *team, uint32_t peer, uint32_t field, mscc_ll16 said) {
    team->shared->peer_header[field][peer] = mscc_ll16_data(said);
    return mscc_ll16_lacks(said, team->flag);
}

typedef struct mscc_polled_header {
    bool whole; /* or else some of it is still to come, and the rest means nothing */
    uint32_t balance, peer_flags;
} mscc_polled_header;

/* Polls once for a peer's header, and checks it. */
MSCC_FN mscc_polled_header mscc_poll_header(mscc_team *team, mscc_header_extras extras,
                                            bool to_starts, uint32_t peer) {
    const mscc_call *call = team->call;
    const mscc_ll16 none = {0, 0};
    const mscc_ll16 count = mscc_ll16_load(mscc_field(team, peer, MSCC_HDR_COUNT));
    const mscc_ll16 send =
        extras.addresses ? mscc_ll16_load(mscc_field(team, peer, MSCC_HDR_SEND)) : none;
    const mscc_ll16 recv =
        extras.addresses ? mscc_ll16_load(mscc_field(team, peer, MSCC_HDR_RECV)) : none;
    const mscc_ll16 factor =
        extras.factor ? mscc_ll16_load(mscc_field(team, peer, MSCC_HDR_FACTOR)) : none;
    const mscc_packet start = to_starts
                                  ? mscc_load_relaxed(mscc_field(team, peer, MSCC_HDR_STARTED))
                                  : mscc_pack(0, team->flag);
    const mscc_ll16 kind = mscc_ll16_load_acquire(mscc_field(team, peer, MSCC_HDR_KIND));
    const mscc_polled_header nothing = {false, 0, 0};
    if (!mscc_ll16_has(kind, team->flag)) return nothing;
    const uint64_t expected = mscc_count_for(call, extras.per_pair, call->route[peer].recv_bytes);
    const bool counts_differ =
        mscc_ll16_has(count, team->flag) & (mscc_ll16_data(count) != expected);
    const bool kinds_differ = (uint32_t)kind.low != call->signature.kind;
    if (MSCC_RARELY(kinds_differ | counts_differ)) {
        mscc_report_mismatch(*team, peer);
        team->failed = true;
    }
    uint32_t lacks = mscc_ll16_lacks(count, team->flag);
    if (extras.addresses) {
        lacks |= mscc_read_field(team, peer, MSCC_HDR_SEND, send);
        lacks |= mscc_read_field(team, peer, MSCC_HDR_RECV, recv);
    }
    if (extras.factor) lacks |= mscc_read_field(team, peer, MSCC_HDR_FACTOR, factor);
    const uint64_t said = mscc_ll16_data(kind);
    const uint32_t peer_flags = (said & MSCC_ALL_MAPPED ? 0u : MSCC_UNMAPPED) +
                                ((send.low | recv.low) % MSCC_VECTOR == 0 ? 0u : MSCC_UNALIGNED) +
                                (mscc_flag_of(start) == team->flag ? 0u : MSCC_UNSTARTED);
    const mscc_polled_header header = {lacks == 0, (uint32_t)(said >> MSCC_BALANCE_AT << 1),
                                       peer_flags};
    return header;
}

MSCC_FN void mscc_time_wait(const mscc_call *call, uint32_t ranks, int64_t nanoseconds) {
    MSCC_FOR_RANKS (peer, ranks)
        mscc_tally(&call->state->tallies.waited[peer], (uint64_t)nanoseconds);
}

/* Waits for all headers. Other lanes see any failure, and the saved fields, after the next
 * mscc_sync. Returns the flags of this lane's peers. `to_starts` is for a kernel that may let
 * dependents launch: it also polls for mscc_announce_start, which usually takes a poll or two. */
MSCC_FN uint32_t mscc_wait_peer_flags(mscc_team *team, mscc_header_extras extras, bool to_starts) {
    if (!mscc_in_control_warp()) return 0;
    to_starts &= mscc_lanes() > 1 && team->call->announces;
    uint32_t spare_looks = 2;
    mscc_spin spin = mscc_new_spin();
    uint32_t missing = 0, balances, peer_flags;
    do {
        const uint32_t awaited = missing;
        missing = balances = peer_flags = 0;
        MSCC_FOR_PEERS (peer, team) {
            const mscc_polled_header header = mscc_poll_header(team, extras, to_starts, peer);
            missing |= (uint32_t)!header.whole << peer;
            balances += header.balance;
            peer_flags += header.peer_flags;
        }
        if (mscc_was_slow(team, &spin, awaited & ~missing))
            mscc_time_wait(team->call, awaited & ~missing, mscc_slow_for(&spin));
    } while (!team->failed && (missing != 0 ? mscc_keep_waiting(team, &spin, missing)
                                            : peer_flags >= MSCC_UNSTARTED && spare_looks-- != 0));
    /* Wakes peers for our header and first packets. None can go on before it has all headers, and
     * by now our stores have drained, which the notification's fence has to wait for. */
    mscc_notify(team->call, mscc_everyone(team->call));
    if (extras.per_pair && MSCC_RARELY(mscc_sum_over_peers(balances) != 0)) {
        mscc_await_comm_error(*team);
        team->failed = true;
    }
    return peer_flags;
}

/* Loads of one line of host memory go one after another, at a microsecond each. So there team 0
 * checks the headers, and the others wait for its word in the GPU's own memory. */
MSCC_COLD bool mscc_await_team_0(mscc_team team) {
    mscc_spin spin = mscc_new_spin();
    while (mscc_load_acquire(&team.call->state->checked) != mscc_number(&team) + 1 &&
           mscc_keep_waiting(&team, &spin, 0)) {
        continue;
    }
    return !team.failed;
}

/* For one lane of team 0, after an mscc_sync that has followed the headers. */
MSCC_FN void mscc_release_other_teams(const mscc_team *team) {
    mscc_store_release(&team->call->state->checked, mscc_number(team) + 1);
    mscc_notify(team->call, mscc_self(team->call));
}

MSCC_FN void mscc_wait_headers(mscc_team *team, mscc_header_extras extras) {
    mscc_wait_peer_flags(team, extras, false);
}

/* Lets dependents launch (PDL) if the control warp's `peer_flags` show that all teams of all ranks
 * are running: the call then needs no more room on any GPU. */
MSCC_FN void mscc_allow_dependents(const mscc_team *team, uint32_t peer_flags) {
    if (!mscc_in_control_warp()) return;
    const uint32_t against = mscc_sum_over_peers(peer_flags / MSCC_UNSTARTED + team->failed);
    if ((against == 0) & team->call->overlaps) mscc_launch_dependents();
}

MSCC_FN void mscc_wait_headers_and_launch(mscc_team *team, mscc_header_extras extras) {
    mscc_allow_dependents(team, mscc_wait_peer_flags(team, extras, true));
}
