/* A GPU for the channel cache, whose memory is only numbers. The owner has SEGMENTS allocations
 * from cudaMalloc and one paged range. Each has an identity, which is never used twice, and the
 * fake notes which identity a peer has mapped there. */
#pragma once

#include <stdatomic.h>
#include <sys/mman.h>

#include "base/system.h"
#include "check.h"
#include "regcache/driver.h"

enum { SPAN = 1 << 20, SEGMENTS = 8, PAGES = 32, SLOTS = SEGMENTS + PAGES, MIRRORS = 64 };
#define SHIFT (1ull << 32) /* a peer's nth mirror of the owner's addresses is at n times this */

/* Processes share it. */
static struct fake_gpu {
    _Atomic uint64_t identities, owned[SLOTS], mapped[MIRRORS][SLOTS];
    atomic_bool is_mirror_taken[MIRRORS];
    atomic_int opened;
    atomic_bool holds_mapping, refuses_mapping;
    atomic_bool has_pending[2]; /* by process */
    bool is_strict; /* requests are honest, so one that breaks CUDA's rules is a fault */
} *gpu;

static int process;

static const char *segment_at(int index) {
    return (const char *)((uint64_t)(index + 1) * SPAN);
}

static const char *page_at(int index) {
    return segment_at(SEGMENTS + index);
}

static int slot_of(uint64_t address) {
    return (int)((address % SHIFT / SPAN + SLOTS - 1) % SLOTS);
}

static _Atomic uint64_t *mapping_at(uint64_t address) {
    return &gpu->mapped[address / SHIFT % MIRRORS][slot_of(address)];
}

/* How many mappings peers have of a slot. */
static int mappings_of(const char *at) {
    int count = 0;
    for (int mirror = 0; mirror < MIRRORS; mirror++)
        count += *mapping_at(mirror * SHIFT + (uint64_t)at) != 0;
    return count;
}

static bool identify(int device, uint64_t address, mscc_allocation *allocation) {
    *allocation = (mscc_allocation){gpu->owned[slot_of(address)], address / SPAN * SPAN, SPAN};
    return device == 0 && slot_of(address) < SEGMENTS && allocation->id != 0;
}

static mscc_status export_page(int device, uint64_t address, uint64_t bytes, mscc_handle *handle) {
    const uint64_t identity = gpu->owned[slot_of(address)];
    CHECK(bytes == SPAN);
    *handle = (mscc_handle){.base = address, .device = device};
    memcpy(handle->opaque, &identity, sizeof identity);
    return identity != 0 ? MSCC_OK : mscc_fail(MSCC_ERR_CUDA, "nothing is there");
}

/* Only the thread that allocates may look a page up by its address: another would race with it. */
static _Thread_local bool maps_pages;
static atomic_int retained_pages[SLOTS];

static uint64_t retain_page(int device, uint64_t address) {
    CHECK(device == 0 && maps_pages && gpu->owned[slot_of(address)] != 0);
    retained_pages[slot_of(address)]++;
    return address;
}

static void release_page(int device, uint64_t memory) {
    CHECK(device == 0 && retained_pages[slot_of(memory)]-- > 0);
}

static mscc_status export_handle(int device, const mscc_allocation *allocation,
                                 mscc_handle *handle) {
    return export_page(device, allocation->base, allocation->bytes, handle);
}

static mscc_status take_mirror(uint64_t base, uint64_t *address) {
    for (int mirror = 1; mirror < MIRRORS; mirror++) {
        *address = mirror * SHIFT + base;
        if (!atomic_exchange(&gpu->is_mirror_taken[mirror], true)) return MSCC_OK;
    }
    return mscc_fail(MSCC_ERR_CUDA, "no room");
}

static mscc_status reserve(int device, uint64_t bytes, uint64_t *address) {
    (void)device, (void)bytes;
    return take_mirror((uint64_t)page_at(0), address);
}

