/* A whole call, as each of its teams runs it on either engine. The build includes every header of
 * kernels/algorithms/ ahead of this one, so a new algorithm need not be listed here. */
#pragma once

#include "kernels/algorithms/direct.h"
#include "kernels/algorithms/ll_single_word.h"
#include "kernels/algorithms/one_shot_two_ranks.h"
#include "kernels/algorithms/staged.h"
#include "kernels/algorithms/two_shot.h"
#include "kernels/protocol/finish.h"
#include "kernels/protocol/peer_pointers.h"
#include "kernels/protocol/shared_gpu.h"

/* Where sizes differ from pair to pair, a rank whose routes are all short runs one shot while its
 * peers may run in bulk. It has nothing for them to map, and greets them so. */
MSCC_FN mscc_form mscc_packet_form(const mscc_team *team) {
    const mscc_call *call = team->call;
    const bool plain_sum = team->shape.work >= 0;
    const mscc_form form = {
        !plain_sum && call->per_pair, !plain_sum && call->may_map,
        team->shape.work == MSCC_ANY_WORK && call->reduction == MSCC_PREMUL_SUM};
    return form;
}

MSCC_FN void mscc_greet_for_packets(mscc_team *team) {
    if (mscc_greets(team)) mscc_greet(team, mscc_packet_form(team), true);
    mscc_announce_start(team);
}

/* All of a call in packets that waits for no peer. */
MSCC_FN bool mscc_post_packets(mscc_team *team) {
    const mscc_ticket ticket = mscc_take_ticket(team, false);
    const mscc_words ahead = mscc_read_ahead(team);
    if (!mscc_enter(team, ticket)) return false;
    if (mscc_packet_form(team).addresses) {
        MSCC_FOR_PEERS (peer, team) {
            team->notes->offer[0][peer] = team->notes->offer[1][peer] = 0;
        }
    }
    mscc_greet_for_packets(team);
    mscc_one_shot_send(team, ahead);
    return true;
}

MSCC_FN void mscc_receive_packets(mscc_team *team) {
    mscc_hear_and_invite(team, mscc_packet_form(team));
    if (mscc_only_moves(team)) {
        mscc_one_shot_move(team);
    } else {
        mscc_finish_slices(team);
    }
}

MSCC_FN void mscc_leave_packets(mscc_team *team) {
    mscc_leave(team, (mscc_algo)team->call->algo);
}

/* The same steps, side by side: the checks then put no instruction in the way of the data. The
 * greeters part from the others before the wait, where a jump costs nothing. */
MSCC_FN void mscc_run_briefly(mscc_team *team) {
    if (mscc_is_greeter()) {
        const mscc_ticket none = {0, 0, 0};
        mscc_await_stream();
        if (mscc_enter(team, none)) mscc_greet_briefly(team);
        return mscc_leave_packets(team);
    }
    const uint32_t at = mscc_first_word(team);
    const bool has_word = mscc_is_in_share(team, at);
    mscc_await_stream();
    const mscc_ticket ticket = mscc_take_ticket(team, false);
    const mscc_words terms = has_word ? mscc_read_terms(team, at) : mscc_repeat(0);
    if (mscc_enter(team, ticket) && has_word) mscc_sum_briefly(team, at, terms);
    mscc_leave_packets(team);
}

MSCC_FN void mscc_run_swap(mscc_team *team) {
    const mscc_ticket ticket = mscc_take_ticket(team, false);
    const mscc_words ahead = mscc_read_rows(team, mscc_other_route(team), mscc_first_word(team));
    if (!mscc_enter(team, ticket)) return;
    mscc_greet_for_packets(team);
    mscc_send_rows(team, ahead);
    mscc_hear_and_invite(team, mscc_packet_form(team));
    mscc_sum_rows(team);
}

MSCC_FN void mscc_run_packets(mscc_team *team) {
    const mscc_call *call = team->call;
    const bool posted = team->shape.work == MSCC_ANY_WORK && call->posted;
    if (mscc_is_brief(team)) return mscc_run_briefly(team);
    mscc_await_stream();
    if (mscc_is_swap(team)) {
        mscc_run_swap(team);
    } else if (posted ? mscc_enter(team, mscc_take_ticket(team, true)) : mscc_post_packets(team)) {
        mscc_receive_packets(team);
    }
    mscc_leave_packets(team);
}

MSCC_FN mscc_form mscc_bulk_form(const mscc_team *team) {
    const mscc_call *call = team->call;
    const bool full = mscc_is_full(team);
    const mscc_form form = {!full && call->per_pair, call->may_map,
                            !full && mscc_reduces(team) && call->reduction == MSCC_PREMUL_SUM};
    return form;
}

/* Enters a call in bulk, and greets unless that has been done. Team 0 alone looks
 * whether all peers map this call's buffers, so a mapping that is confirmed in mid-launch cannot
 * split the teams: all teams of all ranks hear the same greetings, and all go direct or all go
 * staged.
 *
 * All that the greeting needs is fetched while the kernel before may still be running. Tickets stay
 * in order, since a kernel invites its successor only after all its teams have theirs. */
