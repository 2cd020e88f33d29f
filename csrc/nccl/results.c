#include "nccl/results.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "nccl/variables.h"

/* A thread that has had no failure may ask for another's, as in NCCL. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static nccl_message latest;
_Thread_local nccl_message nccl_own_message;

static void keep(const char *text) {
    snprintf(nccl_own_message.text, sizeof latest.text, "mscc: %.*s", (int)sizeof latest.text - 8,
             text);
    pthread_mutex_lock(&lock);
    latest = nccl_own_message;
    pthread_mutex_unlock(&lock);
}

void nccl_complain(const char *format, ...) {
    char message[sizeof latest.text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    keep(message);
    if (nccl_warns()) dprintf(STDERR_FILENO, "[mscc %d] warning: %s\n", (int)getpid(), message);
}

ncclResult_t nccl_result_of(mscc_status status) {
    if (status == MSCC_OK) return ncclSuccess;
    if (status == MSCC_ERR_ARGUMENT || status == MSCC_ERR_UNSUPPORTED) {
        return nccl_fail(status == MSCC_ERR_ARGUMENT ? ncclInvalidArgument : ncclInvalidUsage, "%s",
                         mscc_last_error());
    }
    keep(mscc_last_error()); /* the library prints the group's error itself */
    switch (status) {
        case MSCC_ERR_CUDA: return ncclUnhandledCudaError;
        case MSCC_ERR_SYSTEM:
        case MSCC_ERR_INTERRUPTED: return ncclSystemError;
        case MSCC_ERR_TIMEOUT:
        case MSCC_ERR_PEER: return ncclRemoteError;
        default: return ncclInvalidUsage;
    }
}

ncclResult_t nccl_read_stamped(void *known, size_t size, const void *given) {
    const nccl_stamp *stamp = given;
    if (!stamp) return ncclSuccess;
    if (stamp->magic != NCCL_MAGIC) {
        return nccl_fail(ncclInvalidArgument,
                         "config was not set up with NCCL_CONFIG_INITIALIZER or its like");
    }
    memcpy(known, given, stamp->size < size ? stamp->size : size);
    return ncclSuccess;
}

NCCL_API const char *ncclGetLastError(ncclComm_t comm) {
    static _Thread_local nccl_message copy;
    (void)comm;
    if (*nccl_own_message.text) return nccl_own_message.text;
    pthread_mutex_lock(&lock);
    copy = latest;
    pthread_mutex_unlock(&lock);
    return copy.text;
}
NCCL_ALIAS(ncclGetLastError);

NCCL_API const char *ncclGetErrorString(ncclResult_t result) {
#define MORE " (standard error and ncclGetLastError have the cause)"
    switch (result) {
        case ncclSuccess: return "no error";
        case ncclUnhandledCudaError: return "unhandled cuda error" MORE;
        case ncclSystemError: return "unhandled system error" MORE;
        case ncclInternalError: return "internal error" MORE;
        case ncclInvalidArgument: return "invalid argument" MORE;
        case ncclInvalidUsage: return "invalid usage" MORE;
        case ncclRemoteError: return "a peer has gone, given up or stayed absent" MORE;
        case ncclInProgress: return "operation in progress";
    }
    return "unknown result code";
}
NCCL_ALIAS(ncclGetErrorString);

NCCL_API ncclResult_t ncclGetVersion(int *version) {
    if (!version) return nccl_fail_null("version");
    *version = NCCL_RELEASE;
    return ncclSuccess;
}
NCCL_ALIAS(ncclGetVersion);
