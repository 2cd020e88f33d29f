/* The owner revokes memory. First its own kernels stop naming it in their peer pointers, then peers
 * are told to unmap it, and it counts as mapped until all have answered. */
#include <stdlib.h>

#include "regcache/exports_state.h"

#define BRIEF_WAIT (10 * MSCC_MS)
#define URGENT_WAIT (10000 * MSCC_MS) /* for a peer that may be waiting in another library */
#define HURRY_EVERY (1000 * MSCC_MS)
#define ANSWERS_WITHIN (5 * MSCC_MS)
#define SAME_BURST (1000 * MSCC_MS)

/* An allocator frees many segments in a row. A peer that has not closed one in time is not awaited
 * again for the others, unless it answers or we launch a call that it may have been waiting for. */
static struct {
    int64_t at;
    const mscc_link *link; /* only ever compared; NULL if our own calls were in the way */
    mscc_urgency urgency;
} latest_failure;

static struct {
    int64_t at;
    const mscc_link *link;
} latest_refusal;

static int64_t revoked_at;

static bool awaits(const mscc_export *export, const mscc_link *link) {
    for (int i = 0; i < export->importer_count; i++) {
        const struct mscc_importer *importer = &export->importers[i];
        if (importer->unanswered != 0 && (!link || importer->link == link)) return true;
    }
    return false;
}

static bool is_draining(const mscc_export *export) {
    return export->state == MSCC_EXPORT_DRAINING;
}

/* May free the export. */
static void settle(mscc_export *export) {
    if (awaits(export, NULL)) return;
    mscc_exports.bytes[export->extent.device] -= export->revoked_bytes;
    export->revoked_bytes = 0;
    if (export->state != MSCC_EXPORT_REVOKED) return;
    mscc_export **at = &mscc_exports.first;
    while (*at != export) at = &(*at)->next;
    *at = export->next;
    for (int i = 0; i < export->importer_count; i++) mscc_link_release(export->importers[i].link);
    free(export);
    if (mscc_frees_due() != 0) mscc_wake_closer();
}

static void tell_importers(mscc_export *export, mscc_revocation what, uint64_t bytes) {
    export->live_bytes -= bytes;
    export->revoked_bytes += bytes;
    for (int i = 0; i < export->importer_count; i++) {
        struct mscc_importer *importer = &export->importers[i];
        if (mscc_link_is_lost(importer->link)) continue;
        mscc_link_send(importer->link, &(mscc_message){.kind = MSCC_REVOKE, .revoke = what}, -1);
        importer->unanswered++;
    }
    settle(export);
    mscc_announce_news();
}

static void revoke_all(mscc_export *export) {
    while (export->shares) mscc_share_remove(&export->shares);
    export->state = MSCC_EXPORT_REVOKED;
    revoked_at = mscc_now();
    tell_importers(export, (mscc_revocation){.export = export->id}, export->live_bytes);
}

void mscc_export_end(mscc_export *export) {
    if (!export || export->state != MSCC_EXPORT_LIVE) return;
    *export->home = NULL;
    if (!export->shares || export->live_bytes == 0) return revoke_all(export);
    for (mscc_share *share = export->shares; share; share = share->next) {
        for (uint64_t page = share->lowest_wanted; share->wanted != 0; page++)
            mscc_share_reset_page(share, page);
        for (const mscc_slot *slot = share->slots; slot; slot = slot->next)
            mscc_slot_withdraw(share, slot);
    }
    export->state = MSCC_EXPORT_DRAINING;
    export->changed_at = mscc_now();
    mscc_wake_closer();
}

/* Takes one of the slots that graphs have for any of `pages` out of the GPU's table too, so that a
 * replay goes staged. False if there is none. Unlocks. */
