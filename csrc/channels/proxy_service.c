/* The proxy of users' port channels. Unlike a communicator's it makes CUDA calls, for its copies.
 */
#include <sched.h>
#include <stdlib.h>

#include "channels/objects.h"
#include "comm/watchdog.h"
#include "kernels/prims/host/primitives.h"
#include "proxy/fifo_reader.h"

#define HOST_BACKOFF (100 * MSCC_MS)

typedef struct list {
    void **items;
    uint32_t count;
} list;

struct mscc_proxy_service {
    pthread_mutex_t lock; /* for the lists */
    list memories, semaphores;

    pthread_mutex_t lifecycle_lock; /* for the rest */
    int device;                     /* that of its first semaphore */
    const mscc_transport *for_fifo, *for_state;
    mscc_segment fifo, state;
    bool started, has_thread;
    pthread_t thread;
    atomic_bool stopping;
};

static void *item_of(mscc_proxy_service *service, const list *all, uint64_t id) {
    pthread_mutex_lock(&service->lock);
    void *item = id < all->count ? all->items[id] : NULL;
    pthread_mutex_unlock(&service->lock);
    return item;
}

static mscc_status append(mscc_proxy_service *service, list *all, void *item, uint32_t *id) {
    pthread_mutex_lock(&service->lock);
    void **items = (void **)realloc((void *)all->items, (all->count + 1ull) * sizeof(void *));
    if (items) {
        all->items = items;
        items[ *id = all->count++] = item;
    }
    pthread_mutex_unlock(&service->lock);
    return items ? MSCC_OK : mscc_fail_errno("add to a proxy service");
}

static mscc_status memory_of(mscc_proxy_service *service, uint32_t id, mscc_memory **memory) {
    if ((*memory = item_of(service, &service->memories, id))) return MSCC_OK;
    if (id == MSCC_NO_MEMORY)
        return mscc_fail(MSCC_ERR_ARGUMENT, "a put needs the channel's remote_id and local_id");
    return mscc_fail(MSCC_ERR_ARGUMENT, "the proxy service has no memory with the id %u", id);
}

/* ---- The thread ------------------------------------------------------------------------------ */

static mscc_status carry_out(mscc_proxy_service *service, mscc_semaphore *semaphore,
                             const mscc_port_request *request) {
    if (request->bytes != 0) {
        mscc_memory *to = NULL, *from = NULL;
        MSCC_TRY(memory_of(service, (uint32_t)(request->region >> 32), &to));
        MSCC_TRY(memory_of(service, (uint32_t)request->region, &from));
        MSCC_TRY(mscc_connection_write(semaphore->connection, to, request->to, from, request->from,
                                       request->bytes));
    }
    if (request->signal) MSCC_TRY(mscc_semaphore_signal(semaphore));
    return request->flush ? mscc_connection_flush(semaphore->connection) : MSCC_OK;
}

/* A request that names no semaphore is damaged, and is blamed on the first. */
static void serve_request(mscc_proxy_service *service, mscc_port_request request) {
    mscc_semaphore *named = item_of(service, &service->semaphores, request.peer);
    const mscc_semaphore *blamed = named ? named : item_of(service, &service->semaphores, 0);
    const mscc_connection *connection = blamed->connection;
    const mscc_status status = named ? carry_out(service, named, &request)
                                     : mscc_fail(MSCC_ERR_ARGUMENT, "its handle is damaged");
    if (status == MSCC_OK) return;
    mscc_set_error("a port channel of rank %d to rank %d failed: %s", connection->comm->rank,
                   connection->peer, mscc_last_error());
    mscc_watchdog_report(connection->comm, MSCC_ERR_PEER);
}

/* Requests are served in order, so after a gap in the FIFO none can be. */
static void fail_all(mscc_proxy_service *service) {
    const mscc_semaphore *semaphore = NULL;
    for (uint64_t id = 0; (semaphore = item_of(service, &service->semaphores, id)); id++) {
        mscc_comm *comm = semaphore->connection->comm;
        mscc_set_error(
            "a kernel gave up a request to the proxy service of rank %d, which cannot go on",
            comm->rank);
        mscc_watchdog_report(comm, MSCC_ERR_PEER);
    }
}

static void backoff(const mscc_proxy_service *service, mscc_fifo *fifo, uint64_t next,
                    int64_t idle) {
    if (mscc_fifo_backoff(idle) == 0) return (void)sched_yield();
    __atomic_store_n(&fifo->proxy_doorbell, 1, __ATOMIC_RELAXED);
    mscc_fence();
    if (mscc_fifo_peek(fifo, next) || service->stopping) return;
    mscc_futex_wait(&fifo->proxy_doorbell, 1,
                    service->device == MSCC_CPU ? HOST_BACKOFF : mscc_fifo_backoff(idle));
}

static void *serve(void *argument) {
    mscc_proxy_service *service = argument;
    mscc_fifo *fifo = service->fifo.host_base;
    int64_t busy_at = mscc_now();
    mscc_watchdog_work_for_kernels();
    for (uint64_t next = mscc_load_relaxed(&fifo->taken);;) {
        const bool stopping = service->stopping;
        const mscc_port_request *request = mscc_fifo_peek(fifo, next);
        if (request) {
            serve_request(service, *request);
            mscc_store_release(&fifo->taken, ++next);
            mscc_wake(&fifo->doorbell);
            busy_at = mscc_now();
        } else if (stopping) {
            return NULL;
        } else if (mscc_load_relaxed(&fifo->has_gap) != 0) {
            mscc_sleep(HOST_BACKOFF); /* that kernel's own fault has the better message */
            fail_all(service);
        } else {
            backoff(service, fifo, next, mscc_now() - busy_at);
        }
    }
}

