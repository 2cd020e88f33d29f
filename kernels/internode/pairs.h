/* The part of an all-to-all that is between nodes, as each of its teams runs it.
 *
 * Only the two ranks of a pair know its sizes, so each pair exchanges directly. In turn t, rank r
 * exchanges with rank t - r. The turns are dealt out to a few pair buffers, each of which belongs
 * to one team and goes through its turns at its own pace. In a small group a pair has several, one
 * for each stripe.
 *
 * Both ranks send the same number of messages, if need be empty ones, and each has at most
 * MSCC_PAIR_OPEN open. So twice as many incoming slots need no credits, as in stage_signals.h. A
 * barrier has shown that all buffers are free for their first turn. Before a later one, each rank
 * tells the other that its own is. */
#pragma once

#include "kernels/internode/block_list.h"
#include "kernels/internode/rail_peers.h"
#include "kernels/protocol/port.h"

/* How far one pair buffer has got. */
typedef struct mscc_pair_cursor {
    uint32_t item; /* its turn times the stripes, plus its stripe */
    uint32_t messages, posted, taken;
    bool is_free; /* the peer's buffer */
    mscc_listed_block input, output;
} mscc_pair_cursor;

typedef struct mscc_pairs_shared {
    uint64_t stamp; /* what says that a buffer is free, in this call */
    mscc_pair_cursor cursor[MSCC_MOST_PAIR_BUFFERS];
    uint16_t peer[MSCC_MOST_PAIR_BUFFERS];
} mscc_pairs_shared;

MSCC_FN uint32_t mscc_pair_payload(const mscc_pairs_call *pairs) {
    return pairs->slot_bytes - MSCC_PAIR_HEADER;
}

MSCC_FN uint64_t mscc_pair_slot(const mscc_pairs_call *pairs, uint32_t buffer, uint32_t message,
                                bool incoming) {
    const uint32_t slot =
        incoming ? message % MSCC_PAIR_INCOMING : MSCC_PAIR_INCOMING + message % MSCC_PAIR_OPEN;
    return pairs->at + (uint64_t)(buffer * MSCC_PAIR_SLOTS + slot) * pairs->slot_bytes;
}

/* The first of two, which the receiver clears. */
MSCC_FN uint64_t mscc_pair_word(uint32_t buffer, uint32_t message) {
    return MSCC_PAIR_WORDS_AT + 2 * (buffer * MSCC_PAIR_INCOMING + message % MSCC_PAIR_INCOMING);
}

/* Where in a block a message's data starts. */
MSCC_FN uint64_t mscc_message_start(const mscc_pairs_call *pairs, uint32_t item, uint32_t message) {
    return ((uint64_t)message * pairs->stripes + item % pairs->stripes) * mscc_pair_payload(pairs);
}

MSCC_FN bool mscc_is_local(const mscc_pairs_call *pairs, uint32_t rank) {
    bool is_local = false;
    for (uint32_t i = 0; i < pairs->call.world; i++) is_local |= pairs->local_ranks[i] == rank;
    return is_local;
}

MSCC_FN mscc_listed_block mscc_counted_block(const mscc_user_buffer *buffer,
                                             const mscc_row_counts *rows, uint32_t rank) {
    mscc_listed_block block = mscc_block_at(buffer, rank);
    if (!rows->first) return block;
    const uint64_t bytes = rows->first[rank * rows->stride] * rows->row_bytes;
    if (bytes < block.bytes) block.bytes = bytes;
    return block;
}

/* For lane 0. Moves a buffer on to the first of its items, from `item` on, that has a message. If
 * there is none, it has 0 messages. The first stripe always has one, for its header. */
