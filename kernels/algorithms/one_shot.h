/* One shot: every rank puts each range to its receiver as packets, and takes what arrives.
 *
 * Cost: one trip over the link. An all-reduce of B bytes sends 2B to each peer. */
#pragma once

#include "kernels/protocol/ll.h"

MSCC_FN uint32_t mscc_receivers_at(const mscc_team *team, uint32_t first, uint32_t at) {
    return mscc_reaching(team, first, mscc_by_ll_slot(team, team->call->packet_sends), true, at);
}

MSCC_FN uint64_t mscc_read_send(const mscc_team *team, const mscc_route *route, uint32_t at) {
    return mscc_word_at(team, route->send, route->send_bytes, at);
}

/* The word at `at`, if that is this lane's, of what goes to each rank of the batch. */
MSCC_FN mscc_words mscc_read_sends(const mscc_team *team, uint32_t first, uint32_t at) {
    mscc_words words = mscc_repeat(0);
    if (!mscc_is_in_share(team, at)) return words;
    const uint32_t receivers = mscc_receivers_at(team, first, at);
    MSCC_FOR_BATCH (i, team) {
        if (receivers >> (first + i) & 1)
            words.of[i] = mscc_read_send(team, &team->call->route[first + i], at);
    }
    return words;
}

/* A lane's first words, which it can load before it knows the epoch. */
MSCC_FN mscc_words mscc_read_ahead(const mscc_team *team) {
    return mscc_read_sends(team, 0, mscc_first_word(team));
}

MSCC_FN void mscc_one_shot_send(mscc_team *team, mscc_words ahead) {
    const mscc_call *call = team->call;
    MSCC_FOR_WORDS (at, team, call->packet_bytes) {
        MSCC_FOR_BATCHES (first, team) {
            if (first != 0) ahead = mscc_read_sends(team, first, at);
            mscc_put_words(team, 0, first, mscc_receivers_at(team, first, at), at, ahead);
        }
        ahead = mscc_read_sends(team, 0, mscc_in_row(at, 1));
    }
}

MSCC_FN void mscc_one_shot_move(mscc_team *team) {
    const mscc_call *call = team->call;
    const mscc_route *own = &call->own;
    const uint32_t bytes = call->packet_recvs & mscc_self(call) ? (uint32_t)own->recv_bytes : 0;
    MSCC_FOR_WORDS (at, team, bytes) {
        mscc_set_word(team, own->recv, bytes, at, mscc_read_send(team, own, at));
    }
    mscc_collect_packets(team, 0);
}

/* The reductions that have no kernel of their own are unpacked first, and so share their typed
 * loops with the SIMPLE algorithms. */
MSCC_FN void mscc_unpack_and_combine(mscc_team *team) {
    const mscc_call *call = team->call;
    const mscc_route *own = &call->own;
    const uint32_t start = mscc_packet_share(team), slice = (uint32_t)call->slice;
    const uint32_t peers = mscc_everyone(call) & ~mscc_self(call);
    const uint64_t each = 2 * (uint64_t)call->layout.packet_slot;
    char *rooms = own->scratch + call->layout.unpacked_at;
    uint64_t *unpacked = team->shared->unpacked;
    if (start >= slice) return;
    MSCC_FOR_PEERS (peer, team) unpacked[peer] = (uint64_t)(rooms + peer * each);
    MSCC_FOR_WORDS (at, team, slice) {
        MSCC_FOR_BATCHES (first, team) {
            const mscc_words words = mscc_get_words(team, 0, first, peers, at, 0);
            MSCC_FOR_BATCH (i, team) {
                if (!(peers >> (first + i) & 1)) continue;
                mscc_write_word(rooms + (first + i) * each + at, words.of[i], 8, true);
            }
        }
        if (team->failed) break;
    }
    if (!mscc_sync(team)) return;
    const mscc_pointer_set output = {unpacked, 0, own->recv + start, mscc_self(call), true, false};
    const mscc_pointer_set inputs = {unpacked, start, own->send + start, mscc_everyone(call),
                                     true,     false};
    mscc_combine(team, output, NULL, inputs, mscc_clip(slice, start, call->packet_tile));
    mscc_sync(team);
}

/* The word at `at` of this rank's slice. */
MSCC_FN uint64_t mscc_word_of_slice(mscc_team *team, uint32_t at) {
    const mscc_call *call = team->call;
    if (!mscc_reduces(team)) {
        uint64_t word = 0;
        MSCC_FOR_BATCHES (first, team) {
            const mscc_words words = mscc_get_words(team, 0, first, 1u << call->root, at, 0);
            MSCC_FOR_BATCH (i, team) word |= words.of[i];
        }
        return word;
    }
    if (team->spec.work == MSCC_ANY_WORK) /* mscc_unpack_and_combine has left it in its place */
        return mscc_word_at(team, call->own.recv, call->slice, at);
    const uint64_t own = mscc_loops_back(team) ? 0 : mscc_read_send(team, &call->own, at);
    return mscc_sum_words(
        team, mscc_get_words(team, 0, 0, mscc_by_ll_slot(team, mscc_everyone(call)), at, own));
}
