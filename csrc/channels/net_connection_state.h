/* What the two halves of a pipe share. Its lock comes before the service lock. */
#pragma once

#include "channels/net_connection.h"

enum { MSCC_PIPE_SLOTS = 16, MSCC_PIPE_DATA = 256 << 10, MSCC_PIPE_PUTS = 64 };

/* The words of its region, which the peer sets. */
enum { MSCC_PIPE_ARRIVED, MSCC_PIPE_DELIVERED, MSCC_PIPE_WORDS };

typedef struct mscc_pipe_header { /* little-endian */
    uint64_t memory, offset, bytes;
    uint64_t signal; /* if not 0, in place of data: what the cell at `offset` has now received */
    uint64_t padding[4];
} mscc_pipe_header;

typedef struct mscc_pipe_slot {
    mscc_pipe_header header;
    char data[MSCC_PIPE_DATA];
} mscc_pipe_slot;

typedef struct mscc_pipe_memory {
    _Alignas(4096) uint64_t words[MSCC_PIPE_WORDS];
    _Alignas(4096) mscc_pipe_slot out[MSCC_PIPE_SLOTS];
    mscc_pipe_slot in[MSCC_PIPE_SLOTS];
} mscc_pipe_memory;

struct mscc_pipe {
    mscc_connection *connection;
    const mscc_net *net;
    const mscc_transport *transport;
    mscc_segment segment;
    mscc_pipe_memory *memory;
    mscc_region region;
    mscc_copier copier; /* the thread's */
    int alarm;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    mscc_wire out, in;
    mscc_put puts[MSCC_PIPE_PUTS];
    bool out_ended, in_ended, closing;
    uint64_t posted, last_write; /* counts of our slots */
    uint64_t delivered, told;    /* and of the peer's */
};

static inline uint64_t mscc_pipe_word(const mscc_pipe *pipe, int word) {
    return __atomic_load_n(&pipe->memory->words[word], __ATOMIC_ACQUIRE);
}

/* Under the lock. The first is false if the wire has no room. The second does what the sending wire
 * can at once, and returns whether that was anything. */
bool mscc_pipe_queue(mscc_pipe *pipe, mscc_put put);
bool mscc_pipe_push(mscc_pipe *pipe);

void *mscc_pipe_pump(void *pipe);
