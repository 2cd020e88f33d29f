/* A round: whole rows, in at most MSCC_ROUND_RUNS runs, which a team normalises in its registers.
 * Its three steps have a barrier of the team between them. */
#pragma once

#include "kernels/fused/norm_arithmetic.h"

enum { MSCC_HELD = MSCC_ROUND_RUNS / MSCC_TEAM_WARPS, MSCC_TERMS_AT_ONCE = 4 };

/* Where a lane's units lie in every round: the offset in it, and above that the one in the row. */
typedef struct mscc_round_layout {
    uint32_t of[MSCC_HELD];
} mscc_round_layout;

enum { MSCC_NOWHERE = 0xffff };

typedef struct mscc_round {
    uint64_t at;
    uint32_t bytes;
    const mscc_round_layout *layout;
    mscc_unit held[MSCC_HELD], weights[MSCC_HELD];
} mscc_round;

MSCC_FN uint32_t mscc_held_run(uint32_t i) {
    return i * MSCC_TEAM_WARPS + mscc_warp();
}

MSCC_FN void mscc_lay_out_rounds(const mscc_team *team, const mscc_norm *norm,
                                 mscc_round_layout *layout) {
    MSCC_UNROLLED
    for (uint32_t i = 0; i < MSCC_HELD; i++) {
        const mscc_place place = mscc_place_of(team, norm, mscc_held_run(i));
        layout->of[i] = place.bytes != 0 && place.at < MSCC_NOWHERE
                            ? (uint32_t)(place.column << 16 | place.at)
                            : (uint32_t)MSCC_NOWHERE;
    }
}

MSCC_FN mscc_place mscc_held_place(const mscc_team *team, const mscc_norm *norm,
                                   const mscc_round *round, uint32_t i) {
    const uint32_t both = mscc_anew(round->layout->of[i]), offset = both & MSCC_NOWHERE,
                   column = both >> 16;
    const uint32_t bytes =
        mscc_lanes() > 1 ? (uint32_t)MSCC_UNIT : mscc_clip(norm->row_bytes, column, MSCC_UNIT);
    const mscc_place place = {column, round->at + offset, offset < round->bytes ? bytes : 0, true,
                              !mscc_is_full(team)};
    return place;
}

/* Whether the round reaches this warp's run number `i`, or any later one. */
MSCC_FN bool mscc_holds_run(const mscc_norm *norm, const mscc_round *round, uint32_t i) {
    return mscc_row_of_run(norm, mscc_anew(mscc_held_run(i))) * norm->row_bytes < round->bytes;
}

MSCC_FN void mscc_begin_round(mscc_round *round, const mscc_round_layout *layout, uint64_t at,
                              uint32_t bytes) {
    round->at = at;
    round->bytes = bytes;
    round->layout = layout;
    /* A register that is set only sometimes would stay in use throughout the kernel. */
    if (mscc_lanes() > 1) memset(round->held, 0, sizeof round->held);
}

/* The units at `offset` of several ranks' terms, from `first` on. */
MSCC_FN void mscc_load_terms(const mscc_team *team, mscc_unit *units, mscc_pointer_set terms,
                             uint32_t first, uint32_t offset, uint32_t bytes) {
    MSCC_UNROLLED
    for (uint32_t i = 0; i < team->spec.ranks && i < MSCC_TERMS_AT_ONCE; i++) {
        const bool is_there = first + i < mscc_world(team);
        if (mscc_lanes() == 1 && !is_there) break;
        mscc_load_unit(&units[i], mscc_pointer_of(terms, first + i, team->call->rank) + offset,
                       is_there ? bytes : 0, true);
    }
}

/* Sums all terms, of which `units` has the first ones. */
MSCC_FN void mscc_sum_terms(const mscc_team *team, mscc_unit *sum, mscc_unit *units,
                            mscc_pointer_set terms, uint32_t offset, uint32_t bytes) {
    const int dtype = team->spec.work;
    if (team->spec.ranks == 2) {
        *sum = units[0];
        return mscc_add_rounded(dtype, sum, &units[1]);
    }
    mscc_elements total;
    mscc_widen_unit(dtype, &total, &units[0]);
    MSCC_UNROLLED
    for (uint32_t rank = 1; rank < team->spec.ranks; rank++) {
        if (rank >= mscc_world(team)) break;
        if (rank % MSCC_TERMS_AT_ONCE == 0)
            mscc_load_terms(team, units, terms, rank, offset, bytes);
        mscc_add_unit(dtype, &total, &units[rank % MSCC_TERMS_AT_ONCE]);
    }
    mscc_narrow_unit(dtype, sum, &total);
}

