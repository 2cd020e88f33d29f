/* Connections: copies into a peer's mapped memory, or a net connection. */
#include <stdlib.h>
#include <string.h>

#include "channels/net_connection.h"
#include "comm/arguments.h"
#include "comm/oob.h"
#include "comm/watchdog.h"

typedef struct connection_info {
    uint64_t id, medium;
    mscc_net_connection_handle conn;
} connection_info;

_Static_assert(sizeof(connection_info) <= MSCC_OOB_PAYLOAD_BYTES, "it fits an OOB payload");

const char *mscc_medium_name(unsigned medium) {
    if (medium >= MSCC_IB0) return "IB";
    if (medium & MSCC_ETHERNET) return "Ethernet";
    return medium & MSCC_SHARED_MEMORY ? "SharedMemory" : "CudaIpc";
}

static mscc_status check_medium(const mscc_comm *comm, int peer, mscc_medium medium, int device) {
    const char *name = mscc_medium_name(medium);
    if ((unsigned)medium > MSCC_ALL_MEDIA || __builtin_popcount(medium) != 1)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%#x is not one transport (mscc_medium)", medium);
    if (medium >= MSCC_ETHERNET) return mscc_check_device(device);
    if (comm->members[peer].local_rank < 0) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "rank %d is on another node, which %s cannot reach; use Ethernet or IB0",
                         peer, name);
    }
    if (medium == MSCC_CUDA_IPC ? device >= 0 : device == MSCC_CPU) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s is for %s", name,
                     medium == MSCC_CUDA_IPC ? "a GPU; without one, use SharedMemory"
                                             : "the CPU; for a GPU, use CudaIpc");
}

static mscc_status send_info(mscc_connection *connection) {
    MSCC_TRY(mscc_random(&connection->id, sizeof connection->id));
    connection_info own = {.id = connection->id, .medium = connection->medium};
    if (connection->device != MSCC_CPU)
        MSCC_TRY(mscc_copier_open(&connection->copier, connection->device));
    if (connection->medium >= MSCC_ETHERNET)
        MSCC_TRY(mscc_net_connection_open(connection, &own.conn));
    mscc_oob_send(connection->comm, connection->peer,
                  mscc_tagged(MSCC_TAGS_OF_CONNECTIONS, connection->tag), &own, sizeof own, -1);
    return MSCC_OK;
}

mscc_status mscc_connection_open(mscc_comm *comm, int peer, int tag, mscc_medium medium, int device,
                                 mscc_connection **out) {
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_check_rank(comm, peer, "the peer"));
    MSCC_TRY(check_medium(comm, peer, medium, device));
    if (!out) return mscc_fail_null("out");
    mscc_connection *connection = malloc(sizeof *connection);
    if (!connection) return mscc_fail_errno("allocate a connection");
    *connection = (mscc_connection){.refcount = 1,
                                    .comm = MSCC_HOLD(comm),
                                    .peer = peer,
                                    .tag = tag,
                                    .device = device,
                                    .medium = medium};
    pthread_mutex_init(&connection->lock, NULL);
    pthread_mutex_init(&connection->semaphore_pools_lock, NULL);
    for (int kind = 0; kind < MSCC_SEMAPHORE_KINDS; kind++) {
        pthread_mutex_init(&connection->pools[kind].peers_lock, NULL);
    }
    const mscc_status status = send_info(connection);
    if (status == MSCC_OK) {
        *out = connection;
    } else {
        mscc_connection_destroy(connection);
    }
    return status;
}

static mscc_status receive_info(mscc_connection *connection) {
    connection_info theirs;
    MSCC_TRY(mscc_oob_recv(connection->comm, connection->peer,
                           mscc_tagged(MSCC_TAGS_OF_CONNECTIONS, connection->tag), &theirs,
                           sizeof theirs, NULL));
    const char *ours = mscc_medium_name(connection->medium);
    const char *other = mscc_medium_name((unsigned)theirs.medium);
    if (ours != other) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "ranks disagree on the connection with tag %d: rank %d has %s, but rank "
                         "%d has %s",
                         connection->tag, connection->comm->rank, ours, connection->peer, other);
    }
    connection->peer_id = theirs.id;
    return connection->conn ? mscc_net_connection_connect(connection->conn, &theirs.conn) : MSCC_OK;
}

