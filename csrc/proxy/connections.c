/* The proxy's connections: sending, receiving and closing. */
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

#define LAST_FLUSH_WITHIN (50 * MSCC_MS) /* to flush data received for a GPU */

enum { FIRST_PUTS = 16 };

static _Atomic uint64_t connections, bytes_sent[MSCC_NETS];

void mscc_proxy_count(mscc_counters *counters) {
    counters->connections = connections;
    counters->host_scratch_bytes += mscc_bytes_of_pools;
    for (int net = 0; net < MSCC_NETS; net++) counters->bytes_sent[net] = bytes_sent[net];
}

static bool advance(mscc_proxy *proxy, mscc_proxy_task *task, bool readable);

mscc_status mscc_proxy_conn_add(mscc_proxy *proxy, mscc_proxy_conn like, mscc_proxy_conn **out) {
    mscc_proxy_conn *conn = malloc(sizeof *conn);
    if (!conn) return mscc_fail_errno("allocate a connection");
    *conn = like;
    conn->task.advance = advance;
    conn->net.owner = conn;
    memset(conn->net.sockets, -1, sizeof conn->net.sockets);
    conn->next = proxy->conns;
    proxy->conns = *out = conn;
    return MSCC_OK;
}

mscc_status mscc_proxy_conn_watch(const mscc_proxy *proxy, mscc_proxy_conn *conn, uint32_t events) {
    for (uint32_t i = 0; i < conn->net.socket_count; i++) {
        MSCC_TRY(mscc_proxy_watch(proxy, &conn->task, conn->net.sockets[i],
                                  &(uint32_t){conn->events}, events));
    }
    conn->events = events;
    return MSCC_OK;
}

/* ---- Closing --------------------------------------------------------------------------------- */

void mscc_conn_flush(const mscc_net_conn *net_conn, uint64_t first, uint64_t end) {
    for (uint64_t number = first; number < end; number++) {
        const mscc_put *put = mscc_conn_put(net_conn, number);
        mscc_region_signal(net_conn->region, put->flush_word, put->value);
    }
}

/* Follows a change of the connection's `finished`. */
static void flush(const mscc_proxy *proxy, mscc_proxy_conn *conn) {
    mscc_conn_flush(&conn->net, conn->flushed, conn->net.finished);
    conn->flushed = conn->net.finished;
    if (conn->kind == MSCC_SENDING_END)
        mscc_sender_retire(proxy->peers[conn->peer]->links[conn->engine]);
}

/* A peer may take our last message and exit before its acknowledgement has reached us. So puts
 * still queued on an open connection count as sent: if it was needed, the peer's absence will
 * show. */
static void drop_puts(const mscc_proxy *proxy, mscc_proxy_conn *conn) {
    conn->net.finished = conn->net.queued;
    if (conn->was_open) flush(proxy, conn);
    conn->flushed = conn->net.finished;
}

static void shut(mscc_proxy *proxy, mscc_proxy_conn *conn) {
    if (conn->state == MSCC_PROXY_CONN_CLOSED) return;
    mscc_lock();
    for (uint32_t i = 0; i < conn->net.socket_count; i++) {
        if (conn->net.sockets[i] < 0) continue;
        epoll_ctl(proxy->events, EPOLL_CTL_DEL, conn->net.sockets[i], NULL);
        mscc_socket_close(conn->net.sockets[i]);
    }
    mscc_unlock();
    proxy->net->close(&conn->net);
    proxy->peers[conn->peer]->open -= conn->state == MSCC_PROXY_CONN_OPEN;
    conn->state = MSCC_PROXY_CONN_CLOSED;
    proxy->recount = true;
}

bool mscc_has_hung_up(const mscc_net_conn *conn) {
    char byte;
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): it does not wait
    const ssize_t size = recv(conn->sockets[0], &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    return size == 0 || (size < 0 && errno == ECONNRESET);
}

void mscc_proxy_conn_fail(const mscc_proxy *proxy, mscc_status status, int peer, bool sends) {
    mscc_comm *comm = proxy->comm;
    mscc_set_error("rank %d cannot %s rank %d over %s: %s", mscc_own_global_rank(comm),
                   sends ? "send to" : "receive from", comm->members[peer].global_rank,
                   proxy->net->name, mscc_last_error());
    mscc_watchdog_report(comm, status == MSCC_ERR_TIMEOUT ? status : MSCC_ERR_PEER);
}

/* If the peer has gone, those who wait for it decide whether that is a fault. If it turns out to be
 * still there, the network has reset the connection. */
static void end(mscc_proxy *proxy, mscc_proxy_conn *conn, mscc_status status) {
    const bool hung_up =
        status == MSCC_ERR_PEER || (!proxy->net->uses_sockets && mscc_has_hung_up(&conn->net));
    mscc_lock();
    const bool present = proxy->comm->members[conn->peer].presence == MSCC_IS_HERE;
    if (present && hung_up) mscc_remote_doubt(proxy->comm, conn->peer);
    mscc_unlock();
    if (present && !hung_up) {
        mscc_proxy_conn_fail(proxy, status, conn->peer, conn->net.sends);
        conn->was_open = false;
    }
    shut(proxy, conn);
    drop_puts(proxy, conn);
}

void mscc_proxy_conns_release(mscc_proxy *proxy) {
    for (mscc_proxy_conn *conn; (conn = proxy->conns); free(conn)) {
        proxy->conns = conn->next;
        shut(proxy, conn);
        free(conn->net.puts);
    }
}

/* ---- Traffic --------------------------------------------------------------------------------- */

