/* The process's threads for CUDA calls. Such a call can be held up by the very kernel that the
 * service thread must be able to stop, so that thread leaves all of them to these.
 *
 * The mapper makes the calls that do not wait for the GPU. The closer makes those that do: closing
 * a cudaMalloc mapping, and a cudaFree that had to be deferred. Such a call also stalls the
 * launches of other threads, and a pending collective may need one of those. So the closer acts
 * only on a GPU that has no call pending, and keeps new ones from being launched meanwhile. */
#include <stdlib.h>

#include "comm/watchdog.h"
#include "regcache/internal.h"

/* A host that runs ahead of its GPU always has a call pending, so the closer holds launches back
 * until the GPU has caught up. It stops if a kernel is stalled, which may need one of them, and
 * pauses before it tries again, twice as long each time. */
#define LONGEST_HOLD (2000 * MSCC_MS)
#define FIRST_PAUSE (200 * MSCC_MS)
#define LAUNCHES_END_WITHIN (50 * MSCC_MS)
#define POLL_IN_HOLD (MSCC_MS / 10)
#define FLUSH_WITHIN (500 * MSCC_MS)
enum { MOST_DOUBLINGS = 11 };

const mscc_cache_driver *mscc_cache_gpu;

static pthread_rwlock_t launches = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static struct {
    bool has_mapper, has_closer, has_connector, has_waker, stops_at_exit, is_exiting;
    bool closer_has_work;
    int working; /* threads that may be in the driver */
} threads;

static atomic_bool has_launched;

void mscc_begin_launch(void) {
    pthread_rwlock_rdlock(&launches);
    atomic_store_explicit(&has_launched, true, memory_order_relaxed);
}

bool mscc_has_launched_since(void) {
    return atomic_exchange(&has_launched, false);
}

void mscc_end_launch(void) {
    pthread_rwlock_unlock(&launches);
}

bool mscc_cache_is_running(void) {
    return threads.has_closer && !threads.is_exiting;
}

void mscc_wake_closer(void) {
    threads.closer_has_work = true;
    mscc_announce_news();
}

/* ---- Closing --------------------------------------------------------------------------------- */

static uint64_t devices_with_work(void) {
    return mscc_exports_draining() | mscc_imports_unwanted() | mscc_frees_due();
}

bool mscc_device_is_idle(int device) {
    mscc_unlock();
    const bool idle = mscc_cache_gpu->is_idle(device);
    mscc_lock();
    return idle;
}

#define FOR_DEVICES(device, mask)                                               \
    for (uint64_t rest = (mask), device = 0; rest != 0; rest >>= 1, (device)++) \
        if (rest & 1)

static bool can_work(void) {
    FOR_DEVICES (device, devices_with_work()) {
        if (mscc_device_is_idle((int)device)) return true;
    }
    return false;
}

/* Our own revocations go first, so that a peer has them by the time that it gets our answers. */
static void work_while_idle(int device) {
    for (int64_t since = mscc_now(); !threads.is_exiting && mscc_device_is_idle(device);
         since = mscc_now()) {
        if (!mscc_exports_advance(device, since) && !mscc_imports_close_next(device) &&
            !mscc_frees_run_next(device)) {
            return;
        }
    }
}

static bool stop_launches(void) {
    const struct timespec until = mscc_wall_clock_in(LAUNCHES_END_WITHIN);
    mscc_unlock();
    const bool stopped = pthread_rwlock_timedwrlock(&launches, &until) == 0;
    mscc_lock();
    return stopped;
}

/* Ranks tend to drop their buffers together. Waiting a moment for answers lets their revocations
 * arrive before our next call, which would keep us from serving them. */
static bool has_reason_to_hold(int64_t deadline) {
    return !threads.is_exiting && mscc_now() < deadline && !mscc_gpu_is_stalled(0) &&
           (devices_with_work() != 0 || mscc_exports_expect_answers());
}

/* Does what can be done, and holds launches back for the rest until `deadline`. */
static void close_by(int64_t deadline) {
    if (!stop_launches()) return;
    for (;; mscc_await_news(mscc_now() + POLL_IN_HOLD)) {
        FOR_DEVICES (device, devices_with_work()) work_while_idle((int)device);
        if (!has_reason_to_hold(deadline)) break;
    }
    pthread_rwlock_unlock(&launches);
}

/* ---- The threads ----------------------------------------------------------------------------- */

static void begin_work(void) {
    while (threads.is_exiting) mscc_await_news(INT64_MAX);
    threads.working++;
}

static void end_work(void) {
    if (--threads.working == 0 && threads.is_exiting) mscc_announce_news();
}

static void *serve_for_ever(void *serve_next) {
    for (mscc_lock();;) {
        begin_work();
        const bool has_worked = ((mscc_serve_next *)serve_next)();
        end_work();
        if (!has_worked) mscc_await_news(INT64_MAX);
    }
    return NULL;
}

