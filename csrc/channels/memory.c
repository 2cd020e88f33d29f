/* Registered memory, and how it gets to peers. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "channels/registration.h"
#include "comm/arguments.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "transport/mem/heap.h"

enum { WITHIN_NODE = MSCC_CUDA_IPC | MSCC_SHARED_MEMORY };

/* A registration, as it is sent to a peer. */
typedef struct memory_info {
    uint64_t id, bytes;
    uint64_t offset, process; /* in the handle's allocation, and its owner; 0 if there is none */
    int32_t device;
    uint32_t media;
    mscc_handle handle;
} memory_info;

static mscc_status keep(mscc_memory like, mscc_memory **out) {
    mscc_memory *memory = malloc(sizeof *memory);
    if (!memory) return mscc_fail_errno("register memory");
    *memory = like;
    memory->refcount = 1;
    memory->comm->refcount++;
    *out = memory;
    return MSCC_OK;
}

/* Leaves `transport` NULL unless peers of this node may map it. */
static mscc_status find_allocation(mscc_memory *memory) {
    const bool on_gpu = memory->device != MSCC_CPU;
    if (!(memory->media & (on_gpu ? MSCC_CUDA_IPC : MSCC_SHARED_MEMORY))) {
        if (memory->media == 0 || memory->media & ~(unsigned)WITHIN_NODE) return MSCC_OK;
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s cannot reach %s memory",
                         mscc_medium_name(memory->media), on_gpu ? "GPU" : "host");
    }
    MSCC_TRY(mscc_transport_for(memory->device, false, &memory->transport));
    if (memory->transport->identify(memory->device, (uint64_t)memory->data, &memory->allocation))
        return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "peers cannot map %s, or register it for a network only",
                     on_gpu ? "GPU memory that can be remapped, as with expandable_segments; take "
                              "it from RawGpuBuffer, our memory pool or mscc_alloc"
                            : "private host memory; take it from RawHostBuffer or mscc_alloc");
}

mscc_status mscc_memory_register(mscc_comm *comm, void *data, size_t bytes, unsigned media,
                                 mscc_memory **out) {
    MSCC_TRY(mscc_comm_check(comm));
    if (!out) return mscc_fail_null("out");
    if (bytes == 0) return mscc_fail(MSCC_ERR_ARGUMENT, "cannot register 0 bytes");
    if (media > MSCC_ALL_MEDIA)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%#x is no set of transports (mscc_medium)", media);
    mscc_memory like = {
        .comm = comm, .bytes = bytes, .data = data, .owner = comm->rank, .media = media};
    MSCC_TRY(mscc_locate(data, bytes, &like.device));
    MSCC_TRY(find_allocation(&like));
    MSCC_TRY(mscc_random(&like.id, sizeof like.id));
    MSCC_TRY(keep(like, out));
    (*out)->holds_heap = mscc_heap_hold(data);
    pthread_rwlock_wrlock(&comm->state->memories_lock);
    (*out)->next = comm->state->memories;
    comm->state->memories = *out;
    pthread_rwlock_unlock(&comm->state->memories_lock);
    return MSCC_OK;
}

static uint64_t own_process(void) {
    mscc_address own = {0};
    mscc_lock();
    mscc_service_start(&own);
    mscc_unlock();
    return own.process;
}

mscc_status mscc_memory_post(const mscc_memory *memory, int peer, uint64_t oob_tag) {
    memory_info made = {memory->id, memory->bytes, .device = memory->device,
                        .media = memory->media};
    if (memory->transport && memory->comm->members[peer].local_rank >= 0) {
        MSCC_TRY(
            memory->transport->export_handle(memory->device, &memory->allocation, &made.handle));
        made.offset = (uint64_t)memory->data - memory->allocation.base;
        made.process = own_process();
    }
    mscc_oob_send(memory->comm, peer, oob_tag, &made, sizeof made,
                  mscc_handle_descriptor(&made.handle));
    mscc_handle_close(&made.handle);
    return MSCC_OK;
}

mscc_status mscc_memory_send(mscc_memory *memory, int peer, int tag) {
    if (!memory) return mscc_fail_null("memory");
    MSCC_TRY(mscc_comm_check(memory->comm));
    MSCC_TRY(mscc_check_rank(memory->comm, peer, "the peer"));
    if (memory->is_received) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "the memory is rank %d's, and only that can send it",
                         memory->owner);
    }
    return mscc_memory_post(memory, peer, mscc_tagged(MSCC_TAGS_OF_MEMORY, tag));
}

