/* The interface of a network transport (a "net"). A connection carries puts one way, from a memory
 * region of one rank to a region of another. The core opens its sockets and authenticates them. No
 * function here waits for a peer, though on RoCE `connect` may take a second to find a path. Only
 * `reg_mr` and `dereg_mr` may make CUDA calls, and only for a region on a GPU.
 *
 * One thread at a time uses a completion queue, its regions and their connections. Where data
 * travels on sockets, that holds for each connection by itself. */
#pragma once

#include <stdbool.h>

#include "base/counters.h"
#include "transport/net/nic.h"

enum { MSCC_MOST_SOCKETS = 8, MSCC_MOST_PATHS = 8, MSCC_CONN_HANDLE_BYTES = 544 };

#define MSCC_NO_WORD UINT64_MAX

struct mscc_net_conn;

/* A completion queue, which serves any number of connections through one adapter. Neither it nor
 * they may move while they are open. */
typedef struct mscc_cq {
    const mscc_nic *nic;
    /* Called during `poll` for a connection that should be advanced. It may be NULL. */
    void (*has_work)(void *owner, struct mscc_net_conn *conn);
    void *owner;

    int descriptor; /* the net's, or -1: see `arm` */
    void *own;      /* the net's */
} mscc_cq;

/* All that a peer can write to: `data` by puts, and `words` by signals. The two may overlap. */
typedef struct mscc_region {
    char *data;
    uint64_t bytes;
    uint64_t *words; /* in host memory */
    uint64_t word_count;
    bool on_gpu;             /* `data` is a device address, which only the NIC may touch */
    int device;              /* with `on_gpu`: its ordinal */
    int dma_buf;             /* with `on_gpu`: a descriptor for it during `reg_mr`, or -1 */
    uint64_t dma_buf_offset; /* of `data` in that */
    mscc_cq *cq;
    void *registration; /* the net's */
} mscc_region;

/* What lets a peer write to a region other than its connection's. Little-endian. */
typedef struct mscc_region_key {
    uint64_t address, keys[MSCC_MOST_PATHS];
} mscc_region_key;

/* Two regions of the connection's completion queues, for a put that does not use its own. */
typedef struct mscc_direct_put {
    const mscc_region *source;
    mscc_region_key target;
} mscc_direct_put;

/* Copies `bytes` bytes, perhaps none, from offset `from` of the sender's region to offset `to` of
 * the receiver's. When they and those of all earlier puts are there, the receiver's word number
 * `word` becomes `value`, unless that is MSCC_NO_WORD. The data itself lands in any order, so two
 * puts may overlap only if the receiver has seen a word between them. */
typedef struct mscc_put {
    uint64_t from, to, bytes, word, value;
    uint64_t flush_word;           /* the core's */
    const mscc_direct_put *direct; /* or NULL; only where the net has `describe_mr` */
} mscc_put;

/* What one end of a connection sends to the other, so that it can connect. */
typedef struct mscc_conn_handle {
    unsigned char bytes[MSCC_CONN_HANDLE_BYTES];
} mscc_conn_handle;

typedef struct mscc_net_conn {
    bool sends;
    const mscc_region *region;
    int sockets[MSCC_MOST_SOCKETS]; /* the core's; they never block */
    uint32_t socket_count;

    /* The sending end's puts, numbered from 0 and within both regions. The core adds to `queued`,
     * and may move `puts` meanwhile. The net adds to `finished` when a put would arrive even if
     * this process ended now. */
    mscc_put *puts;
    uint64_t capacity; /* a power of two */
    uint64_t queued, finished;

    /* At the receiving end, during `advance`: it gets each signal in place of the region's words,
     * unless it is NULL. */
    void (*on_signal)(struct mscc_net_conn *conn, uint64_t word, uint64_t value);

    /* There, if direct puts may land in a GPU: any registered region of that GPU. It is read before
     * a word is stored, as the connection's own would be. */
    const mscc_region *flushed_through;

    void *owner; /* the core's */
    void *own;   /* the net's */
} mscc_net_conn;

static inline mscc_put *mscc_conn_put(const mscc_net_conn *conn, uint64_t number) {
    return &conn->puts[number & (conn->capacity - 1)];
}

/* Nothing is written if the region has no such word. */
static inline void mscc_region_signal(const mscc_region *region, uint64_t word, uint64_t value) {
    if (word < region->word_count) __atomic_store_n(&region->words[word], value, __ATOMIC_RELEASE);
}

/* For the receiving end. */
static inline void mscc_conn_signal(mscc_net_conn *conn, uint64_t word, uint64_t value) {
    if (!conn->on_signal) return mscc_region_signal(conn->region, word, value);
    if (word != MSCC_NO_WORD) conn->on_signal(conn, word, value);
}

/* MSCC_ERR_PEER from `connect` or `advance` means that the other end has closed the connection or
 * died, which may be no fault. Any other failure is a fault, and its message gives the cause and
 * the remedy; the core adds the ranks. */
typedef struct mscc_net {
    const char *name;
    /* Whether data travels on a connection's sockets, so that their events announce it. If not, a
     * connection has one socket, which the core watches for the peer's end. */
    bool uses_sockets;

    /* Whether this machine has hardware for it, usable or not. NULL if it needs none. */
    bool (*has_adapter)(void);

    /* Any thread may call it. */
    mscc_status (*choose_nic)(mscc_nic_hints hints, const mscc_nic **nic);

    /* `close_cq` comes after its regions are deregistered, and before their memory is freed. It
     * accepts a queue that `open_cq` failed on, or never saw. */
    mscc_status (*open_cq)(mscc_cq *cq);
    void (*close_cq)(mscc_cq *cq);

    /* Reads completions without blocking, and returns whether there were any. */
    bool (*poll)(mscc_cq *cq);

    /* Clears the queue's descriptor, which becomes readable at the next event. The core polls once
     * more before it sleeps. False if events may come unannounced, so that it must not sleep long.
     */
    bool (*arm)(mscc_cq *cq);

    /* `reg_mr` fails for GPU memory that the NIC cannot reach. `dereg_mr` comes after the region's
     * connections are closed, and accepts any region. */
    mscc_status (*reg_mr)(mscc_region *region);
    void (*dereg_mr)(mscc_region *region);

    /* NULL for a net that has no direct puts. One whose key is out of date fails its connection, as
     * does deregistering its source before it has finished. */
    void (*describe_mr)(const mscc_region *region, mscc_region_key *key);

    /* The sender opens its end. The receiver opens its own, connects it and answers; then the
     * sender connects. `theirs` comes from a peer, and may hold anything. */
    mscc_status (*open)(mscc_net_conn *conn, mscc_conn_handle *own);
    mscc_status (*connect)(mscc_net_conn *conn, const mscc_conn_handle *theirs);

    /* Makes progress without blocking, and sets `*moved` if there was any. It is due after new
     * puts, and after `has_work` or an event on a socket that carries data. */
    mscc_status (*advance)(mscc_net_conn *conn, bool *moved);

    /* Accepts a connection that `open` failed on, or never saw. */
    void (*close)(mscc_net_conn *conn);
} mscc_net;

#define MSCC_NET(name) extern const mscc_net mscc_##name;
#include "base/nets.def"
#undef MSCC_NET

/* In the order of nets.def. */
extern const mscc_net *const mscc_nets[MSCC_NETS];

/* The net's position there, or MSCC_NETS. */
int mscc_net_index(const char *name);
