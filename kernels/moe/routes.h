/* Routes: which of a rank's tokens go to another rank, and to which rows there.
 *
 * Tokens that travel fill their sender's block from its start, in their order. Each of the others
 * stands for one empty row, from the block's end. So every row has one token, whatever the routing,
 * and nobody needs a count to divide up the work. */
#pragma once

#include "kernels/args/moe.h"
#include "kernels/prims/units.h"
#include "kernels/protocol/wait.h"

/* The words of one span, for up to MSCC_MAX_RANKS ranks. */
typedef struct mscc_route_table {
    mscc_route_word of[MSCC_MAX_RANKS][MSCC_SPAN_WORDS];
} mscc_route_table;

MSCC_FN uint32_t mscc_first_word_of(mscc_token_span span) {
    return span.first / MSCC_WORD_TOKENS;
}

MSCC_FN uint32_t mscc_words_in(mscc_token_span span) {
    return (span.first + span.tokens - 1) / MSCC_WORD_TOKENS + 1 - mscc_first_word_of(span);
}

MSCC_FN mscc_route_word mscc_look_up(const mscc_route_table *table, mscc_token_span span,
                                     uint32_t rank, uint32_t token) {
    return table->of[rank][token / MSCC_WORD_TOKENS - mscc_first_word_of(span)];
}

MSCC_FN uint64_t mscc_bits_of_word(mscc_route_word word) {
    return (uint64_t)word.through << 32 | word.tokens;
}

MSCC_FN mscc_route_word mscc_word_of_bits(uint64_t bits) {
    const mscc_route_word word = {(uint32_t)bits, (uint32_t)(bits >> 32)};
    return word;
}

MSCC_FN bool mscc_travels(mscc_route_word word, uint32_t token) {
    return word.tokens >> token % MSCC_WORD_TOKENS & 1;
}

/* It lies within the block, whatever the word holds. */
MSCC_FN uint32_t mscc_row_of(const mscc_moe *moe, mscc_route_word word, uint32_t token) {
    const uint32_t said = word.through - mscc_count_bits(word.tokens >> token % MSCC_WORD_TOKENS);
    const uint32_t before = said < token ? said : token;
    return mscc_travels(word, token) ? before : moe->max_tokens - 1 - (token - before);
}

/* The same, among all blocks. */
MSCC_FN uint64_t mscc_row_from(const mscc_moe *moe, uint32_t rank, mscc_route_word word,
                               uint32_t token) {
    return (uint64_t)rank * moe->max_tokens + mscc_row_of(moe, word, token);
}

/* A word of an earlier dispatch, without the tokens that this call does not have. */
MSCC_FN mscc_route_word mscc_recall_sent(const mscc_moe *moe, uint32_t rank, uint32_t index) {
    mscc_route_word word = moe->sent[(uint64_t)rank * moe->words + index];
    const uint32_t count =
        mscc_clip(moe->token_count, (uint64_t)index * MSCC_WORD_TOKENS, MSCC_WORD_TOKENS);
    word.tokens &= (uint32_t)((1ull << count) - 1);
    return word;
}

/* False, with a fault reported, unless `rank` has `said` what we have kept. */
MSCC_FN bool mscc_check_word(const mscc_call *call, uint64_t number, uint32_t rank, uint64_t said,
                             mscc_route_word kept) {
    if (MSCC_USUALLY(said == mscc_bits_of_word(kept))) return true;
    const mscc_signature peer = {rank, 0};
    mscc_report_with(call, number, MSCC_FAULT_ROUTES, call->rank, 0, peer);
    return false;
}

/* ---- From expert ids to routes --------------------------------------------------------------- */

MSCC_FN int64_t mscc_read_id(const mscc_moe *moe, bool is_wide, uint64_t index) {
    return is_wide ? ((const int64_t *)moe->ids)[index] : ((const int32_t *)moe->ids)[index];
}

MSCC_FN bool mscc_is_bad_id(const mscc_moe *moe, int64_t id) {
    return (uint64_t)id + 1 > moe->experts;
}

/* Beside a mask of ranks: an id is neither an expert's nor -1. */
enum { MSCC_HAS_BAD_ID = 1 << MSCC_MAX_RANKS };

/* Those of the MSCC_MAX_RANKS ranks from `first_rank` on that have any of a token's experts. An id
 * of -1 comes out as a rank beyond all. */
