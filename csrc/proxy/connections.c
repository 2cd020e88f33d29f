/* The proxy's connections: their traffic, and their end. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/system.h"
#include "comm/remote_status.h"
#include "comm/watchdog.h"
#include "control/unix_socket.h"
#include "proxy/proxy_state.h"

_Static_assert(MSCC_NO_SIGNAL == MSCC_NO_WORD, "a request's words pass to the net as they are");

#define LAST_FLUSH_WITHIN (50 * MSCC_MS) /* of what has come for a GPU */

enum {
    FIRST_PUTS = 16,
    SOCKETS_EVERY = 64, /* rounds, where sockets only say that a peer has come or gone */
};

static _Atomic uint64_t connections, bytes_sent[MSCC_NETS];

void mscc_proxy_count(mscc_counters *counters) {
    counters->connections = connections;
    for (int net = 0; net < MSCC_NETS; net++) counters->bytes_sent[net] = bytes_sent[net];
}

void mscc_proxy_conn_make_busy(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn) {
    if (proxy_conn->busy) return;
    proxy_conn->busy = true;
    proxy_conn->next_busy = proxy->busy;
    proxy->busy = proxy_conn;
}

mscc_status mscc_proxy_conn_add(mscc_proxy *proxy, mscc_proxy_conn like, mscc_proxy_conn **out) {
    mscc_proxy_conn *proxy_conn = malloc(sizeof *proxy_conn);
    if (!proxy_conn) return mscc_fail_errno("allocate a connection");
    *proxy_conn = like;
    memset(proxy_conn->conn.sockets, -1, sizeof proxy_conn->conn.sockets);
    proxy_conn->next = proxy->proxy_conns;
    proxy->proxy_conns = *out = proxy_conn;
    return MSCC_OK;
}

mscc_status mscc_proxy_conn_watch(const mscc_proxy *proxy, mscc_proxy_conn *proxy_conn,
                                  uint32_t events) {
    struct epoll_event event = {.events = events, .data.ptr = proxy_conn};
    for (uint32_t i = 0; events != proxy_conn->events && i < proxy_conn->conn.socket_count; i++) {
        const int change = proxy_conn->events == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
        if (epoll_ctl(proxy->events, change, proxy_conn->conn.sockets[i], &event) != 0)
            return mscc_fail_errno("watch a connection");
    }
    proxy_conn->events = events;
    return MSCC_OK;
}

/* ---- The end of a line ----------------------------------------------------------------------- */

void mscc_conn_flush(const mscc_net_conn *conn, uint64_t first, uint64_t end) {
    for (uint64_t number = first; number < end; number++) {
        const mscc_put *put = mscc_conn_put(conn, number);
        mscc_region_signal(conn->region, put->flush_word, put->value);
    }
}

static void flush_up_to(mscc_proxy_conn *proxy_conn, uint64_t end) {
    mscc_conn_flush(&proxy_conn->conn, proxy_conn->flushed, end);
    proxy_conn->flushed = end;
}

/* A peer may take our last message and exit before its acknowledgement has reached us. So what an
 * open line still had counts as sent: if it was needed, the peer's absence will show. */
static void drop_puts(mscc_proxy_conn *proxy_conn) {
    if (proxy_conn->was_open) flush_up_to(proxy_conn, proxy_conn->conn.queued);
    proxy_conn->flushed = proxy_conn->conn.finished = proxy_conn->conn.queued;
}

static void shut(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn) {
    if (proxy_conn->state == MSCC_PROXY_CONN_CLOSED) return;
    if (proxy_conn->state == MSCC_PROXY_CONN_OPEN && !proxy->net->uses_sockets)
        epoll_ctl(proxy->events, EPOLL_CTL_DEL, proxy->net->descriptor(&proxy_conn->conn), NULL);
    mscc_lock();
    for (uint32_t i = 0; i < proxy_conn->conn.socket_count; i++) {
        if (proxy_conn->conn.sockets[i] < 0) continue;
        epoll_ctl(proxy->events, EPOLL_CTL_DEL, proxy_conn->conn.sockets[i], NULL);
        mscc_socket_close(proxy_conn->conn.sockets[i]);
    }
    mscc_unlock();
    proxy->net->close(&proxy_conn->conn);
    proxy->all_peer_conns[proxy_conn->peer]->incoming -=
        proxy_conn->state == MSCC_PROXY_CONN_OPEN && !proxy_conn->conn.sends;
    proxy_conn->state = MSCC_PROXY_CONN_CLOSED;
    proxy->recount = true;
}

