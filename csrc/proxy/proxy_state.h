/* What the parts of the proxy share. Everything here is under the proxy's lock. */
#pragma once

#include <pthread.h>

#include "proxy/client.h"
#include "proxy/p2p_pool.h"

typedef struct mscc_proxy_region {
    mscc_region region;
    mscc_segment segment;
    int descriptor;
} mscc_proxy_region;

typedef enum mscc_proxy_conn_state {
    MSCC_PROXY_CONN_CONNECTING, /* the sender has requests to send, or awaits the answer */
    MSCC_PROXY_CONN_ACCEPTING,  /* the receiver lacks a socket, the region or addresses */
    MSCC_PROXY_CONN_OPEN,
    MSCC_PROXY_CONN_CLOSED,
} mscc_proxy_conn_state;

/* A net's connection, and the proxy's state for it. */
typedef struct mscc_proxy_conn {
    mscc_proxy_task task; /* first, so that each converts to the other */
    mscc_net_conn net;
    struct mscc_proxy_conn *next, *next_carried;
    mscc_proxy_conn_state state;
    int peer;
    mscc_engine engine;
    mscc_conn_kind kind; /* of our end */
    bool carried;        /* the TCP sender has it, and nobody else advances or closes it */
    bool was_open;
    uint32_t events;       /* that its sockets are watched for */
    uint32_t sockets_done; /* a mask of those whose request has been sent or received */
    uint32_t answer_bytes; /* received so far */
    uint64_t flushed;      /* puts whose flush has been done */
    int64_t ends_at;       /* once the peer has hung up */
    mscc_conn_handle ours, theirs;
} mscc_proxy_conn;

typedef struct mscc_peer_conns {
    mscc_net_link *links[MSCC_ENGINES];
    mscc_proxy_conn *conns[2][MSCC_ENGINES][MSCC_CONN_KINDS]; /* [0] receive, [1] send */
    int open;                                                 /* how many of those are */
} mscc_peer_conns;

/* A socket that the service thread has handed over. */
typedef struct mscc_pending_accept {
    struct mscc_pending_accept *next;
    int peer, socket;
    mscc_conn_request request;
} mscc_pending_accept;

typedef struct mscc_tcp_sender {
    pthread_t thread;
    pthread_cond_t changed;
    bool has_thread;
    _Atomic(mscc_proxy_conn *) first;
    mscc_proxy_conn *last;
    const mscc_put *puts; /* the queue that it is reading, and frees if that is replaced */
} mscc_tcp_sender;

typedef struct mscc_proxy_queue {
    const mscc_net *net;
    mscc_cq cq;
} mscc_proxy_queue;

/* Those of both engines, and of users' channels: TCP, and each port that they can name. */
enum { MSCC_MOST_PROXY_QUEUES = MSCC_ENGINES + 9 };

struct mscc_proxy {
    mscc_comm *comm;
    pthread_mutex_t lock;
    const mscc_net *net;
    int net_index;
    mscc_proxy_queue queues[MSCC_MOST_PROXY_QUEUES]; /* one for each adapter in use */
    uint32_t queue_count;
    bool has_data_on_sockets, has_adapter; /* among those */
    mscc_cq *cq_of[MSCC_ENGINES];
    int events, wake_fd; /* an epoll and an eventfd */
    mscc_proxy_region *fifos[MSCC_ENGINES], *staging[MSCC_ENGINES], *pool_regions[MSCC_ENGINES];
    mscc_p2p_pool pools[MSCC_ENGINES];
    mscc_peer_conns **peers; /* by rank */
    mscc_proxy_conn *conns;
    mscc_proxy_task *due;
    uint32_t clients;
    uint32_t rounds;
    uint32_t idle_wakings; /* by connections, since anything last moved */
    bool recount;          /* a peer may have gone */

