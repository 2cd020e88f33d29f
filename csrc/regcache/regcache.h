/* The channel cache: which of the user's memory peers have mapped, for the direct algorithms.
 *
 * A mapping keeps its memory allocated, so memory is exported only if we will hear that it is
 * freed, and the export is revoked then. docs/architecture.md has the reasons.
 *
 *   allocations.c   what allocators have told us, and which of it is worth exporting
 *   exports.c       the owner's side: asking peers to map memory
 *   revocations.c   and to unmap it
 *   imports.c       the peer's side
 *   threads.c       the threads that make the driver's calls for both sides
 *   hooks.c         cudaMalloc and cudaFree, as an allocator calls them */
#pragma once

#include "comm/comm.h"

/* One collective, which may take several calls. */
typedef struct mscc_cache_request {
    const mscc_block *storages; /* as in mscc_call_options */
    size_t storage_count;
    uint64_t serial;      /* 0 at first */
    uint64_t graph;       /* the id of the capture that it is part of */
    bool needs_graph_end; /* set if mscc_cache_on_graph_end must follow, with that id */
} mscc_cache_request;

/* These take the service lock themselves. */

/* `known` is the table in the GPU, and `control` has the one on the host. Both start zeroed. */
mscc_status mscc_cache_join(mscc_comm *comm, int device, uint64_t budget, mscc_control *control,
                            mscc_mappings *known);

/* Sets the refs of the ranges that peers would touch if `call` ran direct. Never waits. */
void mscc_cache_name_routes(mscc_comm *comm, mscc_cache_request *request, mscc_call *call);

void mscc_cache_on_graph_end(void *graph);

/* Follows mscc_cache_leave. Closes what no communicator uses any more, and gives peers a moment to
 * do the same. */
void mscc_cache_flush(void);

void mscc_cache_count(mscc_counters *counters);

/* Whether peers' cudaMalloc memory may be opened. Those that are refused ask again later. */
void mscc_cache_allow_opening(const mscc_comm *comm, bool is_allowed);

/* For a driver call that may wait for the device. Looks until `deadline` for a moment when no call
 * is pending there. If it finds one, none is launched until the second function is called. */
bool mscc_hold_launches(int device, int64_t deadline);
void mscc_resume_launches(void);

/* These are under the lock. The first may let go of it meanwhile. */

void mscc_cache_leave(mscc_comm *comm);

/* Starts, once, a thread like the mapper for the engine's own driver calls. It calls `serve_next`
 * under the lock until that finds no work, and again after any news. */
typedef bool mscc_serve_next(void);
mscc_status mscc_start_connector(mscc_serve_next *serve_next);
/* Another, for work that must not wait behind those calls. */
mscc_status mscc_start_waker(mscc_serve_next *serve_next);

void mscc_exports_on_message(mscc_link *link, mscc_comm *comm, const mscc_message *message);
void mscc_imports_on_message(mscc_link *link, const mscc_message *message, int *descriptor);
void mscc_cache_on_lost_link(const mscc_link *link);
void mscc_imports_tick(void);
void mscc_cache_on_fork(void);
