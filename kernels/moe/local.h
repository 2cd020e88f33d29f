/* What a rank does by itself in a dispatch or a combine over several nodes. All-to-alls lie between
 * these stages: see csrc/moe/over_nodes.c. */
#pragma once

#include "kernels/moe/records.h"
#include "kernels/moe/rows.h"

/* Shares `count` things among the lanes of all teams, or among their warps. */
#define MSCC_FOR_ALL_LANES(i, step, index, count)                                    \
    MSCC_ROLLED                                                                      \
    for (uint64_t i = (uint64_t)(index) * mscc_lanes() + mscc_lane(); (i) < (count); \
         (i) += (uint64_t)(step)->teams * mscc_lanes())

#define MSCC_FOR_ALL_WARPS(i, step, index, count)                                       \
    MSCC_ROLLED                                                                         \
    for (uint64_t i = (uint64_t)(index) * MSCC_TEAM_WARPS + mscc_warp(); (i) < (count); \
         (i) += (uint64_t)(step)->teams * MSCC_TEAM_WARPS)

/* A team takes MSCC_MAX_RANKS ranks at a time, through all spans. */
MSCC_FN bool mscc_route_locally(const mscc_local_moe *step, uint32_t index,
                                mscc_route_table *table) {
    const mscc_moe *moe = &step->moe;
    const uint64_t epoch = mscc_load_relaxed(&step->call.state->left) / MSCC_EPOCH_UNIT;
    for (uint32_t first_rank = index * MSCC_MAX_RANKS; first_rank < moe->ranks;
         first_rank += step->teams * MSCC_MAX_RANKS) {
        const uint32_t ranks = mscc_clip(moe->ranks, first_rank, MSCC_MAX_RANKS);
        MSCC_FOR_LANES (rank, ranks) mscc_stamp_route(moe, moe->sent, first_rank + rank, epoch);
        for (uint32_t first = 0; first < moe->max_tokens; first += MSCC_SPAN_TOKENS) {
            const mscc_token_span span = {first,
                                          mscc_clip(moe->max_tokens, first, MSCC_SPAN_TOKENS)};
            const uint32_t bad = mscc_mark_tokens(moe, span, first_rank, ranks, table);
            if (bad != 0) mscc_report_bad_id(&step->call, 0, moe, bad - 1);
            if (mscc_any(bad != 0)) return false;
            MSCC_FOR_LANES (i, ranks * mscc_words_in(span)) {
                const uint32_t rank = i % ranks;
                mscc_keep_sent(moe, span, first_rank + rank, table->of[rank], i / ranks);
            }
            mscc_any(false);
        }
    }
    return true;
}

MSCC_FN void mscc_pack_locally(const mscc_local_moe *step, uint32_t index) {
    const mscc_moe *moe = &step->moe;
    MSCC_FOR_ALL_LANES (i, step, index, moe->ranks * step->manifest_words) {
        const uint32_t rank = (uint32_t)(i / step->manifest_words);
        const uint32_t at = (uint32_t)(i % step->manifest_words);
        step->outgoing[i] = at < moe->words ? mscc_bits_of_word(mscc_recall_sent(moe, rank, at))
                                            : mscc_read_entry(moe, at - moe->words);
    }
    MSCC_FOR_ALL_WARPS (i, step, index, (uint64_t)moe->token_count * moe->pieces) {
        const mscc_row_piece piece = mscc_row_piece_at(moe, 0, (uint32_t)i);
        for (uint32_t rank = 0; rank < moe->ranks; rank++) {
            const mscc_route_word word =
                moe->sent[rank * moe->words + piece.token / MSCC_WORD_TOKENS];
            if (!mscc_travels(word, piece.token)) continue;
            const uint64_t row = mscc_row_from(moe, rank, word, piece.token);
            mscc_copy_in_warp(step->rows + mscc_offset_of(moe, row, piece),
                              moe->input + mscc_offset_of(moe, piece.token, piece), piece.bytes,
                              MSCC_UNSTAGED);
        }
    }
}

MSCC_FN mscc_route_word mscc_word_from(const mscc_local_moe *step, uint32_t rank, uint32_t index) {
    return mscc_word_of_bits(step->incoming[rank * step->manifest_words + index]);
}

