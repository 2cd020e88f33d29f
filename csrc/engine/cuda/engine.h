/* The CUDA engine of one communicator. */
#pragma once

#include <pthread.h>

#include "engine/cuda/module.h"
#include "engine/cuda/multicast.h"
#include "engine/cuda/peer_access.h"
#include "engine/cuda/stream_order.h"
#include "engine/engine.h"
#include "internode/hierarchical.h"
#include "kernels/args/nvls.h"
#include "kernels/args/p2p.h"
#include "proxy/proxy.h"

/* One end's part in moving a p2p link to the GPUs: see p2p/upgrade.c. Only the connector thread
 * touches it, once it has begun. */
typedef struct mscc_link_upgrade {
    atomic_int next_message; /* the one that it waits for, from 1; 0 if it is not under way */
    mscc_segment rings;      /* the receiver's */
    mscc_segment credits;    /* the receiver's mapping of the sender's copies */
    _Atomic size_t own_bytes;
    bool is_published; /* this end's kernels have been told of the rings */
    void *saved;       /* the receiver's rings, while the communicator is suspended */
} mscc_link_upgrade;

/* This rank's end of a p2p link: the transfers with one peer in one direction. */
typedef struct mscc_cuda_p2p_link {
    struct mscc_cuda_p2p_link *next;
    int peer;
    mscc_direction direction;
    mscc_status_block *status_block;
    bool owns_status_blocks; /* its status block starts a pool allocation */
    CUstream stream;
    bool is_remote;
    mscc_segment segment; /* in pinned host memory, unless it is */
    uint32_t ring_shift;
    mscc_link_upgrade upgrade; /* within a node */
    mscc_order order;
    mscc_watchdog_entry watch;
    atomic_bool ready;
} mscc_cuda_p2p_link;

/* For a communicator that spans nodes. */
typedef struct mscc_cuda_net {
    pthread_mutex_t lock; /* for opening the port, which collectives and transfers share */
    const mscc_nic *nic;
    mscc_net_runner runner;
    mscc_watchdog_entry watch;
    mscc_segment fifo, staging, pool; /* the proxy's memory */
    _Atomic(mscc_fifo *) host_fifo;   /* once the port is open */
    mscc_segment slots;               /* in the GPU, with GPUDirect */
    size_t table_bytes;    /* of the runner's lists, `waited` and order, which lie in that order */
    uint64_t *waited_copy; /* in pinned memory */
    size_t waited_bytes;
} mscc_cuda_net;

typedef struct mscc_cuda_engine {
    /* Fixed when the communicator first names a GPU, which involves no peer. So are the state and
     * the control of `context`. */
    struct mscc_cuda_engine *next;
    int device;
    const mscc_module *module;
    CUstream stream;
    bool orphaned; /* its communicator is gone, but a kernel or a graph may still need its memory */
    bool in_unseen_graphs; /* captured in graphs that `order` does not count */
    atomic_bool is_vacant; /* its communicator is suspended */

    /* Made by the first collective. The lock is held for each call. */
    pthread_mutex_t lock;
    atomic_bool ready;
    mscc_order order;
    uint64_t launches;
    uint64_t replayed;       /* for mscc_call.replayed, until a kernel has taken it */
    uint64_t graph_in_cache; /* the latest capture whose end the channel cache will hear of */
    mscc_select_context context;
    mscc_watchdog_entry watch;
    mscc_links links;
    mscc_access access;
    mscc_segment scratches[MSCC_MAX_RANKS], host_scratches[MSCC_MAX_RANKS];
    mscc_segment mappings;                 /* those of `context` */
    mscc_segment barriers[MSCC_MAX_RANKS]; /* pinned; for time-sliced ranks */

    /* Set by the first NVLS all-reduce or by set-up, under the same lock: its scratch, or why there
     * is none. */
    mscc_multicast multicast;
    char no_multicast[400];

    /* Each p2p link is made by its first transfer. This lock is held for each batch. */
    pthread_mutex_t transfers_lock;
    _Atomic(mscc_cuda_p2p_link *) channels; /* only ever grows at its head */
    mscc_status_block *spare_status_blocks;
    int spares;
    uint64_t batches;
    int peers_with_links, assumed_sharers;
    mscc_gpu_rings *gpu_rings; /* by mscc_gpu_rings_index */

    /* The connector thread's. */
    mscc_segment credits;   /* the copies of the rings that this rank sends on */
    int credits_descriptor; /* open unless they are vacant */
    void *saved_credits;    /* while they are */
    mscc_gpu_rings saved_gpu_rings[MSCC_P2P_LINKS];
    atomic_bool is_upgrading; /* it is in the middle of a step */

    mscc_cuda_net net;
    mscc_cuda_p2p_link *channel_of[]; /* by 2 * peer + direction */
} mscc_cuda_engine;

