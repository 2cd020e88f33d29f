/* A net connection's life, and its writer's side. */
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
#include "proxy/proxy.h"

#define LOOK_EVERY (20 * MSCC_MS)
#define LAST_COUNT_WITHIN (200 * MSCC_MS)

static mscc_status make_memory(mscc_net_connection *net_connection) {
    const mscc_connection *connection = net_connection->connection;
    mscc_nic_hints hints = mscc_nic_hints_of(connection->comm, NULL);
    if (connection->medium >= MSCC_IB0)
        hints.port = 1 + __builtin_ctz(connection->medium / MSCC_IB0);
    MSCC_TRY(net_connection->net->choose_nic(hints, &net_connection->region.nic));
    MSCC_TRY(mscc_make_segment(connection->device, true, sizeof(mscc_net_connection_memory),
                               &net_connection->transport, &net_connection->segment));
    net_connection->memory = net_connection->segment.host_base;
    net_connection->region.data = (char *)net_connection->memory->out;
    net_connection->region.bytes =
        sizeof net_connection->memory->out + sizeof net_connection->memory->in;
    net_connection->region.words = net_connection->memory->words;
    net_connection->region.word_count = MSCC_NET_CONNECTION_WORDS;
    return net_connection->net->reg_mr(&net_connection->region);
}

mscc_status mscc_net_connection_open(mscc_connection *connection, mscc_net_connection_handle *own) {
    mscc_net_connection *net_connection = connection->net_connection =
        calloc(1, sizeof *net_connection);
    if (!net_connection) return mscc_fail_errno("allocate a connection");
    net_connection->connection = connection;
    net_connection->net =
        mscc_nets[mscc_net_index(connection->medium == MSCC_ETHERNET ? "tcp" : "verbs")];
    net_connection->region.dma_buf = -1;
    net_connection->in =
        (mscc_net_conn){.region = &net_connection->region, .sockets = {-1}, .socket_count = 1};
    net_connection->out = net_connection->in;
    net_connection->out.sends = true;
    net_connection->out.puts = net_connection->puts;
    net_connection->out.capacity = MSCC_NET_CONNECTION_PUTS;
    pthread_mutex_init(&net_connection->lock, NULL);
    pthread_cond_init(&net_connection->changed, NULL);
    net_connection->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (net_connection->wake_fd < 0) return mscc_fail_errno("make a connection");
    MSCC_TRY(make_memory(net_connection));
    if (connection->device != MSCC_CPU)
        MSCC_TRY(mscc_copier_open(&net_connection->copier, connection->device));
    MSCC_TRY(net_connection->net->open(&net_connection->out, &own->sending));
    MSCC_TRY(net_connection->net->open(&net_connection->in, &own->receiving));
    mscc_service_listen_net(NULL, NULL);
    mscc_lock();
    mscc_status status = mscc_service_check_net();
    if (status == MSCC_OK) status = mscc_service_start(&own->service);
    mscc_unlock();
    return status;
}

/* One round of a wait for the peer that began at `since`. */
static mscc_status may_wait(const mscc_net_connection *net_connection, mscc_stage stage,
                            int64_t since) {
    mscc_lock();
    const mscc_status status =
        mscc_oob_may_wait(net_connection->connection->comm, stage,
                          MSCC_ONLY(net_connection->connection->peer), since);
    mscc_unlock();
    return status;
}

/* The peer's service thread puts the socket in its mailbox, for its end to send on. */
static mscc_status call_peer(mscc_net_connection *net_connection, const mscc_address *service) {
    const mscc_connection *connection = net_connection->connection;
    const uint64_t oob_tag = mscc_oob_tag_of(connection->peer_id, MSCC_OOB_SOCKET);
    mscc_message message = {.version = MSCC_PROTOCOL_VERSION,
                            .kind = MSCC_CONN,
                            .from = (uint32_t)connection->comm->rank,
                            .conn = {.region = MSCC_FOR_A_NET_CONNECTION, .sockets = 1}};
    memcpy(message.conn.hello.secret, service->secret, MSCC_SECRET_BYTES);
    memcpy(message.conn.card.bytes, &oob_tag, sizeof oob_tag);
    int *socket = &net_connection->in.sockets[0];
    mscc_lock();
    message.to = connection->comm->members[connection->peer].id;
    const mscc_status status = mscc_service_dial(service, socket);
    mscc_unlock();
    MSCC_TRY(status);
    for (const int64_t since = mscc_now();
         send(*socket, &message, mscc_message_size(MSCC_CONN), MSG_NOSIGNAL) < 0;) {
        if (errno != EAGAIN) return mscc_fail_errno("connect to a peer");
        MSCC_TRY(may_wait(net_connection, MSCC_DELIVERING, since));
        poll(&(struct pollfd){.fd = *socket, .events = POLLOUT}, 1, LOOK_EVERY / MSCC_MS);
    }
    return MSCC_OK;
}

