/* The `steps` of the requests that runner.h describes. */
#pragma once

#include "fused/runner.h"
#include "kernels/args/group.h"

/* The payload is an mscc_rms_norm. */
mscc_status mscc_norm_steps(const mscc_runner *runner, const mscc_request *request);

/* The payload is an mscc_collective_kernel, whose `row_count` is not 0. */
enum { MSCC_MOST_ARGUMENTS = 64 };
mscc_status mscc_users_kernel_steps(const mscc_runner *runner, const mscc_request *request);

/* The payload is an mscc_group_table. */
mscc_status mscc_group_steps(const mscc_runner *runner, const mscc_request *request);

/* Whether the group kernel can do this call, and is faster at it than a launch of its own. */
bool mscc_is_small_member(const mscc_select_context *context, const mscc_grouped_call *call);

/* What it takes of an LL slot, and how much of one there is. */
uint64_t mscc_room_of_member(const mscc_grouped_call *call);
uint64_t mscc_room_for_members(const mscc_select_context *context);

/* The ranges that this rank reads and writes in a call. */
mscc_range mscc_input_of(const mscc_comm *comm, const mscc_grouped_call *call);
mscc_range mscc_output_of(const mscc_comm *comm, const mscc_grouped_call *call);

/* Whether the output of either overlaps a buffer of the other. */
bool mscc_are_dependent(const mscc_comm *comm, const mscc_grouped_call *one,
                        const mscc_grouped_call *other);

/* Makes the request for small calls that fit together. It points to `table`. */
mscc_request mscc_merge_members(const mscc_comm *comm, const mscc_grouped_call *calls, size_t count,
                                mscc_group_table *table);
