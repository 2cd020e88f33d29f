/* A whole call, as each of its teams runs it on either engine. */
#pragma once

#include "kernels/direct.h"
#include "kernels/staged.h"
#include "kernels/two_shot.h"

MSCC_FN void mscc_run_packets(mscc_team *team) {
    const bool two_shot = team->call->family == MSCC_TWO_SHOT;
    bool offers;
    if (mscc_enter(team, false, &offers)) {
        mscc_greet_for_packets(team);
        mscc_one_shot(team);
        if (two_shot) mscc_second_shot(team);
    }
    mscc_leave(team, two_shot ? MSCC_PATH_TWO_SHOT : MSCC_PATH_ONE_SHOT);
}

/* All teams of all ranks hear the same greetings, so they all go direct or all go staged. In an
 * operation whose sizes differ from pair to pair, the short routes go as packets beside that. */
MSCC_FN void mscc_run_bulk(mscc_team *team) {
    const mscc_call *call = team->call;
    mscc_path path = MSCC_PATH_STAGED;
    bool offers;
    if (mscc_enter(team, call->may_map, &offers)) {
        mscc_greet(team, offers);
        mscc_one_shot_send(team);
        if (!mscc_any(mscc_hear(team))) path = MSCC_PATH_DIRECT;
    }
    if (mscc_sync(team) && call->per_pair) team->failed = !mscc_check_balance(*team);
    if (!team->failed) {
        mscc_one_shot_collect(team);
        if (call->longest == 0) {
            path = MSCC_PATH_ONE_SHOT;
        } else if (path == MSCC_PATH_DIRECT) {
            mscc_direct(team);
        } else {
            mscc_staged(team);
        }
    }
    mscc_leave(team, path);
}
