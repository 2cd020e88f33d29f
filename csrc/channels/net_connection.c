/* Opening and closing a net connection, and its sending side. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "channels/net_connection_state.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "control/unix_socket.h"
#include "internode/internode.h"

#define LOOK_EVERY (20 * MSCC_MS)
#define LAST_COUNT_WITHIN (200 * MSCC_MS)

static const mscc_net *net_of(const mscc_connection *connection) {
    const mscc_comm *comm = connection->comm;
    if (connection->medium == MSCC_ETHERNET) return &mscc_tcp;
    const bool has_libfabric = comm->internode ? comm->internode->net == &mscc_libfabric
                                               : comm->settings.net == MSCC_NET_libfabric + 1;
    return has_libfabric ? &mscc_libfabric : &mscc_verbs;
}

static mscc_status make_memory(mscc_net_connection *self) {
    const mscc_connection *connection = self->connection;
    mscc_nic_hints hints = mscc_nic_hints_of(connection->comm, NULL);
    if (connection->medium >= MSCC_IB0)
        hints.port = 1 + __builtin_ctz(connection->medium / MSCC_IB0);
    MSCC_TRY(self->net->choose_nic(hints, &self->cq.nic));
    MSCC_TRY(self->net->open_cq(&self->cq));
    self->region.cq = &self->cq;
    MSCC_TRY(mscc_make_segment(connection->device, true, sizeof(mscc_net_connection_memory),
                               &self->transport, &self->segment));
    self->memory = self->segment.host_base;
    self->region.data = (char *)self->memory->out;
    self->region.bytes = sizeof self->memory->out + sizeof self->memory->in;
    self->region.words = self->memory->words;
    self->region.word_count = MSCC_NET_CONNECTION_WORDS;
    return self->net->reg_mr(&self->region);
}

mscc_status mscc_net_connection_open(mscc_connection *connection, mscc_net_connection_handle *own) {
    mscc_net_connection *self = connection->conn = calloc(1, sizeof *self);
    if (!self) return mscc_fail_errno("allocate a connection");
    self->connection = connection;
    self->net = net_of(connection);
    self->region.dma_buf = -1;
    self->in = (mscc_net_conn){.region = &self->region, .sockets = {-1}, .socket_count = 1};
    self->out = self->in;
    self->out.sends = true;
    self->out.puts = self->puts;
    self->out.capacity = MSCC_NET_CONNECTION_PUTS;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    self->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->wake_fd < 0) return mscc_fail_errno("make a connection");
    MSCC_TRY(make_memory(self));
    if (connection->device != MSCC_CPU)
        MSCC_TRY(mscc_copier_open(&self->copier, connection->device));
    MSCC_TRY(self->net->open(&self->out, &own->sending));
    MSCC_TRY(self->net->open(&self->in, &own->receiving));
    mscc_service_listen_net(NULL, NULL);
    mscc_lock();
    mscc_status status = mscc_service_check_net();
    if (status == MSCC_OK) status = mscc_service_start(&own->service);
    mscc_unlock();
    return status;
}

/* One round of a wait for the peer that began at `since`. */
static mscc_status may_wait(const mscc_net_connection *self, mscc_stage stage, int64_t since) {
    mscc_lock();
    const mscc_status status =
        mscc_oob_may_wait(self->connection->comm, stage, MSCC_ONLY(self->connection->peer), since);
    mscc_unlock();
    return status;
}

