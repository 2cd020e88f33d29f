/* The memory of a port channel: teams post requests, and a proxy thread carries them out. */
#pragma once

#include "kernels/args/call.h"

enum { MSCC_FIFO_ENTRIES = 256 };

/* Where a request to a communicator's proxy starts and ends. See p2p.h for those of the second. */
enum { MSCC_NET_STAGING_REGION, MSCC_P2P_POOL };

#define MSCC_NO_SIGNAL UINT64_MAX

/* A put, a signal and a flush, each optional. A signal follows the data of all earlier requests
 * for that region and peer, which may itself land in any order. */
typedef struct mscc_port_request {
    uint64_t peer, region;
    uint64_t from, to, bytes; /* the put, by offsets in the two regions */
    uint64_t signal;          /* the peer's word that becomes `value` once the data is there */
    uint64_t flush;           /* our word that does once the data has left this process for good */
    uint64_t value;
} mscc_port_request;

/* In host memory, pinned for a GPU. */
typedef struct mscc_fifo {
    uint64_t taken;          /* from the proxy: how many requests it has read */
    uint64_t closed;         /* from the proxy: it will read no more */
    uint32_t doorbell;       /* set while a team of the host sleeps */
    uint32_t proxy_doorbell; /* and while a proxy service does */
    uint64_t has_gap;        /* a user's kernel took a number, and gave up before it had room */
    uint32_t is_expected;    /* from the host: a kernel that may post has been launched */
    uint32_t padding[23];
    struct {
        mscc_port_request request;
        uint64_t stamp; /* 1 + its number, written last */
        uint64_t padding[7];
    } entries[MSCC_FIFO_ENTRIES];
} mscc_fifo;

/* In the engine's own memory. */
typedef struct mscc_port_state {
    uint64_t posted;
    uint64_t taken; /* as a team last saw it, which saves a GPU a trip over the bus */
} mscc_port_state;

typedef struct mscc_proxy_port {
    mscc_fifo *fifo;
    mscc_port_state *state;
    /* On the host a team does the proxy's work itself while it waits, which saves two changes of
     * thread for each message. Returns whether there was any; `leaving` returns it to the proxy. */
    bool (*help)(void *proxy, bool leaving);
    void *proxy;
} mscc_proxy_port;
