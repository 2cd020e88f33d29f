/* Ranges as packets. The data carries its own flags, so it needs no fence and no signal, at the
 * price of twice the bytes. `shot` picks one of a half's two inboxes. */
#pragma once

#include "kernels/protocol.h"

/* Where byte `at` of what `sender` puts to `receiver` goes. */
MSCC_FN mscc_packet *mscc_inbox(const mscc_team *team, uint32_t receiver, uint32_t shot,
                                uint32_t sender, uint32_t at) {
    const mscc_call *call = team->call;
    const uint32_t data_offset = (shot * call->world + sender) * call->layout.packet_slot + at;
    return (mscc_packet *)(mscc_half_of(team, receiver) + 1) + data_offset / 4;
}

/* The offset of this team's share of every packet route. */
MSCC_FN uint32_t mscc_packet_share(const mscc_team *team) {
    return team->index * team->call->packet_tile;
}

/* Puts this team's share of the `total` bytes at `from` to the crew's peer. */
MSCC_FN void mscc_packet_put(mscc_team *team, mscc_crew crew, uint32_t shot, const char *from,
                             uint64_t total) {
    const uint32_t start = mscc_packet_share(team), hop = crew.lanes * 8;
    const uint32_t bytes = mscc_clip(total, start, team->call->packet_tile);
    mscc_packet *to = mscc_inbox(team, crew.peer, shot, team->call->rank, start);
    for (uint32_t first = crew.lane * 8; first < bytes; first += MSCC_PAIRS_IN_FLIGHT * hop) {
        uint64_t words[MSCC_PAIRS_IN_FLIGHT];
        for (uint32_t i = 0, at = first; i < MSCC_PAIRS_IN_FLIGHT; i++, at += hop) {
            words[i] = at < bytes ? mscc_read_word(from + start + at, bytes - at) : 0;
        }
        for (uint32_t i = 0, at = first; i < MSCC_PAIRS_IN_FLIGHT; i++, at += hop) {
            if (at < bytes) mscc_pair_store(to + at / 4, mscc_pair_of(words[i], team->flag));
        }
    }
}

/* Gets this team's share of the `total` bytes that the crew's peer puts, into `to`. */
MSCC_FN void mscc_packet_get(mscc_team *team, mscc_crew crew, uint32_t shot, char *to,
                             uint64_t total) {
    const uint32_t start = mscc_packet_share(team), hop = crew.lanes * 8;
    const uint32_t bytes = mscc_clip(total, start, team->call->packet_tile);
    const mscc_packet *from = mscc_inbox(team, team->call->rank, shot, crew.peer, start);
    for (uint32_t first = crew.lane * 8; first < bytes; first += MSCC_PAIRS_IN_FLIGHT * hop) {
        mscc_pair pairs[MSCC_PAIRS_IN_FLIGHT];
        mscc_patience patience = mscc_new_patience();
        bool complete;
        do {
            complete = true;
            for (uint32_t i = 0, at = first; i < MSCC_PAIRS_IN_FLIGHT; i++, at += hop) {
                pairs[i] = at < bytes ? mscc_pair_load(from + at / 4) : mscc_pair_of(0, team->flag);
            }
            for (uint32_t i = 0; i < MSCC_PAIRS_IN_FLIGHT; i++) {
                complete &= mscc_pair_has(pairs[i], team->flag);
            }
        } while (!complete && mscc_keep_waiting(team, &patience, 1u << crew.peer));
        if (!complete) return;
        for (uint32_t i = 0, at = first; i < MSCC_PAIRS_IN_FLIGHT; i++, at += hop) {
            if (at < bytes) mscc_write_word(to + start + at, mscc_pair_data(pairs[i]), bytes - at);
        }
    }
}

/* Reduces this team's share of the `total` bytes that every rank puts in the first shot into `to`.
 * The common sums go straight from the packets. The rest is unpacked first, and so shares its typed
 * loops with the bulk families. */
MSCC_FN void mscc_packet_reduce(mscc_team *team, char *to, uint64_t total) {
    const mscc_call *call = team->call;
    const uint32_t start = mscc_packet_share(team);
    const uint32_t bytes = mscc_clip(total, start, call->packet_tile);
    if (bytes == 0) return;
    if (mscc_sum_packets(team, to + start, mscc_inbox(team, call->rank, 0, 0, start), bytes))
        return;

    uint64_t *unpacked = team->notes->unpacked;
    MSCC_FOR_CREWS (crew, mscc_everyone(call)) {
        const uint64_t room = team->notes->arena[call->rank] + call->layout.unpacked_at +
                              (uint64_t)crew.peer * call->layout.packet_slot;
        if (crew.lane == 0) unpacked[crew.peer] = room;
        mscc_packet_get(team, crew, 0, (char *)room, total);
    }
    if (!mscc_sync(team)) return;
    const mscc_spread output = {unpacked, 0, to + start, mscc_self(call)};
    const mscc_spread inputs = {unpacked, start, (char *)unpacked[call->rank] + start,
                                mscc_everyone(call)};
    mscc_combine(team, output, NULL, inputs, bytes);
}