MSCC_FN void mscc_begin_pair(const mscc_pairs_call *pairs, mscc_pairs_shared *shared,
                             uint32_t buffer, uint32_t item) {
    mscc_pair_cursor *cursor = &shared->cursor[buffer];
    cursor->messages = cursor->posted = cursor->taken = 0;
    for (; item < pairs->size * pairs->stripes; item += pairs->buffers) {
        const uint32_t turn = item / pairs->stripes;
        const uint32_t peer = (turn + pairs->size - pairs->rank) % pairs->size;
        if (mscc_is_local(pairs, peer)) continue;
        cursor->input = mscc_counted_block(&pairs->input, &pairs->input_rows, peer);
        cursor->output = mscc_counted_block(&pairs->output, &pairs->output_rows, peer);
        const uint64_t longer =
            cursor->input.bytes > cursor->output.bytes ? cursor->input.bytes : cursor->output.bytes;
        const uint64_t all = longer == 0 ? 1 : (longer - 1) / mscc_pair_payload(pairs) + 1;
        cursor->messages =
            (uint32_t)((all + pairs->stripes - 1 - item % pairs->stripes) / pairs->stripes);
        cursor->item = item;
        cursor->is_free = item < pairs->buffers;
        shared->peer[buffer] = (uint16_t)peer;
        if (cursor->is_free) {
            if (cursor->messages == 0) continue;
            return;
        }
        const mscc_port_request is_free = {peer,
                                           MSCC_NET_STAGING_REGION,
                                           0,
                                           0,
                                           0,
                                           MSCC_TURN_WORDS_AT + turn,
                                           MSCC_NO_SIGNAL,
                                           shared->stamp};
        mscc_port_post(&pairs->net.port, is_free);
        return mscc_port_nudge(&pairs->net.port);
    }
}

MSCC_FN void mscc_post_to_pair(const mscc_pairs_call *pairs, uint32_t buffer, uint32_t peer,
                               const mscc_pair_cursor *cursor) {
    const uint32_t message = cursor->posted;
    const uint64_t start = mscc_message_start(pairs, cursor->item, message);
    const uint32_t bytes = mscc_clip(cursor->input.bytes, start, mscc_pair_payload(pairs));
    const mscc_port_request request = {peer,
                                       MSCC_NET_STAGING_REGION,
                                       mscc_pair_slot(pairs, buffer, message, false),
                                       mscc_pair_slot(pairs, buffer, message, true),
                                       MSCC_PAIR_HEADER + bytes,
                                       mscc_pair_word(buffer, message),
                                       mscc_pair_word(buffer, message) + 1,
                                       1};
    char *slot = pairs->net.slots + request.from;
    if (bytes != 0)
        mscc_copy(MSCC_WHOLE_TEAM, slot + MSCC_PAIR_HEADER, cursor->input.at + start, bytes,
                  MSCC_UNSTAGED);
    mscc_any(false);
    if (mscc_lane() != 0) return;
    const mscc_ll16 header = {cursor->input.bytes >> pairs->call.element_shift,
                              pairs->call.signature.kind};
    mscc_ll16_store((mscc_packet *)slot, header);
    mscc_port_post(&pairs->net.port, request);
    mscc_port_nudge(&pairs->net.port);
}

/* False if the next message has not come, or ours of that number has not left. */
MSCC_FN bool mscc_take_from_pair(mscc_team *team, const mscc_pairs_call *pairs,
                                 mscc_partners partners, uint32_t buffer,
                                 const mscc_pair_cursor *cursor) {
    uint64_t *words = &pairs->net.words[mscc_pair_word(buffer, cursor->taken)];
    const char *slot = pairs->net.slots + mscc_pair_slot(pairs, buffer, cursor->taken, true);
    const bool has_come =
        mscc_lane() == 0 && mscc_load_acquire(&words[0]) != 0 && mscc_load_acquire(&words[1]) != 0;
    if (has_come && cursor->taken == 0) {
        team->failed |= !mscc_check_partner(partners, buffer, slot,
                                            cursor->output.bytes >> pairs->call.element_shift);
    }
    if (!mscc_any(has_come && !team->failed)) return false;
    const uint64_t start = mscc_message_start(pairs, cursor->item, cursor->taken);
    const uint32_t bytes = mscc_clip(cursor->output.bytes, start, mscc_pair_payload(pairs));
    if (bytes != 0)
        mscc_copy(MSCC_WHOLE_TEAM, cursor->output.at + start, slot + MSCC_PAIR_HEADER, bytes,
                  MSCC_UNSTAGED);
    mscc_any(false);
    const mscc_ll16 cleared = {0, 0};
    if (mscc_lane() == 0) mscc_ll16_store(words, cleared);
    return true;
}

