/* Our own allocator: segments that keep their descriptors, so that any peer can map them at any
 * time. Pinned host memory is known by its address on the host. Any thread may call these. */
#pragma once

#include "transport/mem/transport.h"

mscc_status mscc_heap_alloc(const mscc_transport *transport, int device, size_t bytes,
                            mscc_segment *segment);

/* An allocation ends when it has been freed, and dropped as often as held. Holding takes any
 * address within it, and is false for other memory. Dropping accepts NULL. */
mscc_status mscc_heap_free(const void *base);
bool mscc_heap_hold(const void *address);
void mscc_heap_drop(const void *address);

/* For the operations of mscc_transport. `device` is MSCC_CPU for host memory. The last closes an
 * import, and returns false if `address` was not imported here. */
bool mscc_heap_identify(int device, uint64_t address, mscc_allocation *allocation);
bool mscc_heap_owns(const mscc_allocation *allocation);
mscc_status mscc_heap_export(int device, const mscc_allocation *allocation, mscc_handle *handle);
mscc_status mscc_heap_import(const mscc_transport *transport, int device, const mscc_handle *handle,
                             uint64_t *address);
bool mscc_heap_close_import(uint64_t address);
