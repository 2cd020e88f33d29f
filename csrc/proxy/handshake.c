/* How a proxy connection opens. The sender connects each socket to the peer's service thread, and
 * sends the secret and its handle. That thread passes the sockets to its proxy, which replies with
 * its own handle once it has all sockets and the region. Then the net takes over. */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "comm/remote_status.h"
#include "control/unix_socket.h"
#include "proxy/proxy_state.h"

enum { FAST_MEGABITS = 10000, SOCKETS_WHEN_FAST = 4 };

/* How many sockets a TCP connection for large messages gets. Under the service lock. */
static uint32_t sockets_for(const mscc_comm *comm) {
    const mscc_net_interface *net_interface = mscc_service_net_interface();
    if (comm->settings.sockets != 0) return (uint32_t)comm->settings.sockets;
    const bool slow = net_interface->megabits > 0 && net_interface->megabits <= FAST_MEGABITS;
    return slow || comm->machine_ranks == comm->size ? 1 : SOCKETS_WHEN_FAST;
}

static mscc_status socket_failure(const char *action) {
    if (errno == ECONNREFUSED || errno == ECONNRESET || errno == EPIPE) return MSCC_ERR_PEER;
    return mscc_fail_errno(action);
}

static mscc_status become_open(mscc_proxy *proxy, mscc_proxy_conn *conn) {
    MSCC_TRY(proxy->net->connect(&conn->net, &conn->theirs));
    conn->state = MSCC_PROXY_CONN_OPEN;
    conn->was_open = true;
    proxy->peers[conn->peer]->open++;
    return mscc_proxy_conn_watch(proxy, conn, EPOLLIN);
}

/* Under the service lock. */
static mscc_status dial(const mscc_proxy *proxy, mscc_proxy_conn *conn) {
    const mscc_comm *comm = proxy->comm;
    const mscc_address *address = &comm->remote->addresses[conn->peer].service;
    /* Only large messages of collectives and of sends gain from several sockets. */
    const bool shares = proxy->net->uses_sockets && conn->kind != MSCC_RECEIVING_END;
    conn->net.socket_count = shares ? sockets_for(comm) : 1;
    mscc_remote_watch(proxy->comm, conn->peer);
    if (comm->members[conn->peer].presence != MSCC_IS_HERE) return MSCC_ERR_PEER;
    for (uint32_t i = 0; i < conn->net.socket_count; i++) {
        MSCC_TRY(mscc_service_dial(address, &conn->net.sockets[i]));
    }
    return MSCC_OK;
}

mscc_status mscc_proxy_conn_dial(mscc_proxy *proxy, mscc_proxy_conn *conn) {
    mscc_proxy_region *proxy_region = NULL;
    MSCC_TRY(mscc_proxy_region_of(proxy, conn->engine, conn->kind, &proxy_region));
    conn->net.region = &proxy_region->region;
    mscc_lock();
    const mscc_status status = dial(proxy, conn);
    mscc_unlock();
    MSCC_TRY(status);
    MSCC_TRY(proxy->net->open(&conn->net, &conn->ours));
    return mscc_proxy_conn_watch(proxy, conn, EPOLLIN | EPOLLOUT);
}