static mscc_status queue(const mscc_proxy *proxy, mscc_proxy_conn *conn, mscc_put put) {
    mscc_net_conn *net_conn = &conn->net;
    if (net_conn->queued - conn->flushed == net_conn->capacity) {
        const uint64_t capacity = MSCC_MAX_OF(2 * net_conn->capacity, (uint64_t)FIRST_PUTS);
        mscc_put *puts = malloc(capacity * sizeof *puts);
        if (!puts) return mscc_fail_errno("queue a message");
        for (uint64_t i = conn->flushed; i < net_conn->queued; i++) {
            puts[i % capacity] = *mscc_conn_put(net_conn, i);
        }
        if (net_conn->puts != proxy->sender.puts) free(net_conn->puts);
        net_conn->puts = puts;
        net_conn->capacity = capacity;
    }
    *mscc_conn_put(net_conn, net_conn->queued++) = put;
    return MSCC_OK;
}

static mscc_status post(mscc_proxy *proxy, mscc_engine engine, mscc_conn_kind kind, int peer,
                        mscc_put put) {
    mscc_peer_conns *peer_conns = NULL;
    MSCC_TRY(mscc_peer_conns_of(proxy, peer, &peer_conns));
    mscc_proxy_conn **known = &peer_conns->conns[1][engine][kind];
    if (!*known) {
        const mscc_proxy_conn like = {
            .net.sends = true, .peer = peer, .engine = engine, .kind = kind};
        MSCC_TRY(mscc_proxy_conn_add(proxy, like, known));
        connections++;
        const mscc_status status = mscc_proxy_conn_dial(proxy, *known);
        if (status != MSCC_OK) end(proxy, *known, status);
    }
    mscc_proxy_conn *conn = *known;
    const mscc_region *region = conn->net.region;
    if (!region) return MSCC_OK;
    if (put.from > region->bytes || put.bytes > region->bytes - put.from)
        return mscc_fail(MSCC_ERR_SYSTEM, "a put starts outside its buffer");
    MSCC_TRY(queue(proxy, conn, put));
    bytes_sent[proxy->net_index] += put.bytes;
    if (conn->state == MSCC_PROXY_CONN_CLOSED) drop_puts(proxy, conn);
    mscc_proxy_make_due(proxy, &conn->task);
    return MSCC_OK;
}

void mscc_proxy_put(mscc_proxy *proxy, mscc_engine engine, mscc_conn_kind kind, int peer,
                    mscc_put put) {
    const mscc_status status = post(proxy, engine, kind, peer, put);
    if (status != MSCC_OK) mscc_proxy_conn_fail(proxy, status, peer, true);
}

/* After a sender has advanced. */
static mscc_status after_send(const mscc_proxy *proxy, mscc_proxy_conn *conn) {
    flush(proxy, conn);
    const bool has_more = proxy->net->uses_sockets && conn->net.finished < conn->net.queued;
    return mscc_proxy_conn_watch(proxy, conn, has_more ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

/* `readable`: one of its sockets is. Unless data arrives on it, that means the peer has hung up. */
static mscc_status carry(mscc_proxy *proxy, mscc_proxy_conn *conn, bool readable, bool *moved) {
    const mscc_net *net = proxy->net;
    mscc_net_conn *net_conn = &conn->net;
    if (readable && (net_conn->sends || !net->uses_sockets) && conn->ends_at == 0 &&
        mscc_has_hung_up(&conn->net))
        conn->ends_at =
            mscc_now() + (net_conn->region->on_gpu && !net_conn->sends ? LAST_FLUSH_WITHIN : 0);
    const bool ended = conn->ends_at != 0 && mscc_now() >= conn->ends_at;
    if (net_conn->sends && !ended && mscc_tcp_sender_take(proxy, conn)) return MSCC_OK;
    bool now;
    do {
        now = ended && net->poll(net_conn->region->cq);
        MSCC_TRY(net->advance(net_conn, &now));
        *moved |= now;
    } while (ended && now);
    if (ended) return MSCC_ERR_PEER;
    if (net_conn->sends) return after_send(proxy, conn);
    if (*moved && !mscc_take_keepalive(conn))
        proxy->comm->members[conn->peer].heard_at = mscc_roughly_now();
    return MSCC_OK;
}

void mscc_proxy_conn_take_back(mscc_proxy *proxy, mscc_proxy_conn *conn, mscc_status status,
                               bool moved) {
    conn->carried = false;
    flush(proxy, conn);
    mscc_proxy_ring(proxy);
    if (status == MSCC_OK && moved && mscc_tcp_sender_take(proxy, conn)) return;
    if (status == MSCC_OK) status = after_send(proxy, conn);
    if (status == MSCC_OK) return;
    end(proxy, conn, status);
    mscc_proxy_ring(proxy);
    mscc_proxy_wake(proxy);
}

/* No event announces what an accepted connection waits for, so that one stays due. */
static bool advance(mscc_proxy *proxy, mscc_proxy_task *task, bool readable) {
    mscc_proxy_conn *conn = (mscc_proxy_conn *)task;
    const mscc_proxy_conn_state before = conn->state;
    mscc_status status = MSCC_OK;
    bool moved = false;
    if (conn->state == MSCC_PROXY_CONN_CONNECTING) status = mscc_proxy_conn_handshake(proxy, conn);
    if (conn->state == MSCC_PROXY_CONN_ACCEPTING) status = mscc_proxy_conn_answer(proxy, conn);
    if (conn->state == MSCC_PROXY_CONN_OPEN && status == MSCC_OK && !conn->carried)
        status = carry(proxy, conn, readable, &moved);
    if (status != MSCC_OK) end(proxy, conn, status);
    if (conn->state == MSCC_PROXY_CONN_ACCEPTING) mscc_proxy_make_due(proxy, task);
    return moved || conn->state != before;
}
