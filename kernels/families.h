/* A whole call, as each of its teams runs it on either engine. */
#pragma once

#include "kernels/direct.h"
#include "kernels/gate.h"
#include "kernels/staged.h"
#include "kernels/two_shot.h"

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

/* All of a call in packets that waits for no peer. */
MSCC_FN bool mscc_post_packets(mscc_team *team) {
    const mscc_form form = mscc_packet_form(team);
    mscc_take_ticket(team);
    const mscc_words ahead = mscc_read_ahead(team);
    if (!mscc_enter(team)) return false;
    if (form.addresses) {
        MSCC_FOR_PEERS (peer, team->call) {
            team->notes->offer[0][peer] = team->notes->offer[1][peer] = 0;
        }
    }
    mscc_greet(team, form, true);
    mscc_one_shot_send(team, ahead);
    return true;
}

/* Goes before a gate. */
MSCC_FN void mscc_run_arrival(mscc_team *team, const mscc_gates *gates) {
    if (team->call->posted) mscc_post_packets(team);
    mscc_sync(team);
    if (team->index == 0 && mscc_lane() == 0) mscc_knock(team->call, gates);
}

MSCC_FN void mscc_run_packets(mscc_team *team) {
    const mscc_call *call = team->call;
    const bool posted = team->shape.work == MSCC_ANY_WORK && call->posted;
    if (posted) mscc_recall_ticket(team);
    if (posted ? mscc_enter(team) : mscc_post_packets(team)) {
        mscc_form form = mscc_packet_form(team);
        form.addresses = false;
        mscc_hear(team, form);
        if (mscc_only_moves(team)) {
            mscc_one_shot_move(team);
        } else {
            mscc_finish_slices(team);
        }
    }
    mscc_leave(team, call->family == MSCC_TWO_SHOT ? MSCC_PATH_TWO_SHOT : MSCC_PATH_ONE_SHOT);
}

/* Team 0 alone looks whether all peers map this call's buffers, so a mapping that is confirmed in
 * mid-launch cannot split the teams: all teams of all ranks hear the same greetings, and all go
 * direct or all go staged. Where sizes differ from pair to pair, the short routes go as packets
 * beside that. */
MSCC_FN void mscc_run_bulk(mscc_team *team) {
    const mscc_call *call = team->call;
    const mscc_form form = {call->per_pair, call->may_map,
                            mscc_reduces(team) && call->reduction == MSCC_PREMUL_SUM};
    const bool has_packets = !mscc_reduces(team) && call->packet_bytes != 0;
    bool unmapped = !call->may_map;
    MSCC_FOR_PEERS (peer, call) {
        team->notes->arena[peer] = (uint64_t)call->route[peer].arena;
        if (call->may_map && team->index == 0) unmapped |= !mscc_prepare_offer(team, peer);
    }
    mscc_take_ticket(team);
    unmapped = mscc_any(unmapped);
    if (mscc_enter(team)) {
        if (mscc_is_early(team)) mscc_staged_post(team, 0, 0);
        mscc_greet(team, form, !unmapped);
        if (has_packets) mscc_one_shot_send(team, mscc_read_ahead(team));
        unmapped = mscc_any(mscc_hear(team, form));
    }
    if (mscc_sync(team)) {
        if (has_packets) mscc_one_shot_move(team);
        if (unmapped) {
            mscc_staged(team);
        } else {
            mscc_direct(team);
        }
    }
    mscc_leave(team, unmapped ? MSCC_PATH_STAGED : MSCC_PATH_DIRECT);
}
