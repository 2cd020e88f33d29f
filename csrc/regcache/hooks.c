/* cudaMalloc and cudaFree, as a hooked allocator calls them. CUDA forbids freeing what a peer still
 * maps, and tells nobody of a free, so these are the only way to share such memory safely. */
#include <stdlib.h>

#include "base/imported_symbols.h"
#include "regcache/internal.h"

typedef int malloc_function(void **data, size_t bytes);

typedef struct deferred_free {
    struct deferred_free *next;
    void *data;
    int device;
} deferred_free;

static _Atomic(void *) real_malloc, real_free;
static deferred_free *deferred;

static int hooked_malloc(void **data, size_t bytes) {
    const int error = ((malloc_function *)real_malloc)(data, bytes);
    if (error == 0) mscc_note_memory(MSCC_SEGMENT_ALLOCATED, -1, *data, bytes);
    return error;
}

/* If this runs out of memory, the allocation is leaked rather than freed under a mapping. */
static void defer(void *data, int device) {
    deferred_free *added = malloc(sizeof *added);
    if (!added) return;
    *added = (deferred_free){.next = deferred, .data = data, .device = device};
    deferred = added;
    if (mscc_frees_due() != 0) mscc_wake_closer();
}

static int hooked_free(void *data) {
    mscc_lock();
    const int device = mscc_allocations_forget((uint64_t)data);
    const bool is_mapped = device >= 0 && !mscc_exports_await((uint64_t)data, MSCC_AS_CUDA_FREE);
    if (is_mapped) defer(data, device);
    mscc_unlock();
    return is_mapped ? 0 : ((mscc_free_function *)real_free)(data);
}

mscc_status mscc_hook_allocator(const char *library) {
    if (!mscc_cache_gpu) return mscc_fail(MSCC_ERR_UNSUPPORTED, "libmscc was built without CUDA");
    MSCC_TRY(mscc_redirect_import(library, "cudaFree", (void *)hooked_free, &real_free));
    return mscc_redirect_import(library, "cudaMalloc", (void *)hooked_malloc, &real_malloc);
}

static bool is_due(const deferred_free *self) {
    return !mscc_exports_are_pending((uint64_t)self->data);
}

uint64_t mscc_frees_due(void) {
    uint64_t devices = 0;
    for (const deferred_free *each = deferred; each; each = each->next) {
        const uint64_t bit = mscc_device_bit(each->device);
        if (!(devices & bit) && is_due(each)) devices |= bit;
    }
    return devices;
}

/* It stays in the list meanwhile, so that mscc_cache_flush waits for it. */
bool mscc_frees_run_next(int device) {
    deferred_free *due = deferred;
    while (due && (due->device != device || !is_due(due))) due = due->next;
    if (!due) return false;
    mscc_unlock();
    mscc_cache_gpu->free_on(device, (mscc_free_function *)real_free, due->data);
    mscc_lock();
    deferred_free **at = &deferred;
    while (*at != due) at = &(*at)->next;
    *at = due->next;
    free(due);
    return true;
}

void mscc_frees_on_fork(void) {
    deferred = NULL;
}
