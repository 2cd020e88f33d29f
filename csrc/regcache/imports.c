/* The peer's side: it maps what owners export, and unmaps what they revoke. */
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "comm/watchdog.h"
#include "regcache/internal.h"

#define URGENT_FOR (2000 * MSCC_MS) /* an owner that still waits says so again by then */
#define LONG_STALL (500 * MSCC_MS)
#define FRESH_AFTER (25 * MSCC_MS) /* over a tick: a wait seen earlier may have ended */

typedef struct user {
    struct user *next;
    const mscc_comm *comm;
} user;

/* All of this process's communicators on a device share it. */
typedef struct import {
    struct import *next;
    mscc_link *owner;
    uint64_t export, process;
    mscc_extent extent; /* as we address it */
    user *users;
    bool is_own;     /* a cudaMalloc allocation of this process, which needs no closing */
    bool is_busy;    /* a thread is working on it without the lock */
    bool is_closing; /* and that is the closer */
    bool is_revoked; /* the owner awaits an answer */
    int64_t hurried_at;
    uint64_t mapped_pages;
    bool is_mapped[]; /* by page */
} import;

typedef struct request {
    struct request *next;
    mscc_link *link;
    mscc_message message;
} request;

static struct {
    import *first;
    request *first_request, *last_request;
} imports;

#define FOR_IMPORTS(each) for (import *each = imports.first; (each); (each) = (each)->next)

static bool is_unwanted(const import *self) {
    return self->is_revoked || !self->users || mscc_link_is_lost(self->owner);
}

/* NULL removes all users. */
static void remove_user(import *self, const mscc_comm *comm) {
    for (user **at = &self->users, *entry; (entry = *at);) {
        if (comm && entry->comm != comm) {
            at = &entry->next;
        } else {
            *at = entry->next;
            free(entry);
        }
    }
}

static bool add_user(import *self, const mscc_comm *comm) {
    for (const user *known = self->users; known; known = known->next) {
        if (known->comm == comm) return true;
    }
    user *entry = malloc(sizeof *entry);
    if (!entry) return false;
    *entry = (user){.next = self->users, .comm = comm};
    self->users = entry;
    return true;
}

/* ---- Mapping --------------------------------------------------------------------------------- */

static mscc_status open_import(import *self, const mscc_map_request *map) {
    mscc_extent *extent = &self->extent;
    if (extent->is_paged) return mscc_cache_gpu->reserve(extent->device, map->bytes, &extent->base);
    return mscc_cache_gpu->whole->import_handle(extent->device, &map->handle, self->is_own,
                                                &extent->base);
}

/* Unlocks. */
static mscc_status add_import(mscc_link *owner, const mscc_map_request *map, int device,
                              import **out) {
    const bool is_paged = map->page_bytes != 0;
    const mscc_extent extent = {0, map->bytes, map->page_bytes ?: map->bytes, device, is_paged};
    mscc_address own;
    MSCC_TRY(mscc_service_start(&own));
    import *added = calloc(1, sizeof *added + mscc_page_count(&extent) * sizeof(bool));
    if (!added) return mscc_fail_errno("map a peer's memory");
    added->export = map->export;
    added->process = map->process;
    added->extent = extent;
    added->is_own = !is_paged && map->process == own.process;
    mscc_unlock();
    const mscc_status status = open_import(added, map);
    mscc_lock();
    if (status != MSCC_OK) {
        free(added);
        return status;
    }
    added->owner = mscc_link_retain(owner);
    added->next = imports.first;
    *out = imports.first = added;
    return MSCC_OK;
}

static uint64_t address_of(const import *self, uint64_t page) {
    return self->extent.base + page * self->extent.page_bytes;
}

/* Unlocks. */
static mscc_status map_page(import *self, const mscc_map_request *map) {
    if (map->bytes != self->extent.bytes ||
        self->extent.page_bytes != (map->page_bytes ?: map->bytes))
        return mscc_fail(MSCC_ERR_PEER, "its owner has changed its size");
    if (!self->extent.is_paged || self->is_mapped[map->page]) return MSCC_OK;
    self->is_busy = true;
    mscc_unlock();
    const mscc_status status = mscc_cache_gpu->map_page(
        self->extent.device, address_of(self, map->page), map->page_bytes, &map->handle);
    mscc_lock();
    self->is_busy = false;
    self->is_mapped[map->page] = status == MSCC_OK;
    self->mapped_pages += status == MSCC_OK;
    return status;
}

