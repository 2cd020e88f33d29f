/* All-reduces through an NVLink switch, which multicasts stores and adds up loads.
 *
 * Cost, for B bytes on N ranks: as packets a rank sends 2B once, in one trip. The other two forms
 * have it send B + B / N and receive as much, whatever N is. The switch chooses the order of a sum,
 * so only packets give the bits that the other algorithms do. */
#pragma once

#include "kernels/args/nvls.h"
#include "kernels/protocol/barrier.h"
#include "kernels/protocol/finish.h"
#include "kernels/protocol/ll.h"
#include "mscc_device.h"

MSCC_FN uint64_t mscc_switch_ll_slot(const mscc_team *team, uint32_t sender, uint32_t at) {
    const uint32_t buffer = mscc_number(team) % 2;
    return 2 * ((uint64_t)(buffer * MSCC_SWITCH_RANKS + sender) * MSCC_SWITCH_PIECE + at);
}

/* Clears the flag, so that none survives until it repeats. The sender writes here again only two
 * calls later. */
MSCC_FN uint64_t mscc_switch_take_word(mscc_team *team, char *scratch, uint32_t sender,
                                       uint32_t at) {
    mscc_packet *ll_slot = (mscc_packet *)(scratch + mscc_switch_ll_slot(team, sender, at));
    mscc_ll16 packet[1];
    MSCC_POLL_PACKETS(team, packet, i, 1, 0, true, ll_slot, 1u << sender);
    mscc_ll16_store(ll_slot, mscc_ll16_of(0, 0));
    return mscc_ll16_data(packet[0]);
}

/* One shot, with one store for all ranks in place of one for each. */
MSCC_FN void mscc_switch_packets(mscc_team *team, const mscc_switch_call *step) {
    const mscc_call *call = team->call;
    const mscc_header_extras plain = {false, false, false};
    if (mscc_sends_header(team)) mscc_send_header(team, plain, false);
    MSCC_FOR_WORDS (at, team, call->packet_bytes) {
        const uint64_t ll_slot = mscc_switch_ll_slot(team, call->rank, at);
        const mscc_ll16 packet =
            mscc_ll16_of(mscc_word_at(team, call->own.send, call->packet_bytes, at), team->flag);
        mscc_multimem_store_packet(step->to.multicast, ll_slot, packet.low);
        mscc_multimem_store_packet(step->to.multicast, ll_slot + sizeof packet.low, packet.high);
    }
    mscc_wait_headers(team, plain);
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
MSCC_FN void mscc_switch_rsag(const mscc_team *team, const mscc_switch_call *step, uint64_t from,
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
                mscc_switch_sum(&step->from, from + at + i * hop, (mscc_dtype)team->spec.work);
        }
        MSCC_UNROLLED
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            if (at + i * hop < end) mscc_switch_store(&step->to, to + at + i * hop, sums[i]);
        }
    }
    mscc_switch_fence();
}

MSCC_FN bool mscc_switch_barrier(mscc_team *team, uint32_t number) {
    mscc_peer_barrier(team, mscc_everyone(team->call), number, true);
    return mscc_sync(team);
}

/* For any buffer. One slot for each team is enough: peers touch it only between two barriers, and
 * its owner only outside them. */
MSCC_FN void mscc_switch_copy(mscc_team *team, const mscc_switch_call *step) {
    const mscc_call *call = team->call;
    const mscc_header_extras plain = {false, false, false};
    const uint64_t slot = MSCC_SWITCH_TILES_AT + (uint64_t)team->index * MSCC_SWITCH_TILE;
    char *own = step->from.local.data + slot;
    if (mscc_sends_header(team)) mscc_send_header(team, plain, false);
    mscc_wait_headers(team, plain);
    uint32_t barriers = 0;
    MSCC_FOR_TILES (at, team, call->longest) {
        const uint32_t bytes = mscc_clip(call->longest, at, call->tile);
        if (!mscc_sync(team)) return;
        mscc_copy_by(mscc_lane(), mscc_lanes(), own, call->own.send + at, bytes);
        mscc_switch_fence();
        if (!mscc_switch_barrier(team, ++barriers)) return;
        mscc_switch_rsag(team, step, slot, slot, bytes);
        if (!mscc_switch_barrier(team, ++barriers)) return;
        mscc_switch_fence();
        mscc_copy_by(mscc_lane(), mscc_lanes(), call->own.recv + at, own, bytes);
    }
}

/* For bound buffers. One address serves all ranks, so the headers show that all mean the same. */
MSCC_FN void mscc_switch_in_place(mscc_team *team, const mscc_switch_call *step) {
    const mscc_call *call = team->call;
    const mscc_header_extras named = {false, true, false};
    mscc_team_shared *shared = team->shared;
    MSCC_FOR_PEERS (peer, team) {
        shared->peer_ptr[0][peer] = step->from_name;
        shared->peer_ptr[1][peer] = step->to_name;
    }
    if (mscc_sends_header(team)) mscc_send_header(team, named, true);
    mscc_wait_headers(team, named);
    MSCC_FOR_PEERS (peer, team) {
        if (team->failed || (shared->peer_header[MSCC_HDR_SEND][peer] == step->from_name &&
                             shared->peer_header[MSCC_HDR_RECV][peer] == step->to_name)) {
            continue;
        }
        mscc_report(call, mscc_number(team), MSCC_FAULT_OFFSETS, peer);
        team->failed = true;
    }
    if (!mscc_sync(team)) return;
    const uint64_t from = (uint64_t)(call->own.send - step->from.local.data);
    const uint64_t to = (uint64_t)(call->own.recv - step->to.local.data);
    MSCC_FOR_TILES (at, team, call->longest) {
        mscc_switch_rsag(team, step, from + at, to + at, mscc_clip(call->longest, at, call->tile));
    }
    if (mscc_switch_barrier(team, 1)) mscc_switch_fence();
}

/* A whole call, for a team whose kernel spec has its dtype. */
MSCC_FN void mscc_run_switch(mscc_team *team, const mscc_switch_call *step) {
    if (mscc_enter(team, mscc_claim_epoch(team, false))) {
        if (step->form == MSCC_SWITCH_PACKETS) mscc_switch_packets(team, step);
        if (step->form == MSCC_SWITCH_COPY) mscc_switch_copy(team, step);
        if (step->form == MSCC_SWITCH_IN_PLACE) mscc_switch_in_place(team, step);
    }
    mscc_finish(team, step->form == MSCC_SWITCH_PACKETS ? MSCC_ALGO_ONE_SHOT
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
