/* The LL protocol. The data carries its own flags, so it needs no fence and no signal, at the price
 * of twice the bytes.
 *
 * A lane has the same words of every route, and deals with a batch of ranks at a time, with all
 * their accesses in flight together. So a lane has read its words of all inputs before it writes
 * them in any output, and working in place takes no barrier. */
#pragma once

#include "kernels/prims/primitives.h"
#include "kernels/protocol/header.h"
#include "kernels/protocol/poll.h"

MSCC_FN uint32_t mscc_batch_width(const mscc_team *team) {
    return team->spec.ranks <= MSCC_WIDEST_BATCH ? team->spec.ranks : 4;
}

/* The first rank of each batch. A kernel for few ranks has a single one, and no loop. */
#define MSCC_FOR_BATCHES(first, team)                                                    \
    MSCC_ROLLED                                                                          \
    for (uint32_t first = 0;                                                             \
         (first) < ((team)->spec.ranks <= MSCC_WIDEST_BATCH ? 1u : (team)->call->world); \
         (first) += mscc_batch_width(team))

#define MSCC_FOR_BATCH(i, team) \
    MSCC_UNROLLED               \
    for (uint32_t i = 0; (i) < mscc_batch_width(team); (i)++)

/* The offset of this team's share of every packet route. */
MSCC_FN uint32_t mscc_packet_share(const mscc_team *team) {
    return team->index * team->call->packet_tile;
}

MSCC_FN uint32_t mscc_first_word(const mscc_team *team) {
    return mscc_packet_share(team) + mscc_lane() * 8;
}

/* Where this team's share of a route of `bytes` ends. */
MSCC_FN uint32_t mscc_share_end(const mscc_team *team, uint32_t bytes) {
    const uint32_t end = mscc_packet_share(team) + team->call->packet_tile;
    return end < bytes ? end : bytes;
}

/* Whether each lane has one word at most, and the control warp none. */
MSCC_FN bool mscc_is_single_word(const mscc_team *team) {
    return team->spec.level == MSCC_SINGLE_WORD && mscc_lanes() > 1;
}

MSCC_FN bool mscc_is_in_share(const mscc_team *team, uint32_t at) {
    return at < mscc_share_end(team, team->call->packet_bytes);
}

/* A row has a word for each lane. */
MSCC_FN uint32_t mscc_in_row(uint32_t at, uint32_t row) {
    return at + row * mscc_lanes() * 8;
}

/* The offsets of this lane's words within the first `bytes` bytes of a packet route. */
#define MSCC_FOR_WORDS(at, team, bytes)                                           \
    MSCC_ROLLED                                                                   \
    for (uint32_t at = mscc_first_word(team); (at) < mscc_share_end(team, bytes); \
         (at) = mscc_in_row(at, 1))

/* The offset, in any scratch, of byte `at` of what rank 0 puts there in `shot`, 0 or 1. */
MSCC_FN uint32_t mscc_first_box(const mscc_team *team, uint32_t shot, uint32_t at) {
    return team->ll_buffer_at + (uint32_t)sizeof(mscc_ll_buffer) +
           2 * (shot * team->call->layout.packet_slot + at);
}

/* From one sender's LL slot to the next one's. */
MSCC_FN uint32_t mscc_box_pitch(const mscc_team *team) {
    return 4 * team->call->layout.packet_slot;
}

/* These two add in the order that leaves a GPU least to do for each further rank. */
MSCC_FN const mscc_packet *mscc_ll_slot(const mscc_team *team, uint32_t sender, uint32_t shot,
                                        uint32_t at) {
    const uint64_t first = (uint64_t)mscc_inbox(team, sender) + mscc_first_box(team, shot, at);
    return (const mscc_packet *)(first + (uint64_t)sender * mscc_box_pitch(team));
}

MSCC_FN mscc_packet *mscc_outbox(const mscc_team *team, uint32_t receiver, uint32_t shot,
                                 uint32_t at) {
    const uint32_t offset =
        mscc_first_box(team, shot, at) + team->call->rank * mscc_box_pitch(team);
    return (mscc_packet *)((uint64_t)team->call->route[receiver].scratch + offset);
}

/* Whether a rank sends to itself through its LL slot too. That spares the instructions that would
 * tell its own words from the others, but of two ranks' packets it would be half. */
