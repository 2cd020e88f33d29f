/* Which launches become graphs, on a driver that only notes what it is given. */
#include <string.h>

#include "check.h"
#include "core/cuda/repeats.h"
#include "stand_in.h"

static mscc_call launched, added;
static int graph_launches, graphs_made, live_graphs;
static bool is_short_of_memory, is_busy;

static CUresult launch_kernel(const CUlaunchConfig *config, CUfunction function, void **arguments,
                              void **extra) {
    (void)config, (void)function, (void)extra;
    launched = *(mscc_call *)arguments[0];
    return CUDA_SUCCESS;
}

static CUresult create_graph(CUgraph *graph, unsigned flags) {
    (void)flags;
    *graph = (CUgraph)&added;
    live_graphs++;
    return CUDA_SUCCESS;
}

static CUresult destroy_graph(CUgraph graph) {
    CHECK(graph == (CUgraph)&added);
    live_graphs--;
    return CUDA_SUCCESS;
}

static CUresult add_node(CUgraphNode *node, CUgraph graph, const CUgraphNode *before, size_t count,
                         const CUDA_KERNEL_NODE_PARAMS *kernel) {
    (void)node, (void)graph, (void)before, (void)count;
    added = *(mscc_call *)kernel->kernelParams[0];
    CHECK(kernel->gridDimX == added.teams && kernel->blockDimX == MSCC_BLOCK_THREADS);
    return CUDA_SUCCESS;
}

static CUresult instantiate(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    (void)flags;
    if (is_short_of_memory) return CUDA_ERROR_OUT_OF_MEMORY;
    mscc_call *copy = malloc(sizeof *copy);
    CHECK(copy != NULL);
    *copy = *(mscc_call *)graph;
    *made = (CUgraphExec)copy;
    graphs_made++;
    live_graphs++;
    return CUDA_SUCCESS;
}

static CUresult launch_graph(CUgraphExec graph, CUstream stream) {
    (void)stream;
    launched = *(mscc_call *)graph;
    graph_launches++;
    return CUDA_SUCCESS;
}

static CUresult destroy_made(CUgraphExec graph) {
    free(graph);
    live_graphs--;
    return CUDA_SUCCESS;
}

static CUresult create_event(CUevent *event, unsigned flags) {
    (void)flags;
    CHECK(*event == NULL);
    *event = (CUevent)&is_busy;
    return CUDA_SUCCESS;
}

static CUresult query_event(CUevent event) {
    return *(bool *)event ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

static CUresult record_event(CUevent event, CUstream stream) {
    (void)stream;
    CHECK(event == (CUevent)&is_busy);
    return CUDA_SUCCESS;
}

static mscc_repeats repeats;

/* Calls of one `buffer` share a key, and differ only in their last route. True if it was a graph.
 */
static bool replays(uint64_t buffer, uint64_t last_bytes) {
    static const mscc_module module;
    static const mscc_call blank;
    mscc_call call;
    memcpy(&call, &blank, sizeof call);
    call.world = MSCC_MAX_RANKS;
    call.teams = 3;
    call.own.send = (const char *)buffer;
    call.route[MSCC_MAX_RANKS - 1].recv_bytes = last_bytes;
    const mscc_launch launch = {.blocks = call.teams, .threads = MSCC_BLOCK_THREADS};
    const int before = graph_launches;
    launched = blank;
    CHECK(mscc_repeats_launch(&repeats, &module, launch, &call) == MSCC_OK);
    CHECK(launched.own.send == call.own.send && launched.teams == call.teams);
    CHECK(launched.route[MSCC_MAX_RANKS - 1].recv_bytes == last_bytes);
    return graph_launches != before;
}

static void a_cycle_of_calls_that_fits_gets_a_graph_for_each(void) {
    for (int round = 0; round < 2 * MSCC_WORTH_A_GRAPH; round++) {
        for (int i = 0; i < MSCC_REPEATS; i++)
            CHECK(replays(1 + i / 2, i % 2) == (round >= MSCC_WORTH_A_GRAPH));
    }
    CHECK(graphs_made == MSCC_REPEATS);
}

static void calls_that_come_once_push_out_only_idle_ones(void) {
    for (int i = 0; i < 2 * MSCC_REPEATS * MSCC_WORTH_A_GRAPH; i++) {
        CHECK(!replays(1000 + i, 0));
        CHECK(replays(1, 0));
    }
    CHECK(graphs_made == MSCC_REPEATS && live_graphs == 1);
}

static void a_call_runs_without_a_graph_until_the_driver_can_make_one(void) {
    is_short_of_memory = true;
    for (int i = 0; i < 3 * MSCC_WORTH_A_GRAPH; i++) CHECK(!replays(500, 0));
    is_short_of_memory = false;
    for (int i = 0; i < MSCC_WORTH_A_GRAPH; i++) replays(500, 0);
    CHECK(replays(500, 0));
}

static void graphs_rest_while_the_gpu_lags(void) {
    for (int round = 0; round < 4; round++) {
        is_busy = round % 2 == 0;
        for (int i = 0; i < 2 * MSCC_MOST_LAG; i++) replays(500, 0);
        for (int i = 0; i < 3 * MSCC_MOST_LAG; i++) CHECK(replays(500, 0) == !is_busy);
    }
}

int main(void) {
    mscc_cu.EventCreate = create_event;
    mscc_cu.EventRecord = record_event;
    mscc_cu.EventQuery = mscc_cu.EventDestroy = query_event;
    mscc_cu.LaunchKernelEx = launch_kernel;
    mscc_cu.GraphCreate = create_graph;
    mscc_cu.GraphDestroy = destroy_graph;
    mscc_cu.GraphAddKernelNode = add_node;
    mscc_cu.GraphInstantiateWithFlags = instantiate;
    mscc_cu.GraphLaunch = launch_graph;
    mscc_cu.GraphExecDestroy = destroy_made;
    a_cycle_of_calls_that_fits_gets_a_graph_for_each();
    calls_that_come_once_push_out_only_idle_ones();
    a_call_runs_without_a_graph_until_the_driver_can_make_one();
    graphs_rest_while_the_gpu_lags();
    mscc_repeats_release(&repeats);
    CHECK(live_graphs == 0);
    puts("passed");
    return 0;
}
