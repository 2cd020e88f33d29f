/* A rank's part in choosing the net of a group. All of it is under the service lock, which it
 * releases meanwhile. */
#pragma once

#include "internode/internode.h"

typedef struct mscc_net_vote {
    mscc_readiness own;
    const mscc_nic *nics[MSCC_NETS];
} mscc_net_vote;

/* Tries each net by itself. One that the settings rule out counts as unusable. */
void mscc_net_vote_begin(const mscc_comm *comm, mscc_net_vote *vote);

/* Tests a net together with the rail peers, and notes the outcome. Fails only if the group has. */
mscc_status mscc_net_vote_test(mscc_comm *comm, mscc_net_vote *vote, int net);

/* Takes the best net of all ranks' votes, and says why if that is a lesser one. */
mscc_status mscc_net_vote_end(mscc_comm *comm, const mscc_net_vote *vote,
                              const mscc_readiness *all);
