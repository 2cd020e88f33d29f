/* A sum in one shot, fused with the norm, for a few rows. Such a call is as slow as its busiest
 * multiprocessor, so a row is shared among teams: each warp has one run of it. The warps of a row
 * exchange their runs' statistics as packets, through this rank's own LL slot, after its data. So
 * a row's teams, which are at most nine consecutive ones, must fit on the GPU together.
 *
 * Cost: one trip over the link, and one through the GPU's cache. */
#pragma once

#include "kernels/fused/norm_arithmetic.h"
#include "kernels/protocol/finish.h"
#include "kernels/protocol/ll.h"

enum { MSCC_LL_HELD = MSCC_TEAM_WARPS == 1 ? MSCC_ROUND_RUNS : 1 };

/* This warp's runs, from `first` up to `end`. On a GPU this is no loop. */
#define MSCC_FOR_OWN_RUNS(i, first, end) \
    MSCC_UNROLLED                        \
    for (uint32_t i = 0; (i) < MSCC_LL_HELD && (first) + (i) < (end); (i)++)

/* Each eight bytes of a unit. */
#define MSCC_FOR_UNIT_PACKETS(j, place) \
    MSCC_UNROLLED                       \
    for (uint32_t j = 0; (j) < MSCC_UNIT / 8 && 8 * (j) < (place).bytes; (j)++)

/* Neighbouring lanes get neighbouring packets. */
MSCC_FN uint32_t mscc_packet_of_run(uint32_t run, uint32_t j) {
    return run * MSCC_RUN + (j * MSCC_WARP_LANES + mscc_warp_lane()) * 8;
}

MSCC_FN uint64_t mscc_word_of_unit(const mscc_unit *unit, size_t j) {
    return (uint64_t)unit->word[2 * j + 1] << 32 | unit->word[2 * j];
}

/* `own` is what this rank sends to itself. */
MSCC_FN void mscc_put_run(const mscc_team *team, uint32_t run, const mscc_unit *own,
                          mscc_place place) {
    const mscc_call *call = team->call;
    const uint32_t receivers = mscc_by_ll_slot(team, mscc_everyone(call));
    MSCC_FOR_UNIT_PACKETS (j, place) {
        mscc_words words = mscc_repeat(mscc_word_of_unit(own, j));
        if (MSCC_RARELY(!call->same_send)) {
            MSCC_FOR_BATCH (i, team) {
                if (receivers >> i & 1)
                    words.of[i] =
                        mscc_read_word(call->route[i].send + place.at + (size_t)8 * j, 8, true);
            }
        }
        mscc_put_words(team, 0, 0, receivers, mscc_packet_of_run(run, j), words);
    }
}

/* Replaces this rank's term by the sum. */
MSCC_FN void mscc_sum_run(mscc_team *team, uint32_t run, mscc_unit *unit, mscc_place place) {
    const uint32_t senders = mscc_by_ll_slot(team, mscc_everyone(team->call));
    MSCC_FOR_UNIT_PACKETS (j, place) {
        const uint64_t sum =
            mscc_sum_words(team, mscc_get_words(team, 0, 0, senders, mscc_packet_of_run(run, j),
                                                mscc_word_of_unit(unit, j)));
        unit->word[(size_t)2 * j] = (uint32_t)sum;
        unit->word[2 * j + 1] = (uint32_t)(sum >> 32);
    }
}

MSCC_FN mscc_packet *mscc_stats_packet(const mscc_team *team, const mscc_norm *norm, uint32_t run) {
    return mscc_outbox(team, team->call->rank, 0, norm->runs * MSCC_RUN + run * 8);
}

/* A warp that has given up sends none, so the others of its row give up too. */
MSCC_FN void mscc_put_stats(const mscc_team *team, const mscc_norm *norm, uint32_t run,
                            mscc_row_stats stats) {
    const uint64_t word = (uint64_t)stats.peak << 32 | mscc_bits_of(stats.squares);
    mscc_ll16_store_if((mscc_warp_max(team->failed) | mscc_warp_lane()) == 0,
                       mscc_stats_packet(team, norm, run), mscc_ll16_of(word, team->flag));
}

