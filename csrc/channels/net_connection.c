/* A pipe's life, and its writer's side. */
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

static mscc_status make_memory(mscc_pipe *pipe) {
    const mscc_connection *connection = pipe->connection;
    mscc_nic_wish wish = mscc_nic_wish_of(connection->comm, NULL);
    if (connection->medium >= MSCC_IB0)
        wish.port = 1 + __builtin_ctz(connection->medium / MSCC_IB0);
    MSCC_TRY(pipe->net->choose_nic(wish, &pipe->region.nic));
    MSCC_TRY(mscc_make_segment(connection->device, true, sizeof(mscc_pipe_memory), &pipe->transport,
                               &pipe->segment));
    pipe->memory = pipe->segment.host_base;
    pipe->region.data = (char *)pipe->memory->out;
    pipe->region.bytes = sizeof pipe->memory->out + sizeof pipe->memory->in;
    pipe->region.words = pipe->memory->words;
    pipe->region.word_count = MSCC_PIPE_WORDS;
    return pipe->net->enrol(&pipe->region);
}

mscc_status mscc_pipe_open(mscc_connection *connection, mscc_pipe_card *own) {
    mscc_pipe *pipe = connection->pipe = calloc(1, sizeof *pipe);
    if (!pipe) return mscc_fail_errno("allocate a connection");
    pipe->connection = connection;
    pipe->net = mscc_nets[mscc_net_index(connection->medium == MSCC_ETHERNET ? "tcp" : "verbs")];
    pipe->region.dma_buf = -1;
    pipe->in = (mscc_wire){.region = &pipe->region, .sockets = {-1}, .socket_count = 1};
    pipe->out = pipe->in;
    pipe->out.sends = true;
    pipe->out.puts = pipe->puts;
    pipe->out.capacity = MSCC_PIPE_PUTS;
    pthread_mutex_init(&pipe->lock, NULL);
    pthread_cond_init(&pipe->changed, NULL);
    pipe->alarm = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (pipe->alarm < 0) return mscc_fail_errno("make a connection");
    MSCC_TRY(make_memory(pipe));
    if (connection->device != MSCC_CPU)
        MSCC_TRY(mscc_copier_open(&pipe->copier, connection->device));
    MSCC_TRY(pipe->net->open(&pipe->out, &own->sending));
    MSCC_TRY(pipe->net->open(&pipe->in, &own->receiving));
    mscc_service_listen_far(NULL, NULL);
    mscc_lock();
    mscc_status status = mscc_service_check_far();
    if (status == MSCC_OK) status = mscc_service_start(&own->service);
    mscc_unlock();
    return status;
}

/* One round of a wait for the peer that began at `since`. */
static mscc_status may_wait(const mscc_pipe *pipe, mscc_stage stage, int64_t since) {
    mscc_lock();
    const mscc_status status =
        mscc_mail_may_wait(pipe->connection->comm, stage, MSCC_ONLY(pipe->connection->peer), since);
    mscc_unlock();
    return status;
}

/* The peer's service thread puts the socket in its mailbox, for its end to send on. */
static mscc_status call_peer(mscc_pipe *pipe, const mscc_address *service) {
    const mscc_connection *connection = pipe->connection;
    const uint64_t topic = mscc_topic_of(connection->peer_id, MSCC_SOCKET_TOPIC);
    mscc_message message = {.version = MSCC_WIRE_VERSION,
                            .kind = MSCC_WIRE,
                            .from = (uint32_t)connection->comm->group_rank,
                            .wire = {.region = MSCC_FOR_A_PIPE, .sockets = 1}};
    memcpy(message.wire.hello.secret, service->secret, MSCC_SECRET_BYTES);
    memcpy(message.wire.card.bytes, &topic, sizeof topic);
    int *socket = &pipe->in.sockets[0];
    mscc_lock();
    message.to = connection->comm->members[connection->peer].id;
    const mscc_status status = mscc_service_dial(service, socket);
    mscc_unlock();
    MSCC_TRY(status);
    for (const int64_t since = mscc_now();
         send(*socket, &message, mscc_message_size(MSCC_WIRE), MSG_NOSIGNAL) < 0;) {
        if (errno != EAGAIN) return mscc_fail_errno("connect to a peer");
        MSCC_TRY(may_wait(pipe, MSCC_DELIVERING, since));
        poll(&(struct pollfd){.fd = *socket, .events = POLLOUT}, 1, LOOK_EVERY / MSCC_MS);
    }
    return MSCC_OK;
}

