/* How a team finishes a call: it counts the call, or gives up in a way that peers notice. */
#pragma once

#include "kernels/protocol/header.h"

/* A team that has given up waits only for so long, since a peer may be dead. A count of polls would
 * stretch where ranks are time-sliced on a GPU. */
MSCC_FN bool mscc_may_linger(const mscc_team *team, mscc_spin *spin) {
    enum { MOST_NANOSECONDS = 400 * 1000 * 1000 };
    return !mscc_pause(team->call->own.scratch, spin) || mscc_slow_for(spin) <= MOST_NANOSECONDS;
}

/* In a direct RSAG a peer writes to our output until its team signals, or gives up too. The memory
 * may be reused once we finish, so we wait for that. */
MSCC_FN void mscc_outwait_writer(const mscc_team *team, uint32_t peer) {
    const mscc_call *call = team->call;
    const mscc_ll16 kind = mscc_ll16_load(mscc_field(team, peer, MSCC_HDR_KIND));
    const mscc_ll16 count = mscc_ll16_load(mscc_field(team, peer, MSCC_HDR_COUNT));
    /* One of the peer's teams may have poisoned its header while the others still write. */
    const bool may_write = mscc_ll16_data(kind) == (call->signature.kind | MSCC_ALL_MAPPED) ||
                           mscc_ll16_data(kind) == MSCC_POISON;
    if (!mscc_ll16_has(kind, team->flag) || !mscc_ll16_has(count, team->flag) || !may_write ||
        mscc_ll16_data(count) != call->signature.count) {
        return;
    }
    const mscc_packet *signal = mscc_signal_from(team, peer);
    mscc_spin spin = mscc_new_spin();
    while (mscc_flag_of(mscc_load_acquire(signal)) != team->flag) {
        if (!mscc_may_linger(team, &spin)) return;
    }
}

/* Poisons this rank's header and this team's signal. A late peer then never starts on our
 * buffers, and one that has started cannot take what it reads from now on for a result. */
MSCC_FN void mscc_warn_peers(const mscc_team *team) {
    const mscc_call *call = team->call;
    MSCC_FOR_PEERS (peer, team) {
        if (peer == call->rank) continue;
        mscc_ll_buffer *buffer = mscc_ll_buffer_of(team, peer);
        mscc_ll16_store(buffer->header[call->rank][MSCC_HDR_KIND],
                        mscc_ll16_of(MSCC_POISON, team->flag));
        mscc_store_relaxed(&buffer->signal[team->index][call->rank],
                           mscc_pack(MSCC_POISON, team->flag));
        mscc_fence();
    }
    mscc_notify(call, mscc_everyone(call));
    MSCC_FOR_LANES (peer, call->may_map && call->pattern == MSCC_RSAG ? call->world : 0u) {
        if (peer != call->rank) mscc_outwait_writer(team, peer);
    }
}

/* With scheduled tiles (direct.h), any may be left undone, and any team may write to any until it
 * finishes. So one team waits for the rest, and fills all with NaN. True for that one. */
MSCC_FN bool mscc_outwait_teams(const mscc_team *team) {
    mscc_state *state = team->call->state;
    const uint64_t next = mscc_number(team) + 1;
    if (mscc_atomic_exchange(&state->nan_filled, next) == next) return false;
    mscc_spin spin = mscc_new_spin();
    while (mscc_load_acquire(&state->left) / MSCC_EPOCH_UNIT < next && mscc_may_linger(team, &spin))
        continue;
    return true;
}

/* Tile `first` of each output, and each `every`th after it. */
MSCC_FN void mscc_fill_nan_outputs(const mscc_call *call, uint32_t first, uint32_t every) {
    for (uint32_t peer = 0; call->nan != 0 && peer < call->world; peer++) {
        const mscc_route *route = &call->route[peer];
        if (call->pattern == MSCC_REDUCE && peer != call->rank) continue; /* all the same range */
        const uint32_t tile = call->simple_recvs >> peer & 1 ? call->tile : call->packet_tile;
        for (uint64_t at = (uint64_t)first * tile; at < route->recv_bytes;
             at += (uint64_t)every * tile) {
            mscc_fill(route->recv + at, call->nan, mscc_clip(route->recv_bytes, at, tile));
        }
    }
}

/* The first step of giving up. The team may then overwrite its outputs. */
MSCC_FN void mscc_withdraw(mscc_team *team) {
    const mscc_call *call = team->call;
    mscc_report_refusal(call, team->shared->epoch);
    if (!call->state->sealed) mscc_warn_peers(team);
    mscc_sync(team);
    if (mscc_lane() == 0) mscc_add_ordered(&call->state->left, mscc_epoch_share(team));
}

