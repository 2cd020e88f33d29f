/* How a line opens. A sender calls the peer's service thread on each of a wire's sockets, with
 * the secret and its card. That hands the sockets to the peer's proxy, which answers with its own
 * card once it has them all, and the region. From then on the net has the wire. */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "comm/remote_status.h"
#include "control/unix_socket.h"
#include "proxy/proxy_state.h"

enum { FAST_MEGABITS = 10000, SOCKETS_WHEN_FAST = 4 };

/* Of a wire that carries large messages over TCP. Under the service lock. */
static uint32_t sockets_for(const mscc_comm *comm) {
    const mscc_uplink *uplink = mscc_service_uplink();
    if (comm->settings.sockets != 0) return (uint32_t)comm->settings.sockets;
    const bool slow = uplink->megabits > 0 && uplink->megabits <= FAST_MEGABITS;
    return slow || comm->machine_ranks == comm->size ? 1 : SOCKETS_WHEN_FAST;
}

static mscc_status socket_failure(const char *action) {
    if (errno == ECONNREFUSED || errno == ECONNRESET || errno == EPIPE) return MSCC_ERR_PEER;
    return mscc_fail_errno(action);
}

static mscc_status become_open(mscc_proxy *proxy, mscc_line *line) {
    MSCC_TRY(proxy->net->connect(&line->wire, &line->theirs));
    struct epoll_event event = {.events = EPOLLIN};
    if (!proxy->net->uses_sockets &&
        epoll_ctl(proxy->events, EPOLL_CTL_ADD, proxy->net->descriptor(&line->wire), &event) != 0) {
        return mscc_fail_errno("watch a connection");
    }
    line->state = MSCC_LINE_OPEN;
    line->was_open = true;
    proxy->contacts[line->peer]->incoming += !line->wire.sends;
    return mscc_line_watch(proxy, line, EPOLLIN);
}

/* Under the service lock. */
static mscc_status dial(const mscc_proxy *proxy, mscc_line *line) {
    const mscc_comm *comm = proxy->comm;
    const mscc_address *address = &comm->remote->addresses[line->peer].service;
    /* Only large messages of collectives and of sends gain from several. */
    const bool shares = proxy->net->uses_sockets && line->kind != MSCC_RECEIVING_END;
    line->wire.socket_count = shares ? sockets_for(comm) : 1;
    mscc_remote_watch(proxy->comm, line->peer);
    if (comm->members[line->peer].presence != MSCC_IS_HERE) return MSCC_ERR_PEER;
    for (uint32_t i = 0; i < line->wire.socket_count; i++) {
        MSCC_TRY(mscc_service_dial(address, &line->wire.sockets[i]));
    }
    return MSCC_OK;
}

mscc_status mscc_line_call(mscc_proxy *proxy, mscc_line *line) {
    mscc_area *area = NULL;
    MSCC_TRY(mscc_area_of(proxy, line->engine, line->kind, line->peer, &area));
    line->wire.region = &area->region;
    mscc_lock();
    const mscc_status status = dial(proxy, line);
    mscc_unlock();
    MSCC_TRY(status);
    MSCC_TRY(proxy->net->open(&line->wire, &line->ours));
    return mscc_line_watch(proxy, line, EPOLLIN | EPOLLOUT);
}

