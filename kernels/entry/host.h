/* The host engine's entry to the algorithms. */
#pragma once

#include "kernels/args/group.h"
#include "kernels/args/moe.h"
#include "kernels/args/norm.h"
#include "kernels/args/pipeline.h"
#include "kernels/args/plan.h"
#include "kernels/prims/team.h"

/* Runs team number `index` of `call` on this thread. False if it gave up. All teams of one call
 * must be over before any team of the rank's next call starts. */
bool mscc_host_run(const mscc_call *call, uint32_t index);
bool mscc_host_run_plan(const mscc_plan_call *plan, uint32_t index);
bool mscc_host_run_pipeline(const mscc_pipeline *pipeline, uint32_t index);
bool mscc_host_run_pairs(const mscc_pairs_call *pairs, uint32_t index);
bool mscc_host_run_norm(const mscc_call *call, const mscc_norm *norm, uint32_t index);
void mscc_host_norm_locally(const mscc_local_norm *step, uint32_t index);
bool mscc_host_run_group(const mscc_call *call, const mscc_group_table *table, uint32_t index);
bool mscc_host_run_moe(const mscc_call *call, const mscc_moe *moe, uint32_t index);
bool mscc_host_moe_locally(const mscc_local_moe *step, uint32_t index);

/* The same for a plan's special kernels, and for the kernel before a stream barrier (or, with NULL,
 * the pre-barrier kernel). Only a GPU needs those, so they exist only with MSCC_TEST_SPECS. */
bool mscc_host_run_plan_as(const mscc_plan_call *plan, uint32_t index, mscc_kernel_spec spec,
                           uint32_t has);
void mscc_host_pre_barrier(const mscc_call *call, const mscc_stream_barriers *barriers,
                           uint32_t index);
