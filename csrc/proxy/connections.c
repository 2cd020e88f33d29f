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

void mscc_line_make_busy(mscc_proxy *proxy, mscc_line *line) {
    if (line->busy) return;
    line->busy = true;
    line->next_busy = proxy->busy;
    proxy->busy = line;
}

mscc_status mscc_line_add(mscc_proxy *proxy, mscc_line like, mscc_line **out) {
    mscc_line *line = malloc(sizeof *line);
    if (!line) return mscc_fail_errno("allocate a connection");
    *line = like;
    memset(line->wire.sockets, -1, sizeof line->wire.sockets);
    line->next = proxy->lines;
    proxy->lines = *out = line;
    return MSCC_OK;
}

mscc_status mscc_line_watch(const mscc_proxy *proxy, mscc_line *line, uint32_t events) {
    struct epoll_event event = {.events = events, .data.ptr = line};
    for (uint32_t i = 0; events != line->events && i < line->wire.socket_count; i++) {
        const int change = line->events == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
        if (epoll_ctl(proxy->events, change, line->wire.sockets[i], &event) != 0)
            return mscc_fail_errno("watch a connection");
    }
    line->events = events;
    return MSCC_OK;
}

/* ---- The end of a line ----------------------------------------------------------------------- */

void mscc_wire_flush(const mscc_wire *wire, uint64_t first, uint64_t end) {
    for (uint64_t number = first; number < end; number++) {
        const mscc_put *put = mscc_wire_put(wire, number);
        mscc_region_signal(wire->region, put->flush_word, put->value);
    }
}

static void flush_up_to(mscc_line *line, uint64_t end) {
    mscc_wire_flush(&line->wire, line->flushed, end);
    line->flushed = end;
}

/* A peer may take our last message and exit before its acknowledgement has reached us. So what an
 * open line still had counts as sent: if it was needed, the peer's absence will show. */
static void drop_puts(mscc_line *line) {
    if (line->was_open) flush_up_to(line, line->wire.queued);
    line->flushed = line->wire.finished = line->wire.queued;
}

static void shut(mscc_proxy *proxy, mscc_line *line) {
    if (line->state == MSCC_LINE_CLOSED) return;
    if (line->state == MSCC_LINE_OPEN && !proxy->net->uses_sockets)
        epoll_ctl(proxy->events, EPOLL_CTL_DEL, proxy->net->descriptor(&line->wire), NULL);
    mscc_lock();
    for (uint32_t i = 0; i < line->wire.socket_count; i++) {
        if (line->wire.sockets[i] < 0) continue;
        epoll_ctl(proxy->events, EPOLL_CTL_DEL, line->wire.sockets[i], NULL);
        mscc_socket_close(line->wire.sockets[i]);
    }
    mscc_unlock();
    proxy->net->close(&line->wire);
    proxy->contacts[line->peer]->incoming -= line->state == MSCC_LINE_OPEN && !line->wire.sends;
    line->state = MSCC_LINE_CLOSED;
    proxy->recount = true;
}

