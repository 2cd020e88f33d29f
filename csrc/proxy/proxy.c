/* The proxy's thread: its rounds, and when it sleeps. */
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/system.h"
#include "comm/remote_status.h"
#include "comm/watchdog.h"
#include "control/unix_socket.h"
#include "kernels/prims/host/primitives.h"
#include "proxy/fifo_reader.h"
#include "proxy/proxy_state.h"

#define FOR_EVER (-1)

/* A connection that lacks one stripe stays readable on its other sockets. */
enum { MOST_IDLE_WAKINGS = 256 };

/* In nanoseconds. The default would double a short back-off. */
#define TIMER_SLACK 1000UL

void mscc_proxy_wake(mscc_proxy *proxy) {
    eventfd_write(proxy->wake_fd, 1);
}

static mscc_fifo *fifo_of(const mscc_proxy *proxy, mscc_engine engine) {
    return proxy->fifos[engine] ? (mscc_fifo *)proxy->fifos[engine]->segment.base : NULL;
}

void mscc_proxy_ring(const mscc_proxy *proxy) {
    mscc_shm_header *own = proxy->comm->shm_headers[proxy->comm->local_rank];
    mscc_fence();
    mscc_host_ring(&fifo_of(proxy, MSCC_HOST)->doorbell);
    mscc_host_ring(&own->collectives_doorbell);
    mscc_host_ring(&own->transfers_doorbell);
}

/* ---- One round ------------------------------------------------------------------------------- */

static void carry_out(mscc_proxy *proxy, mscc_engine engine, const mscc_port_request *request) {
    if (request->region == MSCC_P2P_POOL) return mscc_pool_on_request(proxy, engine, request);
    mscc_proxy_put(proxy, engine, MSCC_FOR_COLLECTIVES, (int)request->peer,
                   (mscc_put){request->from, request->to, request->bytes, request->signal,
                              request->value, request->flush, NULL});
    if (engine == MSCC_CUDA) mscc_proxy_put_off_keepalive(proxy, (int)request->peer);
}

static bool read_fifo(mscc_proxy *proxy, mscc_engine engine) {
    mscc_fifo *fifo = fifo_of(proxy, engine);
    if (!fifo) return false;
    if (__atomic_load_n(&fifo->is_expected, __ATOMIC_RELAXED) != 0) {
        __atomic_store_n(&fifo->is_expected, 0, __ATOMIC_RELAXED);
        proxy->gpu_busy_at = mscc_now();
    }
    const uint64_t first = mscc_load_relaxed(&fifo->taken);
    uint64_t next = first;
    for (const mscc_port_request *request; (request = mscc_fifo_peek(fifo, next)); next++)
        carry_out(proxy, engine, request);
    if (next == first) return false;
    mscc_store_release(&fifo->taken, next);
    if (engine == MSCC_CUDA) proxy->gpu_busy_at = mscc_now();
    return true;
}

static bool read_news(mscc_proxy *proxy) {
    if (!proxy->has_news) return false;
    mscc_lock();
    proxy->has_news = false;
    mscc_pending_accept *pending_accepts = proxy->pending_accepts;
    proxy->pending_accepts = NULL;
    mscc_unlock();
    for (mscc_pending_accept *accepted; (accepted = pending_accepts); free(accepted)) {
        pending_accepts = accepted->next;
        mscc_proxy_conns_admit(proxy, accepted);
    }
    return proxy->recount = true;
}

/* A peer that has left counts as gone only once all that it sent has been delivered, and all
 * that it may have received has been noted as sent. */
static void count_the_gone(mscc_proxy *proxy) {
    mscc_comm *comm = proxy->comm;
    proxy->recount = false;
    mscc_lock();
    for (int peer = 0; peer < comm->size; peer++) {
        const mscc_peer_conns *peer_conns = proxy->peers[peer];
        if (comm->members[peer].presence != MSCC_IS_HERE && (!peer_conns || peer_conns->open == 0))
            mscc_watchdog_on_gone(comm, peer);
    }
    mscc_unlock();
}

static bool advance_pools(mscc_proxy *proxy) {
    const bool moved = mscc_pool_advance(&proxy->pools[MSCC_HOST]);
    return mscc_pool_advance(&proxy->pools[MSCC_CUDA]) || moved;
}

