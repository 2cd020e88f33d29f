/* The part of an RDMA net that is particular to its library: verbs or libfabric. The rest of this
 * folder makes a net of it.
 *
 * A connection has one or more paths: queue pairs, or destinations of an endpoint. A put is cut
 * into parts, which take the paths in turn. Each part is an RDMA write and then a small message,
 * its notice. The receiver counts notices, and so depends on no order among parts or among puts. */
#pragma once

#include "transport/net/net.h"

/* Each port has a fixed number of work requests, however many peers there are. */
enum {
    MSCC_SEND_REQUESTS = 512,
    MSCC_MOST_RECEIVES = 512,
    MSCC_PATH_DEPTH = 31, /* the most that one path has in flight */
};

/* One port's share of a completion queue. */
typedef struct mscc_port_queue {
    const mscc_nic_port *port;
    char *messages; /* of all its work requests, for `open_queue` to register */
    size_t message_bytes;
    int descriptor; /* from `open_queue`, or -1 */
    void *own;      /* the provider's, here and below */
} mscc_port_queue;

/* A region as one port knows it. A peer writes to its start at `address`. */
typedef struct mscc_port_mr {
    uint64_t address, key;
    bool is_in_use; /* for `dereg_mr`: a request that has not completed has it */
    void *own;
} mscc_port_mr;

/* A flusher leads from a port to itself. */
typedef enum mscc_role { MSCC_SENDER, MSCC_RECEIVER, MSCC_FLUSHER } mscc_role;

typedef struct mscc_path {
    mscc_port_queue *queue;
    mscc_role role;
    uint32_t largest_write; /* from `connect_path` */
    uint32_t in_flight;
    void *own;
} mscc_path;

typedef struct mscc_path_handle {
    unsigned char bytes[56];
} mscc_path_handle;

/* On a sender's path: a write of `bytes` bytes, perhaps none, and a message. On a flusher's: a read
 * of the region's first byte into `message`. Without a path: a receive. */
typedef struct mscc_work_request {
    void *context[8]; /* the provider's */
    mscc_path *path;
    const mscc_port_mr *mr; /* for the provider only during `post` */
    char *data;
    bool on_gpu;
    uint64_t remote_address, remote_key;
    uint32_t bytes, message_bytes;
    char *message;

    struct mscc_work_request *next;
    struct mscc_rdma_conn *conn;
    uint64_t put;
} mscc_work_request;

typedef struct mscc_completion {
    mscc_work_request *request;
    mscc_status status; /* a failure sets the thread's message */
    uint32_t bytes;     /* that were received */
    bool is_partial;    /* another will come for this request */
} mscc_completion;

/* Every function that closes accepts what the one that opens has failed on, or never saw. */
typedef struct mscc_rdma_provider {
    /* Whether a path delivers a message only after the write before it. If not, `post` does only
     * the write of a request that has one, and completes it once the data is there. The request
     * then comes again without it. */
    bool orders_messages;
    /* A put of at most this size travels within its notice, which saves that round trip. */
    uint32_t eager_bytes;
    uint32_t receives; /* how many each port keeps posted */

    mscc_status (*open_queue)(mscc_port_queue *queue);
    void (*close_queue)(mscc_port_queue *queue);

    /* Reads one completion, if there is any. They may come in any order. A failure here is one of
     * the whole queue. */
    mscc_status (*poll)(mscc_port_queue *queue, mscc_completion *done, bool *found);
    bool (*arm)(mscc_port_queue *queue); /* as in mscc_net */

    mscc_status (*reg_mr)(mscc_port_queue *queue, const mscc_region *region, mscc_port_mr *mr);
    void (*dereg_mr)(mscc_port_mr *mr);

    /* `theirs` may hold anything. After `stop_path` its requests complete as soon as they can. It
     * is closed once they have, or just before its queue: the latter if `stop_path` returns false,
     * which says that closing it now would wait. */
    mscc_status (*open_path)(mscc_path *path, mscc_path_handle *own);
    mscc_status (*connect_path)(mscc_path *path, const mscc_path_handle *theirs);
    bool (*stop_path)(mscc_path *path);
    void (*close_path)(mscc_path *path);

    /* Leaves `*posted` false if it must be tried again later. */
    mscc_status (*post)(mscc_port_queue *queue, mscc_work_request *request, bool *posted);
} mscc_rdma_provider;

/* For a net's `choose_nic`: makes an adapter of the best of its usable ports. `keep` gives a
 * port's lasting description, and may be NULL if `ports` last. */
mscc_status mscc_rdma_choose_nic(const mscc_rdma_provider *provider, mscc_nic_hints hints,
                                 const mscc_nic_port *const ports[], size_t count,
                                 mscc_status (*keep)(const mscc_nic_port **port),
                                 const mscc_nic **nic);

mscc_status mscc_rdma_open_cq(mscc_cq *cq);
bool mscc_rdma_poll(mscc_cq *cq);
bool mscc_rdma_arm(mscc_cq *cq);
void mscc_rdma_close_cq(mscc_cq *cq);
mscc_status mscc_rdma_reg_mr(mscc_region *region);
void mscc_rdma_dereg_mr(mscc_region *region);
void mscc_rdma_describe_mr(const mscc_region *region, mscc_region_key *key);
mscc_status mscc_rdma_open(mscc_net_conn *conn, mscc_conn_handle *own);
mscc_status mscc_rdma_connect(mscc_net_conn *conn, const mscc_conn_handle *theirs);
mscc_status mscc_rdma_advance(mscc_net_conn *conn, bool *moved);
void mscc_rdma_close(mscc_net_conn *conn);

/* All fields of an mscc_net but its name, `has_adapter` and `choose_nic`. */
#define MSCC_RDMA_FUNCTIONS                                                                     \
    .open_cq = mscc_rdma_open_cq, .poll = mscc_rdma_poll, .arm = mscc_rdma_arm,                 \
    .close_cq = mscc_rdma_close_cq, .reg_mr = mscc_rdma_reg_mr, .dereg_mr = mscc_rdma_dereg_mr, \
    .describe_mr = mscc_rdma_describe_mr, .open = mscc_rdma_open, .connect = mscc_rdma_connect, \
    .advance = mscc_rdma_advance, .close = mscc_rdma_close
