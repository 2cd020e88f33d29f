/* What net_connection.c and net_progress.c share. Its lock comes before the service lock. */
#pragma once

#include "channels/net_connection.h"

enum {
    MSCC_NET_CONNECTION_SLOTS = 16,
    MSCC_NET_CONNECTION_DATA = 256 << 10,
    MSCC_NET_CONNECTION_PUTS = 64
};

/* The words of its region, which the peer sets. */
enum { MSCC_NET_CONNECTION_ARRIVED, MSCC_NET_CONNECTION_DELIVERED, MSCC_NET_CONNECTION_WORDS };

typedef struct mscc_net_connection_header { /* little-endian */
    uint64_t memory, offset, bytes;
    uint64_t signal; /* if not 0, there is no data: the new count of the semaphore at `offset` */
    uint64_t padding[4];
} mscc_net_connection_header;

typedef struct mscc_net_connection_slot {
    mscc_net_connection_header header;
    char data[MSCC_NET_CONNECTION_DATA];
} mscc_net_connection_slot;

typedef struct mscc_net_connection_memory {
    _Alignas(4096) uint64_t words[MSCC_NET_CONNECTION_WORDS];
    _Alignas(4096) mscc_net_connection_slot out[MSCC_NET_CONNECTION_SLOTS];
    mscc_net_connection_slot in[MSCC_NET_CONNECTION_SLOTS];
} mscc_net_connection_memory;

struct mscc_net_connection {
    mscc_connection *connection;
    const mscc_net *net;
    const mscc_transport *transport;
    mscc_segment segment;
    mscc_net_connection_memory *memory;
    mscc_cq cq;
    mscc_region region;
    mscc_copier copier; /* the progress thread's */
    int wake_fd;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    mscc_net_conn out, in;
    mscc_put puts[MSCC_NET_CONNECTION_PUTS];
    bool out_ended, in_ended, closing;
    uint64_t posted, last_write; /* counts of our slots */
    uint64_t delivered, told;    /* and of the peer's */
};

static inline uint64_t mscc_net_connection_word(const mscc_net_connection *self, int word) {
    return __atomic_load_n(&self->memory->words[word], __ATOMIC_ACQUIRE);
}

/* Under the lock. The first is false if the put queue is full. The second sends what it can without
 * blocking, and returns whether it made progress. */
bool mscc_net_connection_queue(mscc_net_connection *self, mscc_put put);
bool mscc_net_connection_push(mscc_net_connection *self);

void *mscc_net_progress(void *self);
