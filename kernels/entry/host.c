#include "kernels/entry/host.h"

#include "kernels/entry/shared_gpu.h"
#include "kernels/internode/pairs.h"
#include "kernels/internode/pipeline.h"
#include "kernels/plan/executor.h"

static const mscc_kernel_spec any_spec = MSCC_ANY_SPEC;

/* A test build runs the forms that a GPU's special kernels have, too. */
#ifdef MSCC_TEST_SPECS
mscc_kernel_spec mscc_test_spec(const mscc_call *call);
#else
#define mscc_test_spec(call) any_spec
#endif

bool mscc_host_run(const mscc_call *call, uint32_t index) {
    mscc_team_shared shared;
    mscc_team team = {
        .call = call, .shared = &shared, .spec = mscc_test_spec(call), .index = index};
    mscc_run(&team, MSCC_SERVES_ALL);
    return !team.failed;
}

MSCC_FN bool run_plan(const mscc_plan_call *plan, uint32_t index, mscc_kernel_spec spec,
                      uint32_t has) {
    mscc_team_shared shared;
    mscc_operand table[MSCC_TABLE_FOR(MSCC_BYTECODE_WORDS)];
    mscc_team team = {.call = &plan->call, .shared = &shared, .spec = spec, .index = index};
    mscc_run_plan(&team, mscc_lay_out_bytecode(plan, index, true, table), has);
    return !team.failed;
}

bool mscc_host_run_plan(const mscc_plan_call *plan, uint32_t index) {
    return run_plan(plan, index, any_spec, MSCC_HAS_ALL);
}

bool mscc_host_run_pipeline(const mscc_pipeline *pipeline, uint32_t index) {
    mscc_team_shared shared;
    mscc_pipeline_shared stages;
    mscc_team team = {.call = &pipeline->call, .shared = &shared, .spec = any_spec, .index = index};
    mscc_run_pipeline(&team, pipeline, &stages);
    return !team.failed;
}

bool mscc_host_run_pairs(const mscc_pairs_call *pairs, uint32_t index) {
    mscc_pairs_shared shared;
    mscc_team team = {.call = &pairs->call, .spec = any_spec, .index = index};
    mscc_run_pairs(&team, pairs, &shared);
    return !team.failed;
}

#ifdef MSCC_TEST_SPECS
bool mscc_host_run_plan_as(const mscc_plan_call *plan, uint32_t index, mscc_kernel_spec spec,
                           uint32_t has) {
    return run_plan(plan, index, spec, has);
}

void mscc_host_pre_barrier(const mscc_call *call, const mscc_stream_barriers *barriers,
                           uint32_t index) {
    mscc_team_shared shared;
    mscc_team team = {.call = call, .shared = &shared, .spec = any_spec, .index = index};
    if (barriers) {
        mscc_run_arrival(&team, barriers);
    } else {
        mscc_run_pre_barrier(&team);
    }
}
#endif
