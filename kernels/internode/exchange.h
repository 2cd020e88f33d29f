/* An exchange between nodes, as each of its teams runs it.
 *
 * Teams copy their tiles into the outgoing slots, and the last to finish posts one put with a
 * signal for each rail peer. Then each waits for the peers' messages, checks their signatures and
 * reduces or copies its tiles out. No team waits for another, so ranks need not agree on a grid. */
#pragma once

#include "kernels/internode/rail_peers.h"
#include "kernels/protocol/port.h"
#include "kernels/protocol/tallies.h"

MSCC_FN mscc_partners mscc_partners_of(const mscc_exchange *step) {
    const mscc_partners partners = {&step->call, step->state, step->status_block, step->partner};
    return partners;
}

MSCC_FN uint32_t mscc_other_members(const mscc_exchange *step) {
    return mscc_everyone(&step->call) & ~mscc_self(&step->call);
}

/* The number, at its staging buffer, of this phase's message. */
MSCC_FN uint64_t mscc_message_at(const mscc_exchange *step, mscc_phase phase, uint32_t member) {
    if (step->restarts) return 0;
    return mscc_load_relaxed(&step->state->messages[phase][step->partner[member].staging]);
}

MSCC_FN uint64_t mscc_slot_at(const mscc_exchange *step, uint32_t net_staging_at, mscc_phase phase,
                              uint64_t message) {
    const uint64_t slot =
        message % MSCC_NET_STAGING_SLOTS + (phase == MSCC_POSTS ? MSCC_NET_STAGING_SLOTS : 0);
    return net_staging_at + slot * step->slot_bytes;
}

/* The first of a slot's two words. */
MSCC_FN uint64_t mscc_net_staging_word(uint32_t staging, uint64_t message) {
    return 2 * ((uint64_t)staging * MSCC_NET_STAGING_SLOTS + message % MSCC_NET_STAGING_SLOTS);
}

MSCC_FN char *mscc_own_net_staging_slot(const mscc_exchange *step, mscc_phase phase,
                                        uint32_t member) {
    const uint64_t message = mscc_message_at(step, phase, member);
    return step->slots + mscc_slot_at(step, step->partner[member].at, phase, message);
}

MSCC_FN void mscc_exchange_post(mscc_team *team, const mscc_exchange *step) {
    const mscc_call *call = &step->call;
    const uint64_t at = (uint64_t)team->index * call->tile;
    MSCC_FOR_WARP_GROUPS (group, mscc_other_members(step)) {
        const mscc_route *route = &call->route[group.peer];
        if (at >= route->send_bytes) continue;
        char *slot = mscc_own_net_staging_slot(step, MSCC_POSTS, group.peer) + MSCC_SLOT_HEADER;
        mscc_copy(group, slot + at, route->send + at, mscc_clip(route->send_bytes, at, call->tile),
                  MSCC_UNSTAGED);
    }
    if (!mscc_is_last_through(step->state, MSCC_POSTS, call->teams)) return;
    MSCC_FOR_PEERS (member, team) {
        if (member == call->rank) continue;
        const mscc_net_peer *partner = &step->partner[member];
        const uint64_t message = mscc_message_at(step, MSCC_POSTS, member);
        const mscc_port_request request = {
            partner->rank,
            MSCC_NET_STAGING_REGION,
            mscc_slot_at(step, partner->at, MSCC_POSTS, message),
            mscc_slot_at(step, partner->their_at, MSCC_TAKES, message),
            MSCC_SLOT_HEADER + call->route[member].send_bytes,
            mscc_net_staging_word(partner->their_net_staging, message),
            mscc_net_staging_word(partner->staging, message) + 1,
            1};
        const mscc_ll16 header = {partner->says, call->signature.kind};
        mscc_ll16_store((mscc_packet *)(step->slots + request.from), header);
        mscc_store_relaxed(&step->state->messages[MSCC_POSTS][partner->staging], message + 1);
        mscc_port_post(&step->port, request);
    }
    mscc_port_nudge(&step->port);
}

MSCC_FN void mscc_time_partners(const mscc_exchange *step, uint32_t members, int64_t nanoseconds) {
    MSCC_FOR_RANKS (member, members)
        mscc_tally(&step->waited[step->partner[member].rank], (uint64_t)nanoseconds);
}

/* For the control warp. A rank may exit after its last call, so this also waits until its own
 * messages have left. */
