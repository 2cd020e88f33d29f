/* A pipe's thread, which keeps its wires moving and delivers what comes. It waits for no peer. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "channels/net_connection_state.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "control/unix_socket.h"
#include "kernels/prims/host/primitives.h"

static void fail(const mscc_pipe *pipe, mscc_status status) {
    mscc_comm *comm = pipe->connection->comm;
    mscc_set_error("the %s connection of rank %d with rank %d failed: %s",
                   mscc_medium_name(pipe->connection->medium), comm->group_rank,
                   pipe->connection->peer, mscc_last_error());
    mscc_health_report(comm, status == MSCC_ERR_TIMEOUT ? status : MSCC_ERR_PEER);
}

static bool has_hung_up(const mscc_wire *wire) {
    char byte;
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): it does not wait
    const ssize_t size = recv(wire->sockets[0], &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    return size == 0 || (size < 0 && errno == ECONNRESET);
}

/* False once the wire has ended. Whether that is a fault is for those who wait to say. */
static bool advance(const mscc_pipe *pipe, mscc_wire *wire, bool *moved) {
    const mscc_status status = pipe->net->advance(wire, moved);
    if (status != MSCC_OK && status != MSCC_ERR_PEER && !has_hung_up(wire)) fail(pipe, status);
    return status == MSCC_OK;
}

bool mscc_pipe_queue(mscc_pipe *pipe, mscc_put put) {
    if (pipe->out.queued - pipe->out.finished == MSCC_PIPE_PUTS) return false;
    *mscc_wire_put(&pipe->out, pipe->out.queued++) = put;
    return true;
}

/* The peer calls us on it once its end is ready to receive. */
static bool has_socket(mscc_pipe *pipe) {
    const mscc_connection *connection = pipe->connection;
    int *socket = &pipe->out.sockets[0];
    mscc_message unused;
    if (*socket >= 0) return true;
    mscc_lock();
    const bool came =
        mscc_mail_take(connection->comm, MSCC_PARCEL, connection->peer,
                       mscc_topic_of(connection->id, MSCC_SOCKET_TOPIC), &unused, socket);
    const mscc_status status = came ? mscc_socket_keep(*socket) : MSCC_OK;
    mscc_unlock();
    if (status == MSCC_OK) return came;
    *socket = -1;
    fail(pipe, status);
    return false;
}

bool mscc_pipe_push(mscc_pipe *pipe) {
    const mscc_put count = {.word = MSCC_PIPE_DELIVERED, .value = pipe->delivered};
    if (pipe->told != pipe->delivered && mscc_pipe_queue(pipe, count)) pipe->told = pipe->delivered;
    if (pipe->out_ended || pipe->out.finished == pipe->out.queued || !has_socket(pipe))
        return false;
    bool moved = false;
    pipe->out_ended = !advance(pipe, &pipe->out, &moved);
    return moved || pipe->out_ended;
}

/* ---- Delivery -------------------------------------------------------------------------------- */

/* A signal to a semaphore that is no more harms nobody. */
static mscc_status deliver_to(mscc_pipe *pipe, const mscc_memory *memory, mscc_pipe_header header,
                              const char *data) {
    if (!memory && header.signal != 0) return MSCC_OK;
    if (!memory) return mscc_fail(MSCC_ERR_PEER, "a write came for memory that is not registered");
    if (header.bytes > MSCC_PIPE_DATA || memory->media < MSCC_ETHERNET)
        return mscc_fail(MSCC_ERR_PEER, "a message is damaged");
    if (header.signal != 0) header.bytes = sizeof(mscc_cell);
    MSCC_TRY(mscc_check_range(memory, header.offset, header.bytes, "the destination"));
    char *to = memory->data + header.offset;
    if (memory->device != MSCC_CPU) {
        if (memory->device != pipe->connection->device || header.signal != 0)
            return mscc_fail(MSCC_ERR_PEER, "a write came for a GPU that it was not made for");
        MSCC_TRY(mscc_copier_start(&pipe->copier, to, data, header.bytes));
        return mscc_copier_finish(&pipe->copier);
    }
    if (header.signal == 0) {
        memcpy(to, data, header.bytes);
    } else if ((uintptr_t)to % sizeof(mscc_cell) == 0) {
        mscc_store_release(&((mscc_cell *)to)->received, header.signal);
        mscc_wake(&((mscc_cell *)to)->doorbell);
    }
    return MSCC_OK;
}

