#include "base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

static _Atomic mscc_log_level threshold = MSCC_LOG_WARNING;

void mscc_log_set_level(mscc_log_level level) {
    threshold = level;
}

void mscc_log(mscc_log_level level, const char *format, ...) {
    static const char *const names[] = {"error", "warning", "info", "debug"};
    if (level > atomic_load_explicit(&threshold, memory_order_relaxed)) return;
    char text[3072];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    /* Straight to the descriptor: ranks' lines do not interleave, and no stdio lock is needed. */
    dprintf(STDERR_FILENO, "[mscc %d] %s: %s\n", (int)getpid(), names[level], text);
}