static bool has_hung_up(const mscc_line *line) {
    char byte;
    const ssize_t size = recv(line->wire.sockets[0], &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    return size == 0 || (size < 0 && errno == ECONNRESET);
}

void mscc_line_fail(const mscc_proxy *proxy, mscc_status status, int peer, bool sends) {
    mscc_comm *comm = proxy->comm;
    mscc_set_error("rank %d cannot %s rank %d over %s: %s", mscc_own_job_rank(comm),
                   sends ? "send to" : "receive from", comm->members[peer].job_rank,
                   proxy->net->name, mscc_last_error());
    mscc_health_report(comm, status == MSCC_ERR_TIMEOUT ? status : MSCC_ERR_PEER);
}

/* If the peer has gone, it is for those who wait for it to judge whether that is a fault. If it
 * turns out to be still there, the connection was reset on its way. */
static void end(mscc_proxy *proxy, mscc_line *line, mscc_status status) {
    const bool hung_up =
        status == MSCC_ERR_PEER || (!proxy->net->uses_sockets && has_hung_up(line));
    mscc_lock();
    const bool present = proxy->comm->members[line->peer].presence == MSCC_IS_HERE;
    if (present && hung_up) mscc_remote_doubt(proxy->comm, line->peer);
    mscc_unlock();
    if (present && !hung_up) {
        mscc_line_fail(proxy, status, line->peer, line->wire.sends);
        line->was_open = false;
    }
    shut(proxy, line);
    drop_puts(line);
}

void mscc_lines_release(mscc_proxy *proxy) {
    for (mscc_line *line; (line = proxy->lines); free(line)) {
        proxy->lines = line->next;
        shut(proxy, line);
        free(line->wire.puts);
    }
}

/* ---- Traffic --------------------------------------------------------------------------------- */

static mscc_status queue(const mscc_proxy *proxy, mscc_line *line, mscc_put put) {
    mscc_wire *wire = &line->wire;
    if (wire->queued - line->flushed == wire->capacity) {
        const uint64_t capacity = MSCC_MAX_OF(2 * wire->capacity, (uint64_t)FIRST_PUTS);
        mscc_put *puts = malloc(capacity * sizeof *puts);
        if (!puts) return mscc_fail_errno("queue a message");
        for (uint64_t i = line->flushed; i < wire->queued; i++) {
            puts[i % capacity] = *mscc_wire_put(wire, i);
        }
        if (wire->puts != proxy->courier.puts) free(wire->puts);
        wire->puts = puts;
        wire->capacity = capacity;
    }
    *mscc_wire_put(wire, wire->queued++) = put;
    return MSCC_OK;
}

static mscc_status post(mscc_proxy *proxy, mscc_engine engine, const mscc_port_request *request) {
    mscc_contact *contact = NULL;
    MSCC_TRY(mscc_contact_of(proxy, (int)request->peer, &contact));
    mscc_line **known = &contact->lines[1][engine][request->region];
    if (!*known) {
        const mscc_line like = {.wire.sends = true,
                                .peer = (int)request->peer,
                                .engine = engine,
                                .kind = (mscc_region_kind)request->region};
        MSCC_TRY(mscc_line_add(proxy, like, known));
        connections++;
        const mscc_status status = mscc_line_call(proxy, *known);
        if (status != MSCC_OK) end(proxy, *known, status);
    }
    mscc_line *line = *known;
    const mscc_region *region = line->wire.region;
    if (!region) return MSCC_OK;
    if (request->from > region->bytes || request->bytes > region->bytes - request->from)
        return mscc_fail(MSCC_ERR_SYSTEM, "a put starts outside its buffer");
    MSCC_TRY(queue(proxy, line,
                   (mscc_put){request->from, request->to, request->bytes, request->signal,
                              request->value, request->flush}));
    bytes_sent[proxy->net_index] += request->bytes;
    if (line->state == MSCC_LINE_CLOSED) drop_puts(line);
    mscc_line_make_busy(proxy, line);
    return MSCC_OK;
}

void mscc_lines_post(mscc_proxy *proxy, mscc_engine engine, const mscc_port_request *request) {
    const mscc_status status = post(proxy, engine, request);
    if (status != MSCC_OK) mscc_line_fail(proxy, status, (int)request->peer, true);
}

/* After a sender has advanced. */
static mscc_status take_stock(const mscc_proxy *proxy, mscc_line *line) {
    flush_up_to(line, line->wire.finished);
    const bool has_more = proxy->net->uses_sockets && line->wire.finished < line->wire.queued;
    return mscc_line_watch(proxy, line, has_more ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

/* `readable`: one of its sockets is. Unless data comes that way, that is the peer's end. */
static mscc_status carry(mscc_proxy *proxy, mscc_line *line, bool readable, bool *moved) {
    const mscc_net *net = proxy->net;
    mscc_wire *wire = &line->wire;
    if (readable && (wire->sends || !net->uses_sockets) && line->ends_at == 0 && has_hung_up(line))
        line->ends_at = mscc_now() + (wire->region->on_gpu && !wire->sends ? LAST_FLUSH_WITHIN : 0);
    const bool ended = line->ends_at != 0 && mscc_now() >= line->ends_at;
    if (wire->sends && !ended && mscc_courier_take(proxy, line)) return MSCC_OK;
    bool now;
    do {
        now = false;
        MSCC_TRY(net->advance(wire, &now));
        *moved |= now;
    } while (ended && now);
    if (ended) return MSCC_ERR_PEER;
    if (wire->sends) return take_stock(proxy, line);
    if (*moved) proxy->comm->members[line->peer].heard_at = mscc_roughly_now();
    return MSCC_OK;
}

void mscc_line_take_back(mscc_proxy *proxy, mscc_line *line, mscc_status status, bool moved) {
    line->carried = false;
    if (status == MSCC_OK && moved && mscc_courier_take(proxy, line)) return;
    if (status == MSCC_OK) status = take_stock(proxy, line);
    if (status == MSCC_OK) return;
    end(proxy, line, status);
    mscc_proxy_ring(proxy);
    mscc_proxy_wake(proxy);
}

static bool advance(mscc_proxy *proxy, mscc_line *line, bool readable) {
    const mscc_line_state before = line->state;
    mscc_status status = MSCC_OK;
    bool moved = false;
    if (line->state == MSCC_LINE_CALLING) status = mscc_line_go_on_calling(proxy, line);
    if (line->state == MSCC_LINE_ARRIVING) status = mscc_line_answer(proxy, line);
    if (line->state == MSCC_LINE_OPEN && status == MSCC_OK && !line->carried)
        status = carry(proxy, line, readable, &moved);
    if (status != MSCC_OK) end(proxy, line, status);
    return moved || line->state != before;
}

/* Sockets say when there is something to do, but not that a region has been made. */
static bool stays_busy(const mscc_proxy *proxy, const mscc_line *line) {
    if (line->state != MSCC_LINE_OPEN) return line->state == MSCC_LINE_ARRIVING;
    return !proxy->net->uses_sockets &&
           (!line->wire.sends || line->wire.finished < line->wire.queued);
}

bool mscc_lines_advance(mscc_proxy *proxy) {
    bool moved = false;
    for (mscc_line **at = &proxy->busy, *line; (line = *at);) {
        moved |= advance(proxy, line, false);
        line->busy = stays_busy(proxy, line);
        if (line->busy) {
            at = &line->next_busy;
        } else {
            *at = line->next_busy;
        }
    }
    if (!proxy->net->uses_sockets && proxy->rounds++ % SOCKETS_EVERY != 0) return moved;
    struct epoll_event events[32];
    const int count = epoll_wait(proxy->events, events, MSCC_COUNT(events), 0);
    for (int i = 0; i < count; i++) {
        mscc_line *line = events[i].data.ptr;
        if (!line) continue;
        moved |= advance(proxy, line, (events[i].events & ~(uint32_t)EPOLLOUT) != 0);
        if (stays_busy(proxy, line)) mscc_line_make_busy(proxy, line);
    }
    return moved;
}

void mscc_lines_arm(mscc_proxy *proxy) {
    proxy->rounds = 0;
    for (mscc_line *line = proxy->lines; line && !proxy->net->uses_sockets; line = line->next) {
        if (line->state == MSCC_LINE_OPEN) proxy->net->arm(&line->wire);
    }
}
