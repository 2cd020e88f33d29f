/* A completion queue: its ports, their work requests, and what completions mean. */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "transport/net/rdma/state.h"

#define FOR_PORTS(port, self)                                                               \
    for (mscc_rdma_port *port = (self)->ports; (port) < (self)->ports + (self)->port_count; \
         (port)++)

void mscc_rdma_note_fault(mscc_rdma_fault *fault, mscc_status status) {
    if (fault->status == MSCC_OK && status != MSCC_OK)
        *fault = (mscc_rdma_fault){status, strdup(mscc_last_error())};
}

static void announce(const mscc_rdma_conn *conn) {
    const mscc_cq *cq = conn->cq->cq;
    if (conn->net && cq->has_work) cq->has_work(cq->owner, conn->net);
}

static void fail_all(mscc_rdma_cq *self, mscc_status status) {
    mscc_rdma_note_fault(&self->fault, status);
    for (uint32_t i = 0; i < self->conn_count; i++) {
        if (self->conns[i]) announce(self->conns[i]);
    }
}

/* ---- Work requests --------------------------------------------------------------------------- */

/* Half are kept for paths that have none, so that those to stopped peers cannot take them all. */
mscc_work_request *mscc_rdma_take_request(mscc_rdma_conn *conn, mscc_path *path,
                                          const mscc_region *region) {
    mscc_rdma_port *port = (mscc_rdma_port *)path->queue;
    const bool may_have_more =
        path->in_flight < MSCC_PATH_DEPTH && port->unused_count > MSCC_SEND_REQUESTS / 2;
    mscc_work_request *request = path->in_flight == 0 || may_have_more ? port->unused : NULL;
    if (request) {
        port->unused = request->next;
        port->unused_count--;
        const mscc_port_mr *mrs = region->registration;
        *request = (mscc_work_request){.path = path,
                                       .mr = &mrs[port - conn->cq->ports],
                                       .on_gpu = region->on_gpu,
                                       .message = request->message,
                                       .conn = conn};
        path->in_flight++;
        conn->in_flight++;
    } else if (!conn->is_waiting) {
        conn->is_waiting = true;
        conn->next_waiting = conn->cq->waiting;
        conn->cq->waiting = conn;
    }
    return request;
}

static void add_unused(mscc_rdma_port *port, mscc_work_request *request) {
    request->next = port->unused;
    port->unused = request;
    port->unused_count++;
}

static void give_back(mscc_work_request *request) {
    add_unused((mscc_rdma_port *)request->path->queue, request);
    request->path->in_flight--;
    request->conn->in_flight--;
    request->mr = NULL;
}

static void defer(mscc_rdma_port *port, mscc_work_request *request) {
    request->next = port->deferred;
    port->deferred = request;
}

/* One that failed is deferred too, so that only a poll gives requests back. */
void mscc_rdma_submit(mscc_rdma_cq *cq, mscc_work_request *request) {
    mscc_port_queue *queue = request->path->queue;
    bool posted = false;
    mscc_rdma_note_fault(&request->conn->fault, cq->provider->post(queue, request, &posted));
    if (!posted) defer((mscc_rdma_port *)queue, request);
}

static mscc_status post_receive(const mscc_rdma_cq *self, mscc_rdma_port *port,
                                mscc_work_request *request) {
    bool posted = false;
    MSCC_TRY(self->provider->post(&port->queue, request, &posted));
    if (!posted) defer(port, request);
    return MSCC_OK;
}

/* ---- Completions ----------------------------------------------------------------------------- */

/* A message for a connection that has been closed is dropped. */
static void on_message(const mscc_rdma_cq *self, const char *message, uint32_t bytes) {
    mscc_put_notice notice;
    if (bytes < sizeof notice) return;
    memcpy(&notice, message, sizeof notice);
    mscc_rdma_conn *conn = notice.conn < self->conn_count ? self->conns[notice.conn] : NULL;
    if (!conn || !conn->net || conn->net->sends || conn->token != notice.token) return;
    if (conn->fault.status != MSCC_OK) return;
    mscc_rdma_note_fault(&conn->fault, mscc_rdma_on_notice(conn, &notice, message + sizeof notice,
                                                           bytes - sizeof notice));
    announce(conn);
}

static bool is_live(const mscc_rdma_conn *conn) {
    return conn->net && conn->fault.status == MSCC_OK;
}

static void finish(mscc_work_request *request) {
    mscc_rdma_conn *conn = request->conn;
    if (is_live(conn) && conn->net->sends)
        conn->sender.unfinished[request->put % MSCC_PUTS_IN_FLIGHT]--;
    give_back(request);
    announce(conn);
    if (!conn->net && conn->in_flight == 0) mscc_rdma_free_conn(conn);
}

static mscc_status on_completion(mscc_rdma_cq *self, mscc_rdma_port *port, mscc_completion done) {
    mscc_work_request *request = done.request;
    if (!request->path) {
        if (done.status == MSCC_OK) {
            on_message(self, request->message, done.bytes);
        } else if (done.status != MSCC_ERR_PEER) {
            mscc_log(MSCC_LOG_WARNING, "%s has lost a peer's message: %s", port->queue.port->name,
                     mscc_last_error());
        }
        return post_receive(self, port, request);
    }
    mscc_rdma_note_fault(&request->conn->fault, done.status);
    if (done.is_partial) return MSCC_OK;
    if (request->bytes != 0 && !self->provider->orders_messages && is_live(request->conn)) {
        request->bytes = 0;
        mscc_rdma_submit(self, request);
    } else {
        finish(request);
    }
    return MSCC_OK;
}

