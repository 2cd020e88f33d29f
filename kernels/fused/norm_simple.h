/* A sum that is fused with the norm, in the SIMPLE protocol. A tile has whole rows, and a team
 * holds a round of them in registers, so each tensor crosses the GPU's memory bus once.
 *
 * Whole: a rank reads every rank's tile, and so N - 1 times the tensor crosses its link. That is
 * the least with two ranks, and in a reduce-scatter.
 *
 * Sliced: a rank sums its slice of each row into its own staging slots. After the next barrier all
 * ranks normalise the whole tile from their peers' slots. The link carries what it does in RSAG.
 * The team's slots of one set are used as two halves: a copy of the input, if that is not mapped,
 * and then the sums. */
#pragma once

#include "kernels/fused/norm_round.h"
#include "kernels/fused/prologue.h"

/* For the round at `at`. A team would otherwise wait for the GPU's memory in each. */
MSCC_FN void mscc_prefetch_residual(const mscc_team *team, const mscc_norm *norm, uint64_t at) {
    if (norm->residual && mscc_is_leader())
        mscc_prefetch(norm->residual + at, mscc_clip(team->call->longest, at, norm->round_bytes));
}

/* A tile is one round. */
MSCC_FN void mscc_norm_whole(mscc_team *team, const mscc_norm *norm, mscc_tile_reader *reader,
                             const mscc_round_layout *layout, mscc_norm_shared *shared) {
    while (mscc_advance_tile(team, reader)) {
        mscc_round round;
        mscc_begin_round(&round, layout, reader->at, reader->bytes);
        mscc_load_round(team, norm, &round, mscc_tile_inputs(team, reader), false, shared);
        mscc_prefetch_residual(team, norm, reader->at + team->call->stride);
        if (!mscc_release_inputs(team, reader, false)) return;
        mscc_find_factors(team, norm, &round, shared);
        if (norm->in_place) mscc_await_readers(team, reader);
        mscc_load_round_weights(team, norm, &round);
        if (mscc_sync(team)) mscc_store_round(team, norm, &round, shared);
    }
}

MSCC_FN uint32_t mscc_sums_at(const mscc_call *call) {
    return call->world * call->layout.staging_slot / 2;
}

/* This lane's unit of run number `run` of this rank's slices of a tile of `bytes`. */
MSCC_FN mscc_place mscc_place_in_slices(const mscc_team *team, const mscc_norm *norm, uint32_t run,
                                        uint32_t bytes) {
    const uint32_t row = (uint32_t)((uint64_t)run * norm->slices_per_run >> MSCC_RUNS_SHIFT),
                   start = row * norm->row_bytes;
    const uint32_t column = (run + (team->call->rank - row) * norm->slice_runs) * MSCC_RUN +
                            mscc_warp_lane() * MSCC_UNIT;
    const mscc_place place = {column, start + column,
                              start < bytes ? mscc_clip(norm->row_bytes, column, MSCC_UNIT) : 0,
                              true, false};
    return place;
}

MSCC_FN void mscc_sum_slices(const mscc_team *team, const mscc_norm *norm,
                             const mscc_tile_reader *reader) {
    const uint32_t most = team->spec.ranks,
                   together = mscc_lanes() > 1 && most <= MSCC_TERMS_AT_ONCE ? 2 : 1;
    const mscc_pointer_set terms = mscc_tile_inputs(team, reader);
    char *sums = mscc_own_slot(team, reader->step, 0) + mscc_sums_at(team->call);
    MSCC_ROLLED
    for (uint32_t first = mscc_warp();; first += together * MSCC_TEAM_WARPS) {
        mscc_unit loaded[2][MSCC_TERMS_AT_ONCE], sum;
        mscc_place places[2];
        MSCC_UNROLLED
        for (uint32_t i = 0; i < together; i++) {
            places[i] =
                mscc_place_in_slices(team, norm, first + i * MSCC_TEAM_WARPS, reader->bytes);
            mscc_load_terms(team, loaded[i], terms, 0, (uint32_t)places[i].at, places[i].bytes);
        }
        if (places[0].at - places[0].column >= reader->bytes) return;
        MSCC_UNROLLED
        for (uint32_t i = 0; i < together; i++) {
            mscc_sum_terms(team, &sum, loaded[i], terms, (uint32_t)places[i].at, places[i].bytes);
            mscc_store_cached_unit(sums + places[i].at, &sum, places[i].bytes);
        }
    }
}

