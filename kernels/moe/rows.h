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
    const mscc_warp_group warp = {0, mscc_warp_lane(), MSCC_WARP_LANES, 0};
    mscc_copy(warp, to, from, bytes, hint);
}

MSCC_FN void mscc_zero_in_warp(char *to, uint32_t bytes) {
    const mscc_unit zeros = {{0}};
    MSCC_ROLLED
    for (uint32_t at = mscc_warp_lane() * MSCC_UNIT; at < bytes; at += MSCC_RUN)
        mscc_store_unit(to + at, &zeros, mscc_clip(bytes, at, MSCC_UNIT), false);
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

/* Adds the results of the first `batch` lanes among `holders` to `totals`, and returns the rest.
 * Where there are fewer it adds zeros, which change no bit of a total that has begun as +0. */
MSCC_FN uint32_t mscc_add_results(mscc_sum_form form, uint32_t holders, const char *result,
                                  uint32_t at, uint32_t bytes,
                                  float totals[][2 * MSCC_UNIT_WORDS]) {
    mscc_unit units[MSCC_WARP_LANES == 1 ? 1 : MSCC_RUNS_IN_FLIGHT];
    MSCC_UNROLLED
    for (uint32_t i = 0; i < form.batch; i++, holders &= holders - 1) {
        const uint64_t from = mscc_warp_read((uint64_t)result, holders) + at;
        MSCC_UNROLLED
        for (uint32_t run = 0; run < form.runs; run++) {
            mscc_load_unit(&units[run * form.batch + i], (const char *)from + run * MSCC_RUN,
                           holders != 0 ? mscc_clip(bytes, at + run * MSCC_RUN, MSCC_UNIT) : 0,
                           form.is_aligned);
        }
    }
    MSCC_UNROLLED
    for (uint32_t i = 0; i < form.runs * form.batch; i++) {
        float terms[2 * MSCC_UNIT_WORDS];
        mscc_widen_words(form.dtype, terms, units[i].word, MSCC_UNIT_WORDS);
        MSCC_UNROLLED
        for (uint32_t k = 0; k < mscc_floats_in(form.dtype, MSCC_UNIT_WORDS); k++)
            totals[i / form.batch][k] += terms[k];
    }
    return holders;
}

/* The runs from `start` on. Each lane of a warp finds one rank's result. */
MSCC_FN void mscc_sum_runs(const mscc_moe *moe, const mscc_results *results, mscc_sum_form form,
                           uint32_t index, mscc_row_piece piece, uint32_t start) {
    const uint32_t at = start + mscc_warp_lane() * MSCC_UNIT;
    float totals[MSCC_WARP_LANES == 1 ? 1 : MSCC_RUNS_IN_FLIGHT / 2][2 * MSCC_UNIT_WORDS] = {{0}};
    uint32_t rank = mscc_warp_lane();
    MSCC_ROLLED
    do {
        const char *result = rank < moe->ranks
                                 ? mscc_result_of(moe, results, form.has_bases, rank, index, piece)
                                 : NULL;
        uint32_t holders = mscc_warp_or((uint32_t)(result != NULL) << mscc_warp_lane());
        if (form.runs > 1) {
            mscc_add_results(form, holders, result, at, piece.bytes, totals);
            break;
        }
        MSCC_ROLLED
        while (holders != 0)
            holders = mscc_add_results(form, holders, result, at, piece.bytes, totals);
    } while ((rank += MSCC_WARP_LANES) - mscc_warp_lane() < moe->ranks);
    char *to = moe->output + mscc_offset_of(moe, piece.token, piece) + at;
    MSCC_UNROLLED
    for (uint32_t run = 0; run < form.runs; run++) {
        mscc_unit sum;
        mscc_narrow_words(form.dtype, sum.word, totals[run], MSCC_UNIT_WORDS);
        mscc_store_unit(to + run * MSCC_RUN, &sum,
                        mscc_clip(piece.bytes, at + run * MSCC_RUN, MSCC_UNIT), form.is_aligned);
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
        MSCC_FOR_WARPS (i, count) {
            const mscc_row_piece piece = mscc_row_piece_at(moe, results->first, at + i);
            MSCC_ROLLED
            for (uint32_t start = 0; start < piece.bytes; start += form.runs * MSCC_RUN)
                mscc_sum_runs(moe, results, form, at + i, piece, start);
        }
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