/* One step of a buffer that has messages left. False if it must wait for its peer. */
MSCC_FN bool mscc_advance_pair(mscc_team *team, const mscc_pairs_call *pairs,
                               mscc_pairs_shared *shared, uint32_t buffer) {
    const mscc_pair_cursor cursor = shared->cursor[buffer];
    const mscc_partners partners = {&pairs->call, &pairs->net, shared->peer};
    if (!cursor.is_free) {
        const uint64_t *word = &pairs->net.words[MSCC_TURN_WORDS_AT + cursor.item / pairs->stripes];
        if (!mscc_any(mscc_lane() == 0 && mscc_load_acquire(word) == shared->stamp)) return false;
        if (mscc_lane() == 0) shared->cursor[buffer].is_free = true;
    } else if (cursor.posted < cursor.messages && cursor.posted - cursor.taken < MSCC_PAIR_OPEN) {
        mscc_post_to_pair(pairs, buffer, shared->peer[buffer], &cursor);
        if (mscc_lane() == 0) shared->cursor[buffer].posted++;
    } else {
        if (!mscc_take_from_pair(team, pairs, partners, buffer, &cursor)) return false;
        if (mscc_lane() == 0 && ++shared->cursor[buffer].taken == cursor.messages)
            mscc_begin_pair(pairs, shared, buffer, cursor.item + pairs->buffers);
    }
    return true;
}

MSCC_FN void mscc_idle_in_pairs(mscc_team *team, const mscc_pairs_call *pairs,
                                const mscc_pairs_shared *shared, uint32_t missing,
                                mscc_idle *idle) {
    const mscc_partners partners = {&pairs->call, &pairs->net, shared->peer};
    const mscc_proxy_port *port = &pairs->net.port;
    const bool looks = mscc_port_pause(port, &port->fifo->doorbell, &idle->spin);
    mscc_time_partners(partners, missing, mscc_time_idle(idle));
    if (!looks) return;
    const uint64_t number = mscc_load_relaxed(&pairs->call.state->left) / MSCC_EPOCH_UNIT;
    idle->partners_gone = mscc_look_for_partners(partners, number, missing, idle->partners_gone);
    team->failed |= idle->partners_gone == MSCC_GIVE_UP;
}

/* After a fault the barrier that follows fills the output with NaN, and holds the stream. */
MSCC_FN void mscc_run_pairs(mscc_team *team, const mscc_pairs_call *pairs,
                            mscc_pairs_shared *shared) {
    const uint32_t teams = pairs->call.teams;
    team->failed = mscc_lane() == 0 && mscc_load_relaxed(&pairs->call.state->failed) != 0;
    if (mscc_lane() == 0 && !team->failed) {
        shared->stamp = mscc_load_relaxed(&pairs->net.state->chunks);
        for (uint32_t buffer = team->index; buffer < pairs->buffers; buffer += teams)
            mscc_begin_pair(pairs, shared, buffer, buffer);
    }
    mscc_idle idle = mscc_new_idle();
    while (mscc_sync(team)) { /* which also publishes lane 0's changes to the cursors */
        uint32_t missing = 0;
        bool moved = false;
        MSCC_ROLLED
        for (uint32_t buffer = team->index; buffer < pairs->buffers; buffer += teams) {
            if (shared->cursor[buffer].messages == 0) continue;
            missing |= 1u << buffer;
            moved |= mscc_advance_pair(team, pairs, shared, buffer);
        }
        if (missing == 0) return;
        if (moved) {
            idle = mscc_new_idle();
        } else if (mscc_lane() == 0) {
            mscc_idle_in_pairs(team, pairs, shared, missing, &idle);
        }
    }
}
