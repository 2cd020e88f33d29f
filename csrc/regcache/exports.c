/* The owner asks its peers to map memory, a page at a time, and goes on without waiting. Their
 * answers fill in the table that its kernels read. */
#include <stdlib.h>

#include "base/log.h"
#include "regcache/exports_state.h"

/* A peer that could not map a page may have room later, or have enabled peer access. */
#define FIRST_RETRY_AFTER (100 * MSCC_MS)
#define LONGEST_RETRY_AFTER (10000 * MSCC_MS)

enum { PAGES_IN_FLIGHT = 4 }; /* each takes a descriptor for each peer */

mscc_exports_state mscc_exports;

static uint32_t peers_of(const mscc_comm *comm) {
    return ((1u << comm->local_size) - 1) & ~(1u << comm->local_rank);
}

mscc_export *mscc_export_find(uint64_t id) {
    mscc_export *export = mscc_exports.first;
    while (export && export->id != id) export = export->next;
    return export;
}

static mscc_share *find_share(const mscc_export *export, const mscc_comm *comm) {
    mscc_share *share = export ? export->shares : NULL;
    while (share && share->comm != comm) share = share->next;
    return share;
}

static bool have_mapped(const mscc_share *share, uint32_t peers, mscc_pages pages) {
    while (pages.first < pages.end && (share->pages[pages.first].mapped & peers) == peers)
        pages.first++;
    return pages.first == pages.end;
}

bool mscc_export_is_mapped(const mscc_export *export, const mscc_comm *comm, mscc_pages pages) {
    const mscc_share *share = find_share(export, comm);
    return share && have_mapped(share, peers_of(comm), pages);
}

/* ---- Slots ----------------------------------------------------------------------------------- */

static mscc_mapping *row_of(const mscc_share *share, const mscc_slot *slot) {
    return (*share->comm->cache->control->mappings)[slot->ref % MSCC_CACHE_SLOTS];
}

static void confirm(const mscc_export *export, const mscc_share *share, const mscc_slot *slot,
                    uint32_t peer) {
    if (share->addresses[peer] == 0 || !have_mapped(share, 1u << peer, slot->pages)) return;
    mscc_mapping *mapping = &row_of(share, slot)[peer];
    __atomic_store_n(&mapping->shift, share->addresses[peer] - export->extent.base,
                     __ATOMIC_RELAXED);
    __atomic_store_n(&mapping->ref, slot->ref, __ATOMIC_RELEASE);
}

void mscc_slot_withdraw(const mscc_share *share, const mscc_slot *slot) {
    MSCC_FOR_RANKS (peer, peers_of(share->comm))
        __atomic_store_n(&row_of(share, slot)[peer].ref, 0, __ATOMIC_SEQ_CST);
}

void mscc_slot_remove(const mscc_share *share, mscc_slot **at) {
    mscc_slot *slot = *at;
    *at = slot->next;
    mscc_slot_withdraw(share, slot);
    share->comm->cache->is_taken[slot->ref % MSCC_CACHE_SLOTS] = false;
    free(slot);
}

/* A ref that no slot has had for a long time, or 0 if all slots are taken. */
static uint32_t take_ref(mscc_cache_view *view) {
    for (int tried = 0; tried < MSCC_CACHE_SLOTS; tried++) {
        const uint32_t index = view->next_slot++ % MSCC_CACHE_SLOTS;
        if (view->is_taken[index]) continue;
        view->is_taken[index] = true;
        view->generations[index] = view->generations[index] % (UINT32_MAX / MSCC_CACHE_SLOTS) + 1;
        return view->generations[index] * MSCC_CACHE_SLOTS + index;
    }
    return 0;
}

static mscc_slot *slot_for(const mscc_export *export, mscc_share *share, mscc_pages pages) {
    for (mscc_slot *slot = share->slots; slot; slot = slot->next) {
        if (slot->pages.first == pages.first && slot->pages.end == pages.end) return slot;
    }
    mscc_slot *added = malloc(sizeof *added);
    const uint32_t ref = added ? take_ref(share->comm->cache) : 0;
    if (ref == 0) {
        free(added);
        return NULL;
    }
    *added = (mscc_slot){.next = share->slots, .ref = ref, .pages = pages};
    share->slots = added;
    MSCC_FOR_RANKS (peer, peers_of(share->comm)) confirm(export, share, added, peer);
    return added;
}

/* Eager calls use varying parts of a paged allocation. They share one slot, which needs no page,
 * and get it only if their own pages are mapped by now. A graph gets a slot for just its pages,
 * which can be filled in later, and is cleared when they are unmapped. */
uint32_t mscc_export_ref(mscc_export *export, const mscc_comm *comm, mscc_pages pages,
                         bool captured) {
    mscc_share *share = find_share(export, comm);
    if (!share) return 0;
    if (export->extent.is_paged && !captured) {
        if (!have_mapped(share, peers_of(comm), pages)) return 0;
        pages = (mscc_pages){0, 0};
    }
    mscc_slot *slot = slot_for(export, share, pages);
    if (!slot) return 0;
    slot->is_in_graph |= captured;
    return slot->ref;
}

