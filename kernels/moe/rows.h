/* What a warp does with a piece of a row: copies it, zeroes it, or sums it over the ranks. */
#pragma once

#include "kernels/moe/routes.h"

typedef struct mscc_row_piece {
    uint32_t token, column, bytes;
} mscc_row_piece;

/* Pieces are numbered row by row, from the start of the kernel's span. */
MSCC_FN mscc_row_piece mscc_row_piece_at(const mscc_moe *moe, uint32_t first, uint32_t index) {
    const uint32_t column = index % moe->pieces * moe->piece_bytes;
    const mscc_row_piece piece = {first + index / moe->pieces, column,
                                  mscc_clip(moe->row_bytes, column, moe->piece_bytes)};
    return piece;
}

MSCC_FN uint64_t mscc_offset_of(const mscc_moe *moe, uint64_t row, mscc_row_piece piece) {
    return row * moe->row_bytes + piece.column;
}

MSCC_FN void mscc_copy_in_warp(char *to, const char *from, uint32_t bytes, mscc_cache_hint hint) {
    mscc_copy(mscc_warp_group_of(mscc_warp_lane(), MSCC_WARP_LANES), to, from, bytes, hint);
}

MSCC_FN void mscc_zero_in_warp(char *to, uint32_t bytes) {
    const mscc_unit zeros = {{0}};
    MSCC_ROLLED
    for (uint32_t at = mscc_warp_lane() * MSCC_UNIT; at < bytes; at += MSCC_RUN)
        mscc_store_unit(to + at, &zeros, mscc_clip(bytes, at, MSCC_UNIT), false);
}

/* How much of `bytes` the unit at `at` has. An aligned one is there or not. */
MSCC_FN uint32_t mscc_unit_bytes(uint32_t bytes, uint32_t at, bool is_aligned) {
    return is_aligned ? (at < bytes ? (uint32_t)MSCC_UNIT : 0) : mscc_clip(bytes, at, MSCC_UNIT);
}

/* Writes a piece of the output: a copy, or zeros if `from` is NULL. Other ranks are about to read
 * the same source, so on a GPU that stays in the cache, and the output leaves it first. */
MSCC_FN void mscc_deliver_piece(char *to, const char *from, uint32_t bytes, bool is_aligned) {
    if (mscc_lanes() == 1 || !is_aligned)
        return from ? mscc_copy_in_warp(to, from, bytes, MSCC_UNSTAGED)
                    : mscc_zero_in_warp(to, bytes);
    const uint32_t at = mscc_warp_lane() * MSCC_UNIT, there = from ? bytes : 0;
    mscc_unit units[MSCC_RUNS_IN_FLIGHT];
    MSCC_UNROLLED
    for (uint32_t run = 0; run < MSCC_RUNS_IN_FLIGHT; run++) {
        const uint32_t skipped = run * MSCC_RUN;
        mscc_load_cached_unit(&units[run], (const char *)((uint64_t)from + at + skipped),
                              mscc_unit_bytes(there, at + skipped, true), true);
    }
    MSCC_UNROLLED
    for (uint32_t run = 0; run < MSCC_RUNS_IN_FLIGHT; run++) {
        const uint32_t skipped = run * MSCC_RUN;
        mscc_store_unit(to + at + skipped, &units[run], mscc_unit_bytes(bytes, at + skipped, true),
                        true);
    }
}

/* After a fault: NaN in the rows of the output from `first` on, at every `every`. */
MSCC_COLD void mscc_withhold_rows(const mscc_moe *moe, uint32_t first, uint32_t every) {
    const uint64_t rows =
        moe->kind == MSCC_COMBINE ? moe->token_count : (uint64_t)moe->ranks * moe->max_tokens;
    for (uint64_t row = first; row < rows; row += every)
        mscc_fill(moe->output + row * moe->row_bytes, moe->nan, moe->row_bytes);
}

/* ---- Sums ------------------------------------------------------------------------------------ */

/* Where a rank finds the results for its tokens. */
typedef struct mscc_results {
    const mscc_route_word *sent; /* from the word of token `first` on, and `words` for each rank */
    uint32_t first, words;
    /* Each rank's block, or its staging slots if it is among the `staged`. Without `bases`, the
     * blocks follow each other from `offset` on. */
    const uint64_t *bases;
    uint64_t offset;
    uint32_t staged, first_staged; /* the number of the piece that a slot begins with */
} mscc_results;