    pthread_t thread;
    bool has_thread, stopping;
    bool has_cores; /* there are spare cores, and the net can use them */
    mscc_tcp_sender sender;
    const mscc_proxy_conn *kept_alive;
    int64_t keepalive_at;
    _Atomic int64_t helped_at;
    _Atomic int64_t gpu_busy_at;
    atomic_bool asleep; /* and would not look again soon enough by itself */

    mscc_pending_accept *pending_accepts; /* under the service lock */
    atomic_bool has_news;
};

/* Rings the host teams' doorbells. */
void mscc_proxy_ring(const mscc_proxy *proxy);

/* ---- tasks.c --------------------------------------------------------------------------------- */

/* Polls the completion queues and the sockets, and advances the tasks that have work. Returns
 * whether anything happened. */
bool mscc_proxy_advance_tasks(mscc_proxy *proxy);

/* Makes `events` readable as soon as a task has work. False if that is not certain. */
bool mscc_proxy_arm(mscc_proxy *proxy);

void mscc_proxy_close_cqs(mscc_proxy *proxy);

/* ---- tcp_sender.c ---------------------------------------------------------------------------- */

bool mscc_has_cores_to_spare(void);

/* Hands an open connection to the TCP sender. False if its next put is not worth that. */
bool mscc_tcp_sender_take(mscc_proxy *proxy, mscc_proxy_conn *conn);

/* ---- keepalive.c ----------------------------------------------------------------------------- */

/* Follows a put of a GPU's collective. */
void mscc_proxy_put_off_keepalive(mscc_proxy *proxy, int peer);

/* Sends one if it is due. For as long as the proxy polls a GPU without a pause. */
void mscc_proxy_keep_alive(mscc_proxy *proxy, int64_t now);

/* Whether one has come on a connection that has just advanced. All data before it has come too. */
bool mscc_take_keepalive(const mscc_proxy_conn *conn);

/* ---- regions.c ------------------------------------------------------------------------------- */

extern _Atomic uint64_t mscc_bytes_of_pools; /* of all proxies */

mscc_status mscc_peer_conns_of(mscc_proxy *proxy, int peer, mscc_peer_conns **peer_conns);

/* `*proxy_region` is NULL for staging buffers that the engine has not made yet. */
mscc_status mscc_proxy_region_of(mscc_proxy *proxy, mscc_engine engine, mscc_conn_kind kind,
                                 mscc_proxy_region **proxy_region);

/* Also closes the completion queues. */
void mscc_proxy_regions_release(mscc_proxy *proxy);

/* ---- connections.c. These report their own failures to the communicator. --------------------- */

void mscc_proxy_put(mscc_proxy *proxy, mscc_engine engine, mscc_conn_kind kind, int peer,
                    mscc_put put);

/* Sets the flush words of the puts from `first` up to `end`. */
void mscc_conn_flush(const mscc_net_conn *net_conn, uint64_t first, uint64_t end);

/* From the TCP sender, with the outcome of its last advance. */
void mscc_proxy_conn_take_back(mscc_proxy *proxy, mscc_proxy_conn *conn, mscc_status status,
                               bool moved);

void mscc_proxy_conns_release(mscc_proxy *proxy);

mscc_status mscc_proxy_conn_add(mscc_proxy *proxy, mscc_proxy_conn like, mscc_proxy_conn **out);
mscc_status mscc_proxy_conn_watch(const mscc_proxy *proxy, mscc_proxy_conn *conn, uint32_t events);
void mscc_proxy_conn_fail(const mscc_proxy *proxy, mscc_status status, int peer, bool sends);

/* ---- handshake.c ----------------------------------------------------------------------------- */

/* The sender's first step, and its later ones. */
mscc_status mscc_proxy_conn_dial(mscc_proxy *proxy, mscc_proxy_conn *conn);
mscc_status mscc_proxy_conn_handshake(mscc_proxy *proxy, mscc_proxy_conn *conn);

/* The receiver's. */
void mscc_proxy_conns_admit(mscc_proxy *proxy, const mscc_pending_accept *accepted);
mscc_status mscc_proxy_conn_answer(mscc_proxy *proxy, mscc_proxy_conn *conn);
