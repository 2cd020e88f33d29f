/* Collectives over several nodes, for either engine.
 *
 * All but all-to-all are one chunk layout of a vector, a chunk at a time:
 *
 * - enter: the node's ranks reduce or collect it, and each rail rank gets its rail's share.
 * - down: level by level, a group reduces or scatters its part, and each member keeps less of it.
 * - up: level by level, a group gathers the parts again.
 * - leave: the rail ranks hand their shares to the node's ranks.
 *
 * An operation leaves out what it does not need. A rail rank sends less than twice its share, which
 * is the least for an all-reduce. A small vector is not cut: it goes down whole, and is then
 * complete everywhere, after one trip a level. A last level of pairs does the same with any chunk.
 * All these ways add the same numbers in the same order.
 *
 * Chunks follow each other one stage apart, so nodes and the network work at the same time.
 *
 * Every operation begins in the node and goes down the levels, if only with empty messages. So
 * ranks that disagree meet in some step, and none finishes unless all have agreed. */
#pragma once

#include "internode/steps.h"

mscc_status mscc_run_over_nodes(const mscc_step_ops *step_ops, const mscc_request *request);

/* These two serve each other. */
mscc_status mscc_run_barrier(mscc_internode_op *net_op);
mscc_status mscc_run_all_to_all(mscc_internode_op *net_op, const mscc_request *request);
