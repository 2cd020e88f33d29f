/* What the parts of the proxy share. Everything here is under the proxy's lock. */
#pragma once

#include <pthread.h>

#include "proxy/proxy.h"

enum { MSCC_REGION_KINDS = MSCC_DOCK_REGION + 1 };

typedef struct mscc_area {
    mscc_region region;
    mscc_segment segment;
    int descriptor;
} mscc_area;

typedef enum mscc_line_state {
    MSCC_LINE_CALLING,  /* the sender has yet to greet on some socket, or to hear the answer */
    MSCC_LINE_ARRIVING, /* the receiver lacks some socket, or the region */
    MSCC_LINE_OPEN,
    MSCC_LINE_CLOSED,
} mscc_line_state;

/* A wire, and its life. */
typedef struct mscc_line {
    mscc_wire wire;
    struct mscc_line *next, *next_busy, *next_carried;
    mscc_line_state state;
    int peer;
    mscc_engine engine;
    mscc_region_kind kind; /* of our region */
    bool busy;             /* in the list of those that are advanced in every round */
    bool carried;          /* the courier has it, and nobody else advances or closes it */
    bool was_open;
    uint32_t events;       /* that its sockets are watched for */
    uint32_t sockets_done; /* a mask of those that have greeted */
    uint32_t heard;        /* bytes of the answer */
    uint64_t flushed;      /* puts whose flush has been done */
    int64_t ends_at;       /* once the peer has hung up */
    mscc_wire_card ours, theirs;
} mscc_line;

typedef struct mscc_contact {
    mscc_area *ends[MSCC_ENGINES][2];                     /* of channels, by mscc_direction */
    mscc_line *lines[2][MSCC_ENGINES][MSCC_REGION_KINDS]; /* first those that receive */
    int incoming;                                         /* lines that may still bring something */
} mscc_contact;

/* A socket that the service thread has handed over. */
typedef struct mscc_caller {
    struct mscc_caller *next;
    int peer, socket;
    mscc_wire_request request;
} mscc_caller;

typedef struct mscc_courier {
    pthread_t thread;
    pthread_cond_t changed;
    bool has_thread;
    _Atomic(mscc_line *) first;
    mscc_line *last;
    const mscc_put *puts; /* the queue that it is reading, and frees if that is replaced */
} mscc_courier;

struct mscc_proxy {
    mscc_comm *comm;
    pthread_mutex_t lock;
    const mscc_net *net;
    int net_index;
    const mscc_nic *nics[MSCC_ENGINES];
    int events, alarm; /* an epoll and an eventfd */
    mscc_area *fifos[MSCC_ENGINES], *docks[MSCC_ENGINES];
    mscc_contact **contacts; /* by rank */
    mscc_line *lines, *busy;
    uint32_t rounds;
    uint32_t idle_wakings; /* by lines, since anything last moved */
    bool recount;          /* a peer may have gone */

    pthread_t thread;
    bool has_thread, stopping;
    bool has_cores; /* to spare, and a net that would use them */
    mscc_courier courier;
    _Atomic int64_t helped_at;
    _Atomic int64_t gpu_busy_at;
    atomic_bool asleep; /* and would not look again soon enough by itself */

    mscc_caller *callers; /* under the service lock */
    atomic_bool has_news;
};

/* Ends a sleep of the thread. Needs no lock. */
void mscc_proxy_wake(mscc_proxy *proxy);

/* Wakes the teams of the host, which may have something new. */
void mscc_proxy_ring(const mscc_proxy *proxy);

/* ---- tcp_sender.c -------------------------------------------------------------------------------
 */

bool mscc_has_cores_to_spare(void);

/* False if the open line's next put is not worth it. */
bool mscc_courier_take(mscc_proxy *proxy, mscc_line *line);

/* ---- regions.c ------------------------------------------------------------------------------- */

mscc_status mscc_contact_of(mscc_proxy *proxy, int peer, mscc_contact **contact);

/* `*area` is NULL for docks that the engine has not made yet. */
mscc_status mscc_area_of(mscc_proxy *proxy, mscc_engine engine, mscc_region_kind kind, int peer,
                         mscc_area **area);
void mscc_areas_release(mscc_proxy *proxy);

/* ---- lines.c. A failure is the communicator's, and they report it themselves. ---------------- */

void mscc_lines_post(mscc_proxy *proxy, mscc_engine engine, const mscc_port_request *request);

/* Advances the busy lines, and those that have events. Returns whether anything happened. */
bool mscc_lines_advance(mscc_proxy *proxy);

/* Does the flushes of the puts from `first` up to `end`. */
void mscc_wire_flush(const mscc_wire *wire, uint64_t first, uint64_t end);

/* From the courier, with the outcome of its last advance. */
void mscc_line_take_back(mscc_proxy *proxy, mscc_line *line, mscc_status status, bool moved);

/* Makes `events` readable at the next thing to do. */
void mscc_lines_arm(mscc_proxy *proxy);
void mscc_lines_release(mscc_proxy *proxy);

mscc_status mscc_line_add(mscc_proxy *proxy, mscc_line like, mscc_line **out);
void mscc_line_make_busy(mscc_proxy *proxy, mscc_line *line);
mscc_status mscc_line_watch(const mscc_proxy *proxy, mscc_line *line, uint32_t events);
void mscc_line_fail(const mscc_proxy *proxy, mscc_status status, int peer, bool sends);

/* ---- handshake.c ----------------------------------------------------------------------------- */

/* The sender's first step, and its later ones. */
mscc_status mscc_line_call(mscc_proxy *proxy, mscc_line *line);
mscc_status mscc_line_go_on_calling(mscc_proxy *proxy, mscc_line *line);

/* The receiver's. */
void mscc_lines_admit(mscc_proxy *proxy, const mscc_caller *caller);
mscc_status mscc_line_answer(mscc_proxy *proxy, mscc_line *line);