/* The peer's service thread queues the socket as an OOB message, and its end sends on it. */
static mscc_status dial_peer(mscc_net_connection *self, const mscc_address *service) {
    const mscc_connection *connection = self->connection;
    const uint64_t oob_tag = mscc_oob_tag_of(connection->peer_id, MSCC_OOB_SOCKET);
    mscc_message message = {.version = MSCC_PROTOCOL_VERSION,
                            .kind = MSCC_CONN,
                            .from = (uint32_t)connection->comm->rank,
                            .conn = {.region = MSCC_FOR_A_NET_CONNECTION, .sockets = 1}};
    memcpy(message.conn.hello.secret, service->secret, MSCC_SECRET_BYTES);
    memcpy(message.conn.info.bytes, &oob_tag, sizeof oob_tag);
    int *socket = &self->in.sockets[0];
    mscc_lock();
    message.to = connection->comm->members[connection->peer].id;
    const mscc_status status = mscc_service_dial(service, socket);
    mscc_unlock();
    MSCC_TRY(status);
    for (const int64_t since = mscc_now();
         send(*socket, &message, mscc_message_size(MSCC_CONN), MSG_NOSIGNAL) < 0;) {
        if (errno != EAGAIN) return mscc_fail_errno("connect to a peer");
        MSCC_TRY(may_wait(self, MSCC_DELIVERING, since));
        poll(&(struct pollfd){.fd = *socket, .events = POLLOUT}, 1, LOOK_EVERY / MSCC_MS);
    }
    return MSCC_OK;
}

mscc_status mscc_net_connection_connect(mscc_net_connection *self,
                                        const mscc_net_connection_handle *theirs) {
    mscc_comm *comm = self->connection->comm;
    MSCC_TRY(self->net->connect(&self->in, &theirs->sending));
    MSCC_TRY(self->net->connect(&self->out, &theirs->receiving));
    MSCC_TRY(dial_peer(self, &theirs->service));
    mscc_watchdog_count_net_connection(comm, self->connection->peer, 1);
    MSCC_TRY(mscc_thread_start(&self->thread, "mscc-net", mscc_net_progress, self));
    self->has_thread = true;
    mscc_thread_keep_near(self->thread, self->cq.nic->numa_node);
    return MSCC_OK;
}

/* Under the lock. Waits until the peer has delivered `count` slots and the put queue has room, or
 * until it has closed its end: then `*arrived` is false. The time-out is for each slot. */
static mscc_status await(mscc_net_connection *self, uint64_t count, bool *arrived) {
    uint64_t seen = 0;
    for (int64_t since = mscc_now();;) {
        const uint64_t delivered = mscc_net_connection_word(self, MSCC_NET_CONNECTION_DELIVERED);
        *arrived = delivered >= count;
        if (self->in_ended ||
            (*arrived && self->out.queued - self->out.finished < MSCC_NET_CONNECTION_PUTS))
            return MSCC_OK;
        if (delivered != seen) since = mscc_now();
        seen = delivered;
        MSCC_TRY(may_wait(self, MSCC_DELIVERING, since));
        mscc_wait_until(&self->changed, &self->lock, mscc_now() + LOOK_EVERY);
    }
}

/* A peer that closed because it had failed says why a moment later. */
static mscc_status fail_closed(const mscc_net_connection *self) {
    mscc_comm *comm = self->connection->comm;
    const int64_t deadline = mscc_now() + MSCC_CAUSE_WITHIN;
    mscc_lock();
    while (comm->status == MSCC_OK && mscc_now() < deadline) mscc_await_news(deadline);
    mscc_unlock();
    return mscc_fail(MSCC_ERR_PEER,
                     "rank %d closed its connection or ended before it had what rank %d wrote",
                     self->connection->peer, comm->rank);
}

/* Sets `*slot` to NULL if the peer has closed its end. */
static mscc_status claim(mscc_net_connection *self, mscc_net_connection_slot **slot) {
    bool is_free = false;
    pthread_mutex_lock(&self->lock);
    const uint64_t needed =
        self->posted + 1 - MSCC_MIN_OF(self->posted + 1, MSCC_NET_CONNECTION_SLOTS);
    const mscc_status status = await(self, needed, &is_free);
    *slot = self->in_ended ? NULL : &self->memory->out[self->posted % MSCC_NET_CONNECTION_SLOTS];
    pthread_mutex_unlock(&self->lock);
    return status;
}

static mscc_status post(mscc_net_connection *self, mscc_net_connection_slot *slot,
                        mscc_net_connection_header header) {
    const uint64_t at = (uint64_t)((char *)slot - self->region.data);
    bool unused;
    slot->header = header;
    pthread_mutex_lock(&self->lock);
    const mscc_status status = await(self, 0, &unused);
    if (status == MSCC_OK) {
        self->posted++;
        if (header.signal == 0) self->last_write = self->posted;
        mscc_net_connection_queue(
            self, (mscc_put){at, at + sizeof self->memory->out, sizeof header + header.bytes,
                             MSCC_NET_CONNECTION_ARRIVED, self->posted, MSCC_NO_WORD});
        mscc_net_connection_push(self);
        if (self->out.finished < self->out.queued) eventfd_write(self->wake_fd, 1);
    }
    pthread_mutex_unlock(&self->lock);
    return status;
}

