/* Results, and the messages that go with them. */
#pragma once

#include <stdbool.h>

#include "mscc.h"
#include "nccl/abi.h"

#define NCCL_TRY(expression)                     \
    do {                                         \
        const ncclResult_t tried = (expression); \
        if (tried != ncclSuccess) return tried;  \
    } while (0)

static inline bool nccl_is_failure(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
}

/* Keeps a message for ncclGetLastError, and prints it: few programs ask for it. */
void nccl_complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define nccl_fail(result, ...) (nccl_complain(__VA_ARGS__), (result))
#define nccl_fail_null(name) nccl_fail(ncclInvalidArgument, "%s: %s is NULL", __func__, name)
#define nccl_fail_memory() nccl_fail(ncclSystemError, "cannot allocate memory; free some")

/* This thread's latest, for passing it to the thread that is told the result. */
typedef struct nccl_message {
    char text[2048];
} nccl_message;

extern _Thread_local nccl_message nccl_own_message;

/* For what a function of mscc.h has just returned on this thread. */
ncclResult_t nccl_result_of(mscc_status status);

/* Copies a caller's struct that begins with a stamp over `known`, as far as both reach. */
ncclResult_t nccl_read_stamped(void *known, size_t size, const void *given);
