#include "engine/cuda/stream_order.h"

enum {
    PROGRAMMATIC = 1, /* CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC */
    LAUNCH_ORDER = 2, /* CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER */
};

/* 0 unless the node is a kernel of ours. */
static uint32_t blocks_of(const mscc_module *module, CUgraphNode node) {
    CUDA_KERNEL_NODE_PARAMS launch = {0};
    if (mscc_cu.GraphKernelNodeGetParams(node, &launch) != CUDA_SUCCESS) return 0;
    for (int kernel = 0; kernel < MSCC_KERNELS; kernel++) {
        if (launch.func == module->functions[kernel]) return launch.gridDimX;
    }
    return 0;
}

/* The kernel before `node`, if its only edge is a programmatic one. */
static CUgraphNode kernel_before(CUgraphNode node, mscc_graph_edge *edge) {
    CUgraphNode before[2];
    mscc_graph_edge edges[2] = {0};
    size_t count = 2;
    if (mscc_cu.GraphNodeGetEdges(node, before, edges, &count) != CUDA_SUCCESS) return NULL;
    *edge = edges[0];
    return count == 1 && edge->type == PROGRAMMATIC ? before[0] : NULL;
}

/* The blocks of `node` and of the run of kernels before it that may all be waiting together. 0
 * unless it is ours. */
static uint32_t blocks_up_to(const mscc_module *module, CUgraphNode node) {
    uint32_t total = 0;
    for (uint32_t blocks; node && (blocks = blocks_of(module, node)) != 0;) {
        mscc_graph_edge edge = {0};
        total += blocks;
        node = kernel_before(node, &edge);
        if (edge.from_port != LAUNCH_ORDER) break;
    }
    return total;
}

mscc_status mscc_add_pdl_edge(const mscc_module *module, CUstream stream, uint32_t most_blocks) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = NULL;
    const CUgraphNode *newest = NULL;
    size_t count = 0;
    if (!module->can_overlap) return MSCC_OK;
    MSCC_TRY(MSCC_CU(StreamGetCaptureInfo, stream, &status, NULL, &graph, &newest, &count));
    if (count != 1) return MSCC_OK;
    mscc_graph_edge edge = {0};
    CUgraphNode node = newest[0], before = kernel_before(node, &edge);
    const uint32_t blocks = blocks_of(module, node), ahead = blocks_up_to(module, before);
    if (blocks == 0 || ahead == 0 || blocks + ahead > most_blocks) return MSCC_OK;
    /* A graph with allocation nodes keeps its edges as they are. */
    if (mscc_cu.GraphRemoveEdges(graph, &before, &node, &edge, 1) != CUDA_SUCCESS) return MSCC_OK;
    edge.from_port = LAUNCH_ORDER;
    return MSCC_CU(GraphAddEdges, graph, &before, &node, &edge, 1);
}