static bool has_hung_up(const mscc_proxy_conn *proxy_conn) {
    char byte;
    const ssize_t size = recv(proxy_conn->conn.sockets[0], &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    return size == 0 || (size < 0 && errno == ECONNRESET);
}

void mscc_proxy_conn_fail(const mscc_proxy *proxy, mscc_status status, int peer, bool sends) {
    mscc_comm *comm = proxy->comm;
    mscc_set_error("rank %d cannot %s rank %d over %s: %s", mscc_own_global_rank(comm),
                   sends ? "send to" : "receive from", comm->members[peer].global_rank,
                   proxy->net->name, mscc_last_error());
    mscc_watchdog_report(comm, status == MSCC_ERR_TIMEOUT ? status : MSCC_ERR_PEER);
}

/* If the peer has gone, it is for those who wait for it to judge whether that is a fault. If it
 * turns out to be still there, the connection was reset on its way. */
static void end(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn, mscc_status status) {
    const bool hung_up =
        status == MSCC_ERR_PEER || (!proxy->net->uses_sockets && has_hung_up(proxy_conn));
    mscc_lock();
    const bool present = proxy->comm->members[proxy_conn->peer].presence == MSCC_IS_HERE;
    if (present && hung_up) mscc_remote_doubt(proxy->comm, proxy_conn->peer);
    mscc_unlock();
    if (present && !hung_up) {
        mscc_proxy_conn_fail(proxy, status, proxy_conn->peer, proxy_conn->conn.sends);
        proxy_conn->was_open = false;
    }
    shut(proxy, proxy_conn);
    drop_puts(proxy_conn);
}

void mscc_proxy_conns_release(mscc_proxy *proxy) {
    for (mscc_proxy_conn *proxy_conn; (proxy_conn = proxy->proxy_conns); free(proxy_conn)) {
        proxy->proxy_conns = proxy_conn->next;
        shut(proxy, proxy_conn);
        free(proxy_conn->conn.puts);
    }
}

/* ---- Traffic --------------------------------------------------------------------------------- */

static mscc_status queue(const mscc_proxy *proxy, mscc_proxy_conn *proxy_conn, mscc_put put) {
    mscc_net_conn *conn = &proxy_conn->conn;
    if (conn->queued - proxy_conn->flushed == conn->capacity) {
        const uint64_t capacity = MSCC_MAX_OF(2 * conn->capacity, (uint64_t)FIRST_PUTS);
        mscc_put *puts = malloc(capacity * sizeof *puts);
        if (!puts) return mscc_fail_errno("queue a message");
        for (uint64_t i = proxy_conn->flushed; i < conn->queued; i++) {
            puts[i % capacity] = *mscc_conn_put(conn, i);
        }
        if (conn->puts != proxy->tcp_sender.puts) free(conn->puts);
        conn->puts = puts;
        conn->capacity = capacity;
    }
    *mscc_conn_put(conn, conn->queued++) = put;
    return MSCC_OK;
}

static mscc_status post(mscc_proxy *proxy, mscc_engine engine, const mscc_port_request *request) {
    mscc_peer_conns *peer_conns = NULL;
    MSCC_TRY(mscc_peer_conns_of(proxy, (int)request->peer, &peer_conns));
    mscc_proxy_conn **known = &peer_conns->proxy_conns[1][engine][request->region];
    if (!*known) {
        const mscc_proxy_conn like = {.conn.sends = true,
                                      .peer = (int)request->peer,
                                      .engine = engine,
                                      .kind = (mscc_region_kind)request->region};
        MSCC_TRY(mscc_proxy_conn_add(proxy, like, known));
        connections++;
        const mscc_status status = mscc_proxy_conn_call(proxy, *known);
        if (status != MSCC_OK) end(proxy, *known, status);
    }
    mscc_proxy_conn *proxy_conn = *known;
    const mscc_region *region = proxy_conn->conn.region;
    if (!region) return MSCC_OK;
    if (request->from > region->bytes || request->bytes > region->bytes - request->from)
        return mscc_fail(MSCC_ERR_SYSTEM, "a put starts outside its buffer");
    MSCC_TRY(queue(proxy, proxy_conn,
                   (mscc_put){request->from, request->to, request->bytes, request->signal,
                              request->value, request->flush}));
    bytes_sent[proxy->net_index] += request->bytes;
    if (proxy_conn->state == MSCC_PROXY_CONN_CLOSED) drop_puts(proxy_conn);
    mscc_proxy_conn_make_busy(proxy, proxy_conn);
    return MSCC_OK;
}

void mscc_proxy_conns_post(mscc_proxy *proxy, mscc_engine engine,
                           const mscc_port_request *request) {
    const mscc_status status = post(proxy, engine, request);
    if (status != MSCC_OK) mscc_proxy_conn_fail(proxy, status, (int)request->peer, true);
}

/* After a sender has advanced. */
static mscc_status take_stock(const mscc_proxy *proxy, mscc_proxy_conn *proxy_conn) {
    flush_up_to(proxy_conn, proxy_conn->conn.finished);
    const bool has_more =
        proxy->net->uses_sockets && proxy_conn->conn.finished < proxy_conn->conn.queued;
    return mscc_proxy_conn_watch(proxy, proxy_conn, has_more ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

/* `readable`: one of its sockets is. Unless data comes that way, that is the peer's end. */
static mscc_status carry(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn, bool readable,
                         bool *moved) {
    const mscc_net *net = proxy->net;
    mscc_net_conn *conn = &proxy_conn->conn;
    if (readable && (conn->sends || !net->uses_sockets) && proxy_conn->ends_at == 0 &&
        has_hung_up(proxy_conn))
        proxy_conn->ends_at =
            mscc_now() + (conn->region->on_gpu && !conn->sends ? LAST_FLUSH_WITHIN : 0);
    const bool ended = proxy_conn->ends_at != 0 && mscc_now() >= proxy_conn->ends_at;
    if (conn->sends && !ended && mscc_tcp_sender_take(proxy, proxy_conn)) return MSCC_OK;
    bool now;
    do {
        now = false;
        MSCC_TRY(net->advance(conn, &now));
        *moved |= now;
    } while (ended && now);
    if (ended) return MSCC_ERR_PEER;
    if (conn->sends) return take_stock(proxy, proxy_conn);
    if (*moved) proxy->comm->members[proxy_conn->peer].heard_at = mscc_roughly_now();
    return MSCC_OK;
}

void mscc_proxy_conn_take_back(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn, mscc_status status,
                               bool moved) {
    proxy_conn->carried = false;
    if (status == MSCC_OK && moved && mscc_tcp_sender_take(proxy, proxy_conn)) return;
    if (status == MSCC_OK) status = take_stock(proxy, proxy_conn);
    if (status == MSCC_OK) return;
    end(proxy, proxy_conn, status);
    mscc_proxy_ring(proxy);
    mscc_proxy_wake(proxy);
}

static bool advance(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn, bool readable) {
    const mscc_proxy_conn_state before = proxy_conn->state;
    mscc_status status = MSCC_OK;
    bool moved = false;
    if (proxy_conn->state == MSCC_PROXY_CONN_CALLING)
        status = mscc_proxy_conn_go_on_calling(proxy, proxy_conn);
    if (proxy_conn->state == MSCC_PROXY_CONN_ARRIVING)
        status = mscc_proxy_conn_answer(proxy, proxy_conn);
    if (proxy_conn->state == MSCC_PROXY_CONN_OPEN && status == MSCC_OK && !proxy_conn->carried)
        status = carry(proxy, proxy_conn, readable, &moved);
    if (status != MSCC_OK) end(proxy, proxy_conn, status);
    return moved || proxy_conn->state != before;
}

/* Sockets say when there is something to do, but not that a region has been made. */
static bool stays_busy(const mscc_proxy *proxy, const mscc_proxy_conn *proxy_conn) {
    if (proxy_conn->state != MSCC_PROXY_CONN_OPEN)
        return proxy_conn->state == MSCC_PROXY_CONN_ARRIVING;
    return !proxy->net->uses_sockets &&
           (!proxy_conn->conn.sends || proxy_conn->conn.finished < proxy_conn->conn.queued);
}

bool mscc_proxy_conns_advance(mscc_proxy *proxy) {
    bool moved = false;
    for (mscc_proxy_conn **at = &proxy->busy, *proxy_conn; (proxy_conn = *at);) {
        moved |= advance(proxy, proxy_conn, false);
        proxy_conn->busy = stays_busy(proxy, proxy_conn);
        if (proxy_conn->busy) {
            at = &proxy_conn->next_busy;
        } else {
            *at = proxy_conn->next_busy;
        }
    }
    if (!proxy->net->uses_sockets && proxy->rounds++ % SOCKETS_EVERY != 0) return moved;
    struct epoll_event events[32];
    const int count = epoll_wait(proxy->events, events, MSCC_COUNT(events), 0);
    for (int i = 0; i < count; i++) {
        mscc_proxy_conn *proxy_conn = events[i].data.ptr;
        if (!proxy_conn) continue;
        moved |= advance(proxy, proxy_conn, (events[i].events & ~(uint32_t)EPOLLOUT) != 0);
        if (stays_busy(proxy, proxy_conn)) mscc_proxy_conn_make_busy(proxy, proxy_conn);
    }
    return moved;
}

void mscc_proxy_conns_arm(mscc_proxy *proxy) {
    proxy->rounds = 0;
    for (mscc_proxy_conn *proxy_conn = proxy->proxy_conns; proxy_conn && !proxy->net->uses_sockets;
         proxy_conn = proxy_conn->next) {
        if (proxy_conn->state == MSCC_PROXY_CONN_OPEN) proxy->net->arm(&proxy_conn->conn);
    }
}
