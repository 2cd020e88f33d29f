#include "transport/mem/heap.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/status.h"

#define OURS (1ull << 63) /* in an id; CUDA counts its own from 1 */

typedef struct entry {
    struct entry *next;
    const mscc_transport *transport;
    mscc_segment segment;
    uint64_t id; /* 0 if it is imported from a peer */
    int descriptor, refcount;
    bool freed;
} entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static entry *entries;
static uint64_t allocations;

/* A child's descriptors would keep the memory allocated. */
static void forget_in_child(void) {
    for (; entries; entries = entries->next) close(entries->descriptor);
    pthread_mutex_unlock(&lock);
}

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void drop_lock(void) {
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void) {
    pthread_atfork(take_lock, drop_lock, forget_in_child);
}

static uint64_t base_of(const entry *known) {
    return (uint64_t)(known->segment.host_base ? known->segment.host_base : known->segment.base);
}

static void enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    take_lock();
}

/* Returns with the lock held. */
static entry *find(uint64_t address, bool own) {
    enter();
    entry *known = entries;
    while (known && (address - base_of(known) >= known->segment.bytes || own != (known->id != 0)))
        known = known->next;
    return known;
}

/* Drops a reference, and releases the lock. */
static void let_go(entry *known) {
    if (!known || --known->refcount != 0) return drop_lock();
    entry **at = &entries;
    while (*at != known) at = &(*at)->next;
    *at = known->next;
    drop_lock();
    known->transport->release(&known->segment);
    if (known->descriptor >= 0) close(known->descriptor);
    free(known);
}

static mscc_status keep(entry made) {
    entry *kept = malloc(sizeof *kept);
    if (!kept) {
        made.transport->release(&made.segment);
        if (made.descriptor >= 0) close(made.descriptor);
        return mscc_fail(MSCC_ERR_SYSTEM, "cannot allocate a buffer; free memory");
    }
    enter();
    *kept = made;
    kept->id = made.descriptor >= 0 ? OURS | ++allocations : 0;
    kept->refcount = 1;
    kept->next = entries;
    entries = kept;
    drop_lock();
    return MSCC_OK;
}

mscc_status mscc_heap_alloc(const mscc_transport *transport, int device, size_t bytes,
                            mscc_segment *segment) {
    entry made = {.transport = transport, .descriptor = -1};
    MSCC_TRY(transport->create(device, bytes, &made.segment, &made.descriptor));
    MSCC_TRY(keep(made));
    *segment = made.segment;
    return MSCC_OK;
}

mscc_status mscc_heap_free(const void *base) {
    entry *known = find((uint64_t)base, true);
    const bool valid = known && !known->freed && base_of(known) == (uint64_t)base;
    if (valid) known->freed = true;
    let_go(valid ? known : NULL);
    if (valid) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%p is not from mscc_alloc, or has been freed", base);
}

bool mscc_heap_hold(const void *address) {
    entry *known = find((uint64_t)address, true);
    if (known) known->refcount++;
    drop_lock();
    return known != NULL;
}

void mscc_heap_drop(const void *address) {
    let_go(find((uint64_t)address, true));
}

bool mscc_heap_identify(int device, uint64_t address, mscc_allocation *allocation) {
    const entry *known = find(address, true);
    const bool found =
        known && device == (known->segment.host_base ? MSCC_CPU : known->segment.device);
    if (found) *allocation = (mscc_allocation){known->id, base_of(known), known->segment.bytes};
    drop_lock();
    return found;
}

bool mscc_heap_owns(const mscc_allocation *allocation) {
    return (allocation->id & OURS) != 0;
}

mscc_status mscc_heap_export(int device, const mscc_allocation *allocation, mscc_handle *handle) {
    const entry *known = find(allocation->base, true);
    const bool lives = known && known->id == allocation->id;
    const int copy = lives ? fcntl(known->descriptor, F_DUPFD_CLOEXEC, 0) : -1;
    const mscc_status status = !lives ? mscc_fail(MSCC_ERR_ARGUMENT, "the memory has been freed")
                               : copy < 0 ? mscc_fail_errno("share memory")
                                          : MSCC_OK;
    drop_lock();
    MSCC_TRY(status);
    *handle = (mscc_handle){
        .base = allocation->base, .device = device, .bytes = allocation->bytes, .descriptor = copy};
    return MSCC_OK;
}

int mscc_handle_descriptor(const mscc_handle *handle) {
    return handle->bytes != 0 ? (int)handle->descriptor : -1;
}

void mscc_handle_close(mscc_handle *handle) {
    if (mscc_handle_descriptor(handle) >= 0) close((int)handle->descriptor);
    handle->descriptor = -1;
}

mscc_status mscc_heap_import(const mscc_transport *transport, int device, const mscc_handle *handle,
                             uint64_t *address) {
    entry made = {.transport = transport, .descriptor = -1};
    if (handle->descriptor < 0) {
        return mscc_fail(
            MSCC_ERR_SYSTEM,
            "cannot receive a peer's memory; raise the limit on open files (ulimit -n)");
    }
    MSCC_TRY(transport->attach(device, handle->bytes, (int)handle->descriptor, &made.segment));
    *address = base_of(&made);
    return keep(made);
}

bool mscc_heap_close_import(uint64_t address) {
    entry *known = find(address, false);
    const bool found = known != NULL;
    let_go(known);
    return found;
}
