/* What the files of the channel cache share. All of it is under the service lock. A function that
 * "unlocks" lets go of it meanwhile. */
#pragma once

#include "regcache/driver.h"
#include "regcache/regcache.h"

/* An allocation as its owner addresses it. One from cudaMalloc is a single page. */
typedef struct mscc_extent {
    uint64_t base, bytes, page_bytes;
    int device;
    bool is_paged;
} mscc_extent;

/* Pages `first` to `end` - 1. */
typedef struct mscc_pages {
    uint64_t first, end;
} mscc_pages;

/* One communicator's part in the cache. */
typedef struct mscc_cache_view {
    int device;
    uint64_t budget;
    bool refuses_to_open;
    mscc_control *control;
    mscc_mappings *known;
    uint64_t wanted; /* pages that peers have yet to be asked for */
    int unanswered;  /* requests to map */
    int pins;        /* threads that are writing to `known` */
    uint32_t next_slot;
    uint32_t generations[MSCC_CACHE_SLOTS];
    bool is_taken[MSCC_CACHE_SLOTS];
} mscc_cache_view;

static inline uint64_t mscc_page_count(const mscc_extent *extent) {
    return extent->bytes / extent->page_bytes;
}

static inline uint64_t mscc_device_bit(int device) {
    return 1ull << device;
}

/* ---- exports.c and revocations.c ------------------------------------------------------------- */

/* An allocation that peers map some pages of, or have been asked to. */
typedef struct mscc_export mscc_export;

/* Has the communicator's peers map a page, if the budget allows. Makes the export in `*home` if
 * that is NULL, and sets it to NULL again when the export ends. */
void mscc_export_page(mscc_comm *comm, mscc_export **home, const mscc_extent *extent,
                      uint64_t page);

/* Makes the graphs that have any of those pages go staged. Unlocks. */
void mscc_exports_clear_slots(uint64_t base, mscc_pages pages);

/* These accept NULL. */

bool mscc_export_is_mapped(const mscc_export *export, const mscc_comm *comm, mscc_pages pages);

/* The ref under which the communicator's kernel finds the pages, or 0. */
uint32_t mscc_export_ref(mscc_export *export, const mscc_comm *comm, mscc_pages pages,
                         bool captured);

/* Revokes pages that no pending call and no graph's slot has. */
void mscc_export_revoke_pages(mscc_export *export, mscc_pages pages);

/* Revokes all of it, once the calls that may be using it are over. */
void mscc_export_end(mscc_export *export);

/* Whether peers may still map something that has been revoked of the allocation at `base`. */
bool mscc_exports_are_pending(uint64_t base);

typedef enum mscc_urgency {
    MSCC_BRIEFLY,      /* the memory stays allocated, so nobody is hurried */
    MSCC_URGENTLY,     /* it is needed back: waits for each peer, unless that is waiting for us */
    MSCC_AS_CUDA_FREE, /* the same, after this process's own calls, however long they take */
} mscc_urgency;

/* Waits until they do not, and returns whether that happened. `base` 0 means all. Unlocks. */
bool mscc_exports_await(uint64_t base, mscc_urgency urgency);

/* For the mapper: sends one request, if any is due. Unlocks. */
bool mscc_exports_send_next(void);

/* For the closer. The first is a mask of the devices whose ended exports wait for pending calls.
 * The second takes one of those a step on, given that the device was idle after `since`, and
 * unlocks. The third says whether answers to a revocation are likely to be on their way. */
uint64_t mscc_exports_draining(void);
bool mscc_exports_advance(int device, int64_t since);
bool mscc_exports_expect_answers(void);

uint64_t mscc_exports_bytes(uint64_t *count);
void mscc_exports_on_fork(void);

/* ---- imports.c ------------------------------------------------------------------------------- */

/* For the mapper: serves one request of a peer, if any has come. Unlocks. */
bool mscc_imports_serve_next(void);

/* For the closer: the devices that have an import to close, closing one on a device that is idle,
 * which unlocks, and whether an owner is waiting for that. */
uint64_t mscc_imports_unwanted(void);
bool mscc_imports_close_next(int device);
bool mscc_imports_are_urgent(void);

void mscc_imports_leave(const mscc_comm *comm);
void mscc_imports_on_lost_link(const mscc_link *link);
void mscc_imports_on_fork(void);

/* ---- allocations.c --------------------------------------------------------------------------- */

/* Forgets a cudaMalloc allocation, and ends its export. Returns its device, or -1 if it has never
 * been in a call. */
int mscc_allocations_forget(uint64_t base);
uint64_t mscc_memory_of_page(uint64_t base, uint64_t index); /* one that is to be exported */
void mscc_allocations_on_fork(void);

/* ---- hooks.c --------------------------------------------------------------------------------- */

/* For the closer: the devices on which a deferred cudaFree is due, and making one, which unlocks.
 */
uint64_t mscc_frees_due(void);
bool mscc_frees_run_next(int device);
void mscc_frees_on_fork(void);

/* ---- threads.c ------------------------------------------------------------------------------- */

void mscc_wake_closer(void);
bool mscc_device_is_idle(int device); /* unlocks */

/* Whether any call has been launched since this was last asked. */
bool mscc_has_launched_since(void);

/* False once the process is exiting, when the threads do no more. */
bool mscc_cache_is_running(void);