#define MSCC_FOR_P2P_LINKS(channel, engine) \
    for (mscc_cuda_p2p_link *channel = (engine)->channels; (channel); (channel) = (channel)->next)

/* How a built-in kernel is launched. */
static inline mscc_launch mscc_launch_of(const mscc_comm *comm, mscc_kernel kernel, unsigned teams,
                                         CUstream stream) {
    return (mscc_launch){kernel, teams, MSCC_BLOCK_THREADS, stream, comm->settings.overlap_launches,
                         0};
}

static inline uint64_t mscc_take_replayed(mscc_cuda_engine *engine) {
    const uint64_t replayed = engine->replayed;
    engine->replayed = 0;
    return replayed;
}

/* Held while an engine's `mappings` get other memory, and while the channel cache clears a slot. */
extern pthread_mutex_t mscc_mappings_lock;

/* Makes all replays from now on give up, and keep away from the scratch. */
mscc_status mscc_cuda_seal(const mscc_cuda_engine *engine, uint64_t failed_as);

/* What it has in the GPU's memory. */
mscc_gpu_memory mscc_cuda_memory_of(const mscc_cuda_engine *engine);

/* Makes the communicator's engine on `gpu` if there is none. Under a device guard. */
mscc_status mscc_cuda_engine_of(mscc_comm *comm, const mscc_gpu *gpu, mscc_cuda_engine **engine);

/* Makes the scratch for collectives, together with all peers. Under a device guard. */
mscc_status mscc_cuda_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu);

/* These three are under a device guard too. The second follows that set-up. */
mscc_status mscc_cuda_open_port(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu);
mscc_status mscc_cuda_set_up_net(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu);
mscc_status mscc_cuda_map_exported(const mscc_gpu *gpu, mscc_proxy_memory memory,
                                   mscc_segment *segment);
void mscc_cuda_release_net(mscc_cuda_net *net);

/* Nothing tells the proxy that a kernel has posted, so it must poll. This one keeps it doing so at
 * full speed while a call or a replay is outstanding. It is the work of a thread: see
 * mscc_start_waker. */
bool mscc_cuda_keep_proxies_awake(void);
extern atomic_bool mscc_has_new_port; /* since that last found none */

/* The two phases of an NVLS all-reduce, under a device guard. The first touches no stream. */
mscc_status mscc_switch_prepare(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                const mscc_request *request, mscc_switch_call *step);
mscc_status mscc_switch_enqueue(const mscc_comm *comm, mscc_cuda_engine *engine,
                                const mscc_request *request, mscc_switch_call *step,
                                CUstream stream, bool captured);

/* Follows the scratch, at set-up. Under MSCC_NVLS it makes the switch's, together with all peers.
 */
mscc_status mscc_switch_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu);

/* Whether selection gives a request, for which no algorithm has been asked, to the switch. */
bool mscc_switch_is_chosen(const mscc_cuda_engine *engine, const mscc_request *request);

/* NVTX ranges in the domain "mscc", around each call's enqueueing. They cost next to nothing unless
 * a profiler is attached. */
void mscc_nvtx_push(const char *name);
void mscc_nvtx_pop(void);