/* NULL if that rank did not get the token. */
MSCC_FN const char *mscc_result_of(const mscc_moe *moe, const mscc_results *results, bool has_bases,
                                   uint32_t rank, uint32_t index, mscc_row_piece piece) {
    const mscc_route_word word =
        results->sent[rank * results->words + piece.token / MSCC_WORD_TOKENS -
                      results->first / MSCC_WORD_TOKENS];
    const uint64_t in_block = mscc_offset_of(moe, mscc_row_of(moe, word, piece.token), piece);
    const uint64_t in_slot =
        results->offset + (uint64_t)(index - results->first_staged) * moe->piece_bytes;
    const uint64_t at =
        has_bases ? results->bases[rank] + (results->staged >> rank & 1 ? in_slot : in_block)
                  : results->offset + (uint64_t)rank * moe->max_tokens * moe->row_bytes + in_block;
    return mscc_travels(word, piece.token) ? (const char *)at : NULL;
}

/* What a loop of sums is built for. It loads `runs` runs of `batch` ranks at a time. With several
 * runs, there are no more ranks than that. */
typedef struct mscc_sum_form {
    int dtype;
    uint32_t batch, runs;
    bool is_aligned, has_bases;
} mscc_sum_form;

/* The results that some ranks have for a piece: lane i of a warp has the i-th, of `count`. */
typedef struct mscc_terms {
    const char *at;
    uint32_t count;
} mscc_terms;

/* Each lane asks for one rank, from `first_rank` on. */
MSCC_FN mscc_terms mscc_find_terms(const mscc_moe *moe, const mscc_results *results, bool has_bases,
                                   uint32_t first_rank, uint32_t index, mscc_row_piece piece) {
    const uint32_t rank = first_rank + mscc_warp_lane();
    const char *result =
        rank < moe->ranks ? mscc_result_of(moe, results, has_bases, rank, index, piece) : NULL;
    const uint32_t holders = mscc_warp_or((uint32_t)(result != NULL) << mscc_warp_lane());
    uint32_t rest = holders;
    MSCC_ROLLED
    for (uint32_t i = 0; i < mscc_warp_lane() && rest != 0; i++) rest &= rest - 1;
    const mscc_terms terms = {
        (const char *)mscc_warp_read((uint64_t)result, mscc_count_bits(~rest & (rest - 1))),
        mscc_count_bits(holders)};
    return terms;
}

/* Adds a batch of terms, from number `first` on, to `totals`.
 *
 * Aligned loads have no condition: that would cost registers, and the compiler would then make each
 * wait for the one before. A load that is not wanted reads `spare`, and is not used. */
MSCC_FN void mscc_add_terms(mscc_sum_form form, mscc_terms terms, uint32_t first, uint32_t at,
                            uint32_t bytes, const char *spare,
                            float totals[][2 * MSCC_UNIT_WORDS]) {
    mscc_unit units[MSCC_WARP_LANES == 1 ? 1 : MSCC_RUNS_IN_FLIGHT];
    MSCC_UNROLLED
    for (uint32_t i = 0; i < form.batch * form.runs; i++) {
        const uint32_t term = first + i / form.runs, column = at + i % form.runs * MSCC_RUN;
        const char *from = (const char *)(mscc_warp_read((uint64_t)terms.at, term) + column);
        if (form.is_aligned) {
            mscc_load_unit(&units[i], term < terms.count && column < bytes ? from : spare,
                           MSCC_UNIT, true);
        } else {
            mscc_load_unit(&units[i], from, mscc_clip(bytes, column, MSCC_UNIT), false);
        }
    }
    MSCC_UNROLLED
    for (uint32_t i = 0; i < form.batch * form.runs; i++) {
        float values[2 * MSCC_UNIT_WORDS];
        mscc_widen_words(form.dtype, values, units[i].word, MSCC_UNIT_WORDS);
        MSCC_UNROLLED
        for (uint32_t k = 0; k < mscc_floats_in(form.dtype, MSCC_UNIT_WORDS); k++)
            if (first + i / form.runs < terms.count) totals[i % form.runs][k] += values[k];
    }
}

