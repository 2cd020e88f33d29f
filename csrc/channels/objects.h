/* The objects of mscc_channels.h. Each has a refcount, which its destroy function decrements. */
#pragma once

#include "channels/gpu.h"
#include "comm/comm.h"
#include "kernels/args/semaphore.h"
#include "proxy/client.h"

enum { MSCC_SEMAPHORE_KINDS = 3, MSCC_SEMAPHORES = 4096 };

#define MSCC_HOLD(object) (atomic_fetch_add(&(object)->refcount, 1), (object))

struct mscc_memory {
    atomic_int refcount;
    mscc_comm *comm;
    mscc_memory *next; /* among this rank's */
    uint64_t id, bytes;
    char *data; /* NULL for a peer's that is not mapped */
    int owner;
    int device; /* that `data` is for; for a peer's that is not mapped, the peer's */
    unsigned media;
    bool is_received;
    const mscc_transport *transport; /* that peers map it through, or that mapped it here */
    mscc_allocation allocation;
    bool holds_heap;
    uint64_t mapping;                        /* the import to close, or 0 */
    struct mscc_registration *registrations; /* with adapters */
};

/* The states of a connection's semaphores of one kind. */
typedef struct mscc_semaphore_pool {
    mscc_memory *own, *peers;
    pthread_mutex_t peers_lock;   /* held while waiting for `peers` */
    mscc_semaphore_state *states; /* `own`, as its waiter addresses it */
    mscc_channel_status *channel_status;
    uint32_t used;
} mscc_semaphore_pool;

struct mscc_connection {
    atomic_int refcount;
    mscc_comm *comm;
    int peer, tag, device;
    mscc_medium medium;
    uint64_t id, peer_id;
    atomic_bool finished;
    struct mscc_net_connection *conn; /* over a network */

    pthread_mutex_t lock; /* for writes, flushes and signals */
    mscc_copier copier;
    pthread_mutex_t semaphore_pools_lock;
    mscc_semaphore_pool pools[MSCC_SEMAPHORE_KINDS];
};

struct mscc_semaphore {
    atomic_int refcount;
    mscc_connection *connection;
    mscc_semaphore_kind kind;
    uint32_t index;
    uint64_t sent; /* from the host; under the connection's lock */
};

/* ---- state.c --------------------------------------------------------------------------------- */

/* Where waits for `peer` on `device` report to. It lasts as long as the communicator. */
mscc_status mscc_channel_status_for(mscc_comm *comm, int peer, int device,
                                    mscc_channel_status **channel_status);

/* What a communicator keeps for these objects. */
typedef struct mscc_channel_state {
    pthread_rwlock_t memories_lock; /* read while a write from the network lands */
    mscc_memory *memories;
    pthread_mutex_t statuses_lock;
    struct mscc_status_entry *statuses;

    pthread_mutex_t adapters_lock; /* for the next two, and memories' registrations */
    mscc_proxy *proxy;             /* of a communicator within one node */
    struct mscc_gpu_path *gpu_paths;
    struct mscc_net_connection *net_connections; /* under the proxy's lock */
} mscc_channel_state;

/* The communicator's proxy. Within one node it is started by the first call. */
mscc_status mscc_proxy_for_channels(mscc_comm *comm, mscc_proxy **proxy);

mscc_channel_state *mscc_channel_state_create(void);
/* After the communicator has left the service's list. Accepts NULL. */
void mscc_channel_state_release(mscc_channel_state *state);

/* The transport of host memory that `device` can reach, or of its own memory. */
mscc_status mscc_transport_for(int device, bool on_host, const mscc_transport **transport);

/* A segment of that transport, which no peer is going to map. */
mscc_status mscc_make_segment(int device, bool on_host, size_t bytes,
                              const mscc_transport **transport, mscc_segment *segment);

mscc_status mscc_check_device(int device);

/* ---- memory.c -------------------------------------------------------------------------------- */

/* mscc_memory_send and mscc_memory_recv, by OOB tag. */
mscc_status mscc_memory_post(const mscc_memory *memory, int peer, uint64_t oob_tag);
mscc_status mscc_memory_take(mscc_comm *comm, int peer, uint64_t oob_tag, int device,
                             mscc_memory **out);

/* Whether `connection` can reach it, as its peer's memory or as this rank's. */
mscc_status mscc_check_memory(const mscc_connection *connection, const mscc_memory *memory,
                              bool is_peers, const char *name);
mscc_status mscc_check_range(const mscc_memory *memory, uint64_t offset, uint64_t bytes,
                             const char *name);

/* ---- connection.c ---------------------------------------------------------------------------- */

const char *mscc_medium_name(unsigned medium);
mscc_status mscc_check_connection(const mscc_connection *connection);

/* OOB tags that only this connection has: one for each kind of semaphore, and its socket's. */
enum { MSCC_OOB_SOCKET = MSCC_SEMAPHORE_KINDS };
static inline uint64_t mscc_oob_tag_of(uint64_t connection_id, unsigned which) {
    return 1ull << 63 | connection_id << 2 | which;
}