static void free_range(int device, uint64_t address, uint64_t bytes) {
    (void)device, (void)bytes;
    for (int slot = 0; gpu->is_strict && slot < SLOTS; slot++)
        CHECK(gpu->mapped[address / SHIFT][slot] == 0);
    gpu->is_mirror_taken[address / SHIFT % MIRRORS] = false;
}

static mscc_status map_page(int device, uint64_t address, uint64_t bytes,
                            const mscc_handle *handle) {
    (void)device, (void)bytes;
    while (gpu->holds_mapping) mscc_sleep(MSCC_MS);
    const bool refuses = gpu->refuses_mapping;
    gpu->opened++;
    if (refuses) return mscc_fail(MSCC_ERR_CUDA, "refused");
    uint64_t identity = 0;
    memcpy(&identity, handle->opaque, sizeof identity);
    CHECK(atomic_exchange(mapping_at(address), identity) == 0 || !gpu->is_strict);
    return MSCC_OK;
}

static void unmap_page(int device, uint64_t address, uint64_t bytes) {
    (void)device, (void)bytes;
    CHECK(atomic_exchange(mapping_at(address), 0) != 0 || !gpu->is_strict);
}

static mscc_status import_handle(int device, const mscc_handle *handle, bool same_process,
                                 uint64_t *address) {
    (void)same_process;
    MSCC_TRY(take_mirror(handle->base % SHIFT, address));
    const mscc_status status = map_page(device, *address, SPAN, handle);
    if (status != MSCC_OK) free_range(device, *address, SPAN);
    return status;
}

/* The real one would block, and stall the launches that the pending call may need. */
static void close_import(int device, uint64_t address) {
    CHECK(!gpu->has_pending[process]);
    unmap_page(device, address, SPAN);
    free_range(device, address, SPAN);
}

static bool find_range(int device, uint64_t address, mscc_allocation *range, uint64_t *page_bytes) {
    *range = (mscc_allocation){0, (uint64_t)page_at(0), (uint64_t)PAGES * SPAN};
    *page_bytes = SPAN;
    return device == 0 && slot_of(address) >= SEGMENTS;
}

static void clear_slot(int device, mscc_mapping slot[MSCC_MAX_RANKS]) {
    (void)device;
    for (int peer = 0; peer < MSCC_MAX_RANKS; peer++)
        __atomic_store_n(&slot[peer].ref, 0, __ATOMIC_RELAXED);
}

static bool is_idle(int device) {
    (void)device;
    return !gpu->has_pending[process];
}

static void free_on(int device, mscc_free_function *function, void *data) {
    CHECK(is_idle(device));
    function(data);
}

/* Before any fork. */
static void use_fake_gpu(void) {
    static const mscc_transport whole = {.identify = identify,
                                         .export_handle = export_handle,
                                         .import_handle = import_handle,
                                         .close_import = close_import};
    static const mscc_cache_driver driver = {&whole,      find_range, retain_page, release_page,
                                             export_page, reserve,    map_page,    unmap_page,
                                             free_range,  clear_slot, is_idle,     free_on};
    if (gpu) return;
    gpu = mmap(NULL, sizeof *gpu, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(gpu != MAP_FAILED);
    mscc_cache_gpu = &driver;
}

/* What an allocator does to the paged range. */
static void grow(int first, int count) {
    maps_pages = true;
    for (int i = first; i < first + count; i++) gpu->owned[SEGMENTS + i] = ++gpu->identities;
    mscc_note_memory(MSCC_PAGES_MAPPED, 0, page_at(first), (size_t)count * SPAN);
}

static void shrink(int first, int count) {
    for (int i = first; i < first + count; i++) gpu->owned[SEGMENTS + i] = 0;
    mscc_note_memory(MSCC_PAGES_UNMAPPED, 0, page_at(first), (size_t)count * SPAN);
    for (int i = first; i < first + count; i++) CHECK(retained_pages[SEGMENTS + i] == 0);
}
