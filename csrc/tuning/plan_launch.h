/* Fits a plan to one collective: how many copies of its teams there are, and the size of a tile.
 * Those follow from what all ranks agree on, which over several nodes is not their GPUs. */
#pragma once

#include "comm/comm.h"
#include "internode/hierarchical.h"
#include "plans/plan.h"
#include "select/kernel_table.h"

/* No nodes, if the group has more ranks than a plan may. */
mscc_node_sizes mscc_node_sizes_of(const mscc_comm *comm);
bool mscc_has_node_sizes(const mscc_comm *comm, const mscc_node_sizes *sizes);

/* Why the plan cannot do the request's reduction, or NULL. */
const char *mscc_plan_objection(const mscc_schedule *schedule, const mscc_request *request);

/* What an engine supplies. */
typedef struct mscc_plan_runner {
    const mscc_comm *comm;
    const mscc_select_context *context;
    const mscc_net_runner *net; /* NULL within one node */
    void *engine;
    mscc_status (*run)(void *engine, mscc_plan_call *call, mscc_kernel kernel);
} mscc_plan_runner;

/* Runs or enqueues the calls of a request that has a schedule. There is one, unless the plan has
 * packets and the message does not fit them. */
mscc_status mscc_run_schedule(const mscc_plan_runner *runner, const mscc_request *request);