MSCC_FN uint32_t mscc_ranks_for(const mscc_moe *moe, bool is_wide, uint32_t token,
                                uint32_t first_rank) {
    uint32_t ranks = 0;
    MSCC_ROLLED
    for (uint32_t first = 0; first < moe->top_k; first += MSCC_RUNS_IN_FLIGHT) {
        const uint64_t at = token * moe->top_k + first;
        int64_t ids[MSCC_RUNS_IN_FLIGHT];
        MSCC_UNROLLED
        for (uint32_t i = 0; i < MSCC_RUNS_IN_FLIGHT; i++)
            ids[i] = i < moe->top_k - first ? mscc_read_id(moe, is_wide, at + i) : -1;
        MSCC_UNROLLED
        for (uint32_t i = 0; i < MSCC_RUNS_IN_FLIGHT; i++) {
            const uint32_t rank =
                (uint32_t)((uint32_t)ids[i] * moe->ranks_per_expert >> 32) - first_rank;
            ranks |= (rank < MSCC_MAX_RANKS ? 1u << rank : 0) |
                     (mscc_is_bad_id(moe, ids[i]) ? (uint32_t)MSCC_HAS_BAD_ID : 0);
        }
    }
    return ranks;
}

MSCC_COLD void mscc_report_bad_id(const mscc_call *call, uint64_t number, const mscc_moe *moe,
                                  uint32_t token) {
    int64_t id = -1;
    for (uint32_t k = 0; k < moe->top_k && !mscc_is_bad_id(moe, id); k++)
        id = mscc_read_id(moe, moe->has_wide_ids, token * moe->top_k + k);
    const mscc_signature bad = {(uint64_t)id, moe->experts};
    mscc_report_with(call, number, MSCC_FAULT_EXPERT_ID, call->rank, token, bad);
}

/* Sets the `tokens` of a table's words, for `ranks` ranks from `first_rank` on. A warp takes a word
 * at a time. Returns 1 + a token of this lane's that has a bad id, or else 0. */
MSCC_FN uint32_t mscc_mark_tokens(const mscc_moe *moe, mscc_token_span span, uint32_t first_rank,
                                  uint32_t ranks, mscc_route_table *table) {
    enum { EACH = MSCC_WORD_TOKENS / MSCC_WARP_LANES };
    uint32_t bad = 0;
    MSCC_ROLLED
    for (uint32_t word = mscc_warp(); word < mscc_words_in(span); word += MSCC_TEAM_WARPS) {
        const uint32_t own = mscc_warp_lane() * EACH;
        const uint32_t token = (mscc_first_word_of(span) + word) * MSCC_WORD_TOKENS + own;
        uint32_t targets[EACH];
        for (uint32_t i = 0; i < EACH; i++) {
            targets[i] = token + i >= moe->token_count ? 0
                         : moe->has_wide_ids ? mscc_ranks_for(moe, true, token + i, first_rank)
                                             : mscc_ranks_for(moe, false, token + i, first_rank);
            if (bad == 0 && targets[i] & MSCC_HAS_BAD_ID) bad = 1 + token + i;
        }
        MSCC_ROLLED
        for (uint32_t rank = 0; rank < ranks; rank++) {
            uint32_t tokens = 0;
            for (uint32_t i = 0; i < EACH; i++) tokens |= (targets[i] >> rank & 1) << (own + i);
            tokens = mscc_warp_or(tokens);
            if (mscc_warp_lane() == 0) table->of[rank][word].tokens = tokens;
        }
    }
    return bad;
}

/* Completes word number `index` of those `marked` for `rank`, and keeps it. The spans before this
 * one have been kept. */
MSCC_FN mscc_route_word mscc_keep_sent(const mscc_moe *moe, mscc_token_span span, uint32_t rank,
                                       const mscc_route_word *marked, uint32_t index) {
    mscc_route_word *kept = moe->sent + (uint64_t)rank * moe->words + mscc_first_word_of(span);
    mscc_route_word word = {marked[index].tokens,
                            mscc_first_word_of(span) == 0 ? 0 : kept[-1].through};
    MSCC_ROLLED
    for (uint32_t i = 0; i <= index; i++) word.through += mscc_count_bits(marked[i].tokens);
    return kept[index] = word;
}

MSCC_FN void mscc_stamp_route(const mscc_moe *moe, mscc_route_word *routes, uint32_t rank,
                              uint64_t epoch) {
    const mscc_route_word stamp = {0, (uint32_t)epoch};
    routes[(uint64_t)(rank + 1) * moe->words - MSCC_ROUTE_STAMP] = stamp;
}

MSCC_FN void mscc_keep_received(const mscc_moe *moe, uint32_t rank, uint32_t index,
                                mscc_route_word word) {
    moe->received[(uint64_t)rank * moe->words + index] = word;
    if (index + MSCC_ROUTE_COUNT == moe->words) moe->got_counts[rank] = (int32_t)word.through;
}
