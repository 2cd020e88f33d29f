/* What the parts of a net connection share. It is under the proxy's lock, which comes before the
 * service lock. */
#pragma once

#include "channels/net_connection.h"
#include "channels/registration.h"

enum {
    MSCC_NET_CONNECTION_SLOTS = 16,
    MSCC_NET_CONNECTION_DATA = 256 << 10,
    MSCC_NET_CONNECTION_PUTS = 64,
    MSCC_NET_CONNECTION_KEYS = 64,
};

/* The words of its region, which the peer sets. */
enum { MSCC_NET_CONNECTION_ARRIVED, MSCC_NET_CONNECTION_DELIVERED, MSCC_NET_CONNECTION_WORDS };

typedef enum mscc_slot_kind {
    MSCC_SLOT_WRITE,
    MSCC_SLOT_SIGNAL,  /* `bytes` is the new count of the semaphore at `offset` */
    MSCC_SLOT_LOOK_UP, /* asks for the memory's key, which comes before the slot's count */
    MSCC_SLOT_FLUSH,   /* its count shows that the direct puts before it are there */
} mscc_slot_kind;

typedef struct mscc_net_connection_header { /* little-endian */
    uint64_t kind, memory, offset, bytes;
    uint64_t padding[4];
} mscc_net_connection_header;

typedef struct mscc_net_connection_slot {
    mscc_net_connection_header header;
    char data[MSCC_NET_CONNECTION_DATA];
} mscc_net_connection_slot;

typedef struct mscc_memory_key { /* little-endian */
    uint64_t memory;
    uint64_t is_reachable; /* by the adapter */
    mscc_region_key key;
} mscc_memory_key;

/* What goes one way. */
typedef struct mscc_net_connection_half {
    mscc_net_connection_slot slots[MSCC_NET_CONNECTION_SLOTS];
    mscc_memory_key answer;
} mscc_net_connection_half;

typedef struct mscc_net_connection_memory {
    _Alignas(4096) uint64_t words[MSCC_NET_CONNECTION_WORDS];
    _Alignas(4096) mscc_net_connection_half out, in;
} mscc_net_connection_memory;

struct mscc_net_connection {
    mscc_proxy_task task;      /* first, so that each converts to the other */
    mscc_net_connection *next; /* of the communicator */
    mscc_connection *connection;
    mscc_proxy *proxy;
    pthread_mutex_t *lock; /* its lock */
    pthread_cond_t changed;
    const mscc_net *net;
    const mscc_transport *transport;
    mscc_segment segment;
    mscc_net_connection_memory *memory;
    mscc_region region;
    const mscc_gpu_path *gpu_path; /* NULL without GPUDirect */
    bool is_client, is_connected;
    int waiters; /* threads that wait for it to let their memory go */

    mscc_net_conn out, in;
    uint32_t out_events, in_events; /* that their sockets are watched for */
    bool out_ended, in_ended, has_hung_up, is_drained;
    mscc_put puts[MSCC_NET_CONNECTION_PUTS];
    mscc_direct_put directs[MSCC_NET_CONNECTION_PUTS]; /* for those of `puts` that are direct */
    mscc_memory_key keys[MSCC_NET_CONNECTION_KEYS];    /* the peer's, by their ids' remainders */
    uint64_t posted, last_write;                       /* counts of our slots */
    bool ends_in_direct_put;                           /* no slot has followed it yet */
    uint64_t delivered, told;                          /* counts of the peer's slots */
    bool owes_answer;

    /* A thread for the deliveries that need CUDA, from the first of those on. */
    mscc_copier copier;
    pthread_t copy_thread;
    bool has_copy_thread, is_copying, closing;
};

static inline uint64_t mscc_net_connection_word(const mscc_net_connection *self, int word) {
    return __atomic_load_n(&self->memory->words[word], __ATOMIC_ACQUIRE);
}

static inline bool mscc_net_connection_has_room(const mscc_net_connection *self) {
    return self->out.queued - self->out.finished < MSCC_NET_CONNECTION_PUTS;
}

/* ---- net_progress.c -------------------------------------------------------------------------- */

/* False if the put queue is full. */
bool mscc_net_connection_queue(mscc_net_connection *self, mscc_put put);

/* For a thread other than the proxy's. Sends what it can at once, and leaves the rest to that. */
void mscc_net_connection_push(mscc_net_connection *self);

/* For mscc_proxy_task.advance. */
bool mscc_net_connection_advance(mscc_proxy *proxy, mscc_proxy_task *task, bool readable);

void mscc_net_connection_fail(const mscc_net_connection *self, mscc_status status);

/* ---- net_delivery.c -------------------------------------------------------------------------- */

/* On the proxy's thread. Delivers the peer's next slot, or gives it to the copy thread. False if it
 * must be tried again. */
bool mscc_net_connection_deliver(mscc_net_connection *self);

/* ---- net_sending.c --------------------------------------------------------------------------- */

/* One round of a wait for the peer that began at `since`. */
mscc_status mscc_net_connection_may_wait(const mscc_net_connection *self, int64_t since);

/* Without the lock. Waits until the peer has all that was sent, or has closed its end. */
mscc_status mscc_net_connection_drain(mscc_net_connection *self, bool *has_all_writes);
