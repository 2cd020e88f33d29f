#include "base/system.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/status.h"

static struct timespec as_timespec(int64_t nanoseconds) {
    const int64_t second = 1000 * MSCC_MS;
    return (struct timespec){.tv_sec = nanoseconds / second, .tv_nsec = nanoseconds % second};
}

static int64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 * MSCC_MS + now.tv_nsec;
}

int64_t mscc_now(void) {
    return read_clock(CLOCK_MONOTONIC);
}

int64_t mscc_deadline_in(int64_t milliseconds) {
    const int64_t longest = INT64_MAX / 2 / MSCC_MS;
    return mscc_now() +
           (milliseconds < 0 || milliseconds > longest ? longest : milliseconds) * MSCC_MS;
}

void mscc_sleep(int64_t nanoseconds) {
    const struct timespec span = as_timespec(nanoseconds);
    nanosleep(&span, NULL);
}

void mscc_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline) {
    /* Callers look at the monotonic clock again, so a short wait on the wall clock is as good. */
    const int64_t span = MSCC_MIN_OF(deadline - mscc_now(), 100 * MSCC_MS);
    if (span <= 0) return;
    const struct timespec until = as_timespec(read_clock(CLOCK_REALTIME) + span);
    pthread_cond_timedwait(condition, lock, &until);
}

void mscc_futex_wait(uint32_t *word, uint32_t value, int64_t nanoseconds) {
    const struct timespec span = as_timespec(nanoseconds);
    syscall(SYS_futex, word, FUTEX_WAIT, value, &span, NULL, 0);
}

void mscc_futex_wake(uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

mscc_status mscc_random(void *bytes, size_t size) {
    while (getrandom(bytes, size, 0) != (ssize_t)size) {
        if (errno != EINTR) return mscc_fail_errno("draw random bytes");
    }
    return MSCC_OK;
}

mscc_status mscc_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV); /* a crash handler should still run */
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int code = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = code;
    if (code != 0) return mscc_fail_errno("start a thread");
    pthread_setname_np(*thread, name);
    return MSCC_OK;
}

const char *mscc_spell_ranks(uint32_t mask, char text[MSCC_RANKS_TEXT]) {
    int length = 0;
    text[0] = '\0';
    for (; mask && length < MSCC_RANKS_TEXT; mask &= mask - 1) {
        const char *joint = length == 0 ? "" : mask & (mask - 1) ? ", " : " and ";
        length += snprintf(text + length, (size_t)(MSCC_RANKS_TEXT - length), "%srank %d", joint,
                           __builtin_ctz(mask));
    }
    return text;
}