MSCC_FN void mscc_sum_piece(const mscc_moe *moe, const mscc_results *results, mscc_sum_form form,
                            uint32_t index) {
    const mscc_row_piece piece = mscc_row_piece_at(moe, results->first, index);
    const mscc_terms first_terms = mscc_find_terms(moe, results, form.has_bases, 0, index, piece);
    const bool has_all = form.has_bases && MSCC_WARP_LANES > 1;
    char *to = moe->output + mscc_offset_of(moe, piece.token, piece);
    MSCC_ROLLED
    for (uint32_t start = 0; start < piece.bytes; start += form.runs * MSCC_RUN) {
        const uint32_t at = start + mscc_warp_lane() * MSCC_UNIT;
        float totals[MSCC_WARP_LANES == 1 ? 1 : MSCC_RUNS_IN_FLIGHT / 2][2 * MSCC_UNIT_WORDS] = {
            {0}};
        MSCC_ROLLED
        for (uint32_t rank = 0; rank < (has_all ? 1 : moe->ranks); rank += MSCC_WARP_LANES) {
            const mscc_terms terms =
                rank == 0 ? first_terms
                          : mscc_find_terms(moe, results, form.has_bases, rank, index, piece);
            MSCC_ROLLED
            for (uint32_t i = 0; i < (form.runs > 1 ? 1 : terms.count); i += form.batch)
                mscc_add_terms(form, terms, i, at, piece.bytes, to, totals);
        }
        MSCC_UNROLLED
        for (uint32_t run = 0; run < form.runs; run++) {
            const uint32_t column = at + run * MSCC_RUN;
            mscc_unit sum;
            mscc_narrow_words(form.dtype, sum.word, totals[run], MSCC_UNIT_WORDS);
            mscc_store_unit(to + column, &sum,
                            mscc_unit_bytes(piece.bytes, column, form.is_aligned), form.is_aligned);
        }
    }
}

/* Some tiles of pieces: `tile` of them from `first` on, and again after every `stride`, up to
 * `end`. */
typedef struct mscc_piece_tiles {
    uint32_t first, end, tile, stride;
} mscc_piece_tiles;

#define MSCC_FOR_PIECE_TILES(at, count, tiles) \
    MSCC_ROLLED                                \
    for (uint32_t at = (tiles).first, count;   \
         ((count) = mscc_clip((tiles).end, at, (tiles).tile)) != 0; (at) += (tiles).stride)

#define MSCC_FOR_WARPS(i, count) \
    MSCC_ROLLED                  \
    for (uint32_t i = mscc_warp(); (i) < (count); (i) += MSCC_TEAM_WARPS)

MSCC_FN void mscc_sum_tiles_as(const mscc_moe *moe, const mscc_results *results, mscc_sum_form form,
                               mscc_piece_tiles tiles) {
    MSCC_FOR_PIECE_TILES (at, count, tiles) {
        MSCC_FOR_WARPS (i, count) mscc_sum_piece(moe, results, form, at + i);
    }
}

/* The same for a form without a dtype. */
MSCC_FN void mscc_sum_any_tiles(const mscc_moe *moe, const mscc_results *results,
                                mscc_sum_form form, mscc_piece_tiles tiles) {
    form.dtype = MSCC_BFLOAT16;
    if (moe->dtype == form.dtype) return mscc_sum_tiles_as(moe, results, form, tiles);
    form.dtype = MSCC_FLOAT16;
    if (moe->dtype == form.dtype) return mscc_sum_tiles_as(moe, results, form, tiles);
    form.dtype = MSCC_FLOAT32;
    mscc_sum_tiles_as(moe, results, form, tiles);
}

/* A rank at a time, at any alignment. */
MSCC_OUTLINED void mscc_sum_tiles_plainly(const mscc_moe *moe, mscc_results results,
                                          mscc_piece_tiles tiles) {
    const mscc_sum_form form = {MSCC_ANY_WORK, 1, 1, false, results.bases != NULL};
    mscc_sum_any_tiles(moe, &results, form, tiles);
}

/* In a kernel for few ranks, a GPU takes more of each row, to have as many loads in flight. */
MSCC_FN void mscc_sum_tiles(const mscc_moe *moe, mscc_kernel_spec spec, mscc_results results,
                            bool is_aligned, mscc_piece_tiles tiles) {
    const uint32_t runs = spec.ranks < MSCC_RUNS_IN_FLIGHT ? MSCC_RUNS_IN_FLIGHT / spec.ranks : 1;
    const bool is_within_node = spec.work != MSCC_ANY_WORK;
    const mscc_sum_form form = {spec.work, MSCC_RUNS_IN_FLIGHT / runs, runs, true, is_within_node};
    if (mscc_lanes() == 1 || !is_aligned) return mscc_sum_tiles_plainly(moe, results, tiles);
    if (is_within_node) return mscc_sum_tiles_as(moe, &results, form, tiles);
    mscc_sum_any_tiles(moe, &results, form, tiles);
}
