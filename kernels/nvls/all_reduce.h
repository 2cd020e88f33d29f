/* All-reduces through an NVLink switch, which multicasts stores and adds up loads.
 *
 * Cost, for B bytes on N ranks: as packets a rank sends 2B once, in one trip. The other two forms
 * have it send B + B / N and receive as much, whatever N is. The switch chooses the order of a sum,
 * so only packets give the bits that the other families do. */
#pragma once

#include "kernels/args/nvls.h"
#include "kernels/protocol/finish.h"
#include "kernels/protocol/ll.h"
#include "mscc_device.h"

MSCC_FN uint64_t mscc_switch_inbox(const mscc_team *team, uint32_t sender, uint32_t at) {
    const uint32_t half = mscc_number(team) % 2;
    return 2 * ((uint64_t)(half * MSCC_SWITCH_RANKS + sender) * MSCC_SWITCH_PIECE + at);
}

/* Takes the flag away again, so that none lives until it repeats. The sender comes back only two
 * calls later. */
MSCC_FN uint64_t mscc_switch_take_word(mscc_team *team, char *scratch, uint32_t sender,
                                       uint32_t at) {
    mscc_packet *inbox = (mscc_packet *)(scratch + mscc_switch_inbox(team, sender, at));
    mscc_patience patience = mscc_new_patience();
    mscc_pair pair = mscc_pair_load(inbox);
    while (!mscc_pair_has(pair, team->flag) && mscc_keep_waiting(team, &patience, 1u << sender)) {
        pair = mscc_pair_load(inbox);
    }
    mscc_pair_store(inbox, mscc_pair_of(0, 0));
    return mscc_pair_data(pair);
}

/* One shot, with one store for all ranks in place of one for each. */
MSCC_FN void mscc_switch_packets(mscc_team *team, const mscc_switch_call *step) {
    const mscc_call *call = team->call;
    const mscc_form plain = {false, false, false};
    if (mscc_greets(team)) mscc_greet(team, plain, false);
    MSCC_FOR_WORDS (at, team, call->packet_bytes) {
        const uint64_t inbox = mscc_switch_inbox(team, call->rank, at);
        const mscc_pair pair =
            mscc_pair_of(mscc_word_at(team, call->own.send, call->packet_bytes, at), team->flag);
        mscc_multimem_store_packet(step->to.multicast, inbox, pair.low);
        mscc_multimem_store_packet(step->to.multicast, inbox + sizeof pair.low, pair.high);
    }
    mscc_hear(team, plain);
    MSCC_FOR_WORDS (at, team, call->packet_bytes) {
        mscc_words words = mscc_repeat(0);
        MSCC_FOR_BATCH (sender, team) {
            if (sender < call->world && !team->failed)
                words.of[sender] = mscc_switch_take_word(team, step->from.local.data, sender, at);
        }
        if (team->failed) return;
        mscc_set_word(team, call->own.recv, call->packet_bytes, at, mscc_sum_words(team, words));
    }
}

/* Adds up this rank's slice of a tile, and stores it to all. Only a slice's owner touches it, so
 * the two may be the same place. */
MSCC_FN void mscc_switch_relay(const mscc_team *team, const mscc_switch_call *step, uint64_t from,
                               uint64_t to, uint32_t bytes) {
    enum { IN_FLIGHT = 4 };
    const mscc_call *call = team->call;
    const uint32_t vectors = (bytes + MSCC_VECTOR - 1) / MSCC_VECTOR,
                   hop = mscc_lanes() * MSCC_VECTOR;
    const uint32_t start = vectors * call->rank / call->world * MSCC_VECTOR;
    const uint32_t end = vectors * (call->rank + 1u) / call->world * MSCC_VECTOR;
    mscc_switch_fence();
    MSCC_ROLLED
    for (uint32_t at = start + mscc_lane() * MSCC_VECTOR; at < end; at += IN_FLIGHT * hop) {
        mscc_vector sums[IN_FLIGHT] = {{{0}}};
        MSCC_UNROLLED
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            if (at + i * hop >= end) continue;
            sums[i] =
                mscc_switch_sum(&step->from, from + at + i * hop, (mscc_dtype)team->shape.work);
        }
        MSCC_UNROLLED
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            if (at + i * hop < end) mscc_switch_store(&step->to, to + at + i * hop, sums[i]);
        }
    }
    mscc_switch_fence();
}

