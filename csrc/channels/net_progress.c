/* A net connection's thread, which keeps its connections moving and delivers what comes. It waits
 * for no peer. */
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

static void fail(const mscc_net_connection *net_connection, mscc_status status) {
    mscc_comm *comm = net_connection->connection->comm;
    mscc_set_error("the %s connection of rank %d with rank %d failed: %s",
                   mscc_medium_name(net_connection->connection->medium), comm->rank,
                   net_connection->connection->peer, mscc_last_error());
    mscc_watchdog_report(comm, status == MSCC_ERR_TIMEOUT ? status : MSCC_ERR_PEER);
}

static bool has_hung_up(const mscc_net_conn *conn) {
    char byte;
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): it does not wait
    const ssize_t size = recv(conn->sockets[0], &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    return size == 0 || (size < 0 && errno == ECONNRESET);
}

/* False once the connection has ended. Whether that is a fault is for those who wait to say. */
static bool advance(const mscc_net_connection *net_connection, mscc_net_conn *conn, bool *moved) {
    const mscc_status status = net_connection->net->advance(conn, moved);
    if (status != MSCC_OK && status != MSCC_ERR_PEER && !has_hung_up(conn))
        fail(net_connection, status);
    return status == MSCC_OK;
}

bool mscc_net_connection_queue(mscc_net_connection *net_connection, mscc_put put) {
    if (net_connection->out.queued - net_connection->out.finished == MSCC_NET_CONNECTION_PUTS)
        return false;
    *mscc_conn_put(&net_connection->out, net_connection->out.queued++) = put;
    return true;
}

/* The peer calls us on it once its end is ready to receive. */
static bool has_socket(mscc_net_connection *net_connection) {
    const mscc_connection *connection = net_connection->connection;
    int *socket = &net_connection->out.sockets[0];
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
    fail(net_connection, status);
    return false;
}

bool mscc_net_connection_push(mscc_net_connection *net_connection) {
    const mscc_put count = {.word = MSCC_NET_CONNECTION_DELIVERED,
                            .value = net_connection->delivered};
    if (net_connection->told != net_connection->delivered &&
        mscc_net_connection_queue(net_connection, count))
        net_connection->told = net_connection->delivered;
    if (net_connection->out_ended || net_connection->out.finished == net_connection->out.queued ||
        !has_socket(net_connection))
        return false;
    bool moved = false;
    net_connection->out_ended = !advance(net_connection, &net_connection->out, &moved);
    return moved || net_connection->out_ended;
}

/* ---- Delivery -------------------------------------------------------------------------------- */

/* A signal to a semaphore that is no more harms nobody. */
static mscc_status deliver_to(mscc_net_connection *net_connection, const mscc_memory *memory,
                              mscc_net_connection_header header, const char *data) {
    if (!memory && header.signal != 0) return MSCC_OK;
    if (!memory) return mscc_fail(MSCC_ERR_PEER, "a write came for memory that is not registered");
    if (header.bytes > MSCC_NET_CONNECTION_DATA || memory->media < MSCC_ETHERNET)
        return mscc_fail(MSCC_ERR_PEER, "a message is damaged");
    if (header.signal != 0) header.bytes = sizeof(mscc_semaphore_state);
    MSCC_TRY(mscc_check_range(memory, header.offset, header.bytes, "the destination"));
    char *to = memory->data + header.offset;
    if (memory->device != MSCC_CPU) {
        if (memory->device != net_connection->connection->device || header.signal != 0)
            return mscc_fail(MSCC_ERR_PEER, "a write came for a GPU that it was not made for");
        MSCC_TRY(mscc_copier_start(&net_connection->copier, to, data, header.bytes));
        return mscc_copier_finish(&net_connection->copier);
    }
    if (header.signal == 0) {
        memcpy(to, data, header.bytes);
    } else if ((uintptr_t)to % sizeof(mscc_semaphore_state) == 0) {
        mscc_store_release(&((mscc_semaphore_state *)to)->received, header.signal);
        mscc_wake(&((mscc_semaphore_state *)to)->doorbell);
    }
    return MSCC_OK;
}