/* Compares the routes that have come with this rank's copies. Each team compares all of them, so
 * that none writes results where another withholds them. */
MSCC_FN bool mscc_routes_agree(const mscc_local_moe *step) {
    const mscc_moe *moe = &step->moe;
    bool differs = false;
    MSCC_ROLLED
    MSCC_FOR_LANES (i, moe->ranks * moe->words) {
        const uint32_t rank = i / moe->words;
        const mscc_route_word kept = moe->kind == MSCC_COMBINE
                                         ? mscc_recall_sent(moe, rank, i % moe->words)
                                         : moe->received[i];
        differs |= !mscc_check_word(&step->call, 0, rank, step->incoming[i], kept);
    }
    return !mscc_any(differs);
}

MSCC_FN void mscc_take_manifests(const mscc_local_moe *step, uint32_t index) {
    const mscc_moe *moe = &step->moe;
    MSCC_FOR_ALL_LANES (i, step, index, moe->ranks * step->manifest_words) {
        const uint32_t rank = (uint32_t)(i / step->manifest_words);
        const uint32_t at = (uint32_t)(i % step->manifest_words);
        if (at < moe->words) {
            mscc_keep_received(moe, rank, at, mscc_word_from(step, rank, at));
        } else {
            const uint32_t entry = at - moe->words, token = entry / moe->entries;
            mscc_write_entry(moe, rank, mscc_word_from(step, rank, token / MSCC_WORD_TOKENS), entry,
                             step->incoming[i]);
        }
    }
}

MSCC_FN void mscc_zero_empty_rows(const mscc_local_moe *step, uint32_t index) {
    const mscc_moe *moe = &step->moe;
    MSCC_FOR_ALL_WARPS (row, step, index, (uint64_t)moe->ranks * moe->max_tokens) {
        const uint32_t rank = (uint32_t)(row / moe->max_tokens);
        const uint32_t count = mscc_word_from(step, rank, moe->words - MSCC_ROUTE_COUNT).through;
        if (row % moe->max_tokens >= count)
            mscc_zero_in_warp(moe->output + row * moe->row_bytes, moe->row_bytes);
    }
}

MSCC_FN void mscc_sum_locally(const mscc_local_moe *step, uint32_t index) {
    const mscc_moe *moe = &step->moe;
    const mscc_results results = {moe->sent, 0, moe->words, NULL, (uint64_t)step->rows, 0, 0};
    const mscc_piece_tiles tiles = {index * MSCC_TEAM_WARPS, moe->token_count * moe->pieces,
                                    MSCC_TEAM_WARPS, step->teams * MSCC_TEAM_WARPS};
    const mscc_kernel_spec spec = MSCC_ANY_SPEC;
    mscc_sum_tiles(moe, spec, results, moe->is_aligned, tiles);
}

/* False after a fault. A fault in the first stages is one that the all-to-all after them finds. */
MSCC_FN bool mscc_run_local_moe(const mscc_local_moe *step, uint32_t index,
                                mscc_route_table *table) {
    const mscc_moe *moe = &step->moe;
    const bool is_sound = !mscc_any(mscc_load_relaxed(&step->call.state->failed) != 0);
    if (step->stage == MSCC_MOE_ROUTE) return is_sound && mscc_route_locally(step, index, table);
    if (step->stage == MSCC_MOE_PACK) {
        if (is_sound) mscc_pack_locally(step, index);
        return is_sound;
    }
    if (is_sound && (moe->kind == MSCC_DISPATCH || mscc_routes_agree(step))) {
        if (moe->kind == MSCC_DISPATCH) mscc_take_manifests(step, index);
        if (step->stage == MSCC_MOE_SUM) mscc_sum_locally(step, index);
        if (moe->zeroes) mscc_zero_empty_rows(step, index);
        return true;
    }
    mscc_withhold_records(moe, index, step->teams);
    mscc_withhold_rows(moe, index, step->teams);
    if (mscc_lane() == 0) mscc_hold_stream(&step->call.control->status_block, MSCC_IN_USE);
    return false;
}