mscc_status mscc_net_connection_connect(mscc_net_connection *net_connection,
                                        const mscc_net_connection_handle *theirs) {
    mscc_comm *comm = net_connection->connection->comm;
    MSCC_TRY(net_connection->net->connect(&net_connection->in, &theirs->sending));
    MSCC_TRY(net_connection->net->connect(&net_connection->out, &theirs->receiving));
    MSCC_TRY(call_peer(net_connection, &theirs->service));
    mscc_watchdog_count_net_connection(comm, net_connection->connection->peer, 1);
    MSCC_TRY(
        mscc_thread_start(&net_connection->thread, "mscc-net", mscc_net_progress, net_connection));
    net_connection->has_thread = true;
    mscc_thread_keep_near(net_connection->thread, net_connection->region.nic->numa_node);
    return MSCC_OK;
}

/* Under the lock. Waits until the peer has delivered `count` slots and the connection has room, or
 * until it has closed its end: then `*arrived` is false. The time-out is for each slot. */
static mscc_status await(mscc_net_connection *net_connection, uint64_t count, bool *arrived) {
    uint64_t seen = 0;
    for (int64_t since = mscc_now();;) {
        const uint64_t delivered =
            mscc_net_connection_word(net_connection, MSCC_NET_CONNECTION_DELIVERED);
        *arrived = delivered >= count;
        if (net_connection->in_ended ||
            (*arrived &&
             net_connection->out.queued - net_connection->out.finished < MSCC_NET_CONNECTION_PUTS))
            return MSCC_OK;
        if (delivered != seen) since = mscc_now();
        seen = delivered;
        MSCC_TRY(may_wait(net_connection, MSCC_DELIVERING, since));
        mscc_wait_until(&net_connection->changed, &net_connection->lock, mscc_now() + LOOK_EVERY);
    }
}

/* A peer that closed because it had failed says why a moment later. */
static mscc_status fail_closed(const mscc_net_connection *net_connection) {
    mscc_comm *comm = net_connection->connection->comm;
    const int64_t deadline = mscc_now() + MSCC_CAUSE_WITHIN;
    mscc_lock();
    while (comm->status == MSCC_OK && mscc_now() < deadline) mscc_await_news(deadline);
    mscc_unlock();
    return mscc_fail(MSCC_ERR_PEER,
                     "rank %d closed its connection or ended before it had what rank %d wrote",
                     net_connection->connection->peer, comm->rank);
}

/* Sets `*slot` to NULL if the peer has closed its end. */
static mscc_status claim(mscc_net_connection *net_connection, mscc_net_connection_slot **slot) {
    bool is_free = false;
    pthread_mutex_lock(&net_connection->lock);
    const uint64_t needed = net_connection->posted + 1 -
                            MSCC_MIN_OF(net_connection->posted + 1, MSCC_NET_CONNECTION_SLOTS);
    const mscc_status status = await(net_connection, needed, &is_free);
    *slot = net_connection->in_ended
                ? NULL
                : &net_connection->memory->out[net_connection->posted % MSCC_NET_CONNECTION_SLOTS];
    pthread_mutex_unlock(&net_connection->lock);
    return status;
}

static mscc_status post(mscc_net_connection *net_connection, mscc_net_connection_slot *slot,
                        mscc_net_connection_header header) {
    const uint64_t at = (uint64_t)((char *)slot - net_connection->region.data);
    bool unused;
    slot->header = header;
    pthread_mutex_lock(&net_connection->lock);
    const mscc_status status = await(net_connection, 0, &unused);
    if (status == MSCC_OK) {
        net_connection->posted++;
        if (header.signal == 0) net_connection->last_write = net_connection->posted;
        mscc_net_connection_queue(
            net_connection,
            (mscc_put){at, at + sizeof net_connection->memory->out, sizeof header + header.bytes,
                       MSCC_NET_CONNECTION_ARRIVED, net_connection->posted, MSCC_NO_WORD});
        mscc_net_connection_push(net_connection);
        if (net_connection->out.finished < net_connection->out.queued)
            eventfd_write(net_connection->wake_fd, 1);
    }
    pthread_mutex_unlock(&net_connection->lock);
    return status;
}