MSCC_FN void mscc_await_partners(mscc_team *team, const mscc_exchange *step) {
    const mscc_call *call = &step->call;
    mscc_spin spin = mscc_new_spin();
    for (uint32_t missing = mscc_other_members(step);;) {
        uint32_t still = 0;
        MSCC_FOR_PEERS (member, team) {
            if (!(missing >> member & 1)) continue;
            const mscc_net_peer *partner = &step->partner[member];
            const uint64_t *words = &step->words[mscc_net_staging_word(
                partner->staging, mscc_message_at(step, MSCC_TAKES, member))];
            if (mscc_load_acquire(&words[0]) == 0 || mscc_load_acquire(&words[1]) == 0) {
                still |= 1u << member;
                continue;
            }
            const char *slot = mscc_own_net_staging_slot(step, MSCC_TAKES, member);
            const mscc_ll16 header = mscc_ll16_load((const mscc_packet *)slot);
            team->shared->scratch[member] = (uint64_t)slot + MSCC_SLOT_HEADER;
            if (header.low == partner->expects && header.high == call->signature.kind) continue;
            const mscc_signature theirs = {header.low, (uint32_t)header.high};
            mscc_report_exchange(mscc_partners_of(step), MSCC_FAULT_MISMATCH, member, theirs);
            team->failed = true;
            return;
        }
        if (mscc_was_slow(team, &spin, missing & ~still))
            mscc_time_partners(step, missing & ~still, mscc_slow_for(&spin));
        missing = still;
        if (missing == 0) return;
        if (!mscc_port_pause(&step->port, &spin)) continue;
        spin.gone = mscc_look_for_partners(mscc_partners_of(step), missing, spin.gone);
        team->failed = spin.gone == MSCC_GIVE_UP;
        if (team->failed) return;
    }
}

MSCC_FN void mscc_exchange_take(mscc_team *team, const mscc_exchange *step) {
    const mscc_call *call = &step->call;
    const uint64_t at = (uint64_t)team->index * call->tile;
    const uint64_t *slots = team->shared->scratch;
    if (mscc_in_control_warp()) mscc_await_partners(team, step);
    if (!mscc_sync(team)) return;
    if (call->pattern == MSCC_MOVE) {
        MSCC_FOR_WARP_GROUPS (group, mscc_other_members(step)) {
            const mscc_route *route = &call->route[group.peer];
            if (at >= route->recv_bytes) continue;
            mscc_copy(group, route->recv + at, (const char *)slots[group.peer] + at,
                      mscc_clip(route->recv_bytes, at, call->tile), MSCC_UNSTAGED);
        }
    } else if (at < call->own.recv_bytes) {
        const mscc_pointer_set output = {slots,           0,     call->own.recv + at,
                                         mscc_self(call), false, false};
        const mscc_pointer_set inputs = {slots, at,   call->own.send + at, mscc_everyone(call),
                                         false, false};
        mscc_combine(team, output, NULL, inputs, mscc_clip(call->own.recv_bytes, at, call->tile));
    }
    if (!mscc_is_last_through(step->state, MSCC_TAKES, call->teams)) return;
    MSCC_FOR_PEERS (member, team) {
        const uint32_t staging = step->partner[member].staging;
        if (member == call->rank) {
            mscc_add(&step->state->exchanges, 1);
            continue;
        }
        const uint64_t message = mscc_message_at(step, MSCC_TAKES, member);
        const mscc_ll16 cleared = {0, 0};
        mscc_ll16_store(&step->words[mscc_net_staging_word(staging, message)], cleared);
        mscc_store_relaxed(&step->state->messages[MSCC_TAKES][staging], message + 1);
    }
}

MSCC_COLD void mscc_fill_nan_exchange(const mscc_exchange *step, uint32_t index) {
    const mscc_call *call = &step->call;
    const uint64_t at = (uint64_t)index * call->tile;
    for (uint32_t member = 0; call->nan != 0 && member < call->world; member++) {
        const mscc_route *route = &call->route[member];
        if (at < route->recv_bytes)
            mscc_fill(route->recv + at, call->nan, mscc_clip(route->recv_bytes, at, call->tile));
    }
}

MSCC_FN void mscc_run_exchange(mscc_team *team, const mscc_exchange *step) {
    team->failed = mscc_lane() == 0 && mscc_load_relaxed(&step->call.state->failed) != 0;
    if (team->failed)
        mscc_report_exchange(mscc_partners_of(step), MSCC_FAULT_ABORTED, 0, step->call.signature);
    if (mscc_sync(team) && step->does[MSCC_POSTS]) mscc_exchange_post(team, step);
    if (!team->failed && step->does[MSCC_TAKES]) mscc_exchange_take(team, step);
    if (!team->failed && team->index == 0 && mscc_lane() == 0) mscc_count_replay(&step->call);
    if (!team->failed) return;
    if (step->does[MSCC_TAKES]) mscc_fill_nan_exchange(step, team->index);
    if (mscc_lane() == 0) mscc_hold_stream(step->status_block, MSCC_IN_USE);
}
