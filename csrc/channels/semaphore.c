/* Semaphores, and the memory channels built on them. Where the host signals, the states are in host
 * memory, so that no signal needs a CUDA call. */
#include <stdlib.h>

#include "channels/net_connection.h"
#include "comm/watchdog.h"
#include "mscc_device.h"
#include "transport/mem/heap.h"

static int waiter_of(const mscc_connection *connection, mscc_semaphore_kind kind) {
    return kind == MSCC_HOST_TO_HOST ? MSCC_CPU : connection->device;
}

static mscc_status make_semaphore_pool(mscc_connection *connection, mscc_semaphore_kind kind) {
    mscc_semaphore_pool *pool = &connection->pools[kind];
    const int device = waiter_of(connection, kind);
    const mscc_transport *transport = NULL;
    mscc_segment segment;
    MSCC_TRY(
        mscc_channel_status_for(connection->comm, connection->peer, device, &pool->channel_status));
    MSCC_TRY(mscc_transport_for(device, kind != MSCC_KERNEL_TO_KERNEL, &transport));
    MSCC_TRY(mscc_heap_alloc(transport, device, MSCC_SEMAPHORES * sizeof(mscc_semaphore_state),
                             &segment));
    void *base = segment.host_base ? segment.host_base : segment.base;
    const unsigned media = connection->conn    ? connection->medium
                           : segment.host_base ? MSCC_SHARED_MEMORY
                                               : MSCC_CUDA_IPC;
    mscc_memory *own = NULL;
    mscc_status status = mscc_memory_register(
        connection->comm, base, MSCC_SEMAPHORES * sizeof(mscc_semaphore_state), media, &own);
    mscc_heap_free(base);
    if (status == MSCC_OK)
        status =
            mscc_memory_post(own, connection->peer, mscc_oob_tag_of(connection->peer_id, kind));
    if (status == MSCC_OK) {
        pool->own = own;
        pool->states = (mscc_semaphore_state *)segment.base;
    } else {
        mscc_memory_destroy(own);
    }
    return status;
}

static mscc_status take_state(mscc_connection *connection, mscc_semaphore_kind kind,
                              uint32_t *index) {
    mscc_semaphore_pool *pool = &connection->pools[kind];
    if (!pool->own) MSCC_TRY(make_semaphore_pool(connection, kind));
    if (pool->used == MSCC_SEMAPHORES) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "the connection has had %d semaphores of this kind; make another",
                         MSCC_SEMAPHORES);
    }
    *index = pool->used++;
    return MSCC_OK;
}

mscc_status mscc_semaphore_create(mscc_connection *connection, mscc_semaphore_kind kind,
                                  mscc_semaphore **out) {
    MSCC_TRY(mscc_check_connection(connection));
    if (!out) return mscc_fail_null("out");
    if ((unsigned)kind >= MSCC_SEMAPHORE_KINDS)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%d is no mscc_semaphore_kind", (int)kind);
    if (kind == MSCC_KERNEL_TO_KERNEL && connection->conn) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "a kernel cannot reach a peer's memory over %s; use a port channel, or "
                         "connect by CudaIpc or SharedMemory",
                         mscc_medium_name(connection->medium));
    }
    mscc_semaphore *semaphore = calloc(1, sizeof *semaphore);
    if (!semaphore) return mscc_fail_errno("allocate a semaphore");
    pthread_mutex_lock(&connection->semaphore_pools_lock);
    const mscc_status status = take_state(connection, kind, &semaphore->index);
    pthread_mutex_unlock(&connection->semaphore_pools_lock);
    if (status != MSCC_OK) {
        free(semaphore);
        return status;
    }
    semaphore->refcount = 1;
    semaphore->connection = MSCC_HOLD(connection);
    semaphore->kind = kind;
    *out = semaphore;
    return MSCC_OK;
}

/* Waits for the peer's semaphore pool, the first time. */
static mscc_status find_peers(const mscc_semaphore *semaphore, mscc_memory **peers) {
    if (!semaphore) return mscc_fail_null("semaphore");
    mscc_connection *connection = semaphore->connection;
    mscc_semaphore_pool *pool = &connection->pools[semaphore->kind];
    mscc_status status = mscc_comm_check(connection->comm);
    pthread_mutex_lock(&pool->peers_lock);
    if (status == MSCC_OK && !pool->peers) {
        status = mscc_memory_take(connection->comm, connection->peer,
                                  mscc_oob_tag_of(connection->id, semaphore->kind),
                                  connection->device, &pool->peers);
    }
    *peers = pool->peers;
    pthread_mutex_unlock(&pool->peers_lock);
    return status;
}