/* ---- Asking ---------------------------------------------------------------------------------- */

static mscc_export *add_export(mscc_export **home, const mscc_extent *extent) {
    mscc_export *added = calloc(1, sizeof *added + mscc_page_count(extent) * sizeof(bool));
    if (!added) return NULL;
    added->next = mscc_exports.first;
    added->home = home;
    added->id = ++mscc_exports.ids;
    added->extent = *extent;
    return mscc_exports.first = *home = added;
}

static bool add_importer(mscc_export *export, mscc_link *link) {
    for (int i = 0; i < export->importer_count; i++) {
        if (export->importers[i].link == link) return true;
    }
    if (export->importer_count == MSCC_MOST_IMPORTERS) return false;
    export->importers[export->importer_count++].link = mscc_link_retain(link);
    return true;
}

static mscc_share *add_share(mscc_export *export, mscc_comm *comm) {
    MSCC_FOR_RANKS (peer, peers_of(comm)) {
        if (!add_importer(export, mscc_local_member(comm, (int)peer)->link)) return NULL;
    }
    mscc_share *added =
        calloc(1, sizeof *added + mscc_page_count(&export->extent) * sizeof(mscc_shared_page));
    if (!added) return NULL;
    added->next = export->shares;
    added->comm = comm;
    return export->shares = added;
}

static void count_page(mscc_export *export, uint64_t page, bool is_exported) {
    const uint64_t change = is_exported ? export->extent.page_bytes : -export->extent.page_bytes;
    export->is_exported[page] = is_exported;
    export->live_bytes += change;
    mscc_exports.bytes[export->extent.device] += change;
}

void mscc_export_page(mscc_comm *comm, mscc_export **home, const mscc_extent *extent,
                      uint64_t page) {
    const bool is_new = !*home || !(*home)->is_exported[page];
    if (comm->cache->budget == 0) return;
    if (is_new && mscc_exports.bytes[extent->device] + extent->page_bytes > comm->cache->budget)
        return;
    mscc_export *export = *home ?: add_export(home, extent);
    mscc_share *share = export ? find_share(export, comm) ?: add_share(export, comm) : NULL;
    if (!share || share->pages[page].is_wanted || share->pages[page].ticket != 0) return;
    if (share->retry_at != 0 && mscc_now() < share->retry_at) return;
    if (is_new) count_page(export, page, true);
    share->pages[page].is_wanted = true;
    if (share->wanted++ == 0 || page < share->lowest_wanted) share->lowest_wanted = page;
    comm->cache->wanted++;
    mscc_announce_news();
}

static void unwant(mscc_share *share, uint64_t page) {
    if (!share->pages[page].is_wanted) return;
    share->pages[page].is_wanted = false;
    share->wanted--;
    share->comm->cache->wanted--;
}

void mscc_share_reset_page(mscc_share *share, uint64_t page) {
    unwant(share, page);
    share->pages[page] = (mscc_shared_page){0};
}

void mscc_share_remove(mscc_share **at) {
    mscc_share *share = *at;
    *at = share->next;
    while (share->slots) mscc_slot_remove(share, &share->slots);
    share->comm->cache->wanted -= share->wanted;
    free(share);
}

static void note_refusal(mscc_share *share, uint64_t page) {
    share->pages[page].ticket = 0;
    const int64_t now = mscc_now();
    if (now < share->retry_at) return;
    share->retry_after =
        MSCC_MIN_OF(2 * share->retry_after ?: FIRST_RETRY_AFTER, LONGEST_RETRY_AFTER);
    share->retry_at = now + share->retry_after;
}

static mscc_status make_handle(const mscc_extent *extent, uint64_t memory, mscc_handle *handle) {
    if (extent->is_paged)
        return mscc_cache_gpu->export_page(extent->device, memory, extent->page_bytes, handle);
    const mscc_allocation whole = {.base = extent->base, .bytes = extent->bytes};
    return mscc_cache_gpu->whole->export_handle(extent->device, &whole, handle);
}

/* The share that is still waiting for this request or its answer, or NULL. */
static mscc_share *share_awaiting(const mscc_export *export, const mscc_comm *comm, uint64_t page,
                                  uint64_t ticket) {
    mscc_share *share = find_share(export, comm);
    const bool stands = share && export->state == MSCC_EXPORT_LIVE && ticket != 0 &&
                        page < mscc_page_count(&export->extent) &&
                        share->pages[page].ticket == ticket;
    return stands ? share : NULL;
}

/* Some memory cannot be exported at all, and should not count as mapped. */
static void note_failure(mscc_export *export, mscc_share *share, uint64_t page) {
    mscc_log(MSCC_LOG_INFO, "an allocation stays on the staged path: %s", mscc_last_error());
    note_refusal(share, page);
    if (!export->has_been_sent && export->shares == share && !share->next)
        count_page(export, page, false);
}