MSCC_FN bool mscc_loops_back(const mscc_team *team) {
    return mscc_is_full(team) && team->spec.ranks > 2;
}

/* Those of `ranks`, one of the call's masks of routes, whose words go through an LL slot. */
MSCC_FN uint32_t mscc_by_ll_slot(const mscc_team *team, uint32_t ranks) {
    return mscc_routes(team, ranks) & ~(mscc_loops_back(team) ? 0 : mscc_self(team->call));
}

/* Those of `ranks` in the batch whose routes, this rank's sends or else its receives, reach `at`.
 */
MSCC_FN uint32_t mscc_reaching(const mscc_team *team, uint32_t first, uint32_t ranks, bool sends,
                               uint32_t at) {
    const mscc_call *call = team->call;
    if (team->spec.level != MSCC_RAGGED) return ranks;
    uint32_t reaching = 0;
    MSCC_FOR_BATCH (i, team) {
        const mscc_route *route = &call->route[first + i];
        if (!(ranks >> (first + i) & 1)) continue;
        if (at < (sends ? route->send_bytes : route->recv_bytes)) reaching |= 1u << (first + i);
    }
    return reaching;
}

MSCC_FN mscc_words mscc_repeat(uint64_t word) {
    const mscc_words words = {{word, word, word, word, word, word, word, word}};
    return words;
}

/* The sum of all ranks' words, or their mean. */
MSCC_FN uint64_t mscc_sum_words(const mscc_team *team, mscc_words words) {
    return mscc_sum_some(team, words, mscc_world(team), team->call->scale);
}

/* The word at `at` of a range of `bytes`. */
MSCC_FN uint64_t mscc_word_at(const mscc_team *team, const char *range, uint64_t bytes,
                              uint32_t at) {
    return mscc_read_word(range + at, (uint32_t)bytes - at, team->spec.level != MSCC_RAGGED);
}

MSCC_FN void mscc_set_word(const mscc_team *team, char *range, uint64_t bytes, uint32_t at,
                           uint64_t word) {
    mscc_write_word(range + at, word, (uint32_t)bytes - at, team->spec.level != MSCC_RAGGED);
}

/* Puts a word to each rank of the batch that is among `receivers`. */
MSCC_FN void mscc_put_words(const mscc_team *team, uint32_t shot, uint32_t first,
                            uint32_t receivers, uint32_t at, mscc_words words) {
    MSCC_FOR_BATCH (i, team) {
        mscc_ll16_store_if(receivers >> (first + i) & 1, mscc_outbox(team, first + i, shot, at),
                           mscc_ll16_of(words.of[i], team->flag));
    }
}

/* Waits for a word from each rank of the batch that is among `senders`. The other words are
 * `filler`, and all are worthless if the lane has given up. */
MSCC_FN mscc_words mscc_get_words(mscc_team *team, uint32_t shot, uint32_t first, uint32_t senders,
                                  uint32_t at, uint64_t filler) {
    mscc_ll16 packets[MSCC_WIDEST_BATCH];
    MSCC_POLL_PACKETS(team, packets, i, mscc_batch_width(team), filler, senders >> (first + i) & 1,
                      mscc_ll_slot(team, first + i, shot, at), 1u << (first + i));
    mscc_words words = mscc_repeat(0);
    MSCC_FOR_BATCH (i, team) words.of[i] = mscc_ll16_data(packets[i]);
    return words;
}

/* Writes what the peers put in `shot` to their ranges. */
MSCC_FN void mscc_collect_packets(mscc_team *team, uint32_t shot) {
    const mscc_call *call = team->call;
    MSCC_FOR_WORDS (at, team, call->packet_bytes) {
        MSCC_FOR_BATCHES (first, team) {
            const uint32_t senders =
                mscc_reaching(team, first, mscc_by_ll_slot(team, call->packet_recvs), false, at);
            const mscc_words words = mscc_get_words(team, shot, first, senders, at, 0);
            if (team->failed) return;
            MSCC_FOR_BATCH (i, team) {
                const mscc_route *route = &call->route[first + i];
                if (!(senders >> (first + i) & 1)) continue;
                mscc_set_word(team, route->recv, route->recv_bytes, at, words.of[i]);
            }
        }
    }
}
