/* How a line opens. A sender calls the peer's service thread on each of a connection's sockets,
 * with the secret and its card. That hands the sockets to the peer's proxy, which answers with its
 * own card once it has them all, and the region. From then on the net has the connection. */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "comm/remote_status.h"
#include "control/unix_socket.h"
#include "proxy/proxy_state.h"

enum { FAST_MEGABITS = 10000, SOCKETS_WHEN_FAST = 4 };

/* Of a connection that carries large messages over TCP. Under the service lock. */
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

static mscc_status become_open(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn) {
    MSCC_TRY(proxy->net->connect(&proxy_conn->conn, &proxy_conn->theirs));
    struct epoll_event event = {.events = EPOLLIN};
    if (!proxy->net->uses_sockets &&
        epoll_ctl(proxy->events, EPOLL_CTL_ADD, proxy->net->descriptor(&proxy_conn->conn),
                  &event) != 0) {
        return mscc_fail_errno("watch a connection");
    }
    proxy_conn->state = MSCC_PROXY_CONN_OPEN;
    proxy_conn->was_open = true;
    proxy->all_peer_conns[proxy_conn->peer]->incoming += !proxy_conn->conn.sends;
    return mscc_proxy_conn_watch(proxy, proxy_conn, EPOLLIN);
}

/* Under the service lock. */
static mscc_status dial(const mscc_proxy *proxy, mscc_proxy_conn *proxy_conn) {
    const mscc_comm *comm = proxy->comm;
    const mscc_address *address = &comm->remote->addresses[proxy_conn->peer].service;
    /* Only large messages of collectives and of sends gain from several. */
    const bool shares = proxy->net->uses_sockets && proxy_conn->kind != MSCC_RECEIVING_END;
    proxy_conn->conn.socket_count = shares ? sockets_for(comm) : 1;
    mscc_remote_watch(proxy->comm, proxy_conn->peer);
    if (comm->members[proxy_conn->peer].presence != MSCC_IS_HERE) return MSCC_ERR_PEER;
    for (uint32_t i = 0; i < proxy_conn->conn.socket_count; i++) {
        MSCC_TRY(mscc_service_dial(address, &proxy_conn->conn.sockets[i]));
    }
    return MSCC_OK;
}

mscc_status mscc_proxy_conn_call(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn) {
    mscc_proxy_region *proxy_region = NULL;
    MSCC_TRY(mscc_proxy_region_of(proxy, proxy_conn->engine, proxy_conn->kind, proxy_conn->peer,
                                  &proxy_region));
    proxy_conn->conn.region = &proxy_region->region;
    mscc_lock();
    const mscc_status status = dial(proxy, proxy_conn);
    mscc_unlock();
    MSCC_TRY(status);
    MSCC_TRY(proxy->net->open(&proxy_conn->conn, &proxy_conn->ours));
    return mscc_proxy_conn_watch(proxy, proxy_conn, EPOLLIN | EPOLLOUT);
}

