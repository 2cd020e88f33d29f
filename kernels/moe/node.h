/* Dispatch and combine within a node, on the prologue of kernels/fused/prologue.h.
 *
 * Routes and records travel as packets, beside the headers. Each rank then reads the rows that are
 * for itself: from its peers' own tensors if those are mapped, or else from staging slots, a tile
 * at a time. So a rank writes only to its own outputs, and to scratch.
 *
 * Where the routes are those of an earlier dispatch, both ends of each have it. One sends its copy,
 * and the other compares. A node's ranks have the same stamps, which are mixed into each word.
 *
 * Cost, direct: two trips over the link, and each row crosses it once. */
#pragma once

#include "kernels/fused/prologue.h"
#include "kernels/moe/records.h"
#include "kernels/moe/rows.h"
#include "kernels/protocol/ll.h"

typedef struct mscc_moe_shared {
    mscc_route_table sent, received;
    uint64_t stamp; /* of an earlier dispatch, spread over all bits */
} mscc_moe_shared;

/* Whether the routes are new. A combine is the kernel that reduces. */
MSCC_FN bool mscc_has_routing(const mscc_team *team, const mscc_moe *moe) {
    return !mscc_reduces(team) && moe->kind == MSCC_DISPATCH;
}

/* ---- Packets: an LL slot has the words of a span, and then its entries ----------------------- */

MSCC_FN void mscc_post_word(const mscc_team *team, uint32_t peer, uint32_t index, uint64_t word) {
    mscc_ll16_store(mscc_outbox(team, peer, 0, 8 * index), mscc_ll16_of(word, team->flag));
}

MSCC_FN uint64_t mscc_await_word(mscc_team *team, uint32_t peer, uint32_t index) {
    mscc_ll16 packet[1];
    MSCC_POLL_PACKETS(team, packet, i, 1, 0, true, mscc_ll_slot(team, peer, 0, 8 * index),
                      1u << peer);
    return mscc_ll16_data(packet[0]);
}