static mscc_status map(mscc_memory *memory, const memory_info *got, int device) {
    if (got->process == 0 || (got->device != MSCC_CPU && device == MSCC_CPU)) return MSCC_OK;
    const bool in_place = got->process == own_process() && got->handle.bytes == 0;
    uint64_t base = 0;
    memory->device = got->device == MSCC_CPU ? MSCC_CPU : device;
    MSCC_TRY(mscc_transport_for(memory->device, false, &memory->transport));
    MSCC_TRY(memory->transport->import_handle(memory->device, &got->handle, in_place, &base));
    memory->mapping = in_place ? 0 : base;
    memory->data = (char *)(base + got->offset);
    return MSCC_OK;
}

mscc_status mscc_memory_take(mscc_comm *comm, int peer, uint64_t oob_tag, int device,
                             mscc_memory **out) {
    memory_info got;
    int descriptor = -1;
    MSCC_TRY(mscc_oob_recv(comm, peer, oob_tag, &got, sizeof got, &descriptor));
    got.handle.descriptor = descriptor;
    mscc_memory *memory = NULL;
    mscc_status status = keep((mscc_memory){.comm = comm,
                                            .id = got.id,
                                            .bytes = got.bytes,
                                            .owner = peer,
                                            .device = got.device,
                                            .media = got.media,
                                            .is_received = true},
                              &memory);
    if (status == MSCC_OK) status = map(memory, &got, device);
    if (descriptor >= 0) close(descriptor);
    if (status == MSCC_OK) {
        *out = memory;
        return MSCC_OK;
    }
    mscc_set_error("cannot map memory of rank %d: %s", peer, mscc_last_error());
    status = mscc_watchdog_fail_here(comm, status);
    mscc_memory_destroy(memory);
    return status;
}

mscc_status mscc_memory_recv(mscc_comm *comm, int peer, int tag, int device, mscc_memory **out) {
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_check_rank(comm, peer, "the peer"));
    MSCC_TRY(mscc_check_device(device));
    if (!out) return mscc_fail_null("out");
    return mscc_memory_take(comm, peer, mscc_tagged(MSCC_TAGS_OF_MEMORY, tag), device, out);
}

void *mscc_memory_data(const mscc_memory *memory) {
    return memory->data;
}

size_t mscc_memory_size(const mscc_memory *memory) {
    return memory->bytes;
}

/* Waits for a delivery from the network that has begun. */
static void deregister(const mscc_memory *memory) {
    mscc_channel_state *state = memory->comm->state;
    pthread_rwlock_wrlock(&state->memories_lock);
    mscc_memory **at = &state->memories;
    while (*at != memory) at = &(*at)->next;
    *at = memory->next;
    pthread_rwlock_unlock(&state->memories_lock);
}

void mscc_memory_destroy(mscc_memory *memory) {
    if (!memory || memory->comm->inherited || --memory->refcount != 0) return;
    if (memory->mapping != 0 || memory->holds_heap) mscc_gpu_drain(memory->device);
    if (!memory->is_received) deregister(memory);
    mscc_deregister_from_adapters(memory);
    if (memory->mapping != 0) memory->transport->close_import(memory->device, memory->mapping);
    if (memory->holds_heap) mscc_heap_drop(memory->data);
    mscc_comm_release(memory->comm);
    free(memory);
}

mscc_status mscc_check_memory(const mscc_connection *connection, const mscc_memory *memory,
                              bool is_peers, const char *name) {
    const mscc_comm *comm = connection->comm;
    if (!memory) return mscc_fail_null(name);
    if (memory->comm != comm)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s belongs to another communicator", name);
    const int owner = is_peers ? connection->peer : comm->rank;
    if (memory->owner != owner) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s is rank %d's, but must be rank %d's", name,
                         memory->owner, owner);
    }
    const unsigned all_ports = MSCC_ALL_MEDIA & ~(MSCC_IB0 - 1u);
    const unsigned wanted = connection->medium >= MSCC_IB0 ? all_ports : connection->medium;
    if (is_peers && (!(memory->media & wanted) || (!connection->conn && !memory->transport))) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s is not registered for %s, or is not its kind", name,
                         mscc_medium_name(connection->medium));
    }
    if (is_peers && connection->conn) return MSCC_OK;
    if (memory->data && (memory->device == MSCC_CPU || memory->device == connection->device))
        return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s is on a GPU that the connection was not made for",
                     name);
}

mscc_status mscc_check_range(const mscc_memory *memory, uint64_t offset, uint64_t bytes,
                             const char *name) {
    if (offset <= memory->bytes && bytes <= memory->bytes - offset) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT,
                     "%" PRIu64 " bytes at offset %" PRIu64 " lie outside %s, which has %" PRIu64
                     " registered bytes",
                     bytes, offset, name, memory->bytes);
}