/* Under `lifecycle_lock`. It has nothing to do before the first semaphore. */
static mscc_status run_if_due(mscc_proxy_service *service) {
    if (!service->started || service->has_thread || !service->state.base) return MSCC_OK;
    service->stopping = false;
    MSCC_TRY(mscc_thread_start(&service->thread, "mscc-ports", serve, service));
    service->has_thread = true;
    return MSCC_OK;
}

/* ---- Lifecycle ------------------------------------------------------------------------------- */

mscc_status mscc_proxy_service_create(mscc_proxy_service **out) {
    if (!out) return mscc_fail_null("out");
    mscc_proxy_service *service = calloc(1, sizeof *service);
    if (!service) return mscc_fail_errno("allocate a proxy service");
    service->device = MSCC_CPU;
    pthread_mutex_init(&service->lock, NULL);
    pthread_mutex_init(&service->lifecycle_lock, NULL);
    *out = service;
    return MSCC_OK;
}

mscc_status mscc_proxy_service_start(mscc_proxy_service *service) {
    if (!service) return mscc_fail_null("service");
    pthread_mutex_lock(&service->lifecycle_lock);
    service->started = true;
    const mscc_status status = run_if_due(service);
    pthread_mutex_unlock(&service->lifecycle_lock);
    return status;
}

void mscc_proxy_service_stop(mscc_proxy_service *service) {
    if (!service) return;
    pthread_mutex_lock(&service->lifecycle_lock);
    if (service->has_thread) {
        service->stopping = true;
        mscc_wake(&((mscc_fifo *)service->fifo.host_base)->proxy_doorbell);
        pthread_join(service->thread, NULL);
    }
    service->started = service->has_thread = false;
    pthread_mutex_unlock(&service->lifecycle_lock);
}

mscc_status mscc_proxy_service_add_memory(mscc_proxy_service *service, mscc_memory *memory,
                                          uint32_t *id) {
    if (!service || !memory || !id) return mscc_fail_null("service, memory or id");
    MSCC_TRY(append(service, &service->memories, memory, id));
    memory->refcount++;
    return MSCC_OK;
}

static mscc_status serve_device(mscc_proxy_service *service, int device) {
    if (!service->fifo.base) {
        MSCC_TRY(
            mscc_make_segment(device, true, sizeof(mscc_fifo), &service->for_fifo, &service->fifo));
        service->device = device;
    }
    if (device != service->device) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "the proxy service has connections of another device; make one for each");
    }
    if (service->state.base) return MSCC_OK;
    return mscc_make_segment(device, false, sizeof(mscc_port_state), &service->for_state,
                             &service->state);
}

mscc_status mscc_proxy_service_add_semaphore(mscc_proxy_service *service, mscc_semaphore *semaphore,
                                             uint32_t *id) {
    if (!service || !semaphore || !id) return mscc_fail_null("service, semaphore or id");
    if (semaphore->kind != MSCC_HOST_TO_KERNEL)
        return mscc_fail(MSCC_ERR_ARGUMENT, "a port channel needs a semaphore from host to kernel");
    pthread_mutex_lock(&service->lifecycle_lock);
    mscc_status status = serve_device(service, semaphore->connection->device);
    if (status == MSCC_OK) status = append(service, &service->semaphores, semaphore, id);
    if (status == MSCC_OK) {
        semaphore->refcount++;
        status = run_if_due(service);
    }
    pthread_mutex_unlock(&service->lifecycle_lock);
    return status;
}

mscc_status mscc_port_channel_get(mscc_proxy_service *service, uint32_t semaphore_id,
                                  uint32_t remote_id, uint32_t local_id, mscc_port_channel *out) {
    if (!service || !out) return mscc_fail_null("service or out");
    mscc_semaphore *semaphore = item_of(service, &service->semaphores, semaphore_id);
    if (!semaphore) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "the proxy service has no semaphore with the id %u",
                         semaphore_id);
    }
    if (remote_id != MSCC_NO_MEMORY || local_id != MSCC_NO_MEMORY) {
        mscc_memory *remote = NULL, *local = NULL;
        MSCC_TRY(memory_of(service, remote_id, &remote));
        MSCC_TRY(memory_of(service, local_id, &local));
        MSCC_TRY(mscc_check_memory(semaphore->connection, remote, true, "the remote memory"));
        MSCC_TRY(mscc_check_memory(semaphore->connection, local, false, "the local memory"));
    }
    *out = (mscc_port_channel){.fifo = (mscc_fifo *)service->fifo.base,
                               .state = (mscc_port_state *)service->state.base,
                               .semaphore_id = semaphore_id,
                               .remote_id = remote_id,
                               .local_id = local_id};
    return mscc_semaphore_get_handle(semaphore, &out->semaphore);
}

void mscc_proxy_service_destroy(mscc_proxy_service *service) {
    if (!service) return;
    mscc_gpu_drain(service->device); /* its kernels may still need the thread */
    mscc_proxy_service_stop(service);
    mscc_gpu_drain(service->device); /* and now its copies */
    for (uint32_t i = 0; i < service->semaphores.count; i++) {
        mscc_semaphore_destroy(service->semaphores.items[i]);
    }
    for (uint32_t i = 0; i < service->memories.count; i++) {
        mscc_memory_destroy(service->memories.items[i]);
    }
    if (service->for_fifo) service->for_fifo->release(&service->fifo);
    if (service->for_state) service->for_state->release(&service->state);
    free((void *)service->semaphores.items);
    free((void *)service->memories.items);
    pthread_mutex_destroy(&service->lock);
    pthread_mutex_destroy(&service->lifecycle_lock);
    free(service);
}
