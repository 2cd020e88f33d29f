#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/status.h"

static struct timespec as_timespec(int64_t nanoseconds) {
    const int64_t second = 1000 * MSCC_MS;
    return (struct timespec){.tv_sec = nanoseconds / second, .tv_nsec = nanoseconds % second};
}

int64_t mscc_now(void) {
    return mscc_read_clock(CLOCK_MONOTONIC);
}

static int64_t loaded_at;

__attribute__((constructor)) static void note_loading(void) {
    loaded_at = mscc_now();
}

int64_t mscc_process_start(void) {
    enum { START_FIELD = 22 }; /* see proc_pid_stat(5); the second field ends with a bracket */
    char line[1024] = "";
    const int file = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    const bool found = file >= 0 && read(file, line, sizeof line - 1) > 0;
    if (file >= 0) close(file);
    const char *at = found ? strrchr(line, ')') : NULL;
    for (int field = 2; at && field < START_FIELD; field++) at = strchr(at + 1, ' ');
    const int64_t ticks = at ? strtoll(at, NULL, 10) : 0;
    if (ticks == 0) return loaded_at; /* some sandboxes do not say */
    const int64_t age =
        mscc_read_clock(CLOCK_BOOTTIME) - ticks * (1000 * MSCC_MS / sysconf(_SC_CLK_TCK));
    return mscc_now() - age;
}

int64_t mscc_deadline_in(int64_t milliseconds) {
    const bool never = milliseconds < 0 || milliseconds > MSCC_LONGEST_MS;
    return mscc_now() + (never ? MSCC_LONGEST_MS : milliseconds) * MSCC_MS;
}

void mscc_sleep(int64_t nanoseconds) {
    const struct timespec span = as_timespec(nanoseconds);
    nanosleep(&span, NULL);
}

struct timespec mscc_wall_clock_in(int64_t nanoseconds) {
    return as_timespec(mscc_read_clock(CLOCK_REALTIME) + nanoseconds);
}

void mscc_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline) {
    /* Callers look at the monotonic clock again, so a short wait on the wall clock is as good. */
    const int64_t span = MSCC_MIN_OF(deadline - mscc_now(), 100 * MSCC_MS);
    if (span <= 0) return;
    const struct timespec until = mscc_wall_clock_in(span);
    pthread_cond_timedwait(condition, lock, &until);
}

void mscc_futex_wait(uint32_t *word, uint32_t value, int64_t nanoseconds) {
    const struct timespec span = as_timespec(nanoseconds);
    syscall(SYS_futex, word, FUTEX_WAIT, value, &span, NULL, 0);
}

void mscc_futex_wake(uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

uint64_t mscc_hash_more(uint64_t hash, const void *data, size_t bytes) {
    hash ^= 0xcbf29ce484222325;
    for (size_t i = 0; i < bytes; i++)
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3;
    return hash;
}

uint64_t mscc_hash(const char *text) {
    return mscc_hash_more(0, text, strlen(text));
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

void mscc_thread_keep_near(pthread_t thread, int numa_node) {
    cpu_set_t cores;
    if (numa_node < 0 || sched_getaffinity(0, sizeof cores, &cores) != 0) return;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &cores)) continue;
        char path[80];
        snprintf(path, sizeof path, "/sys/devices/system/node/node%d/cpu%d", numa_node, core);
        if (access(path, F_OK) != 0) CPU_CLR(core, &cores);
    }
    if (CPU_COUNT(&cores) != 0) pthread_setaffinity_np(thread, sizeof cores, &cores);
}

void mscc_memory_keep_near(void *pages, size_t bytes, int numa_node) {
    if (numa_node < 0 || numa_node >= 64) return;
    const unsigned long nodes = 1ul << numa_node;
    /* Linux ignores the last of the bits that it is told of. A container may forbid the call. */
    syscall(SYS_mbind, pages, bytes, MPOL_PREFERRED, &nodes, 64ul + 1, 0u);
}
