/* Keeps kernels that share scratch in the order of their calls, whatever streams they are on:
 *
 *   eager after eager, or after a graph    the stream waits for an event
 *   captured after captured, in one graph  an edge
 *   a graph after anything else            an event wait node before the graph's first call, and an
 *                                          event record node after its last, which an idle branch
 *                                          joins (MSCC_ORDER_GRAPHS)
 *
 * All of it happens under a device guard, one call at a time. */
#pragma once

#include <stdatomic.h>

#include "engine/cuda/module.h"
#include "transport/cuda/driver.h"

typedef struct mscc_order {
    bool across_graphs;
    CUevent done;    /* follows the latest eager call or graph launch */
    CUevent idle;    /* is never recorded */
    CUstream stream; /* of the latest eager call */
    bool used;
    atomic_bool ever_captured;
    atomic_bool may_be_pending; /* an eager call, for mscc_order_is_outstanding */
    atomic_int graphs;          /* how many of those that were counted still exist */

    /* The capture that the latest captured call was part of. */
    cuuint64_t capture;
    bool is_counted;
    CUstream capture_stream;
    CUevent capture_done;
    CUgraphNode last_node, record_node;
} mscc_order;

mscc_status mscc_order_create(mscc_order *order, bool across_graphs);
void mscc_order_destroy(mscc_order *order); /* accepts a zeroed one */

/* These two go around a call's launches. */
mscc_status mscc_order_before(mscc_order *order, CUstream stream, bool *captured);
mscc_status mscc_order_after(mscc_order *order, CUstream stream, bool captured);

/* Has a thread of the driver call `function` once the graph that `stream` is capturing is
 * destroyed. The driver then tells the host of the end of every replay, which adds 16 us to each
 * where 4 ranks share an H100, and 36 us for 8. */
mscc_status mscc_at_graph_end(CUstream stream, CUhostFn function, void *argument);

/* Between mscc_order_before and _after of a captured call: counts its graph while it exists. */
mscc_status mscc_order_count_graph(mscc_order *order, CUstream stream);

/* Whether all calls that the host can know of are over. Any thread may ask. */
bool mscc_order_is_idle(const mscc_order *order);

/* The opposite, for one thread that keeps asking, and under no guard. It leaves the driver alone
 * while there is neither a counted graph nor a recent call. */
bool mscc_order_is_outstanding(mscc_order *order, int device);

/* Programmatic (PDL) edges. In a graph, a non-SIMPLE kernel of ours that follows another of ours
 * may start as soon as that has started, and wait on the GPU for its end. That hides more launch
 * latency than the PDL trigger, which in a short call comes late.
 *
 * CUDA does not promise that all of the earlier kernel's blocks are then resident. Ours are sure to
 * fit together; a foreign kernel might need the SMs that we took, so we never overtake one.
 *
 * Gives such an edge to the kernel just captured on `stream`, with `overlap`, unless more than
 * `most_blocks` of our blocks could then be on the GPU together. */
mscc_status mscc_add_pdl_edge(const mscc_module *module, CUstream stream, uint32_t most_blocks);
