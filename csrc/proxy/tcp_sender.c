/* The proxy's second thread. Sending over TCP costs a core as much as receiving, so where there are
 * cores to spare, large puts leave on this one while the proxy receives. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/system.h"
#include "proxy/proxy_state.h"

#define NO_EVENTS EPOLLET /* and a hang-up only once */
#define LINGER_FOR MSCC_MS

enum { THREADS_OF_A_RANK = 3 };

/* How many cores' time the container may use. */
static long quota(void) {
    char text[64] = "", *rest = text;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (file && !fgets(text, sizeof text, file)) *text = '\0';
    if (file) fclose(file);
    const long time = strtol(text, &rest, 10), period = strtol(rest, NULL, 10);
    return time > 0 && period > 0 ? time / period : LONG_MAX;
}

/* Ranks whose cores would all fit side by side are taken to have been pinned so. */
bool mscc_has_cores_to_spare(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return false;
    const long ranks = mscc_job_size(), own = CPU_COUNT(&allowed);
    const long cores = own * ranks <= sysconf(_SC_NPROCESSORS_ONLN) ? own * ranks : own;
    return cores >= THREADS_OF_A_RANK * ranks && quota() >= THREADS_OF_A_RANK * ranks;
}

/* The proxy holds its lock while it receives, and takes it again at once. Sleeping on it would cost
 * more than a put. */
static void lock(mscc_proxy *proxy) {
    while (pthread_mutex_trylock(&proxy->lock) != 0) sched_yield();
}

/* The net works on a copy of the wire, so that the proxy may queue more meanwhile. */
static void carry(mscc_proxy *proxy, mscc_line *line) {
    mscc_wire wire = line->wire;
    mscc_status status = MSCC_OK;
    bool moved = true, has_moved = false;
    proxy->courier.puts = wire.puts;
    pthread_mutex_unlock(&proxy->lock);
    for (uint64_t flushed = wire.finished; status == MSCC_OK && moved && flushed < wire.queued;) {
        moved = false;
        status = proxy->net->advance(&wire, &moved);
        has_moved |= moved;
        if (flushed == wire.finished) continue;
        mscc_wire_flush(&wire, flushed, wire.finished);
        flushed = wire.finished;
        mscc_proxy_ring(proxy);
    }
    lock(proxy);
    if (wire.puts != line->wire.puts) free(wire.puts);
    proxy->courier.puts = NULL;
    if (has_moved) proxy->idle_wakings = 0;
    line->flushed = line->wire.finished = wire.finished;
    mscc_line_take_back(proxy, line, status, moved);
}

/* In a long call the next put comes sooner than a thread wakes. */
static void linger(mscc_proxy *proxy) {
    pthread_mutex_unlock(&proxy->lock);
    for (const int64_t end = mscc_now() + LINGER_FOR; !proxy->courier.first && mscc_now() < end;) {
        sched_yield();
    }
    lock(proxy);
}

static void *work(void *argument) {
    mscc_proxy *proxy = argument;
    mscc_courier *courier = &proxy->courier;
    pthread_mutex_lock(&proxy->lock);
    while (!proxy->stopping) {
        mscc_line *line = courier->first;
        if (line) {
            courier->first = line->next_carried;
            carry(proxy, line);
            if (!courier->first) linger(proxy);
        } else {
            pthread_cond_wait(&courier->changed, &proxy->lock);
        }
    }
    pthread_mutex_unlock(&proxy->lock);
    return NULL;
}

bool mscc_courier_take(mscc_proxy *proxy, mscc_line *line) {
    mscc_courier *courier = &proxy->courier;
    const mscc_wire *wire = &line->wire;
    if (!proxy->has_cores || proxy->stopping || wire->finished == wire->queued ||
        mscc_wire_put(wire, wire->finished)->bytes < MSCC_LARGE_PUT) {
        return false;
    }
    if (!courier->has_thread) {
        if (mscc_thread_start(&courier->thread, "mscc-courier", work, proxy) != MSCC_OK)
            return false;
        courier->has_thread = true;
    }
    if (mscc_line_watch(proxy, line, NO_EVENTS) != MSCC_OK) return false;
    line->carried = true;
    line->next_carried = NULL;
    if (courier->first) {
        courier->last->next_carried = line;
    } else {
        courier->first = line;
    }
    courier->last = line;
    pthread_cond_signal(&courier->changed);
    return true;
}
