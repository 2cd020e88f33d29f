/* A net connection's progress thread: it sends, receives and delivers, and waits for no peer. */
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <sys/eventfd.h>

#include "channels/net_connection_state.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "control/unix_socket.h"
#include "kernels/prims/host/primitives.h"
#include "proxy/fifo_reader.h"
#include "proxy/proxy.h"

static void fail(const mscc_net_connection *self, mscc_status status) {
    mscc_comm *comm = self->connection->comm;
    mscc_set_error("the %s connection of rank %d with rank %d failed: %s",
                   mscc_medium_name(self->connection->medium), comm->rank, self->connection->peer,
                   mscc_last_error());
    mscc_watchdog_report(comm, status == MSCC_ERR_TIMEOUT ? status : MSCC_ERR_PEER);
}

/* False once the connection has ended. Those who wait on it decide whether that is a fault. */
static bool advance(const mscc_net_connection *self, mscc_net_conn *conn, bool *moved) {
    const mscc_status status = self->net->advance(conn, moved);
    if (status != MSCC_OK && status != MSCC_ERR_PEER && !mscc_has_hung_up(conn)) fail(self, status);
    return status == MSCC_OK;
}

bool mscc_net_connection_queue(mscc_net_connection *self, mscc_put put) {
    if (self->out.queued - self->out.finished == MSCC_NET_CONNECTION_PUTS) return false;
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
    fail(self, status);
    return false;
}

bool mscc_net_connection_push(mscc_net_connection *self) {
    const mscc_put count = {.word = MSCC_NET_CONNECTION_DELIVERED, .value = self->delivered};
    if (self->told != self->delivered && mscc_net_connection_queue(self, count))
        self->told = self->delivered;
    if (self->out_ended || self->out.finished == self->out.queued || !has_socket(self))
        return false;
    bool moved = false;
    self->out_ended = !advance(self, &self->out, &moved);
    return moved || self->out_ended;
}

/* ---- Delivery -------------------------------------------------------------------------------- */

/* A signal to a semaphore that has been destroyed is ignored. */
static mscc_status deliver_to(mscc_net_connection *self, const mscc_memory *memory,
                              mscc_net_connection_header header, const char *data) {
    if (!memory && header.signal != 0) return MSCC_OK;
    if (!memory) return mscc_fail(MSCC_ERR_PEER, "a write came for memory that is not registered");
    if (header.bytes > MSCC_NET_CONNECTION_DATA || memory->media < MSCC_ETHERNET)
        return mscc_fail(MSCC_ERR_PEER, "a message is damaged");
    if (header.signal != 0) header.bytes = sizeof(mscc_semaphore_state);
    MSCC_TRY(mscc_check_range(memory, header.offset, header.bytes, "the destination"));
    char *to = memory->data + header.offset;
    if (memory->device != MSCC_CPU) {
        if (memory->device != self->connection->device || header.signal != 0)
            return mscc_fail(MSCC_ERR_PEER, "a write came for a GPU that it was not made for");
        MSCC_TRY(mscc_copier_start(&self->copier, to, data, header.bytes));
        return mscc_copier_finish(&self->copier);
    }
    if (header.signal == 0) {
        memcpy(to, data, header.bytes);
    } else if ((uintptr_t)to % sizeof(mscc_semaphore_state) == 0) {
        mscc_store_release(&((mscc_semaphore_state *)to)->received, header.signal);
        mscc_wake(&((mscc_semaphore_state *)to)->doorbell);
    }
    return MSCC_OK;
}

/* Releases the lock meanwhile. A process may exit as soon as it has a signal, so the count of
 * earlier slots is sent first. After a failure nothing more is delivered. */
static void deliver(mscc_net_connection *self) {
    mscc_comm *comm = self->connection->comm;
    const mscc_net_connection_slot *slot =
        &self->memory->in[self->delivered % MSCC_NET_CONNECTION_SLOTS];
    const mscc_net_connection_header header = slot->header;
    if (header.signal != 0) mscc_net_connection_push(self);
    pthread_mutex_unlock(&self->lock);
    pthread_rwlock_rdlock(&comm->state->memories_lock);
    const mscc_memory *memory = comm->state->memories;
    while (memory && memory->id != header.memory) memory = memory->next;
    const mscc_status status = deliver_to(self, memory, header, slot->data);
    pthread_rwlock_unlock(&comm->state->memories_lock);
    if (status != MSCC_OK) fail(self, status);
    pthread_mutex_lock(&self->lock);
    self->delivered += status == MSCC_OK;
}

/* ---- The thread ------------------------------------------------------------------------------ */

static bool pull(mscc_net_connection *self, bool hung_up) {
    bool moved = self->net->poll(&self->cq);
    if (self->in_ended) return moved;
    self->in_ended = !advance(self, &self->in, &moved) || (hung_up && !moved);
    return moved || self->in_ended;
}

/* Releases the lock meanwhile, for at most `nanoseconds` unless that is negative. True if the peer
 * has hung up and the net would not notice. */
static bool sleep_on(mscc_net_connection *self, int64_t nanoseconds) {
    const mscc_net *net = self->net;
    const bool owes = !self->out_ended && self->out.finished < self->out.queued;
    struct pollfd watched[] = {
        {.fd = self->wake_fd, .events = POLLIN},
        {.fd = self->in_ended ? -1 : self->in.sockets[0], .events = POLLIN},
        {.fd = owes && net->uses_sockets ? self->out.sockets[0] : -1, .events = POLLOUT},
        {.fd = self->cq.descriptor, .events = POLLIN}};
    if (nanoseconds < 0 && owes && self->out.sockets[0] < 0) nanoseconds = MSCC_MS;
    const struct timespec limit = {.tv_nsec = nanoseconds};
    eventfd_t rings;
    pthread_mutex_unlock(&self->lock);
    if (nanoseconds == 0) sched_yield();
    ppoll(watched, MSCC_COUNT(watched), nanoseconds < 0 ? NULL : &limit, NULL);
    if (watched[0].revents != 0) eventfd_read(self->wake_fd, &rings);
    pthread_mutex_lock(&self->lock);
    return !net->uses_sockets && watched[1].revents != 0;
}

void *mscc_net_progress(void *argument) {
    mscc_net_connection *self = argument;
    mscc_comm *comm = self->connection->comm;
    bool armed = false, will_announce = true, hung_up = false, drained = false;
    int64_t moved_at = mscc_now();
    pthread_mutex_lock(&self->lock);
    while (!self->closing) {
        bool moved = pull(self, hung_up);
        while (comm->status == MSCC_OK &&
               self->delivered < mscc_net_connection_word(self, MSCC_NET_CONNECTION_ARRIVED))
            deliver(self);
        moved |= mscc_net_connection_push(self);
        if (self->in_ended && !drained)
            mscc_watchdog_count_net_connection(comm, self->connection->peer, -1);
        drained = self->in_ended;
        if (moved) {
            pthread_cond_broadcast(&self->changed);
            moved_at = mscc_now();
            armed = false;
        } else if (!armed && !self->net->uses_sockets) {
            will_announce = self->net->arm(&self->cq);
            armed = true;
        } else {
            hung_up |=
                sleep_on(self, will_announce ? -1 : mscc_fifo_backoff(mscc_now() - moved_at));
            armed = false;
        }
    }
    pthread_mutex_unlock(&self->lock);
    if (!drained) mscc_watchdog_count_net_connection(comm, self->connection->peer, -1);
    return NULL;
}
