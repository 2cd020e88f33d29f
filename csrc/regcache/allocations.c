/* The allocations whose freeing we will be told of, and which of them are worth exporting. */
#include <search.h>
#include <stdlib.h>

#include "regcache/exports_state.h"

enum {
    /* Closing a cudaMalloc mapping drains the peer's GPU. It takes this many calls to pay off. */
    WORTHWHILE_USES = 16,
    FORGIVEN_WASTES = 3,
    MOST_WASTES = 12,
    FILTER_SIZE = 4099,
};

/* Within a cudaMalloc allocation: a storage, a registered buffer, or whatever else a graph has. */
typedef struct buffer {
    struct buffer *next;
    uint64_t base, bytes;
    uint64_t uses, used_in; /* a request's serial */
    uint64_t graph;         /* for the last kind, which has no bytes */
    bool is_long_lived, is_captured;
} buffer;

/* An allocator tells of an unmapping only afterwards, so the mapper must not look a page up by its
 * address. The call that wants it exported retains its memory, while the tensor is surely there. */
typedef struct page {
    uint64_t first_used_in; /* a request's serial, or 0 */
    uint64_t memory;
    bool is_mapped;
} page;

typedef struct allocation {
    mscc_extent extent;
    mscc_export *export;

    /* From cudaMalloc. Its device is -1 until a call has used it. */
    uint64_t id, checked_in;
    buffer *buffers;
    int wastes; /* exports in a row that were not worthwhile */

    /* Paged. */
    uint64_t mapped_pages;
    page pages[];
} allocation;

static struct {
    void *tree;
    uint64_t requests, hits, misses;
    uint64_t ended_graph; /* for forget_graph, to which twalk passes no argument */
} table;

/* Counts the buffers by their addresses, so that freeing any other tensor needs no lock. */
static _Atomic uint32_t filter[FILTER_SIZE];

static int compare(const void *one, const void *other) {
    const mscc_extent *left = one, *right = other;
    return left->base + left->bytes <= right->base ? -1 : right->base + right->bytes <= left->base;
}

/* One that overlaps the range. */
static allocation *find(uint64_t base, uint64_t bytes) {
    allocation **node = tfind(&(mscc_extent){.base = base, .bytes = bytes}, &table.tree, compare);
    return node ? *node : NULL;
}

static bool contains(uint64_t base, uint64_t bytes, uint64_t inner, uint64_t inner_bytes) {
    return inner >= base && inner + inner_bytes <= base + bytes;
}

static mscc_pages pages_of(const allocation *known, uint64_t address, uint64_t bytes) {
    const uint64_t offset = address - known->extent.base, unit = known->extent.page_bytes;
    return (mscc_pages){offset / unit, mscc_divide_up(offset + bytes, unit)};
}

/* ---- Buffers --------------------------------------------------------------------------------- */

static buffer *find_buffer(const allocation *known, uint64_t address, uint64_t bytes) {
    buffer *found = known->buffers;
    while (found && !contains(found->base, found->bytes, address, bytes)) found = found->next;
    return found;
}

static buffer *add_buffer(allocation *known, uint64_t base, uint64_t bytes) {
    buffer *added = malloc(sizeof *added);
    if (!added) return NULL;
    *added = (buffer){.next = known->buffers, .base = base, .bytes = bytes};
    known->buffers = added;
    filter[base % FILTER_SIZE]++;
    return added;
}

static void remove_buffer(buffer **at) {
    buffer *removed = *at;
    *at = removed->next;
    filter[removed->base % FILTER_SIZE]--;
    free(removed);
}

static bool is_needed(const allocation *known) {
    const buffer *kept = known->buffers;
    while (kept && !kept->is_long_lived) kept = kept->next;
    return kept != NULL;
}

/* Two uses, and exponentially more where buffers keep being freed soon after their export. */
static uint64_t uses_to_export(const allocation *known) {
    return 2ull << MSCC_MAX_OF(known->wastes - FORGIVEN_WASTES, 0);
}

/* Peers close it now, so that they need not when the allocator wants the memory back. */
static void end_if_unneeded(allocation *known) {
    if (!known->export || is_needed(known)) return;
    mscc_export_end(known->export);
    mscc_exports_await(known->extent.base, MSCC_BRIEFLY);
}