/* A new socket has room for all of it. */
static mscc_status greet(const mscc_proxy *proxy, mscc_line *line, uint32_t index) {
    const mscc_comm *comm = proxy->comm;
    mscc_message message = {.version = MSCC_WIRE_VERSION,
                            .kind = MSCC_WIRE,
                            .from = (uint32_t)comm->group_rank,
                            .wire = {.engine = line->engine,
                                     .region = line->kind,
                                     .socket = index,
                                     .sockets = line->wire.socket_count,
                                     .card = line->ours}};
    mscc_lock();
    const mscc_rank_address *peer = &comm->remote->addresses[line->peer];
    message.to = peer->comm;
    memcpy(message.wire.hello.secret, peer->service.secret, MSCC_SECRET_BYTES);
    mscc_unlock();
    const size_t size = mscc_message_size(MSCC_WIRE);
    const ssize_t sent = send(line->wire.sockets[index], &message, size, MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN ? MSCC_OK : socket_failure("connect");
    line->sockets_done |= 1u << index;
    return (size_t)sent == size ? MSCC_OK : mscc_fail(MSCC_ERR_SYSTEM, "a new socket is full");
}

mscc_status mscc_line_go_on_calling(mscc_proxy *proxy, mscc_line *line) {
    for (uint32_t i = 0; i < line->wire.socket_count; i++) {
        if (!(line->sockets_done >> i & 1)) MSCC_TRY(greet(proxy, line, i));
    }
    if (line->sockets_done != (1u << line->wire.socket_count) - 1) return MSCC_OK;
    MSCC_TRY(mscc_line_watch(proxy, line, EPOLLIN));
    const ssize_t size = recv(line->wire.sockets[0], line->theirs.bytes + line->heard,
                              sizeof line->theirs - line->heard, 0);
    if (size < 0) return errno == EAGAIN ? MSCC_OK : socket_failure("connect");
    if (size == 0) return MSCC_ERR_PEER;
    line->heard += (uint32_t)size;
    return line->heard == sizeof line->theirs ? become_open(proxy, line) : MSCC_OK;
}

mscc_status mscc_line_answer(mscc_proxy *proxy, mscc_line *line) {
    mscc_area *area = NULL;
    if (line->sockets_done != (1u << line->wire.socket_count) - 1) return MSCC_OK;
    MSCC_TRY(mscc_area_of(proxy, line->engine, line->kind, line->peer, &area));
    if (!area) return MSCC_OK;
    if (line->engine == MSCC_HOST && line->kind == MSCC_RECEIVING_END)
        proxy->comm->remote->has_sent[line->peer] = true;
    line->wire.region = &area->region;
    MSCC_TRY(proxy->net->open(&line->wire, &line->ours));
    MSCC_TRY(become_open(proxy, line));
    if (send(line->wire.sockets[0], &line->ours, sizeof line->ours, MSG_NOSIGNAL) < 0)
        return socket_failure("answer");
    return MSCC_OK;
}

static mscc_status find_arrival(mscc_proxy *proxy, const mscc_caller *caller, mscc_line **out) {
    const mscc_wire_request *request = &caller->request;
    const mscc_region_kind kind =
        (mscc_region_kind)(request->region == MSCC_DOCK_REGION ? request->region
                                                               : 1 - request->region);
    mscc_contact *contact = NULL;
    MSCC_TRY(mscc_contact_of(proxy, caller->peer, &contact));
    mscc_line **line = &contact->lines[0][request->engine][kind];
    const mscc_line like = {.wire.socket_count = request->sockets,
                            .state = MSCC_LINE_ARRIVING,
                            .peer = caller->peer,
                            .engine = (mscc_engine)request->engine,
                            .kind = kind,
                            .theirs = request->card};
    if (!*line) MSCC_TRY(mscc_line_add(proxy, like, line));
    *out = *line;
    if ((*line)->state == MSCC_LINE_ARRIVING && (*line)->wire.socket_count == request->sockets &&
        !((*line)->sockets_done >> request->socket & 1)) {
        return MSCC_OK;
    }
    return mscc_fail(MSCC_ERR_SYSTEM, "it has made the same connection twice");
}

void mscc_lines_admit(mscc_proxy *proxy, const mscc_caller *caller) {
    mscc_line *line = NULL;
    const mscc_status status = find_arrival(proxy, caller, &line);
    if (status == MSCC_OK) {
        line->wire.sockets[caller->request.socket] = caller->socket;
        line->sockets_done |= 1u << caller->request.socket;
        mscc_line_make_busy(proxy, line);
        return;
    }
    mscc_line_fail(proxy, status, caller->peer, false);
    mscc_lock();
    mscc_socket_close(caller->socket);
    mscc_unlock();
}
