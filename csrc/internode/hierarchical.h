/* Collectives over several nodes, for either engine. Each is one kernel, which runs the schedule of
 * schedule.h. An all-to-all is four: a barrier, its part within the node, its part between nodes,
 * and another barrier, which shows that all pairs have agreed. */
#pragma once

#include "internode/schedule.h"
#include "select/kernel_table.h"

/* What an engine supplies. */
typedef struct mscc_net_runner {
    const mscc_nodes *nodes;
    const mscc_select_context *context;
    mscc_net_layout layout;
    mscc_net_access access;
    mscc_engine_traits traits;
    /* In the engine's memory: a copy of `nodes->order`, and room for two lists of blocks. */
    const uint16_t *order;
    mscc_listed_block *lists;
    struct mscc_schedule_cache *cache;

    /* Each runs or enqueues one kernel. `call` is the start of its argument, and its `longest` is
     * about the length of a message. */
    void *engine;
    mscc_status (*within)(void *engine, const mscc_request *request);
    mscc_status (*launch)(void *engine, mscc_kernel kernel, mscc_call *call);
    mscc_status (*upload)(void *engine, mscc_list_upload *upload); /* NULL on the host */
} mscc_net_runner;

/* The bytes of `lists`. */
size_t mscc_bytes_of_lists(const mscc_nodes *nodes);

/* Makes the runner's `cache`, which free() releases. On the host that has the `lists` too. */
mscc_status mscc_make_schedule_cache(mscc_net_runner *runner);

/* One call at a time. */
mscc_status mscc_run_over_nodes(const mscc_net_runner *runner, const mscc_request *request);
mscc_status mscc_run_barrier(const mscc_net_runner *runner, mscc_signature signature);