/* A graph goes on using what is freed into its pool. */
static void on_buffer_freed(uint64_t base, bool into_pool) {
    allocation *known = find(base, 1);
    if (!known) return;
    for (buffer **at = &known->buffers; *at;) {
        const buffer *each = *at;
        if (each->base != base || each->graph != 0 || (into_pool && each->is_captured)) {
            at = &(*at)->next;
            continue;
        }
        if (each->uses >= uses_to_export(known)) {
            const bool was_worthwhile = each->uses >= uses_to_export(known) + WORTHWHILE_USES;
            known->wastes = was_worthwhile ? 0 : MSCC_MIN_OF(known->wastes + 1, MOST_WASTES);
        }
        remove_buffer(at);
    }
    if (!known->extent.is_paged) end_if_unneeded(known);
}

static void on_buffer_registered(uint64_t base, uint64_t bytes) {
    allocation *known = find(base, 1);
    buffer *added = known && !known->extent.is_paged ? add_buffer(known, base, bytes) : NULL;
    if (added) added->is_long_lived = true;
}

static void forget_graph(const void *node, VISIT visit, int depth) {
    (void)depth;
    allocation *known = *(allocation *const *)node;
    if (visit != leaf && visit != postorder) return;
    for (buffer **at = &known->buffers; *at; at = &(*at)->next) {
        if ((*at)->graph != table.ended_graph) continue;
        remove_buffer(at);
        if (!is_needed(known)) mscc_export_end(known->export);
        return;
    }
}

void mscc_cache_on_graph_end(void *graph) {
    mscc_lock();
    table.ended_graph = (uint64_t)graph;
    twalk(table.tree, forget_graph);
    mscc_unlock();
}

static void on_segment_unused(uint64_t base) {
    allocation *known = find(base, 1);
    if (!known || known->extent.is_paged) return;
    while (known->buffers) remove_buffer(&known->buffers);
    end_if_unneeded(known);
}

/* ---- Allocations ----------------------------------------------------------------------------- */

static void forget(allocation *known) {
    tdelete(known, &table.tree, compare);
    mscc_export_end(known->export);
    while (known->buffers) remove_buffer(&known->buffers);
    free(known);
}

/* What is known at those addresses is either the same, or has been freed without our hearing. */
static allocation *add(mscc_extent extent) {
    for (allocation *old; (old = find(extent.base, extent.bytes)); forget(old)) {
        if (extent.is_paged && old->extent.is_paged && old->extent.base == extent.base) return old;
    }
    const uint64_t pages = extent.is_paged ? mscc_page_count(&extent) : 0;
    allocation *added = calloc(1, sizeof *added + pages * sizeof(page));
    if (!added) return NULL;
    added->extent = extent;
    if (tsearch(added, &table.tree, compare)) return added;
    free(added);
    return NULL;
}

int mscc_allocations_forget(uint64_t base) {
    allocation *known = find(base, 1);
    if (!known || known->extent.is_paged || known->extent.base != base) return -1;
    const int device = known->extent.device;
    forget(known);
    return device;
}

static void on_pages_mapped(int device, uint64_t address, uint64_t bytes) {
    mscc_allocation range;
    uint64_t page_bytes = 0;
    mscc_unlock();
    const bool found = mscc_cache_gpu->find_range(device, address, &range, &page_bytes);
    mscc_lock();
    if (!found) return;
    const mscc_extent extent = {range.base, range.bytes / page_bytes * page_bytes, page_bytes,
                                device, true};
    const bool fits = contains(extent.base, extent.bytes, address, bytes) &&
                      (address - extent.base) % page_bytes == 0;
    allocation *known = fits ? add(extent) : NULL;
    if (!known) return;
    for (mscc_pages rest = pages_of(known, address, bytes); rest.first < rest.end; rest.first++) {
        known->mapped_pages += !known->pages[rest.first].is_mapped;
        known->pages[rest.first].is_mapped = true;
    }
}

/* Unlocks. */
static void release(int device, uint64_t memory) {
    mscc_unlock();
    mscc_cache_gpu->release_page(device, memory);
    mscc_lock();
}

uint64_t mscc_memory_of_page(uint64_t base, uint64_t index) {
    return find(base, 1)->pages[index].memory;
}