/* Offsets are worked out anew from `step`, since a round leaves few registers for them. */
MSCC_FN void mscc_norm_sums(const mscc_team *team, const mscc_norm *norm, uint32_t step,
                            const mscc_round_layout *layout, mscc_norm_shared *shared) {
    const mscc_call *call = team->call;
    for (uint32_t done = 0; done < call->tile; done += norm->round_bytes) {
        const uint64_t at = mscc_tile_at(team, mscc_anew(step)) + done;
        const uint32_t rest = mscc_clip(call->longest, at, call->tile - done);
        const mscc_pointer_set sums = {
            team->shared->scratch,
            mscc_set_offset(team, mscc_anew(step)) + mscc_sums_at(call) + done,
            NULL,
            0,
            true,
            true};
        if (rest == 0) return;
        mscc_round round;
        mscc_begin_round(&round, layout, at, mscc_clip(rest, 0, norm->round_bytes));
        mscc_load_round(team, norm, &round, sums, true, shared);
        mscc_prefetch_residual(team, norm,
                               at + (rest > round.bytes ? round.bytes : call->stride - done));
        mscc_any(false);
        mscc_find_factors(team, norm, &round, shared);
        mscc_load_round_weights(team, norm, &round);
        mscc_any(false);
        mscc_store_round(team, norm, &round, shared);
    }
}

/* A step sums one tile and normalises the one before. Its barrier says that all ranks have read
 * that one's inputs and written its sums, so in place is safe, and the call needs none at its end.
 */
MSCC_FN void mscc_norm_sliced(mscc_team *team, const mscc_norm *norm, bool direct,
                              const mscc_round_layout *layout, mscc_norm_shared *shared) {
    const mscc_call *call = team->call;
    mscc_prefetch_residual(team, norm, mscc_tile_at(team, 0));
    for (uint32_t step = 0;; step++) {
        const uint64_t at = mscc_tile_at(team, mscc_anew(step));
        const mscc_tile_reader reader = {at, mscc_clip(call->longest, at, call->tile), step, direct,
                                         false};
        mscc_recall_epoch(team);
        if (at >= call->longest + call->stride) return;
        if (MSCC_RARELY(!direct) && reader.bytes != 0)
            mscc_copy_tile(mscc_own_slot(team, step, 0), call->own.send + at, reader.bytes);
        if (!direct || step != 0) {
            mscc_peer_barrier(team, mscc_everyone(call), step + 1, true);
            if (!mscc_sync(team)) return;
        }
        if (reader.bytes != 0) mscc_sum_slices(team, norm, &reader);
        if (step != 0) mscc_norm_sums(team, norm, step - 1, layout, shared);
    }
}

MSCC_COLD void mscc_fill_tiles(mscc_team team, const mscc_norm *norm) {
    MSCC_FOR_TILES (at, &team, team.call->longest)
        mscc_fill_norm_outputs(norm, at, mscc_clip(team.call->longest, at, team.call->tile));
}

MSCC_FN void mscc_run_norm_simple(mscc_team *team, const mscc_norm *norm, bool sliced,
                                  mscc_norm_shared *shared) {
    mscc_round_layout layout;
    mscc_lay_out_rounds(team, norm, &layout);
    mscc_tile_reader reader = mscc_open_tiles(team);
    if (!sliced) {
        mscc_norm_whole(team, norm, &reader, &layout, shared);
    } else if (!team->failed) {
        mscc_norm_sliced(team, norm, reader.direct, &layout, shared);
    }
    const mscc_algo algo = mscc_close_tiles(team, &reader);
    MSCC_FINISH_OR_FILL(team, algo, mscc_fill_tiles(*team, norm));
}