static bool do_round(mscc_proxy *proxy) {
    bool moved = read_news(proxy);
    moved |= read_fifo(proxy, MSCC_HOST);
    moved |= read_fifo(proxy, MSCC_CUDA);
    moved |= advance_pools(proxy);
    moved |= mscc_proxy_advance_tasks(proxy);
    moved |= advance_pools(proxy);
    if (proxy->recount) count_the_gone(proxy);
    if (moved) mscc_proxy_ring(proxy);
    return moved;
}

bool mscc_proxy_help(void *argument, bool leaving) {
    mscc_proxy *proxy = argument;
    pthread_mutex_lock(&proxy->lock);
    const bool moved = do_round(proxy);
    const bool hands_back = leaving && !moved;
    if (hands_back ? proxy->helped_at != 0 : proxy->helped_at == 0) mscc_proxy_wake(proxy);
    proxy->helped_at = hands_back ? 0 : mscc_now();
    pthread_mutex_unlock(&proxy->lock);
    return moved;
}

bool mscc_proxy_delegate(void *argument, bool leaving) {
    mscc_proxy *proxy = argument;
    if (!proxy->has_cores) return mscc_proxy_help(proxy, leaving);
    const mscc_fifo *fifo = fifo_of(proxy, MSCC_HOST);
    const bool unread = mscc_fifo_peek(fifo, mscc_load_relaxed(&fifo->taken)) != NULL;
    const bool was_helped = proxy->helped_at != 0 && atomic_exchange(&proxy->helped_at, 0) != 0;
    if (unread || was_helped) mscc_proxy_wake(proxy);
    return false;
}

/* ---- The thread ------------------------------------------------------------------------------ */

/* Releases the lock while it sleeps. True if a connection's event ended the sleep. */
static bool sleep_for(mscc_proxy *proxy, int64_t nanoseconds, bool watches_conns) {
    struct pollfd watched[] = {{.fd = proxy->wake_fd, .events = POLLIN},
                               {.fd = proxy->events, .events = POLLIN}};
    const struct timespec limit = {.tv_nsec = nanoseconds};
    eventfd_t rings;
    pthread_mutex_unlock(&proxy->lock);
    if (nanoseconds == 0) {
        sched_yield();
    } else {
        ppoll(watched, watches_conns ? 2 : 1, nanoseconds == FOR_EVER ? NULL : &limit, NULL);
        if (watched[0].revents != 0) eventfd_read(proxy->wake_fd, &rings);
    }
    pthread_mutex_lock(&proxy->lock);
    return watched[1].revents != 0;
}

/* While a host team drives progress (mscc_proxy_help), the thread does not watch the connections,
 * or each packet would wake it. It notices after one long back-off that the team has stopped, and
 * sends what that left queued. Users' channels cannot wait so long, so theirs are watched. */
static void *serve(void *argument) {
    mscc_proxy *proxy = argument;
    int64_t moved_at = 0;
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK);
    pthread_mutex_lock(&proxy->lock);
    while (!proxy->stopping) {
        const bool moved = do_round(proxy);
        if (moved) proxy->idle_wakings = 0;
        const int64_t now = mscc_now();
        if (moved || proxy->helped_at != 0) moved_at = now;
        if (now - proxy->helped_at > MSCC_LONG_BACKOFF) proxy->helped_at = 0;
        const bool helped = proxy->helped_at != 0 && proxy->clients == 0;
        proxy->asleep = true; /* before we look at the GPU's time: see mscc_proxy_expect */
        int64_t backoff =
            proxy->fifos[MSCC_CUDA] ? mscc_fifo_backoff(now - proxy->gpu_busy_at) : FOR_EVER;
        if (backoff == 0) mscc_proxy_keep_alive(proxy, now);
        if (proxy->helped_at != 0 && backoff == FOR_EVER) backoff = MSCC_LONG_BACKOFF;
        if (moved && !helped) backoff = 0;
        if (backoff != 0 && !helped) {
            const int64_t polled = mscc_fifo_backoff(now - moved_at);
            if (!mscc_proxy_arm(proxy) && (backoff == FOR_EVER || polled < backoff))
                backoff = polled;
            if (proxy->has_adapter && do_round(proxy)) backoff = 0;
        }
        if (backoff == 0) proxy->asleep = false;
        const bool in_vain = backoff != 0 && proxy->idle_wakings > MOST_IDLE_WAKINGS;
        if (in_vain) proxy->idle_wakings--;
        if (sleep_for(proxy, in_vain ? MSCC_LONG_BACKOFF : backoff, !helped && !in_vain))
            proxy->idle_wakings++;
    }
    pthread_mutex_unlock(&proxy->lock);
    return NULL;
}

