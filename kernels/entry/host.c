#include "kernels/entry/host.h"

#include "kernels/entry/dispatch.h"
#include "kernels/internode/exchange.h"
#include "kernels/internode/repack.h"
#include "kernels/plan/executor.h"

static const mscc_shape any_shape = MSCC_ANY_SHAPE;

/* A test build runs the forms that a GPU's special kernels have, too. */
#ifdef MSCC_TEST_SHAPES
mscc_shape mscc_test_shape(const mscc_call *call);
#else
#define mscc_test_shape(call) any_shape
#endif

bool mscc_host_run(const mscc_call *call, uint32_t index) {
    mscc_notes notes;
    mscc_team team = {
        .call = call, .notes = &notes, .shape = mscc_test_shape(call), .index = index};
    mscc_run(&team, MSCC_SERVES_ALL);
    return !team.failed;
}

MSCC_FN bool run_plan(const mscc_plan_call *plan, uint32_t index, mscc_shape shape, uint32_t has) {
    mscc_notes notes;
    mscc_operand table[MSCC_TABLE_FOR(MSCC_SCRIPT_WORDS)];
    mscc_team team = {.call = &plan->call, .notes = &notes, .shape = shape, .index = index};
    mscc_run_plan(&team, mscc_lay_out_script(plan, index, true, table), has);
    return !team.failed;
}

bool mscc_host_run_plan(const mscc_plan_call *plan, uint32_t index) {
    return run_plan(plan, index, any_shape, MSCC_HAS_ALL);
}

bool mscc_host_exchange(const mscc_exchange *step, uint32_t index) {
    mscc_notes notes;
    mscc_team team = {.call = &step->call, .notes = &notes, .shape = any_shape, .index = index};
    mscc_run_exchange(&team, step);
    return !team.failed;
}

void mscc_host_repack(const mscc_repacking *step, uint32_t index) {
    mscc_run_repacking(step, index);
}

#ifdef MSCC_TEST_SHAPES
bool mscc_host_run_plan_as(const mscc_plan_call *plan, uint32_t index, mscc_shape shape,
                           uint32_t has) {
    return run_plan(plan, index, shape, has);
}

void mscc_host_precede(const mscc_call *call, const mscc_gates *gates, uint32_t index) {
    mscc_notes notes;
    mscc_team team = {.call = call, .notes = &notes, .shape = any_shape, .index = index};
    if (gates) {
        mscc_run_arrival(&team, gates);
    } else {
        mscc_run_scout(&team);
    }
}
#endif