/* The unit of a sum that lies in slices, each at the rank that has made it. */
MSCC_FN void mscc_load_sum(const mscc_norm *norm, mscc_unit *unit, mscc_pointer_set sums,
                           uint32_t offset, mscc_place place) {
    const uint32_t owner =
        (uint32_t)(place.column / MSCC_RUN) * norm->slices_per_run >> MSCC_RUNS_SHIFT;
    mscc_load_unit(unit, mscc_pointer_of(sums, owner, 0) + offset, place.bytes, true);
}

/* The first step finds r, and its statistics, from the ranks' terms or, if they are `summed`, from
 * their slices. A lane keeps several runs' loads in flight where its registers allow. */
MSCC_FN void mscc_load_round(const mscc_team *team, const mscc_norm *norm, mscc_round *round,
                             mscc_pointer_set from, bool summed, mscc_norm_shared *shared) {
    const int dtype = team->spec.work;
    const uint32_t together = mscc_lanes() > 1 && (summed || team->spec.ranks == 2) ? 2 : 1;
    MSCC_UNROLLED
    for (uint32_t i = 0; summed && i < MSCC_HELD; i++) {
        if (mscc_lanes() == 1 && !mscc_holds_run(norm, round, i)) break;
        const mscc_place place = mscc_held_place(team, norm, round, i);
        mscc_load_sum(norm, &round->held[i], from, (uint32_t)(place.at - round->at), place);
    }
    MSCC_UNROLLED
    for (uint32_t first = 0; first < MSCC_HELD; first += together) {
        if (!mscc_holds_run(norm, round, first)) break;
        mscc_unit loaded[2][MSCC_TERMS_AT_ONCE], residuals[2];
        MSCC_UNROLLED
        for (uint32_t i = 0; i < together; i++) {
            const mscc_place place = mscc_held_place(team, norm, round, first + i);
            if (!summed)
                mscc_load_terms(team, loaded[i], from, 0, (uint32_t)(place.at - round->at),
                                place.bytes);
            mscc_load_residual(norm, &residuals[i], place);
        }
        MSCC_UNROLLED
        for (uint32_t i = 0; i < together; i++) {
            const mscc_place place = mscc_held_place(team, norm, round, first + i);
            mscc_unit *r = &round->held[first + i];
            if (!summed)
                mscc_sum_terms(team, r, loaded[i], from, (uint32_t)(place.at - round->at),
                               place.bytes);
            mscc_add_residual(dtype, norm, r, &residuals[i]);
            const mscc_row_stats stats = mscc_stats_of_run(dtype, norm, r, place);
            if (mscc_warp_lane() == 0) shared->stats[mscc_held_run(first + i)] = stats;
        }
    }
}

/* In the second, a warp finds a row's factors. */
MSCC_FN void mscc_find_factors(const mscc_team *team, const mscc_norm *norm,
                               const mscc_round *round, mscc_norm_shared *shared) {
    MSCC_ROLLED
    for (uint32_t row = mscc_warp(); row * norm->row_bytes < round->bytes; row += MSCC_TEAM_WARPS) {
        const uint32_t first = row * norm->row_runs;
        const mscc_row_factors factors = mscc_factors_of(
            team->spec.work, norm, mscc_merge_runs(shared->stats + first, norm->row_runs),
            !mscc_is_full(team));
        MSCC_FOR_LANE_STATS (i) {
            if (mscc_run_of_stats(i) < norm->row_runs)
                shared->factors[first + mscc_run_of_stats(i)] = factors;
        }
        if (!mscc_is_full(team) && norm->scales && mscc_warp_lane() == 0)
            mscc_store_scale(norm, round->at / norm->row_bytes + row, factors);
    }
}

/* Ends the second step, during which most warps are idle. */
MSCC_FN void mscc_load_round_weights(const mscc_team *team, const mscc_norm *norm,
                                     mscc_round *round) {
    MSCC_UNROLLED
    for (uint32_t i = 0; i < MSCC_HELD; i++) {
        if (mscc_lanes() == 1 && !mscc_holds_run(norm, round, i)) break;
        mscc_load_weights(team->spec.work, norm, &round->weights[i],
                          mscc_held_place(team, norm, round, i), 0);
    }
}

MSCC_FN void mscc_store_round(const mscc_team *team, const mscc_norm *norm, const mscc_round *round,
                              const mscc_norm_shared *shared) {
    MSCC_UNROLLED
    for (uint32_t i = 0; i < MSCC_HELD; i++) {
        const mscc_place place = mscc_held_place(team, norm, round, i);
        if (place.bytes == 0) continue;
        mscc_store_unit(norm->residual_output + place.at, &round->held[i], place.bytes, true);
        mscc_store_normed(team->spec.work, norm, &round->held[i], &round->weights[i],
                          shared->factors[mscc_held_run(i)], place);
    }
}