void mscc_proxy_expect(mscc_proxy *proxy) {
    proxy->gpu_busy_at = mscc_now();
    if (atomic_exchange(&proxy->asleep, false)) mscc_proxy_wake(proxy);
}

static void on_news(void *argument) {
    mscc_proxy *proxy = argument;
    proxy->has_news = true;
    mscc_proxy_wake(proxy);
}

void mscc_proxy_on_conn(mscc_proxy *proxy, int peer, const mscc_conn_request *request, int socket) {
    mscc_pending_accept *accepted = malloc(sizeof *accepted);
    if (!accepted) {
        mscc_watchdog_fail(proxy->comm, mscc_fail_errno("accept a connection"));
        mscc_socket_close(socket);
        return;
    }
    *accepted = (mscc_pending_accept){proxy->pending_accepts, peer, socket, *request};
    proxy->pending_accepts = accepted;
    on_news(proxy);
}

/* ---- Lifecycle ------------------------------------------------------------------------------- */

mscc_status mscc_proxy_create(mscc_comm *comm, mscc_proxy **out) {
    mscc_proxy *proxy = calloc(1, sizeof *proxy);
    mscc_peer_conns **peers =
        (mscc_peer_conns **)calloc((size_t)comm->size, sizeof(mscc_peer_conns *));
    if (!proxy || !peers) {
        free(proxy);
        free((void *)peers);
        return mscc_fail_errno("allocate a communicator");
    }
    *out = proxy;
    proxy->comm = comm;
    proxy->peers = peers;
    if (comm->remote) {
        comm->remote->on_departure = on_news;
        comm->remote->proxy = proxy;
    }
    pthread_mutex_init(&proxy->lock, NULL);
    pthread_cond_init(&proxy->sender.changed, NULL);
    proxy->events = epoll_create1(EPOLL_CLOEXEC);
    proxy->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return proxy->events < 0 || proxy->wake_fd < 0 ? mscc_fail_errno("watch other nodes") : MSCC_OK;
}

mscc_status mscc_proxy_start(mscc_proxy *proxy, const mscc_net *net, const mscc_nic *nic) {
    mscc_proxy_memory fifo;
    proxy->net = net;
    proxy->net_index = mscc_net_index(net->name);
    proxy->has_cores = net->uses_sockets && mscc_has_cores_to_spare();
    MSCC_TRY(mscc_proxy_cq(proxy, net, nic, &proxy->cq_of[MSCC_HOST]));
    proxy->cq_of[MSCC_CUDA] = proxy->cq_of[MSCC_HOST];
    MSCC_TRY(mscc_proxy_fifo(proxy, MSCC_HOST, &fifo));
    MSCC_TRY(mscc_thread_start(&proxy->thread, "mscc-proxy", serve, proxy));
    proxy->has_thread = true;
    mscc_thread_keep_near(proxy->thread, nic->numa_node);
    return MSCC_OK;
}

void mscc_proxy_stop(mscc_proxy *proxy) {
    if (!proxy) return;
    pthread_mutex_lock(&proxy->lock);
    proxy->stopping = true;
    pthread_cond_signal(&proxy->sender.changed);
    mscc_proxy_wake(proxy);
    pthread_mutex_unlock(&proxy->lock);
    if (proxy->has_thread) pthread_join(proxy->thread, NULL);
    if (proxy->sender.has_thread) pthread_join(proxy->sender.thread, NULL);
    if (proxy->fifos[MSCC_CUDA]) mscc_store_relaxed(&fifo_of(proxy, MSCC_CUDA)->closed, 1);
}

void mscc_proxy_destroy(mscc_proxy *proxy) {
    if (!proxy) return;
    mscc_proxy_conns_release(proxy);
    mscc_proxy_regions_release(proxy);
    mscc_lock();
    for (mscc_pending_accept *accepted; (accepted = proxy->pending_accepts); free(accepted)) {
        proxy->pending_accepts = accepted->next;
        mscc_socket_close(accepted->socket);
    }
    mscc_unlock();
    if (proxy->events >= 0) close(proxy->events);
    if (proxy->wake_fd >= 0) close(proxy->wake_fd);
    pthread_cond_destroy(&proxy->sender.changed);
    pthread_mutex_destroy(&proxy->lock);
    free((void *)proxy->peers);
    free(proxy);
}