mscc_status mscc_net_connection_write(mscc_net_connection *self, const mscc_memory *to,
                                      uint64_t to_offset, const mscc_memory *from,
                                      uint64_t from_offset, uint64_t bytes) {
    mscc_copier *copier = &self->connection->copier;
    for (uint64_t done = 0; done < bytes; done += MSCC_NET_CONNECTION_DATA) {
        const uint64_t size = MSCC_MIN_OF(bytes - done, (uint64_t)MSCC_NET_CONNECTION_DATA);
        mscc_net_connection_slot *slot = NULL;
        MSCC_TRY(claim(self, &slot));
        if (!slot) return fail_closed(self);
        if (from->device == MSCC_CPU) {
            memcpy(slot->data, from->data + from_offset + done, size);
        } else {
            MSCC_TRY(mscc_copier_start(copier, slot->data, from->data + from_offset + done, size));
            MSCC_TRY(mscc_copier_finish(copier));
        }
        MSCC_TRY(post(self, slot,
                      (mscc_net_connection_header){
                          .memory = to->id, .offset = to_offset + done, .bytes = size}));
    }
    return MSCC_OK;
}

mscc_status mscc_net_connection_signal(mscc_net_connection *self, const mscc_memory *states,
                                       uint32_t index, uint64_t value) {
    mscc_net_connection_slot *slot = NULL;
    MSCC_TRY(claim(self, &slot));
    const mscc_net_connection_header header = {
        .memory = states->id, .offset = index * sizeof(mscc_semaphore_state), .signal = value};
    return slot ? post(self, slot, header) : MSCC_OK;
}

mscc_status mscc_net_connection_flush(mscc_net_connection *self) {
    bool arrived = false;
    pthread_mutex_lock(&self->lock);
    const mscc_status status = await(self, self->posted, &arrived);
    arrived |= mscc_net_connection_word(self, MSCC_NET_CONNECTION_DELIVERED) >= self->last_write;
    pthread_mutex_unlock(&self->lock);
    return status != MSCC_OK || arrived ? status : fail_closed(self);
}

static void stop(mscc_net_connection *self) {
    mscc_comm *comm = self->connection->comm;
    bool arrived = false;
    pthread_mutex_lock(&self->lock);
    const mscc_status status = await(self, self->posted, &arrived);
    const int64_t deadline = mscc_now() + LAST_COUNT_WITHIN;
    while (status == MSCC_OK && !self->in_ended && !self->out_ended && mscc_now() < deadline &&
           self->out.finished < self->out.queued) {
        mscc_wait_until(&self->changed, &self->lock, deadline);
    }
    self->closing = true;
    eventfd_write(self->wake_fd, 1);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    if (status != MSCC_OK) mscc_watchdog_fail_here(comm, status);
}

void mscc_net_connection_close(mscc_net_connection *self) {
    if (!self) return;
    const mscc_connection *connection = self->connection;
    if (self->has_thread) stop(self);
    mscc_lock();
    if (self->in.sockets[0] >= 0) mscc_socket_close(self->in.sockets[0]);
    if (self->out.sockets[0] >= 0) mscc_socket_close(self->out.sockets[0]);
    mscc_oob_take(connection->comm, MSCC_OOB_PAYLOAD, connection->peer,
                  mscc_oob_tag_of(connection->id, MSCC_OOB_SOCKET), &(mscc_message){0}, NULL);
    mscc_unlock();
    self->net->close(&self->in);
    self->net->close(&self->out);
    self->net->dereg_mr(&self->region);
    self->net->close_cq(&self->cq);
    mscc_copier_close(&self->copier);
    if (self->transport) self->transport->release(&self->segment);
    if (self->wake_fd >= 0) close(self->wake_fd);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}