mscc_status mscc_pipe_connect(mscc_pipe *pipe, const mscc_pipe_card *theirs) {
    mscc_comm *comm = pipe->connection->comm;
    MSCC_TRY(pipe->net->connect(&pipe->in, &theirs->sending));
    MSCC_TRY(pipe->net->connect(&pipe->out, &theirs->receiving));
    MSCC_TRY(call_peer(pipe, &theirs->service));
    mscc_health_count_pipe(comm, pipe->connection->peer, 1);
    MSCC_TRY(mscc_thread_start(&pipe->thread, "mscc-pipe", mscc_pipe_pump, pipe));
    pipe->has_thread = true;
    mscc_thread_keep_near(pipe->thread, pipe->region.nic->numa_node);
    return MSCC_OK;
}

/* Under the lock. Waits until the peer has delivered `count` slots and the wire has room, or until
 * it has closed its end: then `*arrived` is false. The time-out is for each slot. */
static mscc_status await(mscc_pipe *pipe, uint64_t count, bool *arrived) {
    uint64_t seen = 0;
    for (int64_t since = mscc_now();;) {
        const uint64_t delivered = mscc_pipe_word(pipe, MSCC_PIPE_DELIVERED);
        *arrived = delivered >= count;
        if (pipe->in_ended || (*arrived && pipe->out.queued - pipe->out.finished < MSCC_PIPE_PUTS))
            return MSCC_OK;
        if (delivered != seen) since = mscc_now();
        seen = delivered;
        MSCC_TRY(may_wait(pipe, MSCC_DELIVERING, since));
        mscc_wait_until(&pipe->changed, &pipe->lock, mscc_now() + LOOK_EVERY);
    }
}

/* A peer that closed because it had failed says why a moment later. */
static mscc_status fail_closed(const mscc_pipe *pipe) {
    mscc_comm *comm = pipe->connection->comm;
    const int64_t deadline = mscc_now() + MSCC_CAUSE_WITHIN;
    mscc_lock();
    while (comm->status == MSCC_OK && mscc_now() < deadline) mscc_await_news(deadline);
    mscc_unlock();
    return mscc_fail(MSCC_ERR_PEER,
                     "rank %d closed its connection or ended before it had what rank %d wrote",
                     pipe->connection->peer, comm->group_rank);
}

/* Sets `*slot` to NULL if the peer has closed its end. */
static mscc_status claim(mscc_pipe *pipe, mscc_pipe_slot **slot) {
    bool is_free = false;
    pthread_mutex_lock(&pipe->lock);
    const uint64_t needed = pipe->posted + 1 - MSCC_MIN_OF(pipe->posted + 1, MSCC_PIPE_SLOTS);
    const mscc_status status = await(pipe, needed, &is_free);
    *slot = pipe->in_ended ? NULL : &pipe->memory->out[pipe->posted % MSCC_PIPE_SLOTS];
    pthread_mutex_unlock(&pipe->lock);
    return status;
}

static mscc_status post(mscc_pipe *pipe, mscc_pipe_slot *slot, mscc_pipe_header header) {
    const uint64_t at = (uint64_t)((char *)slot - pipe->region.data);
    bool unused;
    slot->header = header;
    pthread_mutex_lock(&pipe->lock);
    const mscc_status status = await(pipe, 0, &unused);
    if (status == MSCC_OK) {
        pipe->posted++;
        if (header.signal == 0) pipe->last_write = pipe->posted;
        mscc_pipe_queue(pipe,
                        (mscc_put){at, at + sizeof pipe->memory->out, sizeof header + header.bytes,
                                   MSCC_PIPE_ARRIVED, pipe->posted, MSCC_NO_WORD});
        mscc_pipe_push(pipe);
        if (pipe->out.finished < pipe->out.queued) eventfd_write(pipe->alarm, 1);
    }
    pthread_mutex_unlock(&pipe->lock);
    return status;
}

