/* The host's entries to the kernels of kernels/fused/. */
#include "kernels/entry/host.h"
#include "kernels/fused/group.h"
#include "kernels/fused/norm_ll.h"
#include "kernels/fused/norm_local.h"
#include "kernels/fused/norm_simple.h"

MSCC_FN bool run_norm(const mscc_call *call, const mscc_norm *norm, uint32_t index, int dtype) {
    mscc_team_shared shared;
    mscc_norm_shared norm_shared;
    mscc_team team = {.call = call,
                      .shared = &shared,
                      .spec = {dtype, MSCC_WIDEST_BATCH, MSCC_REGULAR},
                      .index = index};
    if (norm->form == MSCC_NORM_PACKETS) {
        mscc_run_norm_ll(&team, norm);
    } else {
        mscc_run_norm_simple(&team, norm, norm->form == MSCC_NORM_SLICED, &norm_shared);
    }
    return !team.failed;
}

bool mscc_host_run_norm(const mscc_call *call, const mscc_norm *norm, uint32_t index) {
    if (norm->dtype == MSCC_BFLOAT16) return run_norm(call, norm, index, MSCC_BFLOAT16);
    if (norm->dtype == MSCC_FLOAT16) return run_norm(call, norm, index, MSCC_FLOAT16);
    return run_norm(call, norm, index, MSCC_FLOAT32);
}

void mscc_host_norm_locally(const mscc_local_norm *step, uint32_t index) {
    mscc_norm_shared shared;
    mscc_run_local_norm(step, index, &shared);
}

bool mscc_host_run_group(const mscc_call *call, const mscc_group_table *table, uint32_t index) {
    mscc_team_shared shared;
    mscc_team team = {.call = call,
                      .shared = &shared,
                      .spec = {MSCC_MOVES, MSCC_GROUP_RANKS, MSCC_RAGGED},
                      .index = index};
    mscc_run_group(&team, table);
    return !team.failed;
}
