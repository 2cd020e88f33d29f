/* The host's entries to the kernels of kernels/moe/. */
#include "kernels/entry/host.h"
#include "kernels/moe/local.h"
#include "kernels/moe/node.h"

bool mscc_host_run_moe(const mscc_call *call, const mscc_moe *moe, uint32_t index) {
    mscc_team_shared shared;
    mscc_moe_shared moe_shared;
    const int work = moe->kind == MSCC_COMBINE ? moe->dtype : MSCC_MOVES;
    mscc_team team = {.call = call,
                      .shared = &shared,
                      .spec = {work, MSCC_MAX_RANKS, MSCC_RAGGED},
                      .index = index};
    mscc_run_moe(&team, moe, &moe_shared);
    return !team.failed;
}

bool mscc_host_moe_locally(const mscc_local_moe *step, uint32_t index) {
    mscc_route_table table;
    return mscc_run_local_moe(step, index, &table);
}