/* The communicator that a request is for, if that is still there. */
static const mscc_comm *addressee(const mscc_message *message) {
    const mscc_comm *comm = mscc_comm_find(message->to);
    return comm && comm->cache ? comm : NULL;
}

static void serve_map(mscc_link *owner, const mscc_message *message) {
    const mscc_map_request *map = &message->map;
    const mscc_comm *comm = addressee(message);
    if (!comm) return;
    mscc_message answer = {.kind = MSCC_MAPPED,
                           .from = (uint32_t)comm->rank,
                           .to = map->comm,
                           .mapped = {map->export, map->page, map->ticket, 0}};
    const int device = comm->cache->device;
    import *found = NULL;
    FOR_IMPORTS (each) {
        if (each->owner == owner && each->export == map->export && each->extent.device == device &&
            !each->is_closing) {
            found = each;
        }
    }
    mscc_status status = MSCC_OK;
    if (!found && map->page_bytes == 0 && comm->cache->refuses_to_open)
        status = mscc_fail(MSCC_ERR_UNSUPPORTED, "peer access to it has not been enabled");
    if (!found && status == MSCC_OK) status = add_import(owner, map, device, &found);
    if (status == MSCC_OK) status = map_page(found, map);
    if (status != MSCC_OK) {
        mscc_log(MSCC_LOG_INFO, "a peer's allocation stays on the staged path: %s",
                 mscc_last_error());
    }
    comm = addressee(message);
    if (status == MSCC_OK && comm && add_user(found, comm))
        answer.mapped.address = found->extent.base;
    if (found && is_unwanted(found)) mscc_wake_closer();
    mscc_link_send(owner, &answer, -1);
}

/* ---- Unmapping ------------------------------------------------------------------------------- */

static void answer_revocation(mscc_link *owner, uint64_t export) {
    mscc_link_send(owner, &(mscc_message){.kind = MSCC_REVOKED, .revoked = export}, -1);
}

/* Unlocks. */
static void unmap_pages(import *self, mscc_pages pages) {
    const mscc_extent *extent = &self->extent;
    uint64_t unmapped = 0;
    self->is_busy = true;
    mscc_unlock();
    for (uint64_t i = pages.first; i < MSCC_MIN_OF(pages.end, mscc_page_count(extent)); i++) {
        if (!self->is_mapped[i]) continue;
        mscc_cache_gpu->unmap_page(extent->device, address_of(self, i), extent->page_bytes);
        self->is_mapped[i] = false;
        unmapped++;
    }
    mscc_lock();
    self->mapped_pages -= unmapped;
    self->is_busy = false;
}

/* Unlocks, and frees it. The last import of an export answers for all. */
static void close_import(import *self) {
    const mscc_extent *extent = &self->extent;
    self->is_closing = true;
    if (extent->is_paged) unmap_pages(self, (mscc_pages){0, UINT64_MAX});
    mscc_unlock();
    if (extent->is_paged) {
        mscc_cache_gpu->free_range(extent->device, extent->base, extent->bytes);
    } else if (!self->is_own) {
        mscc_cache_gpu->whole->close_import(extent->device, extent->base);
    }
    mscc_lock();
    import **at = &imports.first;
    while (*at != self) at = &(*at)->next;
    *at = self->next;
    bool answers = self->is_revoked;
    FOR_IMPORTS (each) answers &= each->owner != self->owner || each->export != self->export;
    if (answers) answer_revocation(self->owner, self->export);
    mscc_link_release(self->owner);
    remove_user(self, NULL);
    free(self);
    mscc_announce_news();
}

/* No kernel uses the pages any more, so they go at once, whatever the GPU is doing. */
static void serve_revoke_pages(mscc_link *owner, const mscc_revocation *what) {
    FOR_IMPORTS (each) {
        if (each->owner == owner && each->export == what->export && !each->is_closing)
            unmap_pages(each, (mscc_pages){what->first, what->end});
    }
    answer_revocation(owner, what->export);
}

static bool closes_at_once(const import *self) {
    return self->is_revoked && !self->is_closing && self->extent.is_paged &&
           self->mapped_pages == 0;
}

