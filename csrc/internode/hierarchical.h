/* Collectives over several nodes, for either engine. select/topology.h defines rails and levels.
 * All but all-to-all move a vector through these steps, a chunk at a time:
 *
 *   step    where                what happens
 *   pack    within the node      the ranks reduce or collect it; each rail rank gets its share
 *   down    at each level        a group reduces or scatters its part; each member keeps less
 *   up      at each level, back  a group gathers the parts again
 *   unpack  within the node      the rail ranks hand their shares to the node's ranks
 *
 * An operation skips the steps that it does not need. A rail rank sends less than twice its share,
 * the minimum for an all-reduce. A small vector is not split: it goes down whole, and every node
 * has the result after one exchange per level. A last level of pairs does the same with any chunk.
 * All variants add the same numbers in the same order. Chunks are pipelined one stage apart, so
 * work within the nodes overlaps with the network.
 *
 * Every operation begins in the node and goes down the levels, if only with empty messages. So a
 * mismatch between ranks shows in some step, and no rank finishes unless all have agreed. */
#pragma once

#include "internode/steps.h"

mscc_status mscc_run_over_nodes(const mscc_step_ops *ops, const mscc_request *request);
mscc_status mscc_run_barrier(mscc_internode_op *net_op);
