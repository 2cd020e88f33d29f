/* A net connection's sending side, on the threads of its users. */
#include <string.h>

#include "channels/net_connection_state.h"
#include "comm/oob.h"
#include "comm/watchdog.h"

#define LOOK_EVERY (20 * MSCC_MS)

mscc_status mscc_net_connection_may_wait(const mscc_net_connection *self, int64_t since) {
    mscc_lock();
    const mscc_status status = mscc_oob_may_wait(self->connection->comm, MSCC_DELIVERING,
                                                 MSCC_ONLY(self->connection->peer), since);
    mscc_unlock();
    return status;
}

static uint64_t delivered_by_peer(const mscc_net_connection *self) {
    return mscc_net_connection_word(self, MSCC_NET_CONNECTION_DELIVERED);
}

/* Under the lock. Waits until the peer has delivered `slots` slots, `puts` puts have finished and
 * their queue has room, or until the peer has closed its end. The time-out is for each step. */
static mscc_status await(mscc_net_connection *self, uint64_t slots, uint64_t puts) {
    uint64_t seen = 0;
    for (int64_t since = mscc_now();;) {
        if (self->in_ended || (delivered_by_peer(self) >= slots && self->out.finished >= puts &&
                               mscc_net_connection_has_room(self))) {
            return MSCC_OK;
        }
        const uint64_t steps = delivered_by_peer(self) + self->out.finished;
        if (steps != seen) since = mscc_now();
        seen = steps;
        MSCC_TRY(mscc_net_connection_may_wait(self, since));
        mscc_wait_until(&self->changed, self->lock, mscc_now() + LOOK_EVERY);
    }
}

/* A peer that closed because it had failed says why a moment later. */
static mscc_status fail_closed(const mscc_net_connection *self) {
    mscc_comm *comm = self->connection->comm;
    const int64_t deadline = mscc_now() + MSCC_CAUSE_WITHIN;
    mscc_lock();
    while (comm->status == MSCC_OK && mscc_now() < deadline) mscc_await_news(deadline);
    mscc_unlock();
    return mscc_fail(MSCC_ERR_PEER,
                     "rank %d closed its connection or ended before it had what rank %d wrote",
                     self->connection->peer, comm->rank);
}

/* ---- Slots ----------------------------------------------------------------------------------- */

/* Sets `*slot` to NULL if the peer has closed its end. */
static mscc_status claim(mscc_net_connection *self, mscc_net_connection_slot **slot) {
    pthread_mutex_lock(self->lock);
    const uint64_t needed =
        self->posted + 1 - MSCC_MIN_OF(self->posted + 1, MSCC_NET_CONNECTION_SLOTS);
    const mscc_status status = await(self, needed, 0);
    *slot =
        self->in_ended ? NULL : &self->memory->out.slots[self->posted % MSCC_NET_CONNECTION_SLOTS];
    pthread_mutex_unlock(self->lock);
    return status;
}

static mscc_status post(mscc_net_connection *self, mscc_net_connection_slot *slot,
                        mscc_net_connection_header header) {
    const uint64_t at = (uint64_t)((char *)slot - self->region.data);
    const uint64_t to = at + (uint64_t)((char *)&self->memory->in - self->region.data);
    const bool has_data = header.kind == MSCC_SLOT_WRITE;
    slot->header = header;
    pthread_mutex_lock(self->lock);
    const mscc_status status = await(self, 0, 0);
    if (status == MSCC_OK) {
        self->posted++;
        self->ends_in_direct_put = false;
        if (has_data || header.kind == MSCC_SLOT_FLUSH) self->last_write = self->posted;
        mscc_net_connection_queue(self, (mscc_put){.from = at,
                                                   .to = to,
                                                   .bytes = sizeof header + has_data * header.bytes,
                                                   .word = MSCC_NET_CONNECTION_ARRIVED,
                                                   .value = self->posted});
        mscc_net_connection_push(self);
    }
    pthread_mutex_unlock(self->lock);
    return status;
}

/* A slot that has only a header. Nothing is sent if the peer has closed its end. */
static mscc_status tell(mscc_net_connection *self, mscc_net_connection_header header) {
    mscc_net_connection_slot *slot = NULL;
    MSCC_TRY(claim(self, &slot));
    return slot ? post(self, slot, header) : MSCC_OK;
}

static mscc_status write_through_slots(mscc_net_connection *self, const mscc_memory *to,
                                       uint64_t to_offset, const mscc_memory *from,
                                       uint64_t from_offset, uint64_t bytes) {
    mscc_copier *copier = &self->connection->copier;
    for (uint64_t done = 0; done < bytes; done += MSCC_NET_CONNECTION_DATA) {
        const uint64_t size = MSCC_MIN_OF(bytes - done, (uint64_t)MSCC_NET_CONNECTION_DATA);
        mscc_net_connection_slot *slot = NULL;
        MSCC_TRY(claim(self, &slot));
        if (!slot) return fail_closed(self);
        if (from->device == MSCC_CPU) {
            memcpy(slot->data, from->data + from_offset + done, size);
        } else {
            MSCC_TRY(mscc_copier_start(copier, slot->data, from->data + from_offset + done, size));
            MSCC_TRY(mscc_copier_finish(copier));
        }
        MSCC_TRY(post(self, slot,
                      (mscc_net_connection_header){.kind = MSCC_SLOT_WRITE,
                                                   .memory = to->id,
                                                   .offset = to_offset + done,
                                                   .bytes = size}));
    }
    return MSCC_OK;
}

