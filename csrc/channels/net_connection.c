/* Opening and closing a net connection. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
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

/* Under the lock. */
static mscc_status join_proxy(mscc_net_connection *self, const mscc_nic *nic,
                              mscc_net_connection_handle *own) {
    mscc_channel_state *state = self->connection->comm->state;
    mscc_proxy_add_client(self->proxy);
    self->is_client = true;
    self->next = state->net_connections;
    state->net_connections = self;
    MSCC_TRY(mscc_proxy_cq(self->proxy, self->net, nic, &self->region.cq));
    MSCC_TRY(self->net->reg_mr(&self->region));
    MSCC_TRY(self->net->open(&self->out, &own->sending));
    return self->net->open(&self->in, &own->receiving);
}

static mscc_status open_ends(mscc_net_connection *self, mscc_net_connection_handle *own) {
    const mscc_connection *connection = self->connection;
    const mscc_nic *nic = NULL;
    mscc_nic_hints hints = mscc_nic_hints_of(connection->comm, NULL);
    if (connection->medium >= MSCC_IB0)
        hints.port = 1 + __builtin_ctz(connection->medium / MSCC_IB0);
    MSCC_TRY(self->net->choose_nic(hints, &nic));
    MSCC_TRY(mscc_make_segment(connection->device, true, sizeof(mscc_net_connection_memory),
                               &self->transport, &self->segment));
    self->memory = self->segment.host_base;
    self->region =
        (mscc_region){.data = (char *)&self->memory->out,
                      .bytes = sizeof *self->memory - offsetof(mscc_net_connection_memory, out),
                      .words = self->memory->words,
                      .word_count = MSCC_NET_CONNECTION_WORDS,
                      .dma_buf = -1};
    MSCC_TRY(mscc_proxy_for_channels(connection->comm, &self->proxy));
    self->lock = mscc_proxy_lock(self->proxy);
    pthread_mutex_lock(self->lock);
    const mscc_status status = join_proxy(self, nic, own);
    pthread_mutex_unlock(self->lock);
    return status;
}

mscc_status mscc_net_connection_open(mscc_connection *connection, mscc_net_connection_handle *own) {
    mscc_net_connection *self = connection->conn = calloc(1, sizeof *self);
    if (!self) return mscc_fail_errno("allocate a connection");
    self->task.advance = mscc_net_connection_advance;
    self->connection = connection;
    self->net = net_of(connection);
    self->in = (mscc_net_conn){
        .region = &self->region, .sockets = {-1}, .socket_count = 1, .owner = &self->task};
    self->out = self->in;
    self->out.sends = true;
    self->out.puts = self->puts;
    self->out.capacity = MSCC_NET_CONNECTION_PUTS;
    pthread_cond_init(&self->changed, NULL);
    MSCC_TRY(open_ends(self, own));
    if (connection->device != MSCC_CPU)
        MSCC_TRY(mscc_copier_open(&self->copier, connection->device));
    self->gpu_path = mscc_gpu_path_of(connection->comm, self->proxy, self->net, self->region.cq,
                                      connection->device);
    mscc_service_listen_net(NULL, NULL);
    mscc_lock();
    mscc_status status = mscc_service_check_net();
    if (status == MSCC_OK) status = mscc_service_start(&own->service);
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
        MSCC_TRY(mscc_net_connection_may_wait(self, since));
        poll(&(struct pollfd){.fd = *socket, .events = POLLOUT}, 1, LOOK_EVERY / MSCC_MS);
    }
    return MSCC_OK;
}

/* After a dial has failed. A peer's last message may be a moment behind its exit. */
static bool has_peer_left(const mscc_net_connection *self) {
    const mscc_member *peer = &self->connection->comm->members[self->connection->peer];
    const int64_t deadline = mscc_now() + MSCC_CAUSE_WITHIN;
    mscc_lock();
    while (peer->presence == MSCC_IS_HERE && mscc_now() < deadline) mscc_await_news(deadline);
    mscc_unlock();
    return mscc_left_in_order(peer->presence);
}

