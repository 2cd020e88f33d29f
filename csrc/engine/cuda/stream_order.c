#include "engine/cuda/stream_order.h"

mscc_status mscc_order_create(mscc_order *order, bool across_graphs) {
    order->across_graphs = across_graphs;
    MSCC_TRY(MSCC_CU(EventCreate, &order->done, CU_EVENT_DISABLE_TIMING));
    MSCC_TRY(MSCC_CU(EventCreate, &order->idle, CU_EVENT_DISABLE_TIMING));
    return MSCC_CU(EventCreate, &order->capture_done, CU_EVENT_DISABLE_TIMING);
}

void mscc_order_destroy(mscc_order *order) {
    if (order->done) mscc_cu.EventDestroy(order->done);
    if (order->idle) mscc_cu.EventDestroy(order->idle);
    if (order->capture_done) mscc_cu.EventDestroy(order->capture_done);
}

static mscc_status enter_graph(mscc_order *order, CUstream stream, cuuint64_t capture) {
    order->ever_captured = true;
    order->capture = capture;
    order->record_node = NULL;
    order->is_counted = false;
    if (!order->across_graphs) return MSCC_OK;
    return MSCC_CU(StreamWaitEvent, stream, order->done, CU_EVENT_WAIT_EXTERNAL);
}

mscc_status mscc_order_before(mscc_order *order, CUstream stream, bool *captured) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t capture = 0;
    /* The default stream cannot be captured, and asking is a fiftieth of an eager call. */
    if (stream)
        MSCC_TRY(MSCC_CU(StreamGetCaptureInfo, stream, &status, &capture, NULL, NULL, NULL));
    if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "the stream's graph capture has already failed");
    }
    *captured = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (!*captured) {
        const bool follows =
            !order->used || (stream == order->stream && stream != CU_STREAM_PER_THREAD);
        if (follows && !order->ever_captured) return MSCC_OK;
        return MSCC_CU(StreamWaitEvent, stream, order->done, 0);
    }
    if (!order->ever_captured || capture != order->capture)
        return enter_graph(order, stream, capture);
    if (stream == order->capture_stream) return MSCC_OK;
    return MSCC_CU(StreamWaitEvent, stream, order->capture_done, 0);
}

static void forget_graph(void *order) {
    ((mscc_order *)order)->graphs--;
}

mscc_status mscc_at_graph_end(CUstream stream, CUhostFn function, void *argument) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = NULL;
    CUuserObject token = NULL;
    MSCC_TRY(MSCC_CU(StreamGetCaptureInfo, stream, &status, NULL, &graph, NULL, NULL));
    MSCC_TRY(MSCC_CU(UserObjectCreate, &token, argument, function, 1,
                     CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    return MSCC_CU(GraphRetainUserObject, graph, token, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

mscc_status mscc_order_count_graph(mscc_order *order, CUstream stream) {
    if (order->is_counted) return MSCC_OK;
    MSCC_TRY(mscc_at_graph_end(stream, forget_graph, order));
    order->graphs++;
    order->is_counted = true;
    return MSCC_OK;
}

/* The driver runs a chain of kernels faster if it ends where two branches join: a step of decoding
 * by 3 to 10%, also with a GPU to itself (H100, driver 580). So the record node gets a second
 * branch, which waits for nothing. The real wait must not be that branch: CUDA may run a root
 * first, and a peer may need the kernels ahead of our first call before it ends an earlier one. */
static mscc_status add_record_node(mscc_order *order, CUgraph graph) {
    CUgraphNode before[] = {order->last_node, NULL};
    MSCC_TRY(MSCC_CU(GraphAddEventWaitNode, &before[1], graph, NULL, 0, order->idle));
    return MSCC_CU(GraphAddEventRecordNode, &order->record_node, graph, before, 2, order->done);
}

/* Any call may be the graph's last, so its one record node moves behind each new one. */
static mscc_status move_record_node(mscc_order *order, CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = NULL;
    const CUgraphNode *newest = NULL;
    size_t count = 0;
    MSCC_TRY(MSCC_CU(StreamGetCaptureInfo, stream, &status, NULL, &graph, &newest, &count));
    CUgraphNode earlier = order->last_node;
    /* A user's algorithm may end in several branches, or launch nothing. */
    if (count == 1) {
        order->last_node = newest[0];
    } else {
        MSCC_TRY(MSCC_CU(GraphAddEmptyNode, &order->last_node, graph, newest, count));
    }
    if (order->record_node && order->last_node == earlier) return MSCC_OK;
    if (!order->record_node) return add_record_node(order, graph);
    MSCC_TRY(MSCC_CU(GraphAddDependencies, graph, &order->last_node, &order->record_node, 1));
    /* The new edge implies the old one, which has to stay in a graph with allocation nodes. */
    mscc_cu.GraphRemoveDependencies(graph, &earlier, &order->record_node, 1);
    return MSCC_OK;
}

mscc_status mscc_order_after(mscc_order *order, CUstream stream, bool captured) {
    if (!captured) {
        order->stream = stream;
        order->used = true;
        MSCC_TRY(MSCC_CU(EventRecord, order->done, stream));
        atomic_store_explicit(&order->may_be_pending, true, memory_order_release);
        return MSCC_OK;
    }
    order->capture_stream = stream;
    if (order->across_graphs) MSCC_TRY(move_record_node(order, stream));
    return MSCC_CU(EventRecord, order->capture_done, stream);
}

bool mscc_order_is_idle(const mscc_order *order) {
    return !order->done || mscc_cu.EventQuery(order->done) != CUDA_ERROR_NOT_READY;
}

bool mscc_order_is_outstanding(mscc_order *order, int device) {
    if (!atomic_exchange(&order->may_be_pending, false) && order->graphs == 0) return false;
    MSCC_GUARD(guard, device);
    if (!guard.gpu || mscc_order_is_idle(order)) return false;
    return order->may_be_pending = true;
}