/* The words of the span for all ranks, as `peer` and `word`. */
#define MSCC_FOR_ROUTE_WORDS(peer, word, moe)                                                \
    MSCC_ROLLED                                                                              \
    for (uint32_t word##_at = mscc_lane(), peer, word; (peer) = word##_at / MSCC_SPAN_WORDS, \
                  (word) = word##_at % MSCC_SPAN_WORDS, (peer) < (moe)->ranks;               \
         word##_at += mscc_lanes())                                                          \
        if ((word) < mscc_words_in((moe)->span))

MSCC_FN void mscc_fill_tables(mscc_team *team, const mscc_moe *moe, mscc_moe_shared *shared) {
    if (mscc_has_routing(team, moe)) {
        const uint32_t bad = mscc_mark_tokens(moe, moe->span, 0, moe->ranks, &shared->sent);
        if (MSCC_USUALLY(bad == 0)) return;
        mscc_report_bad_id(team->call, mscc_number(team), moe, bad - 1);
        team->failed = true;
        return;
    }
    if (mscc_is_leader())
        shared->stamp = moe->sent[moe->words - MSCC_ROUTE_STAMP].through * 0x9e3779b97f4a7c15;
    MSCC_FOR_ROUTE_WORDS (peer, word, moe) {
        const uint32_t index = mscc_first_word_of(moe->span) + word;
        shared->sent.of[peer][word] = mscc_recall_sent(moe, peer, index);
        shared->received.of[peer][word] = moe->received[peer * moe->words + index];
    }
}

/* Whoever has the rows tells each reader their route. */
MSCC_FN void mscc_post_routes(const mscc_team *team, const mscc_moe *moe,
                              const mscc_moe_shared *shared) {
    MSCC_FOR_ROUTE_WORDS (peer, word, moe) {
        const mscc_route_word *route =
            (mscc_reduces(team) ? &shared->received : &shared->sent)->of[peer];
        if (!mscc_has_routing(team, moe)) {
            mscc_post_word(team, peer, word, mscc_bits_of_word(route[word]) ^ shared->stamp);
            continue;
        }
        mscc_post_word(team, peer, word,
                       mscc_bits_of_word(mscc_keep_sent(moe, moe->span, peer, route, word)));
        if (word != 0) continue;
        mscc_stamp_route(moe, moe->sent, peer, mscc_number(team));
        mscc_stamp_route(moe, moe->received, peer, mscc_number(team));
    }
}

MSCC_FN void mscc_take_routes(mscc_team *team, const mscc_moe *moe, mscc_moe_shared *shared) {
    MSCC_FOR_ROUTE_WORDS (peer, word, moe) {
        mscc_route_word *own =
            &(mscc_reduces(team) ? &shared->sent : &shared->received)->of[peer][word];
        const uint64_t said = team->failed ? 0 : mscc_await_word(team, peer, word);
        if (team->failed) return;
        if (!mscc_has_routing(team, moe)) {
            team->failed |=
                !mscc_check_word(team->call, mscc_number(team), peer, said ^ shared->stamp, *own);
            continue;
        }
        *own = mscc_word_of_bits(said);
        if (team->index == 0)
            mscc_keep_received(moe, peer, mscc_first_word_of(moe->span) + word, *own);
    }
}

/* A team posts and takes the same entries, so that it waits only for teams of its own number. */
typedef struct mscc_entry_share {
    uint32_t first, count; /* within the span */
} mscc_entry_share;

MSCC_FN mscc_entry_share mscc_share_of_entries(const mscc_team *team, const mscc_moe *moe) {
    const uint32_t all = moe->span.tokens * moe->entries, teams = team->call->teams;
    const uint32_t each = (all + teams - 1) / teams;
    const mscc_entry_share share = {team->index * each,
                                    mscc_clip(all, (uint64_t)team->index * each, each)};
    return share;
}

MSCC_FN void mscc_post_records(const mscc_team *team, const mscc_moe *moe) {
    const mscc_entry_share share = mscc_share_of_entries(team, moe);
    MSCC_ROLLED
    MSCC_FOR_LANES (i, share.count) {
        const uint32_t at = share.first + i;
        const uint64_t entry = mscc_read_entry(moe, moe->span.first * moe->entries + at);
        MSCC_ROLLED
        for (uint32_t peer = 0; peer < moe->ranks; peer++)
            mscc_post_word(team, peer, MSCC_SPAN_WORDS + at, entry);
    }
}

MSCC_FN void mscc_take_records(mscc_team *team, const mscc_moe *moe,
                               const mscc_route_table *received) {
    const mscc_entry_share share = mscc_share_of_entries(team, moe);
    MSCC_ROLLED
    MSCC_FOR_LANES (i, share.count * moe->ranks) {
        const uint32_t peer = i / share.count, at = share.first + i % share.count;
        const uint32_t index = moe->span.first * moe->entries + at;
        const uint64_t entry = mscc_await_word(team, peer, MSCC_SPAN_WORDS + at);
        if (team->failed) return;
        mscc_write_entry(moe, peer, mscc_look_up(received, moe->span, peer, index / moe->entries),
                         index, entry);
    }
}

/* ---- Rows. The call's tiles count pieces ----------------------------------------------------- */

/* What all peers may read is staged once, unless it is pushed to them. */
MSCC_FN void mscc_stage_pieces(mscc_team *team, const mscc_moe *moe, const mscc_moe_shared *shared,
                               const mscc_tile_reader *reader) {
    const mscc_call *call = team->call;
    const bool once = call->same_send && !mscc_pushes_tiles(team) && moe->ranks > 1;
    const uint32_t readers = once ? 1 : moe->ranks - 1;
    MSCC_FOR_WARPS (i, reader->bytes * readers) {
        const uint32_t peer = (moe->rank + 1 + i % readers) % moe->ranks, place = i / readers;
        const mscc_row_piece piece =
            mscc_row_piece_at(moe, moe->span.first, (uint32_t)reader->at + place);
        const mscc_route_word word = mscc_look_up(
            mscc_reduces(team) ? &shared->received : &shared->sent, moe->span, peer, piece.token);
        if (once ? piece.token >= moe->token_count : !mscc_travels(word, piece.token)) continue;
        const uint32_t row = mscc_reduces(team) ? mscc_row_of(moe, word, piece.token) : piece.token;
        mscc_copy_in_warp(
            mscc_slot_for_reader(team, reader, peer) + (uint64_t)place * moe->piece_bytes,
            call->route[peer].send + mscc_offset_of(moe, row, piece), piece.bytes,
            MSCC_INTO_STAGING);
    }
    mscc_publish_tile(team, reader);
}

/* `bases` has each sender's tokens, or its slots if it is among the `staged`. */
MSCC_FN void mscc_fetch_pieces(const mscc_moe *moe, const mscc_route_table *received,
                               const uint64_t *bases, uint32_t staged, uint64_t set_offset,
                               bool is_aligned, mscc_piece_tiles tiles) {
    MSCC_FOR_PIECE_TILES (at, count, tiles) {
        MSCC_FOR_WARPS (i, count * moe->ranks) {
            const uint32_t peer = i % moe->ranks, place = i / moe->ranks;
            const mscc_row_piece piece = mscc_row_piece_at(moe, moe->span.first, at + place);
            const mscc_route_word word = mscc_look_up(received, moe->span, peer, piece.token);
            char *to = moe->output +
                       mscc_offset_of(moe, mscc_row_from(moe, peer, word, piece.token), piece);
            const uint64_t offset = staged >> peer & 1
                                        ? set_offset + (uint64_t)place * moe->piece_bytes
                                        : mscc_offset_of(moe, piece.token, piece);
            const char *from =
                mscc_travels(word, piece.token) ? (const char *)(bases[peer] + offset) : NULL;
            if (from || moe->zeroes) mscc_deliver_piece(to, from, piece.bytes, is_aligned);
        }
    }
}

MSCC_FN void mscc_read_rows_of(const mscc_team *team, const mscc_moe *moe,
                               const mscc_moe_shared *shared, const mscc_tile_reader *reader,
                               mscc_piece_tiles tiles) {
    const mscc_pointer_set inputs = mscc_tile_inputs(team, reader);
    const uint32_t staged = reader->direct ? 0 : mscc_other_ranks(team);
    const bool is_aligned =
        moe->is_aligned && (staged != 0 || team->shared->peer_flags % MSCC_UNSTARTED == 0);
    if (!mscc_reduces(team))
        return mscc_fetch_pieces(moe, &shared->received, inputs.base, staged, inputs.offset,
                                 is_aligned, tiles);
    const mscc_results results = {shared->sent.of[0], moe->span.first, MSCC_SPAN_WORDS, inputs.base,
                                  inputs.offset,      staged,          tiles.first};
    const uint32_t own = mscc_clip(moe->token_count, moe->span.first, moe->span.tokens);
    if (tiles.end > own * moe->pieces) tiles.end = own * moe->pieces;
    mscc_sum_tiles(moe, team->spec, results, is_aligned, tiles);
}

/* Direct, all of a team's pieces are one step. */
MSCC_FN void mscc_move_rows(mscc_team *team, const mscc_moe *moe, const mscc_moe_shared *shared,
                            mscc_tile_reader *reader) {
    const mscc_call *call = team->call;
    if (reader->direct && !team->failed) {
        const mscc_piece_tiles all = {team->index * moe->direct_tile, (uint32_t)call->longest,
                                      moe->direct_tile, call->teams * moe->direct_tile};
        mscc_read_rows_of(team, moe, shared, reader, all);
        reader->step = 1;
        mscc_release_inputs(team, reader, false);
        return;
    }
    reader->direct = false;
    while (mscc_step_to_tile(team, reader)) {
        const uint32_t at = (uint32_t)reader->at;
        const mscc_piece_tiles one = {at, at + reader->bytes, reader->bytes, reader->bytes};
        mscc_stage_pieces(team, moe, shared, reader);
        if (!team->failed) mscc_read_rows_of(team, moe, shared, reader, one);
    }
}

/* ---- The whole call -------------------------------------------------------------------------- */

/* A team's pieces lie all over the outputs, so one team waits for the rest, and fills them all. */
MSCC_COLD void mscc_withhold_outputs(mscc_team team, const mscc_moe *moe) {
    if (!mscc_any_apart(mscc_lane() == 0 && mscc_outwait_teams(&team))) return;
    mscc_withhold_records(moe, 0, 1);
    mscc_withhold_rows(moe, 0, 1);
}

MSCC_FN void mscc_run_moe(mscc_team *team, const mscc_moe *moe, mscc_moe_shared *shared) {
    const bool has_records = mscc_has_routing(team, moe);
    uint32_t peer_flags = 0;
    if (mscc_enter_tiles(team)) {
        MSCC_FOR_PEERS (peer, team) { /* a rank stages nothing for itself */
            if (peer == moe->rank) team->shared->scratch[peer] = (uint64_t)team->call->own.send;
        }
        mscc_fill_tables(team, moe, shared);
        /* Packets cannot be taken back, so they wait for mscc_check_epoch's answer. */
        if (mscc_sync(team)) {
            if (team->index == 0) mscc_post_routes(team, moe, shared);
            if (has_records) mscc_post_records(team, moe);
            peer_flags = mscc_wait_simple_headers(team);
            /* Words are compared only once the headers have shown that they are routes. */
            if (has_records || (!mscc_reduces(team) && mscc_sync(team)))
                mscc_take_routes(team, moe, shared);
        }
    }
    mscc_tile_reader reader = mscc_begin_tiles(team, peer_flags);
    mscc_move_rows(team, moe, shared, &reader);

    /* What no row has needed goes on while the peers finish their reads. */
    if (has_records && !team->failed) mscc_take_records(team, moe, &shared->received);
    if (mscc_reduces(team)) mscc_take_routes(team, moe, shared);
    const mscc_algo algo = mscc_close_tiles(team, &reader);
    MSCC_FINISH_OR_FILL(team, algo, mscc_withhold_outputs(*team, moe));
}