mscc_status mscc_net_connection_write(mscc_net_connection *net_connection, const mscc_memory *to,
                                      uint64_t to_offset, const mscc_memory *from,
                                      uint64_t from_offset, uint64_t bytes) {
    mscc_copier *copier = &net_connection->connection->copier;
    for (uint64_t done = 0; done < bytes; done += MSCC_NET_CONNECTION_DATA) {
        const uint64_t size = MSCC_MIN_OF(bytes - done, (uint64_t)MSCC_NET_CONNECTION_DATA);
        mscc_net_connection_slot *slot = NULL;
        MSCC_TRY(claim(net_connection, &slot));
        if (!slot) return fail_closed(net_connection);
        if (from->device == MSCC_CPU) {
            memcpy(slot->data, from->data + from_offset + done, size);
        } else {
            MSCC_TRY(mscc_copier_start(copier, slot->data, from->data + from_offset + done, size));
            MSCC_TRY(mscc_copier_finish(copier));
        }
        MSCC_TRY(post(net_connection, slot,
                      (mscc_net_connection_header){
                          .memory = to->id, .offset = to_offset + done, .bytes = size}));
    }
    return MSCC_OK;
}

mscc_status mscc_net_connection_signal(mscc_net_connection *net_connection,
                                       const mscc_memory *states, uint32_t index, uint64_t value) {
    mscc_net_connection_slot *slot = NULL;
    MSCC_TRY(claim(net_connection, &slot));
    const mscc_net_connection_header header = {
        .memory = states->id, .offset = index * sizeof(mscc_semaphore_state), .signal = value};
    return slot ? post(net_connection, slot, header) : MSCC_OK;
}

mscc_status mscc_net_connection_flush(mscc_net_connection *net_connection) {
    bool arrived = false;
    pthread_mutex_lock(&net_connection->lock);
    const mscc_status status = await(net_connection, net_connection->posted, &arrived);
    arrived |= mscc_net_connection_word(net_connection, MSCC_NET_CONNECTION_DELIVERED) >=
               net_connection->last_write;
    pthread_mutex_unlock(&net_connection->lock);
    return status != MSCC_OK || arrived ? status : fail_closed(net_connection);
}

static void stop(mscc_net_connection *net_connection) {
    mscc_comm *comm = net_connection->connection->comm;
    bool arrived = false;
    pthread_mutex_lock(&net_connection->lock);
    const mscc_status status = await(net_connection, net_connection->posted, &arrived);
    const int64_t deadline = mscc_now() + LAST_COUNT_WITHIN;
    while (status == MSCC_OK && !net_connection->in_ended && !net_connection->out_ended &&
           mscc_now() < deadline && net_connection->out.finished < net_connection->out.queued) {
        mscc_wait_until(&net_connection->changed, &net_connection->lock, deadline);
    }
    net_connection->closing = true;
    eventfd_write(net_connection->wake_fd, 1);
    pthread_mutex_unlock(&net_connection->lock);
    pthread_join(net_connection->thread, NULL);
    if (status != MSCC_OK) mscc_watchdog_fail_here(comm, status);
}

void mscc_net_connection_close(mscc_net_connection *net_connection) {
    if (!net_connection) return;
    const mscc_connection *connection = net_connection->connection;
    if (net_connection->has_thread) stop(net_connection);
    mscc_lock();
    if (net_connection->in.sockets[0] >= 0) mscc_socket_close(net_connection->in.sockets[0]);
    if (net_connection->out.sockets[0] >= 0) mscc_socket_close(net_connection->out.sockets[0]);
    mscc_oob_take(connection->comm, MSCC_OOB_PAYLOAD, connection->peer,
                  mscc_oob_tag_of(connection->id, MSCC_OOB_SOCKET), &(mscc_message){0}, NULL);
    mscc_unlock();
    net_connection->net->close(&net_connection->in);
    net_connection->net->close(&net_connection->out);
    net_connection->net->dereg_mr(&net_connection->region);
    mscc_copier_close(&net_connection->copier);
    if (net_connection->transport) net_connection->transport->release(&net_connection->segment);
    if (net_connection->wake_fd >= 0) close(net_connection->wake_fd);
    pthread_cond_destroy(&net_connection->changed);
    pthread_mutex_destroy(&net_connection->lock);
    free(net_connection);
}