MSCC_FN bool mscc_switch_meet(mscc_team *team, uint32_t number) {
    mscc_meet(team, mscc_everyone(team->call), number, true);
    return mscc_sync(team);
}

/* For any buffer. One slot for each team is enough: peers touch it only between two meetings, and
 * its owner only outside them. */
MSCC_FN void mscc_switch_copy(mscc_team *team, const mscc_switch_call *step) {
    const mscc_call *call = team->call;
    const mscc_form plain = {false, false, false};
    const uint64_t slot = MSCC_SWITCH_TILES_AT + (uint64_t)team->index * MSCC_SWITCH_TILE;
    char *own = step->from.local.data + slot;
    if (mscc_greets(team)) mscc_greet(team, plain, false);
    mscc_hear(team, plain);
    uint32_t meetings = 0;
    MSCC_FOR_TILES (at, team, call->longest) {
        const uint32_t bytes = mscc_clip(call->longest, at, call->tile);
        if (!mscc_sync(team)) return;
        mscc_copy_by(mscc_lane(), mscc_lanes(), own, call->own.send + at, bytes);
        mscc_switch_fence();
        if (!mscc_switch_meet(team, ++meetings)) return;
        mscc_switch_relay(team, step, slot, slot, bytes);
        if (!mscc_switch_meet(team, ++meetings)) return;
        mscc_switch_fence();
        mscc_copy_by(mscc_lane(), mscc_lanes(), call->own.recv + at, own, bytes);
    }
}

/* For bound buffers. One address serves all ranks, so the greetings show that all mean the same. */
MSCC_FN void mscc_switch_in_place(mscc_team *team, const mscc_switch_call *step) {
    const mscc_call *call = team->call;
    const mscc_form named = {false, true, false};
    mscc_notes *notes = team->notes;
    MSCC_FOR_PEERS (peer, team) {
        notes->offer[0][peer] = step->from_name;
        notes->offer[1][peer] = step->to_name;
    }
    if (mscc_greets(team)) mscc_greet(team, named, true);
    mscc_hear(team, named);
    MSCC_FOR_PEERS (peer, team) {
        if (team->failed || (notes->heard[MSCC_SAYS_SEND][peer] == step->from_name &&
                             notes->heard[MSCC_SAYS_RECV][peer] == step->to_name)) {
            continue;
        }
        mscc_report(call, mscc_number(team), MSCC_FAULT_PLACES, peer);
        team->failed = true;
    }
    if (!mscc_sync(team)) return;
    const uint64_t from = (uint64_t)(call->own.send - step->from.local.data);
    const uint64_t to = (uint64_t)(call->own.recv - step->to.local.data);
    MSCC_FOR_TILES (at, team, call->longest) {
        mscc_switch_relay(team, step, from + at, to + at, mscc_clip(call->longest, at, call->tile));
    }
    if (mscc_switch_meet(team, 1)) mscc_switch_fence();
}

/* A whole call, for a team whose shape has its dtype. */
MSCC_FN void mscc_run_switch(mscc_team *team, const mscc_switch_call *step) {
    if (mscc_enter(team, mscc_take_ticket(team, false))) {
        if (step->form == MSCC_SWITCH_PACKETS) mscc_switch_packets(team, step);
        if (step->form == MSCC_SWITCH_COPY) mscc_switch_copy(team, step);
        if (step->form == MSCC_SWITCH_IN_PLACE) mscc_switch_in_place(team, step);
    }
    mscc_leave(team, step->form == MSCC_SWITCH_PACKETS ? MSCC_ALGO_ONE_SHOT
                     : step->form == MSCC_SWITCH_COPY  ? MSCC_ALGO_STAGED
                                                       : MSCC_ALGO_DIRECT);
}

/* Set-up's data check: one thread adds up a vector of floats, and stores it to all. */
MSCC_FN void mscc_probe_switch(const mscc_switch_channel *channel, uint64_t offset) {
    mscc_switch_fence();
    mscc_switch_store(channel, offset, mscc_switch_sum(channel, offset, MSCC_FLOAT32));
    mscc_switch_fence();
    mscc_fence();
}
