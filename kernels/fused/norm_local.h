/* The residual add and the norm as a step of their own, after a plain collective. A team takes a
 * row in two passes, so that it may have any width and alignment. */
#pragma once

#include "kernels/fused/norm_arithmetic.h"

enum { MSCC_ROUND_BYTES = MSCC_ROUND_RUNS * MSCC_RUN };

MSCC_FN mscc_place mscc_local_place(const mscc_local_norm *step, uint64_t row, uint64_t run_at) {
    const uint64_t column = run_at + (uint64_t)mscc_warp_lane() * MSCC_UNIT;
    const mscc_place place = {column, row * step->row_bytes + column,
                              mscc_clip(step->row_bytes, column, MSCC_UNIT), false, true};
    return place;
}

/* Writes r for the round of a row that starts at byte `start`, and returns its statistics. */
MSCC_FN mscc_row_stats mscc_add_round(int dtype, const mscc_local_norm *step, uint64_t row,
                                      uint64_t start, mscc_row_stats *of_run) {
    const mscc_norm *norm = &step->norm;
    const uint32_t runs = (mscc_clip(step->row_bytes, start, MSCC_ROUND_BYTES) - 1) / MSCC_RUN + 1;
    for (uint32_t run = mscc_warp(); run < runs; run += MSCC_TEAM_WARPS) {
        const mscc_place place = mscc_local_place(step, row, start + (uint64_t)run * MSCC_RUN);
        mscc_unit r, residual;
        mscc_load_unit(&r, step->sums + place.at, place.bytes, false);
        mscc_load_residual(norm, &residual, place);
        mscc_add_residual(dtype, norm, &r, &residual);
        mscc_store_unit(norm->residual_output + place.at, &r, place.bytes, false);
        const mscc_row_stats stats = mscc_stats_of_run(dtype, norm, &r, place);
        if (mscc_warp_lane() == 0) of_run[run] = stats;
    }
    mscc_any(false);
    const mscc_row_stats stats = mscc_merge_runs(of_run, runs);
    mscc_any(false);
    return stats;
}

/* The rounds are summed pairwise too: `subtrees[level]` waits for its right neighbour while that
 * bit of the count of rounds is set. */
MSCC_FN mscc_row_stats mscc_add_row(int dtype, const mscc_local_norm *step, uint64_t row,
                                    mscc_norm_shared *shared) {
    float subtrees[32];
    uint32_t rounds = 0;
    mscc_row_stats total = {0, 0};
    for (uint64_t start = 0; start < step->row_bytes; start += MSCC_ROUND_BYTES, rounds++) {
        mscc_row_stats stats = mscc_add_round(dtype, step, row, start, shared->stats);
        uint32_t level = 0;
        for (; rounds >> level & 1; level++) stats.squares += subtrees[level];
        subtrees[level] = stats.squares;
        total.peak = mscc_larger(total.peak, stats.peak);
    }
    for (uint32_t level = 0; rounds != 0; rounds >>= 1, level++) {
        if (rounds & 1) total.squares += subtrees[level];
    }
    return total;
}

MSCC_FN void mscc_norm_rows(int dtype, const mscc_local_norm *step, uint32_t index,
                            mscc_norm_shared *shared) {
    const mscc_norm *norm = &step->norm;
    for (uint64_t row = index; row < step->rows; row += step->teams) {
        const mscc_row_factors factors =
            mscc_factors_of(dtype, norm, mscc_add_row(dtype, step, row, shared), true);
        if (mscc_lane() == 0) mscc_store_scale(norm, row, factors);
        for (uint64_t run = mscc_warp(); run * MSCC_RUN < step->row_bytes; run += MSCC_TEAM_WARPS) {
            const mscc_place place = mscc_local_place(step, row, run * MSCC_RUN);
            mscc_unit r, weights;
            mscc_load_unit(&r, norm->residual_output + place.at, place.bytes, false);
            mscc_load_weights(dtype, norm, &weights, place, 0);
            mscc_store_normed(dtype, norm, &r, &weights, factors, place);
        }
    }
}

MSCC_FN void mscc_run_local_norm(const mscc_local_norm *step, uint32_t index,
                                 mscc_norm_shared *shared) {
    if (step->norm.dtype == MSCC_BFLOAT16)
        return mscc_norm_rows(MSCC_BFLOAT16, step, index, shared);
    if (step->norm.dtype == MSCC_FLOAT16) return mscc_norm_rows(MSCC_FLOAT16, step, index, shared);
    mscc_norm_rows(MSCC_FLOAT32, step, index, shared);
}
