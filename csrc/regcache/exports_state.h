/* What the owner's side keeps: exports.c has peers map memory, and revocations.c has them unmap it.
 */
#pragma once

#include "regcache/internal.h"

enum { MSCC_MOST_IMPORTERS = 64 };

/* A row of the communicator's tables. A peer's entry is filled in once it has mapped `pages`. */
typedef struct mscc_slot {
    struct mscc_slot *next;
    uint32_t ref;
    mscc_pages pages;
    bool is_in_graph;
} mscc_slot;

typedef struct mscc_shared_page {
    uint32_t ticket; /* of the request to map it, which answers repeat; 0 if there is none */
    uint16_t mapped; /* a mask of the peers */
    bool is_wanted;
} mscc_shared_page;

/* An export's state within one communicator. */
typedef struct mscc_share {
    struct mscc_share *next;
    mscc_comm *comm;
    mscc_slot *slots;
    uint64_t addresses[MSCC_MAX_RANKS]; /* of the allocation in each peer, or 0 */
    uint64_t wanted, lowest_wanted;
    int64_t retry_at, retry_after; /* since a refusal; the second doubles with each */
    mscc_shared_page pages[];
} mscc_share;

typedef enum mscc_export_state {
    MSCC_EXPORT_LIVE,
    MSCC_EXPORT_DRAINING, /* the host's tables no longer have it, but a kernel may have read them */
    MSCC_EXPORT_REVOKED,  /* peers have been told */
} mscc_export_state;

struct mscc_export {
    mscc_export *next, **home;
    uint64_t id;
    mscc_extent extent;
    mscc_export_state state;
    int64_t changed_at;
    mscc_share *shares;
    uint64_t live_bytes, revoked_bytes; /* the second until all peers have answered */
    bool has_been_sent;                 /* some page of it */
    int importer_count;
    struct mscc_importer {
        mscc_link *link;
        int unanswered; /* revocations */
    } importers[MSCC_MOST_IMPORTERS];
    bool is_exported[]; /* by page */
};

typedef struct mscc_exports_state {
    mscc_export *first;
    uint64_t ids, bytes[MSCC_MAX_GPUS]; /* each GPU has a budget of its own */
    uint32_t tickets;
    uint64_t being_exported; /* the allocation of which the mapper is holding a page, or 0 */
} mscc_exports_state;

extern mscc_exports_state mscc_exports;

mscc_export *mscc_export_find(uint64_t id);

/* Makes the page as if it had never been asked for. */
void mscc_share_reset_page(mscc_share *share, uint64_t page);

/* Removes the share, or the slot, that `*at` is. */
void mscc_share_remove(mscc_share **at);
void mscc_slot_remove(const mscc_share *share, mscc_slot **at);

/* Empties the slot's row in the host's table. */
void mscc_slot_withdraw(const mscc_share *share, const mscc_slot *slot);

void mscc_revocations_on_message(const mscc_link *link, const mscc_message *message);
