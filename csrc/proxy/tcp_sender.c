/* The proxy's second thread. Sending over TCP costs a core as much as receiving, so where there are
 * cores to spare, large puts leave on this one while the proxy receives. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/system.h"
#include "proxy/proxy_state.h"

#define NO_EVENTS EPOLLET /* and a hang-up only once */
#define LINGER_FOR MSCC_MS

enum { THREADS_OF_A_RANK = 3 };

/* How many cores' time the container may use. */
static long quota(void) {
    char text[64] = "", *rest = text;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (file && !fgets(text, sizeof text, file)) *text = '\0';
    if (file) fclose(file);
    const long time = strtol(text, &rest, 10), period = strtol(rest, NULL, 10);
    return time > 0 && period > 0 ? time / period : LONG_MAX;
}

/* If all ranks' affinity masks could be disjoint, assumes that they are. */
bool mscc_has_cores_to_spare(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return false;
    const long ranks = mscc_job_size(), own = CPU_COUNT(&allowed);
    const long cores = own * ranks <= sysconf(_SC_NPROCESSORS_ONLN) ? own * ranks : own;
    return cores >= THREADS_OF_A_RANK * ranks && quota() >= THREADS_OF_A_RANK * ranks;
}

/* The proxy holds its lock while it receives, and takes it again at once. Sleeping on it would cost
 * more than a put. */
static void lock(mscc_proxy *proxy) {
    while (pthread_mutex_trylock(&proxy->lock) != 0) sched_yield();
}

/* The net works on a copy of the connection, so that the proxy may queue more meanwhile. */
static void carry(mscc_proxy *proxy, mscc_proxy_conn *conn) {
    mscc_net_conn net_conn = conn->net;
    mscc_status status = MSCC_OK;
    bool moved = true, has_moved = false;
    proxy->sender.puts = net_conn.puts;
    pthread_mutex_unlock(&proxy->lock);
    for (uint64_t flushed = net_conn.finished;
         status == MSCC_OK && moved && flushed < net_conn.queued;) {
        moved = false;
        status = proxy->net->advance(&net_conn, &moved);
        has_moved |= moved;
        if (flushed == net_conn.finished) continue;
        mscc_conn_flush(&net_conn, flushed, net_conn.finished);
        flushed = net_conn.finished;
        mscc_proxy_ring(proxy);
    }
    lock(proxy);
    if (net_conn.puts != conn->net.puts) free(net_conn.puts);
    proxy->sender.puts = NULL;
    if (has_moved) proxy->idle_wakings = 0;
    conn->flushed = conn->net.finished = net_conn.finished;
    mscc_proxy_conn_take_back(proxy, conn, status, moved);
}

/* In a long call the next put comes sooner than a thread wakes. */
static void linger(mscc_proxy *proxy) {
    pthread_mutex_unlock(&proxy->lock);
    for (const int64_t end = mscc_now() + LINGER_FOR; !proxy->sender.first && mscc_now() < end;) {
        sched_yield();
    }
    lock(proxy);
}

static void *work(void *argument) {
    mscc_proxy *proxy = argument;
    mscc_tcp_sender *sender = &proxy->sender;
    pthread_mutex_lock(&proxy->lock);
    while (!proxy->stopping) {
        mscc_proxy_conn *conn = sender->first;
        if (conn) {
            sender->first = conn->next_carried;
            carry(proxy, conn);
            if (!sender->first) linger(proxy);
        } else {
            pthread_cond_wait(&sender->changed, &proxy->lock);
        }
    }
    pthread_mutex_unlock(&proxy->lock);
    return NULL;
}

bool mscc_tcp_sender_take(mscc_proxy *proxy, mscc_proxy_conn *conn) {
    mscc_tcp_sender *sender = &proxy->sender;
    const mscc_net_conn *net_conn = &conn->net;
    if (!proxy->has_cores || proxy->stopping || net_conn->finished == net_conn->queued ||
        mscc_conn_put(net_conn, net_conn->finished)->bytes < MSCC_LARGE_PUT) {
        return false;
    }
    if (!sender->has_thread) {
        if (mscc_thread_start(&sender->thread, "mscc-tcp-send", work, proxy) != MSCC_OK)
            return false;
        sender->has_thread = true;
    }
    if (mscc_proxy_conn_watch(proxy, conn, NO_EVENTS) != MSCC_OK) return false;
    conn->carried = true;
    conn->next_carried = NULL;
    if (sender->first) {
        sender->last->next_carried = conn;
    } else {
        sender->first = conn;
    }
    sender->last = conn;
    pthread_cond_signal(&sender->changed);
    return true;
}