/* With the lock, which it lets go of meanwhile. A process may exit as soon as it has a signal, so
 * the count of what came before leaves first. After a failure nothing more is delivered. */
static void deliver(mscc_pipe *pipe) {
    mscc_comm *comm = pipe->connection->comm;
    const mscc_pipe_slot *slot = &pipe->memory->in[pipe->delivered % MSCC_PIPE_SLOTS];
    const mscc_pipe_header header = slot->header;
    if (header.signal != 0) mscc_pipe_push(pipe);
    pthread_mutex_unlock(&pipe->lock);
    pthread_rwlock_rdlock(&comm->hub->memories_lock);
    const mscc_memory *memory = comm->hub->memories;
    while (memory && memory->id != header.memory) memory = memory->next;
    const mscc_status status = deliver_to(pipe, memory, header, slot->data);
    pthread_rwlock_unlock(&comm->hub->memories_lock);
    if (status != MSCC_OK) fail(pipe, status);
    pthread_mutex_lock(&pipe->lock);
    pipe->delivered += status == MSCC_OK;
}

/* ---- The thread ------------------------------------------------------------------------------ */

static bool pull(mscc_pipe *pipe, bool hung_up) {
    bool moved = false;
    if (pipe->in_ended) return false;
    pipe->in_ended = !advance(pipe, &pipe->in, &moved) || (hung_up && !moved);
    return moved || pipe->in_ended;
}

/* With the lock, which it lets go of meanwhile. Returns whether the peer has hung up, where the net
 * would not notice. */
static bool sleep_on(mscc_pipe *pipe) {
    const mscc_net *net = pipe->net;
    const bool owes = !pipe->out_ended && pipe->out.finished < pipe->out.queued;
    struct pollfd watched[] = {
        {.fd = pipe->alarm, .events = POLLIN},
        {.fd = pipe->in_ended ? -1 : pipe->in.sockets[0], .events = POLLIN},
        {.fd = owes && net->uses_sockets ? pipe->out.sockets[0] : -1, .events = POLLOUT},
        {.fd = pipe->in_ended ? -1 : net->descriptor(&pipe->in), .events = POLLIN},
        {.fd = owes ? net->descriptor(&pipe->out) : -1, .events = POLLIN}};
    const int milliseconds = owes && pipe->out.sockets[0] < 0 ? 1 : -1;
    eventfd_t rings;
    pthread_mutex_unlock(&pipe->lock);
    poll(watched, MSCC_COUNT(watched), milliseconds);
    if (watched[0].revents != 0) eventfd_read(pipe->alarm, &rings);
    pthread_mutex_lock(&pipe->lock);
    return !net->uses_sockets && watched[1].revents != 0;
}

void *mscc_pipe_pump(void *argument) {
    mscc_pipe *pipe = argument;
    mscc_comm *comm = pipe->connection->comm;
    bool armed = false, hung_up = false, drained = false;
    pthread_mutex_lock(&pipe->lock);
    while (!pipe->closing) {
        bool moved = pull(pipe, hung_up);
        while (comm->status == MSCC_OK && pipe->delivered < mscc_pipe_word(pipe, MSCC_PIPE_ARRIVED))
            deliver(pipe);
        moved |= mscc_pipe_push(pipe);
        if (pipe->in_ended && !drained) mscc_health_count_pipe(comm, pipe->connection->peer, -1);
        drained = pipe->in_ended;
        if (moved) {
            pthread_cond_broadcast(&pipe->changed);
            armed = false;
        } else if (!armed && !pipe->net->uses_sockets) {
            pipe->net->arm(&pipe->in);
            pipe->net->arm(&pipe->out);
            armed = true;
        } else {
            hung_up |= sleep_on(pipe);
            armed = false;
        }
    }
    pthread_mutex_unlock(&pipe->lock);
    if (!drained) mscc_health_count_pipe(comm, pipe->connection->peer, -1);
    return NULL;
}
