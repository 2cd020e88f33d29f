/* A status for the program and a message for the person. */
#pragma once

#include "mscc.h"

enum { MSCC_MESSAGE_BYTES = 2048 };

/* Sets this thread's message. Its arguments may include mscc_last_error(). */
void mscc_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Sets the message to "cannot <action>", with errno's text and a remedy if one is known. */
void mscc_set_errno_error(const char *action);

/* Whoever finds a fault writes its cause and remedy with one of these. Callers pass it up. */
#define mscc_fail(status, ...) (mscc_set_error(__VA_ARGS__), (status))
#define mscc_fail_errno(action) (mscc_set_errno_error(action), MSCC_ERR_SYSTEM)

#define MSCC_TRY(expression)                \
    do {                                    \
        mscc_status tried = (expression);   \
        if (tried != MSCC_OK) return tried; \
    } while (0)

/* Copies a caller's growable struct into `known`, zeroing the fields that the caller's lacks. */
mscc_status mscc_read_struct(void *known, size_t known_size, const void *given, const char *name);

static inline mscc_status mscc_fail_null(const char *names) {
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s is NULL", names);
}
