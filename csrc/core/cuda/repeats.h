/* Eager calls that come again and again with the same arguments. The driver launches a graph of one
 * kernel in half the time that it takes for the kernel itself, so each such call gets one. The GPU
 * takes longer to start a graph, so those are used only while it keeps up with the host.
 *
 * All of it happens during a visit to the GPU, one call at a time. */
#pragma once

#include "core/cuda/module.h"

enum {
    MSCC_REPEATS = 32,       /* calls that are remembered */
    MSCC_WORTH_A_GRAPH = 64, /* launches, which would have saved about what making one costs */
    MSCC_MOST_LAG = 8,       /* calls, of a GPU that keeps up */
};

typedef struct mscc_repeat_entry {
    uint32_t credit;   /* rises when it comes again, and falls when it stands in another's way */
    CUgraphExec graph; /* or NULL */
    mscc_call call;
} mscc_repeat_entry;

/* Starts zeroed. */
typedef struct mscc_repeats {
    uint32_t hand;  /* the entry that the next unknown call takes credit from */
    uint32_t paced; /* calls that had a graph to choose */
    bool gpu_lags;
    CUevent mark; /* from the first graph on */
    uint64_t keys[MSCC_REPEATS];
    mscc_repeat_entry entries[MSCC_REPEATS];
} mscc_repeats;

/* mscc_module_launch, outside a capture, where `call` is the only argument and decides the kernel
 * and its grid. */
mscc_status mscc_repeats_launch(mscc_repeats *repeats, const mscc_module *module,
                                mscc_launch launch, mscc_call *call);

/* Launches that have been made still run. */
void mscc_repeats_release(mscc_repeats *repeats);