/* Releases the lock that the caller took. A failure also fails the communicator. */
static mscc_status conclude(mscc_connection *connection, mscc_status status) {
    pthread_mutex_unlock(&connection->lock);
    return status == MSCC_OK ? MSCC_OK : mscc_watchdog_fail_here(connection->comm, status);
}

mscc_status mscc_connection_finish(mscc_connection *connection) {
    if (!connection) return mscc_fail_null("connection");
    MSCC_TRY(mscc_comm_check(connection->comm));
    pthread_mutex_lock(&connection->lock);
    const mscc_status status = connection->finished ? MSCC_OK : receive_info(connection);
    connection->finished = status == MSCC_OK;
    return conclude(connection, status);
}

mscc_status mscc_check_connection(const mscc_connection *connection) {
    if (!connection) return mscc_fail_null("connection");
    MSCC_TRY(mscc_comm_check(connection->comm));
    if (connection->finished) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "call mscc_connection_finish first");
}

static mscc_status copy(mscc_connection *connection, const mscc_memory *to, uint64_t to_offset,
                        mscc_memory *from, uint64_t from_offset, uint64_t bytes) {
    if (connection->conn)
        return mscc_net_connection_write(connection->conn, to, to_offset, from, from_offset, bytes);
    if (connection->device == MSCC_CPU) {
        memmove(to->data + to_offset, from->data + from_offset, bytes);
        return MSCC_OK;
    }
    return mscc_copier_start(&connection->copier, to->data + to_offset, from->data + from_offset,
                             bytes);
}

mscc_status mscc_connection_write(mscc_connection *connection, mscc_memory *to, uint64_t to_offset,
                                  mscc_memory *from, uint64_t from_offset, uint64_t bytes) {
    MSCC_TRY(mscc_check_connection(connection));
    MSCC_TRY(mscc_check_memory(connection, to, true, "the destination"));
    MSCC_TRY(mscc_check_memory(connection, from, false, "the source"));
    MSCC_TRY(mscc_check_range(to, to_offset, bytes, "the destination"));
    MSCC_TRY(mscc_check_range(from, from_offset, bytes, "the source"));
    if (bytes == 0) return MSCC_OK;
    pthread_mutex_lock(&connection->lock);
    return conclude(connection, copy(connection, to, to_offset, from, from_offset, bytes));
}

mscc_status mscc_connection_flush(mscc_connection *connection) {
    MSCC_TRY(mscc_check_connection(connection));
    pthread_mutex_lock(&connection->lock);
    return conclude(connection, connection->conn ? mscc_net_connection_flush(connection->conn)
                                                 : mscc_copier_finish(&connection->copier));
}

void mscc_connection_destroy(mscc_connection *connection) {
    if (!connection || connection->comm->inherited || --connection->refcount != 0) return;
    /* Unpinning would wait for the GPU too, and keep proxies out of the driver meanwhile. */
    if (connection->conn || connection->pools[MSCC_HOST_TO_KERNEL].own ||
        connection->pools[MSCC_KERNEL_TO_KERNEL].own) {
        mscc_gpu_drain(connection->device);
    }
    mscc_net_connection_close(connection->conn);
    mscc_copier_close(&connection->copier);
    for (int kind = 0; kind < MSCC_SEMAPHORE_KINDS; kind++) {
        mscc_memory_destroy(connection->pools[kind].own);
        mscc_memory_destroy(connection->pools[kind].peers);
        pthread_mutex_destroy(&connection->pools[kind].peers_lock);
    }
    pthread_mutex_destroy(&connection->lock);
    pthread_mutex_destroy(&connection->semaphore_pools_lock);
    mscc_comm_release(connection->comm);
    free(connection);
}
