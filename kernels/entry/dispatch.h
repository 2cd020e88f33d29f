/* A whole call, as each of its teams runs it on either engine. The build includes every header of
 * kernels/algorithms/ ahead of this one, so a new algorithm need not be listed here. */
#pragma once

#include "kernels/algorithms/direct.h"
#include "kernels/algorithms/ll_single_word.h"
#include "kernels/algorithms/one_shot_two_ranks.h"
#include "kernels/algorithms/staged.h"
#include "kernels/algorithms/two_shot.h"
#include "kernels/protocol/finish.h"
#include "kernels/protocol/simple_opening.h"

/* Where sizes differ from pair to pair, a rank whose routes are all short runs one shot while its
 * peers may use the SIMPLE protocol. It has nothing for them to map, and its header says so. */
MSCC_FN mscc_header_extras mscc_ll_extras(const mscc_team *team) {
    const mscc_call *call = team->call;
    const bool plain_sum = team->spec.work >= 0;
    const mscc_header_extras extras = {
        !plain_sum && call->per_pair, !plain_sum && call->may_map,
        team->spec.work == MSCC_ANY_WORK && call->reduction == MSCC_PREMUL_SUM};
    return extras;
}

MSCC_FN void mscc_send_ll_header(mscc_team *team) {
    if (mscc_sends_header(team)) mscc_send_header(team, mscc_ll_extras(team), true);
    mscc_announce_start(team);
}

/* The part of an LL call that waits for no peer. */
MSCC_FN bool mscc_post_packets(mscc_team *team) {
    const mscc_epoch epoch = mscc_claim_epoch(team, false);
    const mscc_words ahead = mscc_read_ahead(team);
    if (!mscc_enter(team, epoch)) return false;
    if (mscc_ll_extras(team).addresses) {
        MSCC_FOR_PEERS (peer, team) {
            team->shared->peer_ptr[0][peer] = team->shared->peer_ptr[1][peer] = 0;
        }
    }
    mscc_send_ll_header(team);
    mscc_one_shot_send(team, ahead);
    return true;
}

MSCC_FN void mscc_receive_packets(mscc_team *team) {
    mscc_wait_headers_and_launch(team, mscc_ll_extras(team));
    if (mscc_only_moves(team)) {
        mscc_one_shot_move(team);
    } else {
        mscc_finish_slices(team);
    }
}

MSCC_FN void mscc_finish_ll(mscc_team *team) {
    mscc_finish(team, (mscc_algo)team->call->algo);
}

/* The same steps, side by side: the checks then put no instruction in the way of the data. The
 * control warp branches off before the wait, where a jump costs nothing. */
MSCC_FN void mscc_run_single_word(mscc_team *team) {
    if (mscc_in_control_warp()) {
        const mscc_epoch none = {0, 0, 0};
        mscc_await_stream();
        if (mscc_enter(team, none)) mscc_single_word_headers(team);
        return mscc_finish_ll(team);
    }
    const uint32_t at = mscc_first_word(team);
    const bool has_word = mscc_is_in_share(team, at);
    mscc_await_stream();
    const mscc_epoch epoch = mscc_claim_epoch(team, false);
    const mscc_words terms = has_word ? mscc_read_terms(team, at) : mscc_repeat(0);
    if (mscc_enter(team, epoch) && has_word) mscc_sum_single_word(team, at, terms);
    mscc_finish_ll(team);
}

MSCC_FN void mscc_run_two_rank_one_shot(mscc_team *team) {
    const mscc_epoch epoch = mscc_claim_epoch(team, false);
    const mscc_words ahead = mscc_read_rows(team, mscc_other_route(team), mscc_first_word(team));
    if (!mscc_enter(team, epoch)) return;
    mscc_send_ll_header(team);
    mscc_send_rows(team, ahead);
    mscc_wait_headers_and_launch(team, mscc_ll_extras(team));
    mscc_sum_rows(team);
}

MSCC_FN void mscc_run_ll(mscc_team *team) {
    const mscc_call *call = team->call;
    const bool pre_entered = team->spec.work == MSCC_ANY_WORK && call->pre_entered;
    if (mscc_is_single_word(team)) return mscc_run_single_word(team);
    mscc_await_stream();
    if (mscc_is_two_rank_one_shot(team)) {
        mscc_run_two_rank_one_shot(team);
    } else if (pre_entered ? mscc_enter(team, mscc_claim_epoch(team, true))
                           : mscc_post_packets(team)) {
        mscc_receive_packets(team);
    }
    mscc_finish_ll(team);
}

/* Follows mscc_wait_simple_headers, which gave this lane `peer_flags`. Where sizes differ from pair
 * to pair, the short routes go as packets beside the others. */
MSCC_FN mscc_algo mscc_move_simple(mscc_team *team, bool has_packets, uint32_t peer_flags) {
    const mscc_call *call = team->call;
    if (!mscc_share_headers(team, &peer_flags)) return MSCC_ALGO_STAGED;
    if (has_packets) mscc_one_shot_move(team);
#define MSCC_TRY_LL(...)
#define MSCC_TRY_SIMPLE(id, traits, function)                                                   \
    if (((traits) & MSCC_SPECIALISED || !mscc_is_full(team)) && call->algo == MSCC_ALGO_##id && \
        MSCC_ALGO_##id != MSCC_ALGO_STAGED && function(team, peer_flags)) {                     \
        return MSCC_ALGO_##id;                                                                  \
    }
#define MSCC_ALGORITHM(id, name, suffix, protocol, whole, sliced, trips, traits, fallback, \
                       function)                                                           \
    MSCC_TRY_##protocol(id, traits, function)
#include "kernels/args/algorithms.def"
#undef MSCC_ALGORITHM
    mscc_staged(team, peer_flags);
    return MSCC_ALGO_STAGED;
}

MSCC_FN void mscc_run_simple(mscc_team *team) {
    const mscc_call *call = team->call;
    const bool has_packets = !mscc_reduces(team) && call->packet_bytes != 0;
    uint32_t peer_flags = 0;
    const mscc_opening opening = mscc_enter_simple(team, call->pre_entered);
    if (opening.entered && mscc_lanes() == 1 && call->early && !call->via_host)
        mscc_staged_post(team, 0, 0);
    if (mscc_open_simple(team, opening)) {
        /* Packets cannot be taken back, so they wait for mscc_check_epoch's answer. */
        if (has_packets && mscc_sync(team)) mscc_one_shot_send(team, mscc_read_ahead(team));
        if (mscc_is_early(team) && call->via_host) mscc_staged_post_and_signal(team);
        peer_flags = mscc_wait_simple_headers(team);
    }
    /* Asked this way round, the compiler puts the short form straight after the barrier. */
    if (mscc_is_full(team) &&
        mscc_all(call->one_round & ((team->failed | peer_flags % MSCC_UNSTARTED) == 0))) {
        mscc_allow_dependents(team, peer_flags);
        mscc_direct_one_round(team);
        return mscc_finish(team, MSCC_ALGO_DIRECT);
    }
    mscc_finish(team, mscc_move_simple(team, has_packets, peer_flags));
}

/* A whole call, in a kernel that is built for `protocols`. */
MSCC_FN void mscc_run(mscc_team *team, mscc_protocols protocols) {
    const bool simple = protocols == MSCC_SERVES_ALL ? team->call->protocol == MSCC_SIMPLE
                                                     : protocols == MSCC_SERVES_SIMPLE;
    if (simple) {
        mscc_run_simple(team);
    } else {
        mscc_run_ll(team);
    }
}