mscc_status mscc_pipe_write(mscc_pipe *pipe, const mscc_memory *to, uint64_t to_offset,
                            const mscc_memory *from, uint64_t from_offset, uint64_t bytes) {
    mscc_copier *copier = &pipe->connection->copier;
    for (uint64_t done = 0; done < bytes; done += MSCC_PIPE_DATA) {
        const uint64_t size = MSCC_MIN_OF(bytes - done, (uint64_t)MSCC_PIPE_DATA);
        mscc_pipe_slot *slot = NULL;
        MSCC_TRY(claim(pipe, &slot));
        if (!slot) return fail_closed(pipe);
        if (from->device == MSCC_CPU) {
            memcpy(slot->data, from->data + from_offset + done, size);
        } else {
            MSCC_TRY(mscc_copier_start(copier, slot->data, from->data + from_offset + done, size));
            MSCC_TRY(mscc_copier_finish(copier));
        }
        MSCC_TRY(
            post(pipe, slot,
                 (mscc_pipe_header){.memory = to->id, .offset = to_offset + done, .bytes = size}));
    }
    return MSCC_OK;
}

mscc_status mscc_pipe_signal(mscc_pipe *pipe, const mscc_memory *cells, uint32_t index,
                             uint64_t value) {
    mscc_pipe_slot *slot = NULL;
    MSCC_TRY(claim(pipe, &slot));
    const mscc_pipe_header header = {
        .memory = cells->id, .offset = index * sizeof(mscc_cell), .signal = value};
    return slot ? post(pipe, slot, header) : MSCC_OK;
}

mscc_status mscc_pipe_flush(mscc_pipe *pipe) {
    bool arrived = false;
    pthread_mutex_lock(&pipe->lock);
    const mscc_status status = await(pipe, pipe->posted, &arrived);
    arrived |= mscc_pipe_word(pipe, MSCC_PIPE_DELIVERED) >= pipe->last_write;
    pthread_mutex_unlock(&pipe->lock);
    return status != MSCC_OK || arrived ? status : fail_closed(pipe);
}

static void stop(mscc_pipe *pipe) {
    mscc_comm *comm = pipe->connection->comm;
    bool arrived = false;
    pthread_mutex_lock(&pipe->lock);
    const mscc_status status = await(pipe, pipe->posted, &arrived);
    const int64_t deadline = mscc_now() + LAST_COUNT_WITHIN;
    while (status == MSCC_OK && !pipe->in_ended && !pipe->out_ended && mscc_now() < deadline &&
           pipe->out.finished < pipe->out.queued) {
        mscc_wait_until(&pipe->changed, &pipe->lock, deadline);
    }
    pipe->closing = true;
    eventfd_write(pipe->alarm, 1);
    pthread_mutex_unlock(&pipe->lock);
    pthread_join(pipe->thread, NULL);
    if (status != MSCC_OK) mscc_health_fail_here(comm, status);
}

void mscc_pipe_close(mscc_pipe *pipe) {
    if (!pipe) return;
    const mscc_connection *connection = pipe->connection;
    if (pipe->has_thread) stop(pipe);
    mscc_lock();
    if (pipe->in.sockets[0] >= 0) mscc_socket_close(pipe->in.sockets[0]);
    if (pipe->out.sockets[0] >= 0) mscc_socket_close(pipe->out.sockets[0]);
    mscc_mail_take(connection->comm, MSCC_PARCEL, connection->peer,
                   mscc_topic_of(connection->id, MSCC_SOCKET_TOPIC), &(mscc_message){0}, NULL);
    mscc_unlock();
    pipe->net->close(&pipe->in);
    pipe->net->close(&pipe->out);
    pipe->net->withdraw(&pipe->region);
    mscc_copier_close(&pipe->copier);
    if (pipe->transport) pipe->transport->release(&pipe->segment);
    if (pipe->alarm >= 0) close(pipe->alarm);
    pthread_cond_destroy(&pipe->changed);
    pthread_mutex_destroy(&pipe->lock);
    free(pipe);
}
