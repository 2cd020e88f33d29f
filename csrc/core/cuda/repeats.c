#include "core/cuda/repeats.h"

#include <stddef.h>
#include <string.h>

#include "base/log.h"

/* Only speeds the search up. */
static uint64_t key_of(const mscc_call *call) {
    return (uint64_t)call->own.send + 3 * (uint64_t)call->own.recv + call->signature.count;
}

static size_t used_bytes(const mscc_call *call) {
    return offsetof(mscc_call, route) + call->world * sizeof(mscc_route);
}

static mscc_repeat_entry *find(mscc_repeats *repeats, const mscc_call *call) {
    const uint64_t key = key_of(call);
    for (int i = 0; i < MSCC_REPEATS; i++) {
        mscc_repeat_entry *entry = &repeats->entries[i];
        if (repeats->keys[i] == key && memcmp(&entry->call, call, used_bytes(call)) == 0)
            return entry;
    }
    return NULL;
}

static void drop_graph(mscc_repeat_entry *entry) {
    if (entry->graph) mscc_cu.GraphExecDestroy(entry->graph);
    entry->graph = NULL;
}

/* Entries lose credit in turn, so calls that come once push out only those that have become rare.
 */
static void make_room_for(mscc_repeats *repeats, const mscc_call *call) {
    const uint32_t place = repeats->hand++ % MSCC_REPEATS;
    mscc_repeat_entry *entry = &repeats->entries[place];
    if (entry->credit > 1) {
        entry->credit--;
        return;
    }
    drop_graph(entry);
    entry->credit = 1;
    memcpy(&entry->call, call, used_bytes(call));
    repeats->keys[place] = key_of(call);
}

/* NULL if the driver cannot, as when memory is short. The call needs no graph. */
static CUgraphExec make_graph(const mscc_module *module, mscc_launch launch, mscc_call *call) {
    const CUDA_KERNEL_NODE_PARAMS kernel = {.func = module->functions[launch.kernel],
                                            .gridDimX = launch.blocks,
                                            .gridDimY = 1,
                                            .gridDimZ = 1,
                                            .blockDimX = launch.threads,
                                            .blockDimY = 1,
                                            .blockDimZ = 1,
                                            .kernelParams = (void *[]){call}};
    CUgraph graph = NULL;
    CUgraphNode node = NULL;
    CUgraphExec made = NULL;
    if (mscc_cu.GraphCreate(&graph, 0) != CUDA_SUCCESS) return NULL;
    const bool succeeded =
        mscc_cu.GraphAddKernelNode(&node, graph, NULL, 0, &kernel) == CUDA_SUCCESS &&
        mscc_cu.GraphInstantiateWithFlags(&made, graph, 0) == CUDA_SUCCESS;
    mscc_cu.GraphDestroy(graph);
    return succeeded ? made : NULL;
}

static bool has_mark(mscc_repeats *repeats) {
    return repeats->mark ||
           mscc_cu.EventCreate(&repeats->mark, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS;
}

/* Now and then marks the stream, and looks some calls later whether the GPU has got there. */
static bool gpu_keeps_up(mscc_repeats *repeats, CUstream stream) {
    const uint32_t phase = repeats->paced++ % (2 * MSCC_MOST_LAG);
    if (phase == 0) mscc_cu.EventRecord(repeats->mark, stream);
    if (phase == MSCC_MOST_LAG)
        repeats->gpu_lags = mscc_cu.EventQuery(repeats->mark) != CUDA_SUCCESS;
    return !repeats->gpu_lags;
}

mscc_status mscc_repeats_launch(mscc_repeats *repeats, const mscc_module *module,
                                mscc_launch launch, mscc_call *call) {
    mscc_repeat_entry *entry = find(repeats, call);
    if (!entry) {
        make_room_for(repeats, call);
    } else if (entry->credit < MSCC_WORTH_A_GRAPH) {
        entry->credit++;
    } else if (!entry->graph) {
        if (has_mark(repeats)) entry->graph = make_graph(module, launch, call);
        if (!entry->graph) entry->credit = 1;
        mscc_log(MSCC_LOG_DEBUG, "a repeated call %s",
                 entry->graph ? "gets a graph" : "could get no graph");
    }
    if (entry && entry->graph && gpu_keeps_up(repeats, launch.stream))
        return MSCC_CU(GraphLaunch, entry->graph, launch.stream);
    return mscc_module_launch(module, launch, (void *[]){call});
}

void mscc_repeats_release(mscc_repeats *repeats) {
    for (int i = 0; i < MSCC_REPEATS; i++) drop_graph(&repeats->entries[i]);
    if (repeats->mark) mscc_cu.EventDestroy(repeats->mark);
}