/* With the lock, which it lets go of meanwhile. A process may exit as soon as it has a signal, so
 * the count of what came before leaves first. After a failure nothing more is delivered. */
static void deliver(mscc_net_connection *net_connection) {
    mscc_comm *comm = net_connection->connection->comm;
    const mscc_net_connection_slot *slot =
        &net_connection->memory->in[net_connection->delivered % MSCC_NET_CONNECTION_SLOTS];
    const mscc_net_connection_header header = slot->header;
    if (header.signal != 0) mscc_net_connection_push(net_connection);
    pthread_mutex_unlock(&net_connection->lock);
    pthread_rwlock_rdlock(&comm->channel_state->memories_lock);
    const mscc_memory *memory = comm->channel_state->memories;
    while (memory && memory->id != header.memory) memory = memory->next;
    const mscc_status status = deliver_to(net_connection, memory, header, slot->data);
    pthread_rwlock_unlock(&comm->channel_state->memories_lock);
    if (status != MSCC_OK) fail(net_connection, status);
    pthread_mutex_lock(&net_connection->lock);
    net_connection->delivered += status == MSCC_OK;
}

/* ---- The thread ------------------------------------------------------------------------------ */

static bool pull(mscc_net_connection *net_connection, bool hung_up) {
    bool moved = false;
    if (net_connection->in_ended) return false;
    net_connection->in_ended =
        !advance(net_connection, &net_connection->in, &moved) || (hung_up && !moved);
    return moved || net_connection->in_ended;
}

/* With the lock, which it lets go of meanwhile. Returns whether the peer has hung up, where the net
 * would not notice. */
static bool sleep_on(mscc_net_connection *net_connection) {
    const mscc_net *net = net_connection->net;
    const bool owes =
        !net_connection->out_ended && net_connection->out.finished < net_connection->out.queued;
    struct pollfd watched[] = {
        {.fd = net_connection->wake_fd, .events = POLLIN},
        {.fd = net_connection->in_ended ? -1 : net_connection->in.sockets[0], .events = POLLIN},
        {.fd = owes && net->uses_sockets ? net_connection->out.sockets[0] : -1, .events = POLLOUT},
        {.fd = net_connection->in_ended ? -1 : net->descriptor(&net_connection->in),
         .events = POLLIN},
        {.fd = owes ? net->descriptor(&net_connection->out) : -1, .events = POLLIN}};
    const int milliseconds = owes && net_connection->out.sockets[0] < 0 ? 1 : -1;
    eventfd_t rings;
    pthread_mutex_unlock(&net_connection->lock);
    poll(watched, MSCC_COUNT(watched), milliseconds);
    if (watched[0].revents != 0) eventfd_read(net_connection->wake_fd, &rings);
    pthread_mutex_lock(&net_connection->lock);
    return !net->uses_sockets && watched[1].revents != 0;
}

void *mscc_net_progress(void *argument) {
    mscc_net_connection *net_connection = argument;
    mscc_comm *comm = net_connection->connection->comm;
    bool armed = false, hung_up = false, drained = false;
    pthread_mutex_lock(&net_connection->lock);
    while (!net_connection->closing) {
        bool moved = pull(net_connection, hung_up);
        while (comm->status == MSCC_OK &&
               net_connection->delivered <
                   mscc_net_connection_word(net_connection, MSCC_NET_CONNECTION_ARRIVED))
            deliver(net_connection);
        moved |= mscc_net_connection_push(net_connection);
        if (net_connection->in_ended && !drained)
            mscc_watchdog_count_net_connection(comm, net_connection->connection->peer, -1);
        drained = net_connection->in_ended;
        if (moved) {
            pthread_cond_broadcast(&net_connection->changed);
            armed = false;
        } else if (!armed && !net_connection->net->uses_sockets) {
            net_connection->net->arm(&net_connection->in);
            net_connection->net->arm(&net_connection->out);
            armed = true;
        } else {
            hung_up |= sleep_on(net_connection);
            armed = false;
        }
    }
    pthread_mutex_unlock(&net_connection->lock);
    if (!drained) mscc_watchdog_count_net_connection(comm, net_connection->connection->peer, -1);
    return NULL;
}