static bool clear_next_slot(const mscc_export *export, mscc_pages pages) {
    for (mscc_share *share = export->shares; share; share = share->next) {
        for (mscc_slot **at = &share->slots, *slot; (slot = *at); at = &slot->next) {
            if (!slot->is_in_graph || slot->pages.end <= pages.first ||
                pages.end <= slot->pages.first) {
                continue;
            }
            mscc_cache_view *view = share->comm->cache;
            const uint32_t index = slot->ref % MSCC_CACHE_SLOTS;
            mscc_slot_remove(share, at);
            view->is_taken[index] = true;
            view->pins++;
            mscc_unlock();
            mscc_cache_gpu->clear_slot(view->device, (*view->known)[index]);
            mscc_lock();
            view->pins--;
            view->is_taken[index] = false;
            mscc_announce_news();
            return true;
        }
    }
    return false;
}

/* A call that fails may end here while peers' kernels are still at work. */
static bool has_failed_share(const mscc_export *export) {
    const mscc_share *share = export->shares;
    while (share && share->comm->status == MSCC_OK) share = share->next;
    return share != NULL;
}

void mscc_exports_clear_slots(uint64_t base, mscc_pages pages) {
    for (const mscc_export *export = mscc_exports.first; export;) {
        const bool has_cleared = export->extent.base == base && clear_next_slot(export, pages);
        export = has_cleared ? mscc_exports.first : export->next;
    }
}

void mscc_export_revoke_pages(mscc_export *export, mscc_pages pages) {
    if (!export || export->state != MSCC_EXPORT_LIVE) return;
    uint64_t bytes = 0;
    for (uint64_t page = pages.first; page < pages.end; page++) {
        if (!export->is_exported[page]) continue;
        if (has_failed_share(export)) return mscc_export_end(export);
        export->is_exported[page] = false;
        bytes += export->extent.page_bytes;
        for (mscc_share *share = export->shares; share; share = share->next)
            mscc_share_reset_page(share, page);
    }
    if (bytes != 0)
        tell_importers(export, (mscc_revocation){export->id, pages.first, pages.end}, bytes);
}

/* ---- For the closer -------------------------------------------------------------------------- */

uint64_t mscc_exports_draining(void) {
    uint64_t devices = 0;
    for (const mscc_export *export = mscc_exports.first; export; export = export->next)
        devices |= is_draining(export) ? mscc_device_bit(export->extent.device) : 0;
    return devices;
}

/* Graphs are replayed without our knowing. So the GPU must have been idle once before its table is
 * cleared, when a kernel might fill it in again, and once after. */
bool mscc_exports_advance(int device, int64_t since) {
    mscc_export *export = mscc_exports.first;
    while (export &&
           !(is_draining(export) && export->extent.device == device && export->changed_at < since))
        export = export->next;
    if (!export) return false;
    const uint64_t id = export->id;
    const mscc_pages all = {0, UINT64_MAX};
    if (!clear_next_slot(export, all)) {
        revoke_all(export);
        return true;
    }
    export = mscc_export_find(id);
    if (export) export->changed_at = mscc_now();
    return true;
}

bool mscc_exports_expect_answers(void) {
    const mscc_export *export = mscc_exports.first;
    while (export && export->state != MSCC_EXPORT_REVOKED) export = export->next;
    return export && mscc_now() - revoked_at < ANSWERS_WITHIN;
}

/* ---- Waiting --------------------------------------------------------------------------------- */

/* From `export` on, the first whose revocation is not complete. */
static mscc_export *next_pending(mscc_export *export, uint64_t base) {
    while (export && !((base == 0 || export->extent.base == base) &&
                       (export->state != MSCC_EXPORT_LIVE || awaits(export, NULL)))) {
        export = export->next;
    }
    return export;
}

#define FOR_PENDING(export, base)                                                \
    for (mscc_export *export = next_pending(mscc_exports.first, base); (export); \
         (export) = next_pending((export)->next, base))

bool mscc_exports_are_pending(uint64_t base) {
    return next_pending(mscc_exports.first, base) != NULL;
}

/* Whether that peer is in the way; for NULL, whether our own calls are. */
static bool is_held_up_by(uint64_t base, const mscc_link *link) {
    FOR_PENDING (export, base) {
        if (link ? awaits(export, link) : is_draining(export)) return true;
    }
    return false;
}

