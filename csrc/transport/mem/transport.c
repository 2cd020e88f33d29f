#include "transport/mem/transport.h"

#include <unistd.h>

#include "base/status.h"

int mscc_handle_descriptor(const mscc_handle *handle) {
    return handle->bytes != 0 ? (int)handle->descriptor : -1;
}

void mscc_handle_close(mscc_handle *handle) {
    if (mscc_handle_descriptor(handle) >= 0) close((int)handle->descriptor);
    handle->descriptor = -1;
}

bool mscc_identify_nothing(int device, uint64_t address, mscc_allocation *allocation) {
    (void)device, (void)address, (void)allocation;
    return false;
}

mscc_status mscc_export_nothing(int device, const mscc_allocation *allocation,
                                mscc_handle *handle) {
    (void)device, (void)allocation, (void)handle;
    return mscc_fail(MSCC_ERR_UNSUPPORTED, "this memory cannot be mapped by peers");
}

mscc_status mscc_import_nothing(int device, const mscc_handle *handle, bool same_process,
                                uint64_t *address) {
    (void)device, (void)handle, (void)same_process, (void)address;
    return mscc_fail(MSCC_ERR_UNSUPPORTED, "a peer's memory cannot be mapped here");
}

void mscc_close_nothing(int device, uint64_t address) {
    (void)device, (void)address;
}