static void serve_revoke_all(mscc_link *owner, uint64_t export) {
    bool has_any = false;
    FOR_IMPORTS (each) {
        if (each->owner == owner && each->export == export) has_any = each->is_revoked = true;
    }
    if (!has_any) answer_revocation(owner, export);
    for (import *each = imports.first; each;) {
        if (closes_at_once(each)) {
            close_import(each);
            each = imports.first;
        } else {
            each = each->next;
        }
    }
    if (mscc_imports_unwanted() != 0) mscc_wake_closer();
}

static void serve_hurry(const mscc_link *owner) {
    FOR_IMPORTS (each) {
        if (each->owner == owner && each->is_revoked) each->hurried_at = mscc_now();
    }
    mscc_announce_news();
}

bool mscc_imports_serve_next(void) {
    request *next = imports.first_request;
    if (!next) return false;
    const mscc_message *message = &next->message;
    if (message->kind == MSCC_MAP) {
        serve_map(next->link, message);
        if (message->map.handle.descriptor >= 0) close((int)message->map.handle.descriptor);
    } else if (message->kind == MSCC_HURRY) {
        serve_hurry(next->link);
    } else if (message->revoke.end != 0) {
        serve_revoke_pages(next->link, &message->revoke);
    } else {
        serve_revoke_all(next->link, message->revoke.export);
    }
    imports.first_request = next->next; /* only now, so that a fork finds its descriptor */
    mscc_link_release(next->link);
    free(next);
    return true;
}

/* Without a mapper, a process has either mapped nothing, or is about to end. */
void mscc_imports_on_message(mscc_link *link, const mscc_message *message, int *descriptor) {
    if (!mscc_cache_is_running()) {
        if (message->kind == MSCC_REVOKE && !imports.first)
            answer_revocation(link, message->revoke.export);
        return;
    }
    request *added = malloc(sizeof *added);
    if (!added) return;
    *added = (request){.link = mscc_link_retain(link), .message = *message};
    if (message->kind == MSCC_MAP) {
        added->message.map.handle.descriptor = *descriptor;
        *descriptor = -1;
    }
    *(imports.first_request ? &imports.last_request->next : &imports.first_request) = added;
    imports.last_request = added;
}

/* ---- For the closer -------------------------------------------------------------------------- */

uint64_t mscc_imports_unwanted(void) {
    uint64_t devices = 0;
    FOR_IMPORTS (each) devices |= is_unwanted(each) ? mscc_device_bit(each->extent.device) : 0;
    return devices;
}

bool mscc_imports_close_next(int device) {
    FOR_IMPORTS (each) {
        if (each->extent.device != device || !is_unwanted(each) || each->is_busy ||
            each->is_closing)
            continue;
        close_import(each);
        return true;
    }
    return false;
}

static bool is_urgent(const import *self) {
    return self->hurried_at != 0 && mscc_now() - self->hurried_at < URGENT_FOR;
}

bool mscc_imports_are_urgent(void) {
    FOR_IMPORTS (each) {
        if (is_urgent(each)) return true;
    }
    return false;
}

/* A kernel that has long been waiting for a third rank may be waiting for the owner through it. */
static bool keeps_owner_waiting(const import *self) {
    return mscc_gpu_has_awaited(self->process, self->hurried_at + FRESH_AFTER) ||
           (mscc_now() - self->hurried_at > LONG_STALL && mscc_gpu_is_stalled(LONG_STALL));
}

/* An owner that waits for us while our kernel waits for it is told to go on. */
void mscc_imports_tick(void) {
    FOR_IMPORTS (each) {
        if (!is_urgent(each) || !keeps_owner_waiting(each)) continue;
        mscc_link_send(each->owner, &(mscc_message){.kind = MSCC_BUSY}, -1);
        FOR_IMPORTS (other) {
            if (other->owner == each->owner) other->hurried_at = 0;
        }
    }
}

void mscc_imports_leave(const mscc_comm *comm) {
    FOR_IMPORTS (each) remove_user(each, comm);
    if (mscc_imports_unwanted() != 0) mscc_wake_closer();
}

void mscc_imports_on_lost_link(const mscc_link *link) {
    FOR_IMPORTS (each) {
        if (each->owner == link) mscc_wake_closer();
    }
}

void mscc_imports_on_fork(void) {
    for (const request *each = imports.first_request; each; each = each->next) {
        if (each->message.kind == MSCC_MAP && each->message.map.handle.descriptor >= 0)
            close((int)each->message.map.handle.descriptor);
    }
    memset(&imports, 0, sizeof imports);
}
