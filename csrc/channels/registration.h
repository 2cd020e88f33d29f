/* Users' GPU memory, as an adapter knows it: GPUDirect for their connections. Memory is registered
 * with an adapter when a write first needs that, and until it is destroyed. Any thread but the
 * proxy's may call these, without the proxy's lock. */
#pragma once

#include "channels/objects.h"

/* One GPU, as one adapter of a communicator's proxy reaches it. */
typedef struct mscc_gpu_path {
    struct mscc_gpu_path *next;
    mscc_proxy *proxy;
    const mscc_net *net;
    bool works;
    mscc_segment segment;
    mscc_region region; /* a little memory of its own, which flushes read */
} mscc_gpu_path;

/* Tests the path on first use. NULL if data must pass through host memory. */
const mscc_gpu_path *mscc_gpu_path_of(mscc_comm *comm, mscc_proxy *proxy, const mscc_net *net,
                                      mscc_cq *cq, int device);

/* NULL if the adapter cannot reach that memory. */
const mscc_region *mscc_region_on_path(mscc_memory *memory, const mscc_gpu_path *path);

/* Waits for the writes that still read the memory. */
void mscc_deregister_from_adapters(mscc_memory *memory);

void mscc_gpu_paths_release(mscc_channel_state *state);
