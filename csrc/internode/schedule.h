/* The schedule of a collective over several nodes. select/topology.h defines rails and levels.
 * All operations but all-to-all move their chunks through these steps:
 *
 *   step    where                what happens
 *   input   within the node      the ranks reduce or collect it; each rail rank gets its share
 *   down    at each level        a group reduces or scatters its part; each member keeps less
 *   up      at each level, back  a group gathers the parts again
 *   result  within the node      the rail ranks hand their shares to the node's ranks
 *
 * An operation skips the steps that it does not need. A rail rank sends less than twice its share,
 * the minimum for an all-reduce. A small vector is not split: it goes down whole, and every node
 * has the result after one exchange per level. A last level of pairs does the same with any chunk.
 * All variants add the same numbers in the same order.
 *
 * Every operation has an exchange at each level, if only of empty messages, and the first chunk's
 * carry the signature. So no rank finishes unless all have agreed. */
#pragma once

#include "internode/chunks.h"

/* What a schedule depends on, apart from the call. */
typedef struct mscc_engine_traits {
    uint32_t most_teams;
    bool is_across_bus; /* the staging buffer is, for its teams */
} mscc_engine_traits;

/* Leaves the addresses of the two buffers to the caller. */
void mscc_make_schedule(const mscc_chunking *chunking, const mscc_request *request,
                        mscc_engine_traits engine, mscc_pipeline_schedule *schedule);
