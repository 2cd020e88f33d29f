/* Other modules' connections, which the proxy drives beside its own and through the same completion
 * queues. A communicator within one node gets a proxy for them. */
#pragma once

#include <pthread.h>

#include "proxy/proxy.h"

/* Something that the proxy advances after an event on its sockets or its mscc_net_conns, whose
 * `owner` it is. All of it is under the proxy's lock. */
typedef struct mscc_proxy_task {
    /* Never blocks, and makes no CUDA call. Returns whether anything happened. `readable`: one of
     * its sockets is. */
    bool (*advance)(mscc_proxy *proxy, struct mscc_proxy_task *task, bool readable);
    bool is_polled; /* no event will announce its next work */

    bool is_due; /* the proxy's: it is in the list of those that the next round advances */
    struct mscc_proxy_task *next_due;
} mscc_proxy_task;

pthread_mutex_t *mscc_proxy_lock(mscc_proxy *proxy);

/* The rest are under that lock. This one opens the adapter's queue if it is not open yet. It lasts
 * as long as the proxy. */
mscc_status mscc_proxy_cq(mscc_proxy *proxy, const mscc_net *net, const mscc_nic *nic,
                          mscc_cq **cq);

void mscc_proxy_add_client(mscc_proxy *proxy);
/* After its sockets are no longer watched, and its mscc_net_conns are closed. */
void mscc_proxy_remove_client(mscc_proxy *proxy, mscc_proxy_task *task);

/* Changes the epoll events that a socket is watched for from `*watched`, where 0 is none. */
mscc_status mscc_proxy_watch(const mscc_proxy *proxy, mscc_proxy_task *task, int socket,
                             uint32_t *watched, uint32_t events);

/* Has the next round advance it. From another thread, mscc_proxy_wake must follow. */
void mscc_proxy_make_due(mscc_proxy *proxy, mscc_proxy_task *task);

/* Ends a sleep of the thread. Needs no lock. */
void mscc_proxy_wake(mscc_proxy *proxy);