/* Unlocks. Until they are released the pages count as mapped, which keeps `known` there. */
static void on_pages_unmapped(uint64_t address, uint64_t bytes) {
    allocation *known = find(address, 1);
    if (!known || !known->extent.is_paged) return;
    const uint64_t base = known->extent.base;
    mscc_pages pages = pages_of(known, address, bytes);
    pages.end = MSCC_MIN_OF(pages.end, mscc_page_count(&known->extent));
    mscc_exports_clear_slots(base, pages);
    mscc_export_revoke_pages(known->export, pages);
    while (mscc_exports.being_exported == base) mscc_await_news(INT64_MAX);
    for (page *each = &known->pages[pages.first]; each < &known->pages[pages.end]; each++) {
        if (each->memory != 0) release(known->extent.device, each->memory);
        known->mapped_pages -= each->is_mapped;
        *each = (page){0};
    }
    if (known->mapped_pages == 0) forget(known);
    mscc_exports_await(base, MSCC_URGENTLY);
}

void mscc_note_memory(mscc_memory_event event, int device, const void *data, size_t bytes) {
    const uint64_t address = (uint64_t)data;
    const bool is_free = event == MSCC_BUFFER_FREED || event == MSCC_BUFFER_FREED_INTO_POOL;
    if (is_free && filter[address % FILTER_SIZE] == 0) return;
    if (!mscc_cache_gpu || !data || bytes == 0) return;
    mscc_lock();
    switch (event) {
        case MSCC_SEGMENT_ALLOCATED: add((mscc_extent){address, bytes, bytes, -1, false}); break;
        case MSCC_SEGMENT_UNUSED: on_segment_unused(address); break;
        case MSCC_PAGES_MAPPED: on_pages_mapped(device, address, bytes); break;
        case MSCC_PAGES_UNMAPPED: on_pages_unmapped(address, bytes); break;
        case MSCC_BUFFER_REGISTERED: on_buffer_registered(address, bytes); break;
        case MSCC_BUFFER_FREED:
        case MSCC_BUFFER_FREED_INTO_POOL:
            on_buffer_freed(address, event != MSCC_BUFFER_FREED);
            break;
    }
    mscc_unlock();
}

void mscc_allocations_on_fork(void) {
    if (table.tree) memset(filter, 0, sizeof filter);
    memset(&table, 0, sizeof table);
}

/* ---- Calls ----------------------------------------------------------------------------------- */

/* One call's ranges. Each allocation counts once, as a hit if all its ranges are mapped. */
typedef struct lookup {
    mscc_comm *comm;
    mscc_cache_request *request;
    bool captured;
    int count;
    uint64_t bases[2 * MSCC_MAX_RANKS]; /* 0 stands for all memory that we do not know */
    bool missed[2 * MSCC_MAX_RANKS];
} lookup;

static void count(lookup *self, const allocation *known, bool is_mapped) {
    const uint64_t base = known ? known->extent.base : 0;
    int i = 0;
    while (i < self->count && self->bases[i] != base) i++;
    self->count += i == self->count;
    self->bases[i] = base;
    self->missed[i] |= !is_mapped;
}

/* The driver reuses addresses, so each request checks that a cudaMalloc allocation is still the
 * same. Unlocks. */
static allocation *find_checked(const lookup *self, uint64_t address) {
    const int device = self->comm->cache->device;
    allocation *known = find(address, 1);
    if (known && !known->extent.is_paged && known->checked_in != self->request->serial) {
        mscc_allocation now;
        mscc_unlock();
        const bool found = mscc_cache_gpu->whole->identify(device, address, &now);
        mscc_lock();
        known = found ? find(address, 1) : NULL;
        if (!known || known->extent.is_paged) return NULL;
        if (now.base != known->extent.base || (known->id != 0 && known->id != now.id)) {
            forget(known);
            return NULL;
        }
        known->id = now.id;
        known->extent.device = device;
        known->checked_in = self->request->serial;
    }
    return known && known->extent.device == device ? known : NULL;
}

static buffer *buffer_of(const lookup *self, allocation *known, uint64_t address, uint64_t bytes) {
    buffer *found = find_buffer(known, address, bytes);
    for (size_t i = 0; !found && i < self->request->storage_count; i++) {
        const mscc_block storage = self->request->storages[i];
        if (contains((uint64_t)storage.data, storage.count, address, bytes))
            return add_buffer(known, (uint64_t)storage.data, storage.count);
    }
    return found;
}