/* The list has the newest first, so it is turned round. */
static mscc_status retry_deferred(mscc_rdma_cq *self, mscc_rdma_port *port, bool *moved) {
    mscc_work_request *oldest = NULL;
    for (mscc_work_request *request; (request = port->deferred); oldest = request) {
        port->deferred = request->next;
        request->next = oldest;
    }
    for (mscc_work_request *request; (request = oldest);) {
        oldest = request->next;
        if (!request->path) {
            MSCC_TRY(post_receive(self, port, request));
        } else if (is_live(request->conn)) {
            mscc_rdma_submit(self, request);
        } else {
            finish(request);
            *moved = true;
        }
    }
    return MSCC_OK;
}

/* Reads a bounded number, so that busy peers cannot keep the thread here. */
static mscc_status poll_port(mscc_rdma_cq *self, mscc_rdma_port *port, bool *moved) {
    for (size_t i = 0; i < MSCC_COUNT(port->requests); i++) {
        mscc_completion done;
        bool found = false;
        MSCC_TRY(self->provider->poll(&port->queue, &done, &found));
        if (!found) break;
        *moved = true;
        MSCC_TRY(on_completion(self, port, done));
    }
    return retry_deferred(self, port, moved);
}

bool mscc_rdma_poll(mscc_cq *cq) {
    mscc_rdma_cq *self = cq->own;
    bool moved = false;
    FOR_PORTS(port, self) {
        if (self->fault.status != MSCC_OK) break;
        const mscc_status status = poll_port(self, port, &moved);
        if (status != MSCC_OK) fail_all(self, status);
        moved |= status != MSCC_OK;
    }
    for (mscc_rdma_conn *conn; moved && (conn = self->waiting);) {
        self->waiting = conn->next_waiting;
        conn->is_waiting = false;
        announce(conn);
    }
    return moved;
}

bool mscc_rdma_arm(mscc_cq *cq) {
    mscc_rdma_cq *self = cq->own;
    bool will_announce = true;
    FOR_PORTS(port, self) will_announce &= self->provider->arm(&port->queue) && !port->deferred;
    return will_announce;
}

/* ---- Lifecycle ------------------------------------------------------------------------------- */

/* The messages have pages to themselves, since a forked child must not share what the adapter
 * writes to. */
static mscc_status open_port(mscc_rdma_cq *self, mscc_rdma_port *port) {
    mscc_port_queue *queue = &port->queue;
    const size_t each = mscc_round_up(sizeof(mscc_put_notice) + self->provider->eager_bytes, 64);
    const size_t count = MSCC_SEND_REQUESTS + self->provider->receives, bytes = each * count;
    char *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return mscc_fail_errno("allocate a completion queue");
    queue->messages = pages;
    queue->message_bytes = bytes;
    if (madvise(pages, bytes, MADV_DONTFORK) != 0)
        return mscc_fail_errno("allocate a completion queue");
    MSCC_TRY(self->provider->open_queue(queue));
    if (queue->descriptor >= 0 && epoll_ctl(self->cq->descriptor, EPOLL_CTL_ADD, queue->descriptor,
                                            &(struct epoll_event){.events = EPOLLIN}) != 0) {
        return mscc_fail_errno("watch a completion queue");
    }
    for (size_t i = 0; i < count; i++) {
        mscc_work_request *request = &port->requests[i];
        *request =
            (mscc_work_request){.message = pages + i * each, .message_bytes = (uint32_t)each};
        if (i < MSCC_SEND_REQUESTS) {
            add_unused(port, request);
        } else {
            MSCC_TRY(post_receive(self, port, request));
        }
    }
    return MSCC_OK;
}

mscc_status mscc_rdma_open_cq(mscc_cq *cq) {
    const mscc_nic *nic = cq->nic;
    mscc_rdma_cq *self = cq->own = calloc(1, sizeof *self + nic->port_count * sizeof *self->ports);
    if (!self) return mscc_fail_errno("allocate a completion queue");
    self->cq = cq;
    self->provider = nic->provider;
    cq->descriptor = epoll_create1(EPOLL_CLOEXEC);
    if (cq->descriptor < 0) return mscc_fail_errno("watch a completion queue");
    while (self->port_count < nic->port_count) {
        mscc_rdma_port *port = &self->ports[self->port_count];
        port->queue = (mscc_port_queue){.port = nic->ports[self->port_count++], .descriptor = -1};
        MSCC_TRY(open_port(self, port));
    }
    return MSCC_OK;
}

void mscc_rdma_close_cq(mscc_cq *cq) {
    mscc_rdma_cq *self = cq->own;
    if (!self) return;
    for (uint32_t i = 0; i < self->conn_count; i++) {
        if (self->conns[i]) mscc_rdma_free_conn(self->conns[i]);
    }
    FOR_PORTS(port, self) {
        self->provider->close_path(&port->flusher);
        self->provider->close_queue(&port->queue);
        if (port->queue.messages) munmap(port->queue.messages, port->queue.message_bytes);
    }
    if (cq->descriptor >= 0) close(cq->descriptor);
    free((void *)self->conns);
    free(self->fault.text);
    free(self);
    cq->own = NULL;
}

mscc_status mscc_rdma_choose_nic(const mscc_rdma_provider *provider, mscc_nic_hints hints,
                                 const mscc_nic_port *const ports[], size_t count,
                                 mscc_status (*keep)(const mscc_nic_port **port),
                                 const mscc_nic **nic) {
    const mscc_nic_port *chosen[MSCC_MOST_PORTS];
    uint32_t chosen_count = 0;
    MSCC_TRY(mscc_choose_ports("/sys", hints, ports, count, chosen, &chosen_count));
    for (uint32_t i = 0; keep && i < chosen_count; i++) MSCC_TRY(keep(&chosen[i]));
    return mscc_nic_of(provider, chosen, chosen_count, nic);
}