static void send_request(mscc_export *export, mscc_share *share) {
    uint64_t page = share->lowest_wanted;
    while (!share->pages[page].is_wanted) page++;
    share->lowest_wanted = page;
    unwant(share, page);
    mscc_exports.tickets = mscc_exports.tickets % UINT32_MAX + 1;
    share->pages[page].ticket = mscc_exports.tickets;

    const mscc_extent extent = export->extent;
    mscc_address own = {0};
    mscc_service_start(&own);
    mscc_message message = {.kind = MSCC_MAP,
                            .map = {.export = export->id,
                                    .page = page,
                                    .ticket = mscc_exports.tickets,
                                    .process = own.process,
                                    .comm = share->comm->id,
                                    .bytes = extent.bytes,
                                    .page_bytes = extent.is_paged ? extent.page_bytes : 0}};
    const uint64_t memory = extent.is_paged ? mscc_memory_of_page(extent.base, page) : 0;
    mscc_exports.being_exported = extent.base;
    mscc_unlock();
    const mscc_status status = make_handle(&extent, memory, &message.map.handle);
    mscc_lock();

    mscc_comm *comm = mscc_comm_find(message.map.comm);
    export = mscc_export_find(message.map.export);
    share = share_awaiting(export, comm, page, message.map.ticket);
    if (share && status != MSCC_OK) note_failure(export, share, page);
    if (share && status == MSCC_OK) export->has_been_sent = true;
    MSCC_FOR_RANKS (peer, share && status == MSCC_OK ? peers_of(comm) : 0) {
        mscc_comm_send(comm, comm->local_to_rank[peer], &message,
                       mscc_handle_descriptor(&message.map.handle));
        comm->cache->unanswered++;
    }
    if (status == MSCC_OK) mscc_handle_close(&message.map.handle);
    mscc_exports.being_exported = 0;
    mscc_announce_news();
}

bool mscc_exports_send_next(void) {
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        const mscc_cache_view *view = comm->cache;
        if (!view || view->wanted == 0 ||
            view->unanswered >= PAGES_IN_FLIGHT * (comm->local_size - 1))
            continue;
        for (mscc_export *export = mscc_exports.first; export; export = export->next) {
            mscc_share *share = find_share(export, comm);
            if (!share || share->wanted == 0) continue;
            send_request(export, share);
            return true;
        }
    }
    return false;
}

static void on_mapped(mscc_comm *comm, int peer, const mscc_map_answer *answer) {
    comm->cache->unanswered--;
    const mscc_export *export = mscc_export_find(answer->export);
    mscc_share *share = share_awaiting(export, comm, answer->page, answer->ticket);
    if (!share) return;
    if (answer->address == 0) return note_refusal(share, answer->page);
    share->addresses[peer] = answer->address;
    share->pages[answer->page].mapped |= (uint16_t)(1u << peer);
    for (const mscc_slot *slot = share->slots; slot; slot = slot->next) {
        if (slot->pages.first <= answer->page && answer->page < slot->pages.end)
            confirm(export, share, slot, (uint32_t)peer);
    }
}

void mscc_exports_on_message(mscc_link *link, mscc_comm *comm, const mscc_message *message) {
    if (message->kind != MSCC_MAPPED) return mscc_revocations_on_message(link, message);
    if (!comm || !comm->cache || (int)message->from >= comm->size) return;
    const int local_rank = comm->members[message->from].local_rank;
    if (local_rank >= 0) on_mapped(comm, local_rank, &message->mapped);
}

/* ---- Communicators --------------------------------------------------------------------------- */

void mscc_cache_leave(mscc_comm *comm) {
    if (!comm->cache) return;
    while (comm->cache->pins != 0) mscc_await_news(INT64_MAX);
    for (mscc_export *export = mscc_exports.first, *next; export; export = next) {
        next = export->next;
        mscc_share **at = &export->shares;
        while (*at && (*at)->comm != comm) at = &(*at)->next;
        if (*at) mscc_share_remove(at);
        if (export->shares) continue;
        /* Its calls are over everywhere, so peers need not wait for their GPUs to unmap pages. */
        if (export->extent.is_paged && comm->status == MSCC_OK)
            mscc_export_revoke_pages(export, (mscc_pages){0, mscc_page_count(&export->extent)});
        mscc_export_end(export);
    }
    free(comm->cache);
    comm->cache = NULL;
    mscc_imports_leave(comm);
}

uint64_t mscc_exports_bytes(uint64_t *count) {
    uint64_t bytes = *count = 0;
    for (const mscc_export *export = mscc_exports.first; export; export = export->next) {
        *count += export->live_bytes + export->revoked_bytes != 0;
        bytes += export->live_bytes + export->revoked_bytes;
    }
    return bytes;
}

void mscc_exports_on_fork(void) {
    mscc_exports = (mscc_exports_state){0};
}
