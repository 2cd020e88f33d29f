/* A sum that is fused with the norm, in the SIMPLE protocol. A tile has whole rows, and a team
 * holds a round of them in registers, so each tensor crosses the GPU's memory bus once.
 *
 * Whole: a rank reads every rank's tile, and so N - 1 times the tensor crosses its link. That is
 * the least with two ranks, and in a reduce-scatter.
 *
 * Sliced: a rank sums a slice of the tile, and writes it to every rank's staging slots. After the
 * next barrier all normalise the whole tile from there. The link carries what it does in RSAG. The
 * team's slots of one set are used as two halves: copies of the inputs, if those are not mapped,
 * and then the sums. */
#pragma once

#include "kernels/fused/norm_arithmetic.h"
#include "kernels/fused/prologue.h"
#include "kernels/prims/primitives.h"

enum { MSCC_HELD = MSCC_ROUND_RUNS / MSCC_TEAM_WARPS };

/* Whole rows, in at most MSCC_ROUND_RUNS runs. */
typedef struct mscc_round {
    uint64_t at, first_row;
    uint32_t runs;
    mscc_row_stats *stats;
    mscc_unit held[MSCC_HELD];
} mscc_round;

MSCC_FN uint32_t mscc_held_run(uint32_t i) {
    return i * MSCC_TEAM_WARPS + mscc_warp();
}

MSCC_FN mscc_place mscc_held_place(const mscc_team *team, const mscc_norm *norm,
                                   const mscc_round *round, uint32_t i) {
    mscc_place place =
        mscc_place_of(team, norm, round->at, round->first_row, mscc_anew(mscc_held_run(i)));
    if (mscc_held_run(i) >= round->runs) place.bytes = 0;
    return place;
}

MSCC_FN void mscc_begin_round(const mscc_team *team, const mscc_norm *norm, mscc_round *round,
                              uint64_t at, uint32_t bytes, mscc_row_stats *stats) {
    round->at = at;
    round->first_row = !mscc_is_full(team) && norm->scales ? at / norm->row_bytes : 0;
    round->runs = bytes / norm->row_bytes * norm->row_runs;
    round->stats = stats;
    /* A register that is set only sometimes would stay in use throughout the kernel. */
    if (mscc_lanes() > 1) memset(round->held, 0, sizeof round->held);
}

enum { MSCC_TERMS_AT_ONCE = 4 };

/* The units at `offset` of up to `most` terms from rank `first` on. */
MSCC_FN void mscc_load_terms(const mscc_team *team, mscc_unit *units, mscc_pointer_set terms,
                             uint32_t first, uint32_t most, uint32_t offset, uint32_t bytes) {
    MSCC_UNROLLED
    for (uint32_t i = 0; i < most && i < MSCC_TERMS_AT_ONCE; i++) {
        const bool is_there = most == 1 || first + i < mscc_world(team);
        if (mscc_lanes() == 1 && !is_there) break;
        const char *term =
            most == 1 ? terms.own : mscc_pointer_of(terms, first + i, team->call->rank);
        mscc_load_unit(&units[i], term + offset, is_there ? bytes : 0, true);
    }
}

/* Sums all terms, of which `units` has the first ones. */
MSCC_FN void mscc_sum_terms(const mscc_team *team, mscc_unit *sum, mscc_unit *units,
                            mscc_pointer_set terms, uint32_t most, uint32_t offset,
                            uint32_t bytes) {
    const int dtype = team->spec.work;
    mscc_elements total;
    mscc_widen_unit(dtype, &total, &units[0]);
    MSCC_UNROLLED
    for (uint32_t rank = 1; rank < most; rank++) {
        if (rank >= mscc_world(team)) break;
        if (rank % MSCC_TERMS_AT_ONCE == 0)
            mscc_load_terms(team, units, terms, rank, most, offset, bytes);
        mscc_add_unit(dtype, &total, &units[rank % MSCC_TERMS_AT_ONCE]);
    }
    mscc_narrow_unit(dtype, sum, &total);
}

/* Finds r, and its statistics, from up to `most` terms. A lane keeps several runs' loads in flight
 * where its registers allow. */
MSCC_FN void mscc_load_round(const mscc_team *team, const mscc_norm *norm, mscc_round *round,
                             mscc_pointer_set terms, uint32_t most) {
    const int dtype = team->spec.work;
    const uint32_t together = mscc_lanes() == 1 || most > 2 ? 1 : 4 / most;
    MSCC_UNROLLED
    for (uint32_t first = 0; first < MSCC_HELD; first += together) {
        if (mscc_held_run(first) >= round->runs) break;
        mscc_unit loaded[4][MSCC_TERMS_AT_ONCE], residuals[4];
        MSCC_UNROLLED
        for (uint32_t i = 0; i < together; i++) {
            const mscc_place place = mscc_held_place(team, norm, round, first + i);
            mscc_load_terms(team, loaded[i], terms, 0, most, (uint32_t)(place.at - round->at),
                            place.bytes);
            mscc_load_residual(norm, &residuals[i], place);
        }
        MSCC_UNROLLED
        for (uint32_t i = 0; i < together; i++) {
            const mscc_place place = mscc_held_place(team, norm, round, first + i);
            mscc_unit *r = &round->held[first + i];
            if (most == 1) {
                *r = loaded[i][0];
            } else {
                mscc_sum_terms(team, r, loaded[i], terms, most, (uint32_t)(place.at - round->at),
                               place.bytes);
            }
            mscc_add_residual(dtype, norm, r, &residuals[i]);
            const mscc_row_stats stats = mscc_stats_of_run(dtype, norm, r, place);
            if (mscc_warp_lane() == 0) round->stats[mscc_held_run(first + i)] = stats;
        }
    }
}

