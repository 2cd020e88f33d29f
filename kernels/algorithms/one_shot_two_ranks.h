/* A sum in one shot between two ranks. A batch of ranks would keep a single access of a lane in
 * flight, so here a batch is the lane's words in several rows of the tile. */
#pragma once

#include "kernels/algorithms/one_shot.h"

enum { MSCC_TWO_RANK_ROWS = 4 };

MSCC_FN bool mscc_is_two_rank_one_shot(const mscc_team *team) {
    return mscc_is_full(team) && team->spec.ranks == 2 && team->call->pattern == MSCC_REDUCE;
}

MSCC_FN const mscc_route *mscc_other_route(const mscc_team *team) {
    return &team->call->route[team->call->rank ^ 1];
}

#define MSCC_FOR_ROWS(row) \
    MSCC_UNROLLED          \
    for (uint32_t row = 0; (row) < MSCC_TWO_RANK_ROWS; (row)++)

/* This lane's first offset in each batch of rows. */
#define MSCC_FOR_BANDS(at, team)                                          \
    MSCC_ROLLED                                                           \
    for (uint32_t at = mscc_first_word(team); mscc_is_in_share(team, at); \
         (at) = mscc_in_row(at, MSCC_TWO_RANK_ROWS))

MSCC_FN mscc_words mscc_read_rows(const mscc_team *team, const mscc_route *route, uint32_t at) {
    mscc_words words = mscc_repeat(0);
    MSCC_FOR_ROWS (row) {
        if (mscc_is_in_share(team, mscc_in_row(at, row)))
            words.of[row] = mscc_read_send(team, route, mscc_in_row(at, row));
    }
    return words;
}

MSCC_FN void mscc_send_rows(const mscc_team *team, mscc_words ahead) {
    const mscc_route *route = mscc_other_route(team);
    MSCC_FOR_BANDS (at, team) {
        MSCC_FOR_ROWS (row) {
            const uint32_t word_at = mscc_in_row(at, row);
            mscc_ll16_store_if(mscc_is_in_share(team, word_at),
                               mscc_outbox(team, team->call->rank ^ 1u, 0, word_at),
                               mscc_ll16_of(ahead.of[row], team->flag));
        }
        ahead = mscc_read_rows(team, route, mscc_in_row(at, MSCC_TWO_RANK_ROWS));
    }
}

/* The other rank's words, which are worthless if the lane has given up. */
MSCC_FN mscc_words mscc_await_rows(mscc_team *team, uint32_t at) {
    const uint32_t other = team->call->rank ^ 1u;
    mscc_words words = mscc_repeat(0);
    mscc_ll16 packets[MSCC_TWO_RANK_ROWS];
    MSCC_POLL_PACKETS(team, packets, row, MSCC_TWO_RANK_ROWS, 0,
                      mscc_is_in_share(team, mscc_in_row(at, row)),
                      mscc_ll_slot(team, other, 0, mscc_in_row(at, row)), 1u << other);
    MSCC_FOR_ROWS (row) words.of[row] = mscc_ll16_data(packets[row]);
    return words;
}

/* The order of two terms does not change their sum. */
MSCC_FN void mscc_sum_rows(mscc_team *team) {
    const mscc_route *own = &team->call->own;
    MSCC_FOR_BANDS (at, team) {
        const mscc_words ours = mscc_read_rows(team, own, at), theirs = mscc_await_rows(team, at);
        if (team->failed) return;
        MSCC_FOR_ROWS (row) {
            mscc_words terms = mscc_repeat(theirs.of[row]);
            terms.of[0] = ours.of[row];
            if (mscc_is_in_share(team, mscc_in_row(at, row))) {
                mscc_set_word(team, own->recv, own->recv_bytes, mscc_in_row(at, row),
                              mscc_sum_words(team, terms));
            }
        }
    }
}
