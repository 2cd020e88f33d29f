/* Allocation, and registration, which tells the channel cache that a buffer is long-lived. */
#include "nccl/handles.h"

NCCL_API ncclResult_t ncclMemAlloc(void **data, size_t bytes) {
    int device = 0;
    if (!data) return nccl_fail_null("ptr");
    *data = NULL;
    if (bytes == 0) return ncclSuccess;
    NCCL_TRY(nccl_result_of(mscc_current_device(&device)));
    return nccl_result_of(mscc_alloc(device, bytes, data));
}
NCCL_ALIAS(ncclMemAlloc);

NCCL_API ncclResult_t ncclMemFree(void *data) {
    return nccl_result_of(mscc_free(data));
}
NCCL_ALIAS(ncclMemFree);

static ncclResult_t register_buffer(const char *function, ncclComm_t handle, nccl_kind kind,
                                    void *buffer, size_t bytes, void **out) {
    NCCL_HOLD(comm, handle, function);
    if (!out)
        return nccl_fail(ncclInvalidArgument, "%s: the place for the handle is NULL", function);
    *out = NULL;
    if (!buffer || bytes == 0) return ncclSuccess;
    int number = 0;
    NCCL_TRY(nccl_item_add(comm, kind, (nccl_item){.at = buffer}, &number));
    mscc_note_memory(MSCC_BUFFER_REGISTERED, comm->device, buffer, bytes);
    *out = (void *)(intptr_t)number;
    return ncclSuccess;
}

static ncclResult_t look_up(const char *function, ncclComm_t handle, nccl_kind kind, void *token,
                            bool remove, void **buffer) {
    NCCL_HOLD(comm, handle, function);
    nccl_item item = {0};
    if (token && !nccl_item_find(comm, kind, (intptr_t)token, remove, &item)) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: this communicator has no such %s, or no longer has it", function,
                         kind == NCCL_WINDOW ? "window" : "registration");
    }
    if (remove) mscc_note_memory(MSCC_BUFFER_FREED, comm->device, item.at, 1);
    *buffer = item.at;
    return ncclSuccess;
}

NCCL_API ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **out) {
    return register_buffer(__func__, comm, NCCL_REGISTRATION, buffer, bytes, out);
}
NCCL_ALIAS(ncclCommRegister);

NCCL_API ncclResult_t ncclCommDeregister(ncclComm_t comm, void *registration) {
    return look_up(__func__, comm, NCCL_REGISTRATION, registration, true, &(void *){NULL});
}
NCCL_ALIAS(ncclCommDeregister);

NCCL_API ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes,
                                             void **window, int flags) {
    (void)flags;
    return register_buffer(__func__, comm, NCCL_WINDOW, buffer, bytes, window);
}
NCCL_ALIAS(ncclCommWindowRegister);

NCCL_API ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, void *window) {
    return look_up(__func__, comm, NCCL_WINDOW, window, true, &(void *){NULL});
}
NCCL_ALIAS(ncclCommWindowDeregister);

NCCL_API ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, void *window, void **buffer) {
    if (!window || !buffer) return nccl_fail_null("win or outUserPtr");
    return look_up(__func__, comm, NCCL_WINDOW, window, false, buffer);
}
NCCL_ALIAS(ncclWinGetUserPtr);