/* Under the lock. */
static mscc_status connect_ends(mscc_net_connection *self,
                                const mscc_net_connection_handle *theirs) {
    MSCC_TRY(self->net->connect(&self->in, &theirs->sending));
    return self->net->connect(&self->out, &theirs->receiving);
}

mscc_status mscc_net_connection_connect(mscc_net_connection *self,
                                        const mscc_net_connection_handle *theirs) {
    pthread_mutex_lock(self->lock);
    mscc_status status = connect_ends(self, theirs);
    pthread_mutex_unlock(self->lock);
    MSCC_TRY(status);
    /* A peer that has left is a fault only for those who use the connection. */
    const mscc_status dialled = dial_peer(self, &theirs->service);
    if (dialled != MSCC_OK && !has_peer_left(self)) return dialled;
    mscc_watchdog_count_net_connection(self->connection->comm, self->connection->peer, 1);
    pthread_mutex_lock(self->lock);
    self->is_connected = true;
    self->in_ended = self->out_ended = dialled != MSCC_OK;
    if (dialled == MSCC_OK)
        status = mscc_proxy_watch(self->proxy, &self->task, self->in.sockets[0], &self->in_events,
                                  EPOLLIN);
    mscc_proxy_make_due(self->proxy, &self->task);
    mscc_proxy_wake(self->proxy);
    pthread_mutex_unlock(self->lock);
    return status;
}

static void finish_sending(mscc_net_connection *self) {
    const mscc_status status = mscc_net_connection_drain(self, &(bool){false});
    const int64_t deadline = mscc_now() + LAST_COUNT_WITHIN;
    pthread_mutex_lock(self->lock);
    while (status == MSCC_OK && !self->in_ended && !self->out_ended && mscc_now() < deadline &&
           self->out.finished < self->out.queued) {
        mscc_wait_until(&self->changed, self->lock, deadline);
    }
    pthread_mutex_unlock(self->lock);
    if (status != MSCC_OK) mscc_watchdog_fail_here(self->connection->comm, status);
}

static void leave_proxy(mscc_net_connection *self) {
    mscc_comm *comm = self->connection->comm;
    pthread_mutex_lock(self->lock);
    while (self->waiters != 0) pthread_cond_wait(&self->changed, self->lock);
    mscc_net_connection **at = &comm->state->net_connections;
    while (*at != self) at = &(*at)->next;
    *at = self->next;
    self->closing = true;
    mscc_proxy_watch(self->proxy, &self->task, self->in.sockets[0], &self->in_events, 0);
    mscc_proxy_watch(self->proxy, &self->task, self->out.sockets[0], &self->out_events, 0);
    self->net->close(&self->in);
    self->net->close(&self->out);
    self->net->dereg_mr(&self->region);
    mscc_proxy_remove_client(self->proxy, &self->task);
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(self->lock);
    if (self->has_copy_thread) pthread_join(self->copy_thread, NULL);
    if (self->is_connected && !self->is_drained)
        mscc_watchdog_count_net_connection(comm, self->connection->peer, -1);
}

void mscc_net_connection_close(mscc_net_connection *self) {
    if (!self) return;
    const mscc_connection *connection = self->connection;
    if (self->is_connected) finish_sending(self);
    if (self->is_client) leave_proxy(self);
    mscc_lock();
    if (self->in.sockets[0] >= 0) mscc_socket_close(self->in.sockets[0]);
    if (self->out.sockets[0] >= 0) mscc_socket_close(self->out.sockets[0]);
    mscc_oob_take(connection->comm, MSCC_OOB_PAYLOAD, connection->peer,
                  mscc_oob_tag_of(connection->id, MSCC_OOB_SOCKET), &(mscc_message){0}, NULL);
    mscc_unlock();
    mscc_copier_close(&self->copier);
    if (self->transport) self->transport->release(&self->segment);
    pthread_cond_destroy(&self->changed);
    free(self);
}
