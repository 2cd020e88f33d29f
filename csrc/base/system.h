/* Small services of the operating system, and arithmetic that every file needs. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <time.h>

#include "mscc.h"

#define MSCC_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MSCC_MIN_OF(a, b) ((a) < (b) ? (a) : (b))
#define MSCC_MAX_OF(a, b) ((a) > (b) ? (a) : (b))

#define MSCC_MS 1000000LL                         /* in the nanoseconds of mscc_now */
#define MSCC_LONGEST_MS (INT64_MAX / 2 / MSCC_MS) /* some 146 years, which stand for "never" */

static inline uint64_t mscc_divide_up(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit;
}

static inline uint64_t mscc_round_up(uint64_t value, uint64_t unit) {
    return mscc_divide_up(value, unit) * unit;
}

static inline int64_t mscc_read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 * MSCC_MS + now.tv_nsec;
}

/* Nanoseconds on the monotonic clock. */
int64_t mscc_now(void);

/* The same to within some milliseconds, for a fraction of the cost. */
static inline int64_t mscc_roughly_now(void) {
    return mscc_read_clock(CLOCK_MONOTONIC_COARSE);
}

/* When this process started, on that clock. */
int64_t mscc_process_start(void);

/* The moment `milliseconds` from now, or some century's if that is out of range. */
int64_t mscc_deadline_in(int64_t milliseconds);

void mscc_sleep(int64_t nanoseconds);

/* A deadline for a short timed wait of pthreads. In glibc 2.28 a rwlock has no other clock. */
struct timespec mscc_wall_clock_in(int64_t nanoseconds);

/* Waits on `condition`, at the longest until mscc_now() reaches `deadline`. */
void mscc_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline);

/* Sleeps while `*word` holds `value`, at the longest for `nanoseconds`. Works across processes. */
void mscc_futex_wait(uint32_t *word, uint32_t value, int64_t nanoseconds);
void mscc_futex_wake(uint32_t *word);

/* FNV-1a. */
uint64_t mscc_hash(const char *text);

/* Goes on from `hash`, which is 0 at first. */
uint64_t mscc_hash_more(uint64_t hash, const void *data, size_t bytes);

mscc_status mscc_random(void *bytes, size_t size);

/* Starts a thread that takes no signals, so that they keep going to the program's own threads. */
mscc_status mscc_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument);

/* Keeps a thread to those of its cores that are in a NUMA node, if there are any. Accepts -1. */
void mscc_thread_keep_near(pthread_t thread, int numa_node);

/* Has the pages of a mapping made in a NUMA node, if it has room. Accepts -1. */
void mscc_memory_keep_near(void *pages, size_t bytes, int numa_node);
