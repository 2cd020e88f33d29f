/* One line on standard error for each event at or above MSCC_LOG_LEVEL. */
#pragma once

#include "mscc.h"

typedef enum mscc_log_level {
    MSCC_LOG_ERROR,
    MSCC_LOG_WARNING,
    MSCC_LOG_INFO,
    MSCC_LOG_DEBUG,
} mscc_log_level;

void mscc_log_set_level(mscc_log_level level);
void mscc_log(mscc_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* For a failure that has a slower way round it. One that is a matter of the machine's design is not
 * worth a warning. */
static inline mscc_log_level mscc_level_of_fallback(mscc_status status) {
    return status == MSCC_ERR_UNSUPPORTED ? MSCC_LOG_INFO : MSCC_LOG_WARNING;
}