static bool map_next(void) {
    return mscc_imports_serve_next() || mscc_exports_send_next();
}

static void close_until_done(void) {
    int64_t next_hold = 0;
    for (int holds = 0; devices_with_work() != 0;) {
        begin_work();
        if ((mscc_now() >= next_hold || mscc_imports_are_urgent()) && !mscc_gpu_is_stalled(0)) {
            close_by(mscc_now() + LONGEST_HOLD);
            next_hold = mscc_now() + (FIRST_PAUSE << holds);
            holds += holds < MOST_DOUBLINGS;
        } else if (can_work()) {
            close_by(0);
        }
        end_work();
        if (devices_with_work() != 0) mscc_await_news(mscc_now() + MSCC_MS);
    }
}

static void *run_closer(void *unused) {
    (void)unused;
    for (mscc_lock();; threads.closer_has_work = false) {
        while (!threads.closer_has_work) mscc_await_news(INT64_MAX);
        close_until_done();
    }
    return NULL;
}

/* CUDA's own handlers were registered before this one, and so run after it. */
static void stop_threads(void) {
    mscc_lock();
    threads.is_exiting = true;
    mscc_announce_news();
    for (const int64_t deadline = mscc_now() + LONGEST_HOLD;
         threads.working != 0 && mscc_now() < deadline;) {
        mscc_await_news(deadline);
    }
    mscc_unlock();
}

static mscc_status start_once(bool *has_started, const char *name, void *(*run)(void *),
                              void *argument) {
    pthread_t thread;
    if (*has_started) return MSCC_OK;
    if (!threads.stops_at_exit && atexit(stop_threads) != 0)
        return mscc_fail_errno("register an exit handler");
    threads.stops_at_exit = true;
    MSCC_TRY(mscc_thread_start(&thread, name, run, argument));
    pthread_detach(thread);
    *has_started = true;
    return MSCC_OK;
}

static mscc_status start_threads(void) {
    MSCC_TRY(start_once(&threads.has_mapper, "mscc-mapper", serve_for_ever, (void *)map_next));
    return start_once(&threads.has_closer, "mscc-closer", run_closer, NULL);
}

/* ---- For the rest of the core ---------------------------------------------------------------- */

mscc_status mscc_start_connector(mscc_serve_next *serve_next) {
    return start_once(&threads.has_connector, "mscc-connect", serve_for_ever, (void *)serve_next);
}

mscc_status mscc_start_waker(mscc_serve_next *serve_next) {
    return start_once(&threads.has_waker, "mscc-waker", serve_for_ever, (void *)serve_next);
}

bool mscc_hold_launches(int device, int64_t deadline) {
    bool is_held = false;
    for (mscc_lock();; mscc_await_news(mscc_now() + MSCC_MS)) {
        if (mscc_device_is_idle(device) && stop_launches()) {
            is_held = mscc_device_is_idle(device);
            if (!is_held) mscc_resume_launches();
        }
        if (is_held || mscc_now() >= deadline) break;
    }
    mscc_unlock();
    return is_held;
}

void mscc_cache_allow_opening(const mscc_comm *comm, bool is_allowed) {
    mscc_lock();
    comm->cache->refuses_to_open = !is_allowed;
    mscc_unlock();
}

void mscc_resume_launches(void) {
    pthread_rwlock_unlock(&launches);
}

mscc_status mscc_cache_join(mscc_comm *comm, int device, uint64_t budget, mscc_control *control,
                            mscc_mappings *known) {
    mscc_lock();
    mscc_status status = start_threads();
    mscc_cache_view *view = status == MSCC_OK ? malloc(sizeof *view) : NULL;
    if (view) {
        *view = (mscc_cache_view){
            .device = device, .budget = budget, .control = control, .known = known};
        comm->cache = view;
    } else if (status == MSCC_OK) {
        status = mscc_fail_errno("allocate the channel cache");
    }
    mscc_unlock();
    return status;
}

/* Waits until the closer has nothing left that it can do. */
static void await_closer(void) {
    for (const int64_t deadline = mscc_now() + FLUSH_WITHIN;
         mscc_now() < deadline && mscc_cache_is_running() && can_work();) {
        mscc_await_news(mscc_now() + POLL_IN_HOLD);
    }
}

void mscc_cache_flush(void) {
    mscc_lock();
    await_closer();
    if (mscc_exports_draining() == 0) mscc_exports_await(0, MSCC_URGENTLY);
    await_closer();
    mscc_unlock();
}

void mscc_cache_on_fork(void) {
    memset(&threads, 0, sizeof threads);
    mscc_allocations_on_fork();
    mscc_exports_on_fork();
    mscc_imports_on_fork();
    mscc_frees_on_fork();
}