MSCC_FN mscc_row_stats mscc_get_stats(mscc_team *team, const mscc_norm *norm, uint32_t row) {
    const mscc_packet *first = mscc_stats_packet(team, norm, row * norm->row_runs);
    mscc_ll16 packets[MSCC_LANE_STATS];
    MSCC_POLL_PACKETS(team, packets, i, MSCC_LANE_STATS, 0, mscc_run_of_stats(i) < norm->row_runs,
                      first + (size_t)2 * mscc_run_of_stats(i), mscc_self(team->call));
    mscc_row_stats own[MSCC_LANE_STATS];
    MSCC_FOR_LANE_STATS (i) {
        own[i].squares = mscc_float_of((uint32_t)packets[i].low);
        own[i].peak = (uint32_t)packets[i].high;
    }
    return mscc_merge_stats(own);
}

MSCC_COLD void mscc_fill_runs(const mscc_norm *norm, uint32_t first, uint32_t end) {
    for (uint32_t run = first; run < end; run++) {
        const uint32_t column = run % norm->row_runs * MSCC_RUN;
        mscc_fill_norm_outputs(norm, run / norm->row_runs * norm->row_bytes + column,
                               mscc_clip(norm->row_bytes, column, MSCC_RUN));
    }
}

MSCC_FN void mscc_run_norm_ll(mscc_team *team, const mscc_norm *norm) {
    const mscc_call *call = team->call;
    const mscc_header_extras plain = {false, false, false};
    const int dtype = team->spec.work;
    const uint32_t start = team->index * norm->team_runs, first = start + mscc_warp();
    const uint32_t end = start + mscc_clip(norm->runs, start, norm->team_runs);
    mscc_unit held[MSCC_LL_HELD], residuals[MSCC_LL_HELD];
    mscc_place places[MSCC_LL_HELD];
    MSCC_FOR_OWN_RUNS (i, first, end) places[i] = mscc_place_of(team, norm, first + i);
    mscc_await_stream();
    const mscc_epoch epoch = mscc_claim_epoch(team, false);
    MSCC_FOR_OWN_RUNS (i, first, end) {
        mscc_load_unit(&held[i], call->own.send + places[i].at, places[i].bytes, true);
        mscc_load_residual(norm, &residuals[i], places[i]);
    }
    if (mscc_enter(team, epoch)) {
        MSCC_FOR_OWN_RUNS (i, first, end) mscc_put_run(team, first + i, &held[i], places[i]);
        if (mscc_sends_header(team)) mscc_send_header(team, plain, true);
        mscc_announce_start(team);
        mscc_wait_headers_and_launch(team, plain);
        MSCC_FOR_OWN_RUNS (i, first, end) {
            mscc_sum_run(team, first + i, &held[i], places[i]);
            mscc_add_residual(dtype, norm, &held[i], &residuals[i]);
            mscc_put_stats(team, norm, first + i,
                           mscc_stats_of_run(dtype, norm, &held[i], places[i]));
            mscc_store_unit(norm->residual_output + places[i].at, &held[i], places[i].bytes, true);
        }
        if (call->teams > 1) mscc_notify(call, mscc_self(call));
        MSCC_FOR_OWN_RUNS (i, first, end) {
            const uint32_t row = mscc_row_of_run(norm, first + i);
            mscc_unit weights;
            mscc_load_weights(dtype, norm, &weights, places[i], 0);
            const mscc_row_factors factors = mscc_factors_of(
                dtype, norm, mscc_get_stats(team, norm, row), places[i].may_quantize);
            if (places[i].may_quantize && places[i].column == 0)
                mscc_store_scale(norm, row, factors);
            mscc_store_normed(dtype, norm, &held[i], &weights, factors, places[i]);
        }
    }
    MSCC_FINISH_OR_FILL(team, MSCC_ALGO_ONE_SHOT, mscc_fill_runs(norm, start, end));
}
