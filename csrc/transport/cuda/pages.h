/* GPU memory that an allocator has mapped page by page, as torch does for expandable segments. A
 * peer maps each page at the same offset of a range of its own. regcache/driver.h says more. */
#pragma once

#include "transport/mem/transport.h"

bool mscc_pages_find_range(int device, uint64_t address, mscc_allocation *range,
                           uint64_t *page_bytes);
uint64_t mscc_pages_retain(int device, uint64_t address);
void mscc_pages_release(int device, uint64_t memory);
mscc_status mscc_pages_export(int device, uint64_t memory, uint64_t bytes, mscc_handle *handle);

mscc_status mscc_pages_reserve(int device, uint64_t bytes, uint64_t *address);
mscc_status mscc_pages_map(int device, uint64_t address, uint64_t bytes, const mscc_handle *handle);
void mscc_pages_unmap(int device, uint64_t address, uint64_t bytes);
void mscc_pages_free_range(int device, uint64_t address, uint64_t bytes);
