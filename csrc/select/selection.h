/* Which algorithm carries out a call: the cheapest in the cost model, of those that the settings
 * allow. It is a pure function of what all ranks agree on, and never of an address. */
#pragma once

#include "select/context.h"

/* For an even operation on blocks of `bytes`. */
mscc_algo_choice mscc_select(const mscc_select_context *context, mscc_operation operation,
                             uint64_t bytes);

/* How much of a block one call of `choice` can carry. */
uint64_t mscc_capacity_of(const mscc_select_context *context, mscc_operation operation,
                          mscc_algo_choice choice);

/* For an uneven operation, which has no agreed size. Its routes go as packets up to the limit. */
mscc_algo_choice mscc_select_uneven(const mscc_select_context *context, mscc_operation operation);
uint64_t mscc_uneven_packet_limit(const mscc_select_context *context, mscc_operation operation);

/* Whether NVLS would beat the algorithm that an all-reduce gets otherwise. */
bool mscc_switch_is_faster(const mscc_select_context *context, uint64_t bytes);

/* Whether a sum for which no algorithm has been asked goes through the switch. */
bool mscc_selects_switch(const mscc_select_context *context, mscc_operation operation,
                         mscc_dtype dtype, uint64_t bytes);

/* How many slices RSAG cuts a block into. A broadcast's root has none: it has all to serve. */
uint64_t mscc_slice_owners(const mscc_select_context *context, mscc_operation operation,
                           mscc_algo algo);

/* The most teams that an even SIMPLE operation should have. */
uint32_t mscc_simple_teams(const mscc_select_context *context, mscc_operation operation,
                           mscc_algo_choice choice, uint64_t bytes);

/* The nanoseconds that the model expects, with as many kernels as the LL slots' capacity takes. */
double mscc_time_of(const mscc_select_context *context, mscc_operation operation,
                    mscc_algo_choice choice, uint64_t bytes);