/* Follows a barrier of the team. */
MSCC_FN void mscc_store_round(const mscc_team *team, const mscc_norm *norm,
                              const mscc_round *round) {
    const int dtype = team->spec.work;
    MSCC_UNROLLED
    for (uint32_t i = 0; i < MSCC_HELD; i++) {
        if (mscc_held_run(i) >= round->runs) break;
        const mscc_place place = mscc_held_place(team, norm, round, i);
        const uint32_t first_run = (uint32_t)(place.row - round->first_row) * norm->row_runs;
        mscc_weights weights;
        mscc_load_weights(dtype, norm, &weights, place);
        mscc_store_unit(norm->residual_output + place.at, &round->held[i], place.bytes, true);
        mscc_store_normed(dtype, norm, &round->held[i], &weights,
                          mscc_merge_runs(round->stats + first_run, norm->row_runs), place);
    }
}

/* A tile is one round. */
MSCC_FN void mscc_norm_whole(mscc_team *team, const mscc_norm *norm, mscc_tile_reader *reader,
                             mscc_norm_shared *shared) {
    while (mscc_advance_tile(team, reader)) {
        mscc_round round;
        mscc_begin_round(team, norm, &round, reader->at, reader->bytes,
                         shared->of_run[reader->step % 2]);
        mscc_load_round(team, norm, &round, mscc_tile_inputs(team, reader), team->spec.ranks);
        if (mscc_release_inputs(team, reader, norm->in_place, false))
            mscc_store_round(team, norm, &round);
    }
}

MSCC_FN uint32_t mscc_sums_at(const mscc_call *call) {
    return call->world * call->layout.staging_slot / 2;
}

MSCC_FN void mscc_sum_slice(const mscc_team *team, bool direct, uint32_t step, uint64_t at) {
    const mscc_call *call = team->call;
    const uint32_t tile = mscc_clip(call->longest, at, call->tile);
    const uint32_t slice = ((tile - 1) / mscc_world(team) / MSCC_RUN + 1) * MSCC_RUN,
                   start = slice * call->rank;
    const uint64_t staged = mscc_set_offset(team, step) + start;
    const uint64_t *slots = team->shared->scratch,
                   *tensors = team->shared->peer_header[MSCC_HDR_SEND];
    const uint32_t all = mscc_routes(team, mscc_everyone(call));
    const mscc_pointer_set sums = {slots, staged + mscc_sums_at(call), NULL, all, true, false};
    const mscc_pointer_set terms = {
        direct ? tensors : slots, direct ? at + start : staged, NULL, all, true, false};
    if (start < tile) mscc_combine(team, sums, NULL, terms, mscc_clip(tile, start, slice));
}

MSCC_FN void mscc_norm_sums(const mscc_team *team, const mscc_norm *norm, uint32_t step,
                            uint64_t at, mscc_norm_shared *shared) {
    const uint32_t tile = mscc_clip(team->call->longest, at, team->call->tile);
    const char *sums = mscc_own_slot(team, step, 0) + mscc_sums_at(team->call);
    for (uint32_t done = 0, turn = 0; done < tile; done += norm->round_bytes, turn ^= 1) {
        const mscc_pointer_set sum = {NULL, 0, sums + done, 0, true, true};
        mscc_round round;
        mscc_begin_round(team, norm, &round, at + done, mscc_clip(tile, done, norm->round_bytes),
                         shared->of_run[turn]);
        mscc_load_round(team, norm, &round, sum, 1);
        mscc_any(false);
        mscc_store_round(team, norm, &round);
    }
}

/* A step sums one tile and normalises the one before. Its barrier says that all ranks have read
 * that one's inputs and written its sums, so in place is safe, and the call needs none at its end.
 */
MSCC_FN void mscc_norm_sliced(mscc_team *team, const mscc_norm *norm, bool direct,
                              mscc_norm_shared *shared) {
    const mscc_call *call = team->call;
    uint32_t step = 0;
    MSCC_FOR_TILES (at, team, call->longest + call->stride) {
        const uint32_t bytes = mscc_clip(call->longest, at, call->tile);
        if (!direct && bytes != 0)
            mscc_copy_by(mscc_lane(), mscc_lanes(), mscc_own_slot(team, step, 0),
                         call->own.send + at, bytes);
        if (!direct || step != 0) {
            mscc_peer_barrier(team, mscc_everyone(call), step + 1, true);
            if (!mscc_sync(team)) return;
        }
        if (bytes != 0) mscc_sum_slice(team, direct, step, at);
        if (step != 0) mscc_norm_sums(team, norm, step - 1, at - call->stride, shared);
        step++;
    }
}

MSCC_COLD void mscc_fill_tiles(mscc_team team, const mscc_norm *norm) {
    MSCC_FOR_TILES (at, &team, team.call->longest)
        mscc_fill_norm_outputs(norm, at, mscc_clip(team.call->longest, at, team.call->tile));
}

MSCC_FN void mscc_run_norm_simple(mscc_team *team, const mscc_norm *norm,
                                  mscc_norm_shared *shared) {
    mscc_tile_reader reader = mscc_open_tiles(team);
    if (team->spec.ranks == 2 || !norm->sliced) {
        mscc_norm_whole(team, norm, &reader, shared);
    } else if (!team->failed) {
        mscc_norm_sliced(team, norm, reader.direct, shared);
    }
    const mscc_algo algo = mscc_close_tiles(team, &reader);
    MSCC_FINISH_OR_FILL(team, algo, mscc_fill_tiles(*team, norm));
}