/* A new socket has room for all of it. */
static mscc_status greet(const mscc_proxy *proxy, mscc_proxy_conn *proxy_conn, uint32_t index) {
    const mscc_comm *comm = proxy->comm;
    mscc_message message = {.version = MSCC_PROTOCOL_VERSION,
                            .kind = MSCC_CONN,
                            .from = (uint32_t)comm->rank,
                            .conn = {.engine = proxy_conn->engine,
                                     .region = proxy_conn->kind,
                                     .socket = index,
                                     .sockets = proxy_conn->conn.socket_count,
                                     .card = proxy_conn->ours}};
    mscc_lock();
    const mscc_rank_address *peer = &comm->remote->addresses[proxy_conn->peer];
    message.to = peer->comm;
    memcpy(message.conn.hello.secret, peer->service.secret, MSCC_SECRET_BYTES);
    mscc_unlock();
    const size_t size = mscc_message_size(MSCC_CONN);
    const ssize_t sent = send(proxy_conn->conn.sockets[index], &message, size, MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN ? MSCC_OK : socket_failure("connect");
    proxy_conn->sockets_done |= 1u << index;
    return (size_t)sent == size ? MSCC_OK : mscc_fail(MSCC_ERR_SYSTEM, "a new socket is full");
}

mscc_status mscc_proxy_conn_go_on_calling(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn) {
    for (uint32_t i = 0; i < proxy_conn->conn.socket_count; i++) {
        if (!(proxy_conn->sockets_done >> i & 1)) MSCC_TRY(greet(proxy, proxy_conn, i));
    }
    if (proxy_conn->sockets_done != (1u << proxy_conn->conn.socket_count) - 1) return MSCC_OK;
    MSCC_TRY(mscc_proxy_conn_watch(proxy, proxy_conn, EPOLLIN));
    const ssize_t size =
        recv(proxy_conn->conn.sockets[0], proxy_conn->theirs.bytes + proxy_conn->heard,
             sizeof proxy_conn->theirs - proxy_conn->heard, 0);
    if (size < 0) return errno == EAGAIN ? MSCC_OK : socket_failure("connect");
    if (size == 0) return MSCC_ERR_PEER;
    proxy_conn->heard += (uint32_t)size;
    return proxy_conn->heard == sizeof proxy_conn->theirs ? become_open(proxy, proxy_conn)
                                                          : MSCC_OK;
}

mscc_status mscc_proxy_conn_answer(mscc_proxy *proxy, mscc_proxy_conn *proxy_conn) {
    mscc_proxy_region *proxy_region = NULL;
    if (proxy_conn->sockets_done != (1u << proxy_conn->conn.socket_count) - 1) return MSCC_OK;
    MSCC_TRY(mscc_proxy_region_of(proxy, proxy_conn->engine, proxy_conn->kind, proxy_conn->peer,
                                  &proxy_region));
    if (!proxy_region) return MSCC_OK;
    if (proxy_conn->engine == MSCC_HOST && proxy_conn->kind == MSCC_RECEIVING_END)
        proxy->comm->remote->has_sent[proxy_conn->peer] = true;
    proxy_conn->conn.region = &proxy_region->region;
    MSCC_TRY(proxy->net->open(&proxy_conn->conn, &proxy_conn->ours));
    MSCC_TRY(become_open(proxy, proxy_conn));
    if (send(proxy_conn->conn.sockets[0], &proxy_conn->ours, sizeof proxy_conn->ours,
             MSG_NOSIGNAL) < 0)
        return socket_failure("answer");
    return MSCC_OK;
}

static mscc_status find_arrival(mscc_proxy *proxy, const mscc_pending_accept *accepted,
                                mscc_proxy_conn **out) {
    const mscc_conn_request *request = &accepted->request;
    const mscc_region_kind kind =
        (mscc_region_kind)(request->region == MSCC_NET_STAGING_REGION ? request->region
                                                                      : 1 - request->region);
    mscc_peer_conns *peer_conns = NULL;
    MSCC_TRY(mscc_peer_conns_of(proxy, accepted->peer, &peer_conns));
    mscc_proxy_conn **proxy_conn = &peer_conns->proxy_conns[0][request->engine][kind];
    const mscc_proxy_conn like = {.conn.socket_count = request->sockets,
                                  .state = MSCC_PROXY_CONN_ARRIVING,
                                  .peer = accepted->peer,
                                  .engine = (mscc_engine)request->engine,
                                  .kind = kind,
                                  .theirs = request->card};
    if (!*proxy_conn) MSCC_TRY(mscc_proxy_conn_add(proxy, like, proxy_conn));
    *out = *proxy_conn;
    if ((*proxy_conn)->state == MSCC_PROXY_CONN_ARRIVING &&
        (*proxy_conn)->conn.socket_count == request->sockets &&
        !((*proxy_conn)->sockets_done >> request->socket & 1)) {
        return MSCC_OK;
    }
    return mscc_fail(MSCC_ERR_SYSTEM, "it has made the same connection twice");
}

void mscc_proxy_conns_admit(mscc_proxy *proxy, const mscc_pending_accept *accepted) {
    mscc_proxy_conn *proxy_conn = NULL;
    const mscc_status status = find_arrival(proxy, accepted, &proxy_conn);
    if (status == MSCC_OK) {
        proxy_conn->conn.sockets[accepted->request.socket] = accepted->socket;
        proxy_conn->sockets_done |= 1u << accepted->request.socket;
        mscc_proxy_conn_make_busy(proxy, proxy_conn);
        return;
    }
    mscc_proxy_conn_fail(proxy, status, accepted->peer, false);
    mscc_lock();
    mscc_socket_close(accepted->socket);
    mscc_unlock();
}