/* ---- GPUDirect ------------------------------------------------------------------------------- */

/* Asks the peer, the first time. */
static mscc_status look_up(mscc_net_connection *self, const mscc_memory *memory,
                           const mscc_memory_key **out) {
    mscc_memory_key *known = &self->keys[memory->id % MSCC_NET_CONNECTION_KEYS];
    *out = known;
    if (known->memory == memory->id) return MSCC_OK;
    MSCC_TRY(
        tell(self, (mscc_net_connection_header){.kind = MSCC_SLOT_LOOK_UP, .memory = memory->id}));
    pthread_mutex_lock(self->lock);
    const mscc_status status = await(self, self->posted, 0);
    if (status == MSCC_OK && !self->in_ended) *known = self->memory->in.answer;
    pthread_mutex_unlock(self->lock);
    return status != MSCC_OK || known->memory == memory->id ? status : fail_closed(self);
}

/* Under the lock. 1 + the number of the latest unfinished direct put that `matters`, or 0. */
static uint64_t latest_direct(const mscc_net_connection *self,
                              bool (*matters)(const mscc_put *put, const void *context),
                              const void *context) {
    for (uint64_t end = self->out.queued; end > self->out.finished; end--) {
        const mscc_put *put = mscc_conn_put(&self->out, end - 1);
        if (put->direct && matters(put, context)) return end;
    }
    return 0;
}

/* Registrations may overlap too, and a provider's addresses may count from each one's start. */
static bool may_overlap(const mscc_put *put, const void *context) {
    const mscc_put *other = context;
    return memcmp(&put->direct->target, &other->direct->target, sizeof put->direct->target) != 0 ||
           (put->to < other->to + other->bytes && other->to < put->to + put->bytes);
}

/* Puts land in any order, so this one waits for earlier writes that may reach the same bytes. */
static mscc_status write_directly(mscc_net_connection *self, mscc_direct_put direct, mscc_put put) {
    put.direct = &direct;
    pthread_mutex_lock(self->lock);
    const mscc_status status =
        await(self, self->last_write, latest_direct(self, may_overlap, &put));
    const bool is_open = status == MSCC_OK && !self->in_ended;
    if (is_open) {
        mscc_direct_put *kept = &self->directs[self->out.queued % MSCC_NET_CONNECTION_PUTS];
        *kept = direct;
        put.direct = kept;
        mscc_net_connection_queue(self, put);
        self->ends_in_direct_put = true;
        mscc_net_connection_push(self);
    }
    pthread_mutex_unlock(self->lock);
    return status != MSCC_OK || is_open ? status : fail_closed(self);
}

static bool reads(const mscc_put *put, const void *region) {
    return put->direct->source == region;
}

void mscc_net_connections_release_source(mscc_comm *comm, mscc_proxy *proxy,
                                         const mscc_region *region) {
    pthread_mutex_lock(mscc_proxy_lock(proxy));
    for (mscc_net_connection *self = comm->state->net_connections; self; self = self->next) {
        const uint64_t end = self->out_ended ? 0 : latest_direct(self, reads, region);
        if (end == 0) continue;
        self->waiters++;
        const mscc_status status = await(self, 0, end);
        if (status != MSCC_OK) mscc_watchdog_report(comm, status);
        self->out_ended |= self->out.finished < end;
        self->waiters--;
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(mscc_proxy_lock(proxy));
}

/* ---- For connection.c and semaphore.c -------------------------------------------------------- */

mscc_status mscc_net_connection_write(mscc_net_connection *self, const mscc_memory *to,
                                      uint64_t to_offset, mscc_memory *from, uint64_t from_offset,
                                      uint64_t bytes) {
    const mscc_region *source =
        to->device == MSCC_CPU ? NULL : mscc_region_on_path(from, self->gpu_path);
    const mscc_memory_key *target = NULL;
    if (source) MSCC_TRY(look_up(self, to, &target));
    if (!source || !target->is_reachable)
        return write_through_slots(self, to, to_offset, from, from_offset, bytes);
    return write_directly(
        self, (mscc_direct_put){source, target->key},
        (mscc_put){.from = from_offset, .to = to_offset, .bytes = bytes, .word = MSCC_NO_WORD});
}

mscc_status mscc_net_connection_signal(mscc_net_connection *self, const mscc_memory *states,
                                       uint32_t index, uint64_t value) {
    return tell(self, (mscc_net_connection_header){.kind = MSCC_SLOT_SIGNAL,
                                                   .memory = states->id,
                                                   .offset = index * sizeof(mscc_semaphore_state),
                                                   .bytes = value});
}

mscc_status mscc_net_connection_drain(mscc_net_connection *self, bool *has_all_writes) {
    if (self->ends_in_direct_put)
        MSCC_TRY(tell(self, (mscc_net_connection_header){.kind = MSCC_SLOT_FLUSH}));
    pthread_mutex_lock(self->lock);
    const mscc_status status = await(self, self->posted, 0);
    *has_all_writes = !self->ends_in_direct_put && delivered_by_peer(self) >= self->last_write;
    pthread_mutex_unlock(self->lock);
    return status;
}

mscc_status mscc_net_connection_flush(mscc_net_connection *self) {
    bool has_all_writes = false;
    MSCC_TRY(mscc_net_connection_drain(self, &has_all_writes));
    return has_all_writes ? MSCC_OK : fail_closed(self);
}