static const mscc_link *first_awaited(uint64_t base) {
    FOR_PENDING (export, base) {
        for (int i = 0; i < export->importer_count; i++) {
            if (export->importers[i].unanswered != 0) return export->importers[i].link;
        }
    }
    return NULL;
}

static void hurry_importers(uint64_t base) {
    FOR_PENDING (export, base) {
        for (int i = 0; export->state == MSCC_EXPORT_REVOKED && i < export->importer_count; i++) {
            if (export->importers[i].unanswered != 0)
                mscc_link_send(export->importers[i].link, &(mscc_message){.kind = MSCC_HURRY}, -1);
        }
    }
}

/* Unlocks. */
static bool has_own_calls(uint64_t base) {
    const mscc_export *export = next_pending(mscc_exports.first, base);
    return export && !mscc_device_is_idle(export->extent.device);
}

static bool give_up(const mscc_link *link, mscc_urgency urgency) {
    mscc_has_launched_since();
    latest_failure.at = mscc_now();
    latest_failure.link = link;
    latest_failure.urgency = urgency;
    return false;
}

static bool is_hopeless(uint64_t base, int64_t hurried_at, int64_t deadline) {
    const mscc_link *awaited = first_awaited(base);
    return mscc_now() > deadline || !mscc_cache_is_running() ||
           (awaited && mscc_link_is_stopped(awaited)) ||
           (hurried_at != 0 && latest_refusal.at > hurried_at &&
            is_held_up_by(base, latest_refusal.link));
}

bool mscc_exports_await(uint64_t base, mscc_urgency urgency) {
    const int64_t limit = urgency == MSCC_BRIEFLY ? BRIEF_WAIT : URGENT_WAIT;
    if (mscc_has_launched_since()) latest_failure.at = 0;
    const bool is_in_burst =
        mscc_now() - latest_failure.at < SAME_BURST && urgency == latest_failure.urgency;
    const mscc_link *const late = latest_failure.link;
    for (int64_t deadline = mscc_now() + limit, hurried_at = 0;
         mscc_exports_are_pending(base) || (base != 0 && mscc_exports.being_exported == base);
         mscc_await_news(mscc_now() + MSCC_MS)) {
        if (is_in_burst && is_held_up_by(base, late)) return give_up(late, urgency);
        if (urgency == MSCC_AS_CUDA_FREE && has_own_calls(base) && mscc_cache_is_running()) {
            deadline = mscc_now() + limit;
            hurried_at = 0;
        } else if (is_hopeless(base, hurried_at, deadline)) {
            return give_up(first_awaited(base), urgency);
        } else if (urgency != MSCC_BRIEFLY && !is_held_up_by(base, NULL) &&
                   mscc_now() - hurried_at > HURRY_EVERY) {
            hurried_at = mscc_now();
            hurry_importers(base);
        }
    }
    return true;
}

/* ---- Answers --------------------------------------------------------------------------------- */

/* Takes one answer from `link`, or all that are still to come. May free the export. */
static void count_answers(mscc_export *export, const mscc_link *link, bool all) {
    for (int i = 0; i < export->importer_count; i++) {
        struct mscc_importer *importer = &export->importers[i];
        if (importer->link == link && importer->unanswered != 0)
            importer->unanswered = all ? 0 : importer->unanswered - 1;
    }
    settle(export);
}

void mscc_revocations_on_message(const mscc_link *link, const mscc_message *message) {
    if (message->kind == MSCC_BUSY) {
        latest_refusal.at = mscc_now();
        latest_refusal.link = link;
        return;
    }
    if (link == latest_failure.link) latest_failure.at = 0;
    mscc_export *export = mscc_export_find(message->revoked);
    if (export) count_answers(export, link, false);
}

void mscc_cache_on_lost_link(const mscc_link *link) {
    for (mscc_export *export = mscc_exports.first, *next; export; export = next) {
        next = export->next;
        count_answers(export, link, true);
    }
    mscc_imports_on_lost_link(link);
}
