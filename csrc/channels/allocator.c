/* mscc_alloc, and where other memory is. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "channels/objects.h"
#include "comm/arguments.h"
#include "transport/mem/heap.h"

mscc_status mscc_alloc(int device, size_t bytes, void **data) {
    const mscc_transport *transport = NULL;
    mscc_segment segment;
    if (!data) return mscc_fail_null("data");
    const size_t host_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize();
    if (bytes == 0 || bytes > (device == MSCC_CPU ? host_bytes : MSCC_LARGEST_COUNT))
        return mscc_fail(MSCC_ERR_ARGUMENT, "cannot allocate a buffer of %zu bytes", bytes);
    MSCC_TRY(mscc_transport_for(device, false, &transport));
    MSCC_TRY(mscc_heap_alloc(transport, device, bytes, &segment));
    if (device != MSCC_CPU) {
        mscc_gpu_share_in_process(&segment);
        mscc_note_memory(MSCC_PAGES_MAPPED, device, segment.base, segment.bytes);
    }
    *data = segment.base;
    return MSCC_OK;
}

mscc_status mscc_free(void *data) {
    size_t room = 0;
    if (!data) return MSCC_OK;
    const int device = mscc_gpu_holding(data, &room);
    mscc_gpu_drain(device);
    mscc_allocation ours;
    if (device != MSCC_CPU && mscc_heap_identify(device, (uint64_t)data, &ours) &&
        ours.base == (uint64_t)data)
        mscc_note_memory(MSCC_PAGES_UNMAPPED, device, data, ours.bytes);
    return mscc_heap_free(data);
}

void *mscc_pool_alloc(size_t bytes, int device, void *stream) {
    (void)stream;
    void *data = NULL;
    if (mscc_alloc(device, bytes, &data) != MSCC_OK)
        mscc_log(MSCC_LOG_WARNING, "%s", mscc_last_error());
    return data;
}

void mscc_pool_free(void *data, size_t bytes, int device, void *stream) {
    (void)bytes, (void)device, (void)stream;
    mscc_free(data);
}

static bool is_mapped(const void *data, size_t bytes) {
    const uintptr_t skew = (uintptr_t)data % (uintptr_t)getpagesize();
    return msync((char *)data - skew, bytes + skew, MS_ASYNC) == 0;
}

mscc_status mscc_locate(const void *data, size_t bytes, int *device) {
    if (!data || !device) return mscc_fail_null("data or device");
    size_t room = 0;
    *device = mscc_gpu_holding(data, &room);
    mscc_allocation ours;
    if (mscc_heap_identify(*device, (uint64_t)data, &ours)) {
        room = ours.base + ours.bytes - (uint64_t)data;
    } else if (*device == MSCC_CPU) {
        if (bytes <= MSCC_LARGEST_COUNT && is_mapped(data, bytes)) return MSCC_OK;
        return mscc_fail(MSCC_ERR_ARGUMENT, "this process has no %zu bytes at %p", bytes, data);
    }
    if (bytes <= room) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "the allocation at %p ends after %zu bytes, not %zu", data,
                     room, bytes);
}