/* A new socket's buffer has room for the whole request. */
static mscc_status send_request(const mscc_proxy *proxy, mscc_proxy_conn *conn, uint32_t index) {
    const mscc_comm *comm = proxy->comm;
    mscc_message message = {.version = MSCC_PROTOCOL_VERSION,
                            .kind = MSCC_CONN,
                            .from = (uint32_t)comm->rank,
                            .conn = {.engine = conn->engine,
                                     .region = conn->kind,
                                     .socket = index,
                                     .sockets = conn->net.socket_count,
                                     .info = conn->ours}};
    mscc_lock();
    const mscc_rank_address *peer = &comm->remote->addresses[conn->peer];
    message.to = peer->comm;
    memcpy(message.conn.hello.secret, peer->service.secret, MSCC_SECRET_BYTES);
    mscc_unlock();
    const size_t size = mscc_message_size(MSCC_CONN);
    const ssize_t sent = send(conn->net.sockets[index], &message, size, MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN ? MSCC_OK : socket_failure("connect");
    conn->sockets_done |= 1u << index;
    return (size_t)sent == size ? MSCC_OK : mscc_fail(MSCC_ERR_SYSTEM, "a new socket is full");
}

mscc_status mscc_proxy_conn_handshake(mscc_proxy *proxy, mscc_proxy_conn *conn) {
    for (uint32_t i = 0; i < conn->net.socket_count; i++) {
        if (!(conn->sockets_done >> i & 1)) MSCC_TRY(send_request(proxy, conn, i));
    }
    if (conn->sockets_done != (1u << conn->net.socket_count) - 1) return MSCC_OK;
    MSCC_TRY(mscc_proxy_conn_watch(proxy, conn, EPOLLIN));
    const ssize_t size = recv(conn->net.sockets[0], conn->theirs.bytes + conn->answer_bytes,
                              sizeof conn->theirs - conn->answer_bytes, 0);
    if (size < 0) return errno == EAGAIN ? MSCC_OK : socket_failure("connect");
    if (size == 0) return MSCC_ERR_PEER;
    conn->answer_bytes += (uint32_t)size;
    return conn->answer_bytes == sizeof conn->theirs ? become_open(proxy, conn) : MSCC_OK;
}

mscc_status mscc_proxy_conn_answer(mscc_proxy *proxy, mscc_proxy_conn *conn) {
    mscc_proxy_region *proxy_region = NULL;
    if (conn->sockets_done != (1u << conn->net.socket_count) - 1) return MSCC_OK;
    /* A peer may send before we have finished creating the group, and our grants dial it back. */
    if (conn->kind != MSCC_FOR_COLLECTIVES && !proxy->comm->remote->has_all_addresses)
        return MSCC_OK;
    MSCC_TRY(mscc_proxy_region_of(proxy, conn->engine, conn->kind, &proxy_region));
    if (!proxy_region) return MSCC_OK;
    if (conn->engine == MSCC_HOST && conn->kind == MSCC_RECEIVING_END)
        proxy->comm->remote->has_sent[conn->peer] = true;
    conn->net.region = &proxy_region->region;
    if (conn->kind != MSCC_FOR_COLLECTIVES) conn->net.on_signal = mscc_pool_on_signal;
    MSCC_TRY(proxy->net->open(&conn->net, &conn->ours));
    MSCC_TRY(become_open(proxy, conn));
    if (send(conn->net.sockets[0], &conn->ours, sizeof conn->ours, MSG_NOSIGNAL) < 0)
        return socket_failure("answer");
    return MSCC_OK;
}

static mscc_status find_incoming(mscc_proxy *proxy, const mscc_pending_accept *accepted,
                                 mscc_proxy_conn **out) {
    const mscc_conn_request *request = &accepted->request;
    const mscc_conn_kind kind =
        (mscc_conn_kind)(request->region == MSCC_FOR_COLLECTIVES ? request->region
                                                                 : 1 - request->region);
    mscc_peer_conns *peer_conns = NULL;
    MSCC_TRY(mscc_peer_conns_of(proxy, accepted->peer, &peer_conns));
    mscc_proxy_conn **conn = &peer_conns->conns[0][request->engine][kind];
    const mscc_proxy_conn like = {.net.socket_count = request->sockets,
                                  .state = MSCC_PROXY_CONN_ACCEPTING,
                                  .peer = accepted->peer,
                                  .engine = (mscc_engine)request->engine,
                                  .kind = kind,
                                  .theirs = request->info};
    if (!*conn) MSCC_TRY(mscc_proxy_conn_add(proxy, like, conn));
    *out = *conn;
    if ((*conn)->state == MSCC_PROXY_CONN_ACCEPTING &&
        (*conn)->net.socket_count == request->sockets &&
        !((*conn)->sockets_done >> request->socket & 1)) {
        return MSCC_OK;
    }
    return mscc_fail(MSCC_ERR_SYSTEM, "it has made the same connection twice");
}

void mscc_proxy_conns_admit(mscc_proxy *proxy, const mscc_pending_accept *accepted) {
    mscc_proxy_conn *conn = NULL;
    const mscc_status status = find_incoming(proxy, accepted, &conn);
    if (status == MSCC_OK) {
        conn->net.sockets[accepted->request.socket] = accepted->socket;
        conn->sockets_done |= 1u << accepted->request.socket;
        mscc_proxy_make_due(proxy, &conn->task);
        return;
    }
    mscc_proxy_conn_fail(proxy, status, accepted->peer, false);
    mscc_lock();
    mscc_socket_close(accepted->socket);
    mscc_unlock();
}