MSCC_FN bool mscc_open_bulk(mscc_team *team, bool posted) {
    const mscc_call *call = team->call;
    if (posted) mscc_await_stream();
    mscc_ticket ticket = mscc_take_ticket(team, posted);
    ticket.left = ticket.entered; /* mscc_check_ticket looks again */
    const bool greets = mscc_greets(team) && !posted;
    const bool offers = greets && call->may_map && mscc_prepare_offers(team);
    const bool entered = mscc_enter(team, ticket);
    if (entered && mscc_is_early(team)) mscc_staged_post(team, 0, 0);
    if (entered && greets) mscc_begin_greeting(team, mscc_bulk_form(team));
    if (entered) mscc_announce_start(team);
    mscc_await_stream();
    if (!entered) return false;
    if (greets) mscc_end_greeting(team, mscc_bulk_form(team), offers);
    mscc_check_ticket(team);
    return true;
}

/* Follows mscc_hear, which has told this lane of `obstacles`. Where sizes differ from pair to pair,
 * the short routes go as packets beside the others. */
MSCC_FN mscc_algo mscc_finish_bulk(mscc_team *team, bool has_packets, uint32_t obstacles) {
    const mscc_call *call = team->call;
    if (mscc_is_greeter()) {
        obstacles = mscc_sum_over_peers(obstacles);
        if (mscc_lane() == mscc_lanes() - 1) team->notes->obstacles = obstacles;
    }
    if (!mscc_sync(team)) return MSCC_ALGO_STAGED;
    obstacles = team->notes->obstacles;
    /* A successor holds its multiprocessors while it waits, so a long call invites it late. */
    enum { FEW_ROUNDS = 4 };
    if (call->longest <= FEW_ROUNDS * call->stride) mscc_invite(team, obstacles);
    if (has_packets) mscc_one_shot_move(team);
#define MSCC_TRY_LL(...)
#define MSCC_TRY_SIMPLE(id, traits, function)                                                   \
    if (((traits) & MSCC_SPECIALISED || !mscc_is_full(team)) && call->algo == MSCC_ALGO_##id && \
        MSCC_ALGO_##id != MSCC_ALGO_STAGED && function(team, obstacles)) {                      \
        return MSCC_ALGO_##id;                                                                  \
    }
#define MSCC_ALGORITHM(id, name, suffix, protocol, whole, sliced, trips, traits, fallback, \
                       function)                                                           \
    MSCC_TRY_##protocol(id, traits, function)
#include "kernels/args/algorithms.def"
#undef MSCC_ALGORITHM
    mscc_staged(team, obstacles);
    return MSCC_ALGO_STAGED;
}

MSCC_FN void mscc_run_bulk(mscc_team *team) {
    const mscc_call *call = team->call;
    const bool has_packets = !mscc_reduces(team) && call->packet_bytes != 0;
    uint32_t obstacles = 0;
    if (mscc_open_bulk(team, call->posted)) {
        /* Packets are final, so they wait for mscc_check_ticket's answer. */
        if (has_packets && mscc_sync(team)) mscc_one_shot_send(team, mscc_read_ahead(team));
        obstacles = mscc_hear_obstacles(team, mscc_bulk_form(team), true);
    }
    /* Asked this way round, the compiler puts the short form straight after the barrier. */
    if (mscc_is_full(team) &&
        mscc_all(call->is_short & ((team->failed | obstacles % MSCC_UNSTARTED) == 0))) {
        mscc_invite(team, obstacles);
        mscc_direct_shortly(team);
        return mscc_leave(team, MSCC_ALGO_DIRECT);
    }
    mscc_leave(team, mscc_finish_bulk(team, has_packets, obstacles));
}

/* A whole call, in a kernel that is built for `families`. */
MSCC_FN void mscc_run(mscc_team *team, mscc_families families) {
    const bool bulk = families == MSCC_SERVES_ALL ? team->call->protocol == MSCC_BULK
                                                  : families == MSCC_SERVES_BULK;
    if (bulk) {
        mscc_run_bulk(team);
    } else {
        mscc_run_packets(team);
    }
}

/* Goes before a gate. */
MSCC_FN void mscc_run_arrival(mscc_team *team, const mscc_gates *gates) {
    mscc_await_stream();
    if (team->call->posted && !mscc_post_packets(team))
        mscc_report_refusal(team->call, team->notes->ticket);
    mscc_sync(team);
    if (team->index == 0 && mscc_lane() == 0) mscc_knock(team->call, gates);
}

/* Goes before a call in bulk that has more teams than may wait for a late peer (see select/grid.h),
 * and waits in their place. It gets a copy of the call that has one team. */
MSCC_FN void mscc_run_scout(mscc_team *team) {
    if (mscc_open_bulk(team, false)) mscc_hear(team, mscc_bulk_form(team));
    if (team->failed) mscc_report_refusal(team->call, team->notes->ticket);
}
