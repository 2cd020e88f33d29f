/* Delivers a net connection's slots, each after checking it against the memory that is registered.
 * The proxy makes no CUDA call, so a slot for a GPU's memory goes to a thread of the connection. */
#include <string.h>

#include "channels/net_connection_state.h"
#include "kernels/prims/host/primitives.h"

static const mscc_net_connection_slot *next_slot(const mscc_net_connection *self) {
    return &self->memory->in.slots[self->delivered % MSCC_NET_CONNECTION_SLOTS];
}

/* Under the lock of the memories. NULL if there is none. */
static mscc_memory *memory_named(const mscc_net_connection *self, uint64_t id) {
    mscc_memory *memory = self->connection->comm->state->memories;
    while (memory && memory->id != id) memory = memory->next;
    return memory;
}

static mscc_status damaged(void) {
    return mscc_fail(MSCC_ERR_PEER, "a message is damaged");
}

static mscc_status deliver_signal(const mscc_memory *memory, mscc_net_connection_header header) {
    MSCC_TRY(
        mscc_check_range(memory, header.offset, sizeof(mscc_semaphore_state), "the semaphore"));
    mscc_semaphore_state *state = (mscc_semaphore_state *)(memory->data + header.offset);
    if (memory->device != MSCC_CPU || (uintptr_t)state % sizeof *state != 0) return damaged();
    mscc_store_release(&state->received, header.bytes);
    mscc_wake(&state->doorbell);
    return MSCC_OK;
}

static mscc_status deliver_write(mscc_net_connection *self, const mscc_memory *memory,
                                 mscc_net_connection_header header, const char *data) {
    if (header.bytes > MSCC_NET_CONNECTION_DATA) return damaged();
    MSCC_TRY(mscc_check_range(memory, header.offset, header.bytes, "the destination"));
    if (memory->device == MSCC_CPU) {
        memcpy(memory->data + header.offset, data, header.bytes);
        return MSCC_OK;
    }
    if (memory->device != self->connection->device)
        return mscc_fail(MSCC_ERR_PEER, "a write came for a GPU that it was not made for");
    MSCC_TRY(mscc_copier_start(&self->copier, memory->data + header.offset, data, header.bytes));
    return mscc_copier_finish(&self->copier);
}

static void answer(const mscc_net_connection *self, mscc_memory *memory) {
    const mscc_region *region =
        memory->device == MSCC_CPU ? NULL : mscc_region_on_path(memory, self->gpu_path);
    mscc_memory_key *key = &self->memory->out.answer;
    *key = (mscc_memory_key){.memory = memory->id, .is_reachable = region != NULL};
    if (region) self->net->describe_mr(region, &key->key);
}

/* A signal to a semaphore that has been destroyed is ignored. */
static mscc_status deliver_to(mscc_net_connection *self, mscc_memory *memory,
                              mscc_net_connection_header header, const char *data) {
    if (header.kind == MSCC_SLOT_FLUSH || (!memory && header.kind == MSCC_SLOT_SIGNAL))
        return MSCC_OK;
    if (!memory) return mscc_fail(MSCC_ERR_PEER, "a write came for memory that is not registered");
    if (memory->media < MSCC_ETHERNET) return damaged();
    switch (header.kind) {
        case MSCC_SLOT_WRITE: return deliver_write(self, memory, header, data);
        case MSCC_SLOT_SIGNAL: return deliver_signal(memory, header);
        case MSCC_SLOT_LOOK_UP: answer(self, memory); return MSCC_OK;
        default: return damaged();
    }
}

/* Once the peer has a key, its puts may land in the GPU, and each word must wait for a flush. */
static void conclude(mscc_net_connection *self, mscc_net_connection_header header,
                     mscc_status status) {
    if (status != MSCC_OK) return mscc_net_connection_fail(self, status);
    self->delivered++;
    if (header.kind != MSCC_SLOT_LOOK_UP) return;
    self->owes_answer = true;
    if (self->memory->out.answer.is_reachable) self->in.flushed_through = &self->gpu_path->region;
}

static void *run_copies(void *argument) {
    mscc_net_connection *self = argument;
    pthread_rwlock_t *memories_lock = &self->connection->comm->state->memories_lock;
    pthread_mutex_lock(self->lock);
    while (!self->closing) {
        if (!self->is_copying) {
            pthread_cond_wait(&self->changed, self->lock);
            continue;
        }
        const mscc_net_connection_slot *slot = next_slot(self);
        const mscc_net_connection_header header = slot->header;
        pthread_mutex_unlock(self->lock);
        pthread_rwlock_rdlock(memories_lock);
        const mscc_status status =
            deliver_to(self, memory_named(self, header.memory), header, slot->data);
        pthread_rwlock_unlock(memories_lock);
        pthread_mutex_lock(self->lock);
        if (self->closing) break; /* it has left the proxy */
        conclude(self, header, status);
        self->is_copying = false;
        mscc_proxy_make_due(self->proxy, &self->task);
        mscc_proxy_wake(self->proxy);
    }
    pthread_mutex_unlock(self->lock);
    return NULL;
}

static mscc_status give_to_copy_thread(mscc_net_connection *self) {
    if (!self->has_copy_thread)
        MSCC_TRY(mscc_thread_start(&self->copy_thread, "mscc-copies", run_copies, self));
    self->has_copy_thread = self->is_copying = true;
    return MSCC_OK;
}

bool mscc_net_connection_deliver(mscc_net_connection *self) {
    pthread_rwlock_t *memories_lock = &self->connection->comm->state->memories_lock;
    const mscc_net_connection_slot *slot = next_slot(self);
    const mscc_net_connection_header header = slot->header;
    if (pthread_rwlock_tryrdlock(memories_lock) != 0) return false;
    mscc_memory *memory = memory_named(self, header.memory);
    const mscc_status status = memory && memory->device != MSCC_CPU
                                   ? give_to_copy_thread(self)
                                   : deliver_to(self, memory, header, slot->data);
    pthread_rwlock_unlock(memories_lock);
    if (!self->is_copying) conclude(self, header, status);
    return true;
}