static mscc_semaphore_handle own_end(const mscc_semaphore *semaphore) {
    const mscc_semaphore_pool *pool = &semaphore->connection->pools[semaphore->kind];
    return (mscc_semaphore_handle){.layout = MSCC_LAYOUT_VERSION,
                                   .own = pool->states + semaphore->index,
                                   .channel_status = pool->channel_status};
}

mscc_status mscc_semaphore_get_handle(mscc_semaphore *semaphore, mscc_semaphore_handle *out) {
    mscc_memory *peers = NULL;
    if (!out) return mscc_fail_null("out");
    MSCC_TRY(find_peers(semaphore, &peers));
    *out = own_end(semaphore);
    if (semaphore->kind == MSCC_KERNEL_TO_KERNEL)
        out->peer = (mscc_semaphore_state *)peers->data + semaphore->index;
    return MSCC_OK;
}

/* Under the connection's lock. */
static mscc_status signal_peer(mscc_semaphore *semaphore, const mscc_memory *peers) {
    mscc_connection *connection = semaphore->connection;
    if (connection->conn)
        return mscc_net_connection_signal(connection->conn, peers, semaphore->index,
                                          ++semaphore->sent);
    MSCC_TRY(mscc_copier_finish(&connection->copier));
    mscc_semaphore_state *state = (mscc_semaphore_state *)peers->data + semaphore->index;
    mscc_store_release(&state->received, ++semaphore->sent);
    mscc_wake(&state->doorbell);
    return MSCC_OK;
}

mscc_status mscc_semaphore_signal(mscc_semaphore *semaphore) {
    mscc_memory *peers = NULL;
    if (semaphore && semaphore->kind == MSCC_KERNEL_TO_KERNEL)
        return mscc_fail(MSCC_ERR_ARGUMENT, "only a kernel can signal this semaphore");
    MSCC_TRY(find_peers(semaphore, &peers));
    mscc_connection *connection = semaphore->connection;
    pthread_mutex_lock(&connection->lock);
    const mscc_status status = signal_peer(semaphore, peers);
    pthread_mutex_unlock(&connection->lock);
    return status == MSCC_OK ? MSCC_OK : mscc_watchdog_fail_here(connection->comm, status);
}

static mscc_status check_waiter(const mscc_semaphore *semaphore) {
    if (!semaphore) return mscc_fail_null("semaphore");
    if (semaphore->kind != MSCC_HOST_TO_HOST)
        return mscc_fail(MSCC_ERR_ARGUMENT, "only a kernel can wait for this semaphore");
    return mscc_comm_check(semaphore->connection->comm);
}

mscc_status mscc_semaphore_wait(mscc_semaphore *semaphore) {
    MSCC_TRY(check_waiter(semaphore));
    const mscc_semaphore_handle handle = own_end(semaphore);
    return mscc_wait(&handle) ? MSCC_OK : mscc_watchdog_explain(semaphore->connection->comm, true);
}

mscc_status mscc_semaphore_poll(mscc_semaphore *semaphore, int *signalled) {
    MSCC_TRY(check_waiter(semaphore));
    if (!signalled) return mscc_fail_null("signalled");
    const mscc_semaphore_handle handle = own_end(semaphore);
    *signalled = mscc_poll(&handle);
    return MSCC_OK;
}

void mscc_semaphore_destroy(mscc_semaphore *semaphore) {
    if (!semaphore || --semaphore->refcount != 0) return;
    mscc_connection_destroy(semaphore->connection);
    free(semaphore);
}

static mscc_status span_of(const mscc_connection *connection, const mscc_memory *memory,
                           bool is_peers, const char *name, mscc_span *span) {
    MSCC_TRY(mscc_check_memory(connection, memory, is_peers, name));
    *span = (mscc_span){memory->data, memory->bytes};
    if (memory->device == connection->device) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s is host memory, but the channel is for a GPU", name);
}

mscc_status mscc_memory_channel_get(mscc_semaphore *semaphore, mscc_memory *remote,
                                    mscc_memory *local, mscc_memory *scratch,
                                    mscc_memory_channel *out) {
    if (!semaphore || !out) return mscc_fail_null("semaphore or out");
    if (semaphore->kind != MSCC_KERNEL_TO_KERNEL)
        return mscc_fail(MSCC_ERR_ARGUMENT, "a memory channel needs a semaphore between kernels");
    const mscc_connection *connection = semaphore->connection;
    mscc_memory_channel made = {0};
    MSCC_TRY(span_of(connection, remote, true, "the remote memory", &made.remote));
    MSCC_TRY(span_of(connection, local, false, "the local memory", &made.local));
    if (scratch) MSCC_TRY(span_of(connection, scratch, false, "the scratch", &made.scratch));
    MSCC_TRY(mscc_semaphore_get_handle(semaphore, &made.semaphore));
    *out = made;
    return MSCC_OK;
}
