/* What the parts of an RDMA net share. */
#pragma once

#include "base/status.h"
#include "base/system.h"
#include "transport/net/rdma/provider.h"

enum { MSCC_PUTS_IN_FLIGHT = 64 }; /* of a connection */

/* Says that one part of a put has landed. An eager put's data follows it. */
typedef struct mscc_put_notice { /* little-endian */
    uint64_t token;              /* byte 0: the receiving end's, as is `conn` */
    uint32_t conn, parts;        /* bytes 8, 12 */
    uint64_t put;                /* byte 16: its number on the connection */
    uint64_t to, word, value;
} mscc_put_notice;
_Static_assert(sizeof(mscc_put_notice) == 48, "a new layout needs a new format");

typedef struct mscc_rdma_handle { /* little-endian */
    uint32_t format, conn;        /* bytes 0, 4 */
    uint64_t token;               /* byte 8: random, so that no stray message counts */
    uint64_t address;             /* byte 16: of a receiver's data */
    uint8_t role, path_count, on_gpu, unused[5];
    struct {
        uint64_t key; /* likewise */
        mscc_path_handle handle;
    } paths[MSCC_MOST_PATHS]; /* byte 32 */
} mscc_rdma_handle;
_Static_assert(sizeof(mscc_rdma_handle) == MSCC_CONN_HANDLE_BYTES, "it is a connection's handle");

/* The first failure of a connection or a queue, kept until a connection is advanced. */
typedef struct mscc_rdma_fault {
    mscc_status status;
    char *text;
} mscc_rdma_fault;

typedef struct mscc_rdma_port {
    mscc_port_queue queue; /* first, so that each converts to the other */
    mscc_work_request requests[MSCC_SEND_REQUESTS + MSCC_MOST_RECEIVES];
    mscc_work_request *unused, *deferred; /* the latter the provider could not take yet */
    uint32_t unused_count;
    mscc_path flusher; /* once a region is on a GPU */
} mscc_rdma_port;

typedef struct mscc_rdma_cq {
    mscc_cq *cq;
    const mscc_rdma_provider *provider;
    mscc_rdma_fault fault;
    struct mscc_rdma_conn **conns; /* by their numbers, and NULL once freed */
    uint32_t conn_count;
    struct mscc_rdma_conn *waiting; /* for a work request */
    uint32_t port_count;
    mscc_rdma_port ports[];
} mscc_rdma_cq;

/* A put of which a notice has come, unless `parts` is 0. */
typedef struct mscc_arrival {
    uint64_t word, value;
    uint32_t parts, landed;
} mscc_arrival;

typedef struct mscc_rdma_sender {
    uint64_t token, address, keys[MSCC_MOST_PATHS]; /* from the receiver's handle */
    uint32_t their_conn, eager_bytes, largest_write;
    uint64_t next_put;
    uint32_t next_part;
    uint32_t unfinished[MSCC_PUTS_IN_FLIGHT]; /* parts, by the number of their put */
} mscc_rdma_sender;

typedef struct mscc_rdma_receiver {
    mscc_arrival *arrivals; /* a ring, by the number of the put */
    uint64_t capacity;
    /* Counts of puts: those that have landed, those that the present flush covers, and those whose
     * word has been stored. */
    uint64_t landed, flushing, stored;
    uint32_t ports_to_flush; /* how many have yet to begin it */
} mscc_rdma_receiver;

/* One end of a connection. It outlives its mscc_net_conn until its requests have completed. */
typedef struct mscc_rdma_conn {
    mscc_net_conn *net; /* NULL once that is closed */
    mscc_rdma_cq *cq;
    uint32_t number, in_flight;
    uint64_t token;
    mscc_rdma_fault fault;
    bool is_connected, is_waiting;
    struct mscc_rdma_conn *next_waiting;
    uint32_t path_count;
    mscc_path paths[MSCC_MOST_PATHS]; /* path i is on port i, modulo their count */
    union {
        mscc_rdma_sender sender;
        mscc_rdma_receiver receiver;
    };
} mscc_rdma_conn;

/* ---- cq.c ------------------------------------------------------------------------------------ */

/* Keeps `status` and the thread's message, unless there was an earlier failure. */
void mscc_rdma_note_fault(mscc_rdma_fault *fault, mscc_status status);

/* NULL if there is no room. The connection is then named to `has_work` once there may be. */
mscc_work_request *mscc_rdma_take_request(mscc_rdma_conn *conn, mscc_path *path,
                                          const mscc_region *region);

/* Posts it, now or later. A failure becomes its connection's. */
void mscc_rdma_submit(mscc_rdma_cq *cq, mscc_work_request *request);

/* ---- conn.c, sender.c and receiver.c --------------------------------------------------------- */

void mscc_rdma_free_conn(mscc_rdma_conn *conn);

void mscc_rdma_advance_sender(mscc_rdma_conn *conn, bool *moved);
void mscc_rdma_advance_receiver(mscc_rdma_conn *conn, bool *moved);

/* `notice` is from the peer, and may hold anything. `bytes` bytes of an eager put are at `data`. */
mscc_status mscc_rdma_on_notice(mscc_rdma_conn *conn, const mscc_put_notice *notice,
                                const char *data, uint64_t bytes);
