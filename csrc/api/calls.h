/* What the entry points of collectives share. */
#pragma once

#include "comm/comm.h"
#include "select/tiling.h"

/* Checks the communicator, and reads the options. */
mscc_status mscc_begin_call(mscc_comm *comm, const mscc_call_options *given,
                            mscc_call_options *options);

/* Hands a request to its engine, unless the options say `check_only`. */
mscc_status mscc_enqueue(mscc_comm *comm, const mscc_request *request,
                         const mscc_call_options *options);

/* Makes one call of checked broadcasts, or reduces, that differ only in buffers, counts and roots.
 * No two have the same root. */
mscc_status mscc_merge_roots(mscc_comm *comm, const mscc_grouped_call *calls, size_t count,
                             const mscc_call_options *options);

/* Of the engine for `device`, which may be MSCC_CPU. For a GPU this first does mscc_comm_prepare.
 */
mscc_status mscc_context_of(mscc_comm *comm, int device, const mscc_select_context **context);

static inline int mscc_device_of(const mscc_call_options *options) {
    return options->engine == MSCC_CUDA ? (int)options->device : MSCC_CPU;
}