static buffer *buffer_of_graph(const lookup *self, allocation *known) {
    buffer *found = known->buffers;
    while (found && found->graph != self->request->graph) found = found->next;
    if (!found && (found = add_buffer(known, known->extent.base, 0)))
        found->graph = self->request->graph;
    self->request->needs_graph_end = true;
    return found;
}

/* A peer cannot close such a mapping while its kernel waits for us, so only memory that will stay
 * in use gets one: that of a graph, or a buffer that is used repeatedly. */
static void export_whole(const lookup *self, allocation *known, uint64_t address, uint64_t bytes) {
    buffer *used = buffer_of(self, known, address, bytes);
    if (!used && self->captured) used = buffer_of_graph(self, known);
    if (!used) return;
    used->uses += used->used_in != self->request->serial;
    used->used_in = self->request->serial;
    used->is_captured |= self->captured;
    used->is_long_lived |= self->captured || used->uses >= uses_to_export(known);
    if (used->is_long_lived) mscc_export_page(self->comm, &known->export, &known->extent, 0);
}

/* Unlocks, and another group's call may retain the page meanwhile. */
static bool retain(allocation *known, uint64_t index) {
    const mscc_extent *extent = &known->extent;
    uint64_t *kept = &known->pages[index].memory;
    if (*kept != 0) return true;
    mscc_unlock();
    const uint64_t memory =
        mscc_cache_gpu->retain_page(extent->device, extent->base + index * extent->page_bytes);
    mscc_lock();
    if (*kept == 0) return (*kept = memory) != 0;
    if (memory != 0) release(extent->device, memory);
    return true;
}

/* Pages can be revoked at any time, so any page that is used again is worth exporting. */
static void export_pages(const lookup *self, allocation *known, mscc_pages pages) {
    for (uint64_t i = pages.first; i < pages.end; i++) {
        page *each = &known->pages[i];
        if (!each->is_mapped) continue;
        if (each->first_used_in == 0) each->first_used_in = self->request->serial;
        if ((self->captured || each->first_used_in != self->request->serial) && retain(known, i))
            mscc_export_page(self->comm, &known->export, &known->extent, i);
    }
}

static uint32_t ref_of_range(lookup *self, const void *data, uint64_t bytes) {
    const uint64_t address = (uint64_t)data;
    allocation *known = find_checked(self, address);
    /* With no event after each replay, we could not tell when a mapping may be closed. */
    const bool is_unordered = self->captured && !self->comm->settings.order_graphs;
    if (!known || !contains(known->extent.base, known->extent.bytes, address, bytes) ||
        (is_unordered && !known->extent.is_paged)) {
        count(self, NULL, false);
        return 0;
    }
    const mscc_pages pages = pages_of(known, address, bytes);
    const bool is_mapped = mscc_export_is_mapped(known->export, self->comm, pages);
    count(self, known, is_mapped);
    if (!known->extent.is_paged) {
        export_whole(self, known, address, bytes);
    } else if (!is_mapped) {
        export_pages(self, known, pages);
    }
    return mscc_export_ref(known->export, self->comm, pages, self->captured);
}

void mscc_cache_name_routes(mscc_comm *comm, mscc_cache_request *request, mscc_call *call) {
    lookup self = {.comm = comm, .request = request, .captured = call->captured};
    const uint32_t peers = ~(1u << call->rank);
    mscc_lock();
    if (request->serial == 0) request->serial = ++table.requests;
    MSCC_FOR_RANKS (peer, call->simple_sends & peers) {
        mscc_route *route = &call->route[peer];
        route->send_ref = ref_of_range(&self, route->send, route->send_bytes);
    }
    MSCC_FOR_RANKS (peer, call->pattern == MSCC_RSAG ? call->simple_recvs & peers : 0) {
        mscc_route *route = &call->route[peer];
        route->recv_ref = ref_of_range(&self, route->recv, route->recv_bytes);
    }
    for (int i = 0; i < self.count; i++) ++*(self.missed[i] ? &table.misses : &table.hits);
    mscc_unlock();
}

void mscc_cache_count(mscc_counters *counters) {
    mscc_lock();
    counters->mapped_bytes = mscc_exports_bytes(&counters->mapped_allocations);
    counters->hits = table.hits;
    counters->misses = table.misses;
    mscc_unlock();
}
