/* What the proxy does for a net connection: it sends and receives, and waits for no peer. */
#include <sys/epoll.h>

#include "channels/net_connection_state.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "control/unix_socket.h"

void mscc_net_connection_fail(const mscc_net_connection *self, mscc_status status) {
    mscc_comm *comm = self->connection->comm;
    mscc_set_error("the %s connection of rank %d with rank %d failed: %s",
                   mscc_medium_name(self->connection->medium), comm->rank, self->connection->peer,
                   mscc_last_error());
    mscc_watchdog_report(comm, status == MSCC_ERR_TIMEOUT ? status : MSCC_ERR_PEER);
}

/* False once the connection has ended. Those who wait on it decide whether that is a fault. */
static bool advance(const mscc_net_connection *self, mscc_net_conn *conn, bool *moved) {
    const mscc_status status = self->net->advance(conn, moved);
    if (status != MSCC_OK && status != MSCC_ERR_PEER && !mscc_has_hung_up(conn))
        mscc_net_connection_fail(self, status);
    return status == MSCC_OK;
}

static void watch(mscc_net_connection *self, int socket, uint32_t *watched, uint32_t events) {
    const mscc_status status = mscc_proxy_watch(self->proxy, &self->task, socket, watched, events);
    if (status != MSCC_OK) mscc_net_connection_fail(self, status);
}

/* ---- Sending --------------------------------------------------------------------------------- */

bool mscc_net_connection_queue(mscc_net_connection *self, mscc_put put) {
    if (!mscc_net_connection_has_room(self)) return false;
    *mscc_conn_put(&self->out, self->out.queued++) = put;
    return true;
}

/* The peer connects the sending socket once its end is ready to receive. */
static bool has_socket(mscc_net_connection *self) {
    const mscc_connection *connection = self->connection;
    int *socket = &self->out.sockets[0];
    mscc_message unused;
    if (*socket >= 0) return true;
    mscc_lock();
    const bool came =
        mscc_oob_take(connection->comm, MSCC_OOB_PAYLOAD, connection->peer,
                      mscc_oob_tag_of(connection->id, MSCC_OOB_SOCKET), &unused, socket);
    const mscc_status status = came ? mscc_socket_keep(*socket) : MSCC_OK;
    mscc_unlock();
    if (status == MSCC_OK) return came;
    *socket = -1;
    mscc_net_connection_fail(self, status);
    return false;
}

static void queue_replies(mscc_net_connection *self) {
    const uint64_t at = offsetof(mscc_net_connection_half, answer);
    const mscc_put answer = {.from = at,
                             .to = (uint64_t)((char *)&self->memory->in.answer - self->region.data),
                             .bytes = sizeof(mscc_memory_key),
                             .word = MSCC_NO_WORD};
    const mscc_put count = {.word = MSCC_NET_CONNECTION_DELIVERED, .value = self->delivered};
    if (self->owes_answer) self->owes_answer = !mscc_net_connection_queue(self, answer);
    if (self->told != self->delivered && mscc_net_connection_queue(self, count))
        self->told = self->delivered;
}

static bool owes_puts(const mscc_net_connection *self) {
    return !self->out_ended && self->out.finished < self->out.queued;
}

static bool lacks_socket(const mscc_net_connection *self) {
    return owes_puts(self) && self->out.sockets[0] < 0;
}

static bool send_puts(mscc_net_connection *self) {
    bool moved = false;
    queue_replies(self);
    if (owes_puts(self) && has_socket(self)) {
        self->out_ended = !advance(self, &self->out, &moved);
        moved |= self->out_ended;
    }
    if (self->out.sockets[0] >= 0 && self->net->uses_sockets)
        watch(self, self->out.sockets[0], &self->out_events, owes_puts(self) ? EPOLLOUT : 0);
    return moved;
}

void mscc_net_connection_push(mscc_net_connection *self) {
    send_puts(self);
    if (!owes_puts(self) && self->told == self->delivered) return;
    mscc_proxy_make_due(self->proxy, &self->task);
    mscc_proxy_wake(self->proxy);
}

/* ---- Receiving ------------------------------------------------------------------------------- */

/* Unless data arrives on the socket, the net does not notice that the peer has hung up. */
static bool receive_puts(mscc_net_connection *self, bool readable) {
    bool moved = false;
    if (self->in_ended) return false;
    self->has_hung_up |= readable && !self->net->uses_sockets && mscc_has_hung_up(&self->in);
    if (self->has_hung_up) moved = self->net->poll(self->region.cq);
    self->in_ended = !advance(self, &self->in, &moved) || (self->has_hung_up && !moved);
    if (self->in_ended) watch(self, self->in.sockets[0], &self->in_events, 0);
    return moved || self->in_ended;
}

/* After a failure nothing more is delivered. */
static bool has_undelivered(const mscc_net_connection *self) {
    return self->connection->comm->status == MSCC_OK &&
           self->delivered < mscc_net_connection_word(self, MSCC_NET_CONNECTION_ARRIVED);
}

/* A process may exit as soon as it has a signal, so the count of earlier slots goes first. False
 * while the socket for that has yet to reach the proxy. */
static bool acknowledge_before_signal(mscc_net_connection *self) {
    const uint64_t next = self->delivered % MSCC_NET_CONNECTION_SLOTS;
    if (self->memory->in.slots[next].header.kind != MSCC_SLOT_SIGNAL) return true;
    send_puts(self);
    return !lacks_socket(self) || self->in_ended;
}

bool mscc_net_connection_advance(mscc_proxy *proxy, mscc_proxy_task *task, bool readable) {
    mscc_net_connection *self = (mscc_net_connection *)task;
    if (!self->is_connected) return false;
    bool moved = receive_puts(self, readable), must_retry = false;
    while (!self->is_copying && !must_retry && has_undelivered(self)) {
        must_retry = !acknowledge_before_signal(self) || !mscc_net_connection_deliver(self);
        moved |= !must_retry;
    }
    moved |= send_puts(self);
    if (self->in_ended && !self->is_drained && !has_undelivered(self)) {
        mscc_watchdog_count_net_connection(self->connection->comm, self->connection->peer, -1);
        self->is_drained = true;
    }
    task->is_polled = must_retry || lacks_socket(self);
    if (!moved) return false;
    pthread_cond_broadcast(&self->changed);
    if (self->told != self->delivered || self->has_hung_up) mscc_proxy_make_due(proxy, task);
    return true;
}