MSCC_COLD void mscc_withdraw_apart(mscc_team team) {
    mscc_withdraw(&team);
}

/* The last step of giving up. */
MSCC_FN void mscc_hold_until_told(const mscc_call *call) {
    if (mscc_lane() == 0) mscc_hold_stream(&call->control->status_block, MSCC_IN_USE);
}

MSCC_FN void mscc_give_up(mscc_team *team) {
    const mscc_call *call = team->call;
    const bool is_scheduled = call->may_map && call->longest > call->stride; /* here or on a peer */
    mscc_withdraw(team);
    const bool fills_all =
        mscc_any_apart(is_scheduled && mscc_lane() == 0 && mscc_outwait_teams(team));
    if (fills_all || !is_scheduled)
        mscc_fill_nan_outputs(call, is_scheduled ? 0 : team->index, is_scheduled ? 1 : call->teams);
    mscc_hold_until_told(call);
}

/* mscc_count, without waiting for its answer. */
MSCC_FN void mscc_count_on(const mscc_team *team, uint64_t *counter, uint64_t value) {
    if (mscc_lanes() > 1) return mscc_tally(counter, value);
    mscc_count(team, counter, value);
}

MSCC_FN void mscc_count_call(const mscc_team *team, mscc_algo algo) {
    const mscc_call *call = team->call;
    if (team->index != 0) return;
    if (call->counted) mscc_count_on(team, &call->state->calls[algo], 1);
    mscc_count_replay(call);
}

MSCC_FN void mscc_wipe(const mscc_team *team, char *scratch) {
    mscc_packet *packets = (mscc_packet *)(scratch + team->ll_buffer_at);
    MSCC_FOR_LANES (i, team->call->layout.ll_buffer_bytes / sizeof(mscc_packet)) {
        mscc_store_relaxed(&packets[i], 0);
    }
}

/* The last team to finish zeroes this call's LL buffer. Everything that peers put there has been
 * awaited, and they write to it again only two calls later. */
MSCC_FN void mscc_finish_and_wipe(const mscc_team *team, mscc_algo algo) {
    const mscc_call *call = team->call;
    const uint64_t share = mscc_epoch_share(team);
    bool last = false;
    if (mscc_lane() == 0) {
        mscc_count_call(team, algo);
        last = (mscc_add_ordered(&call->state->left, share) + share) % MSCC_EPOCH_UNIT == 0;
    }
    if (!mscc_any_apart(last)) return;
    mscc_wipe(team, call->own.scratch);
    if (call->other_scratch) mscc_wipe(team, call->other_scratch);
    mscc_fence();
}

MSCC_COLD void mscc_finish_slowly(mscc_team team, mscc_algo algo) {
    if (team.failed) return mscc_give_up(&team);
    mscc_finish_and_wipe(&team, algo);
}

/* Whether mscc_finish_slowly is needed. All lanes then know whether the team has given up. */
MSCC_FN bool mscc_ends_slowly(mscc_team *team) {
    if (MSCC_USUALLY(!mscc_any_of(team, team->failed | mscc_wipes(team)))) return false;
    mscc_sync(team);
    return true;
}

/* Nothing overlaps the end of a kernel, so the usual path is a handful of instructions. */
MSCC_FN void mscc_finish_quickly(const mscc_team *team, mscc_algo algo) {
    if (!mscc_is_leader()) return;
    mscc_count_on(team, &team->call->state->left, mscc_epoch_share(team));
    mscc_count_call(team, algo);
}

MSCC_FN void mscc_finish(mscc_team *team, mscc_algo algo) {
    if (MSCC_RARELY(mscc_ends_slowly(team))) return mscc_finish_slowly(*team, algo);
    mscc_finish_quickly(team, algo);
}

/* mscc_finish, for a kernel whose outputs are not its routes'. `fill` puts NaN in this team's. */
#define MSCC_FINISH_OR_FILL(team, algo, fill)        \
    do {                                             \
        if (MSCC_USUALLY(!mscc_ends_slowly(team))) { \
            mscc_finish_quickly(team, algo);         \
        } else if (!(team)->failed) {                \
            mscc_finish_slowly(*(team), algo);       \
        } else {                                     \
            mscc_withdraw_apart(*(team));            \
            fill;                                    \
            mscc_hold_until_told((team)->call);      \
        }                                            \
    } while (false)
