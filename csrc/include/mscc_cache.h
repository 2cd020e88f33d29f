/* The part of mscc.h through which allocators tell the channel cache of their memory.
 *
 * Large collectives are zero-copy on memory that peers have mapped. A mapping keeps memory
 * allocated, so peers map only what the library will see freed: memory from mscc_alloc, and that of
 * the allocators below. Any other memory gives the same results, through scratch. */
#ifndef MSCC_CACHE_H
#define MSCC_CACHE_H

#include "mscc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Has the calls of cudaMalloc and cudaFree in one loaded library pass through libmscc from now on.
 * `library` is its soname, or NULL for the program, and it must use the shared CUDA runtime. Its
 * allocations are then mapped while a graph has them, or a buffer in them is registered or used
 * repeatedly. cudaFree waits until peers have unmapped one. If a peer's kernel is waiting for this
 * process it returns at once instead, and the memory is freed later. */
MSCC_API mscc_status mscc_hook_allocator(const char *library);

typedef enum mscc_memory_event {
    /* Of a hooked library's cudaMalloc: an allocation that is older than the hook, */
    MSCC_SEGMENT_ALLOCATED = 0,
    MSCC_SEGMENT_UNUSED = 1, /* and one whose graphs have all been destroyed */

    /* Within such an allocation: a buffer that will be used again and again, and the end of that
     * or of one of mscc_call_options.storages. */
    MSCC_BUFFER_REGISTERED = 2,
    MSCC_BUFFER_FREED = 3,
    MSCC_BUFFER_FREED_INTO_POOL = 6, /* where a graph that has captured it goes on using it */

    /* Of an allocator that maps pages of one size into a reserved range, with cuMemMap. The second
     * may come just before or after the fact, when no pending call uses the pages. It returns once
     * peers have unmapped them. */
    MSCC_PAGES_MAPPED = 4,
    MSCC_PAGES_UNMAPPED = 5,
} mscc_memory_event;

/* For allocators, which may hold their own locks meanwhile. Memory that the library does not know
 * is ignored. `device` matters only for pages. */
MSCC_API void mscc_note_memory(mscc_memory_event event, int device, const void *data, size_t bytes);

/* Waits, for a few seconds at most, for the unmapping and freeing that is under way in the
 * background. No program needs it to get memory back. Not a collective. */
MSCC_API mscc_status mscc_trim(void);

#ifdef __cplusplus
}
#endif

#endif
