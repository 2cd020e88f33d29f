#include "control/service.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "control/service_state.h"
#include "control/unix_socket.h"

#define TICK (20 * MSCC_MS)

mscc_service_state mscc_service;
mscc_service_handlers mscc_handlers;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;

void mscc_lock(void) {
    pthread_mutex_lock(&lock);
}

void mscc_unlock(void) {
    pthread_mutex_unlock(&lock);
}

void mscc_await_news(int64_t deadline) {
    mscc_wait_until(&news, &lock, deadline);
}

void mscc_announce_news(void) {
    pthread_cond_broadcast(&news);
}

/* ---- The thread ------------------------------------------------------------------------------ */

static void *serve(void *unused) {
    (void)unused;
    mscc_flight_recorder_hold(mscc_own_flight_recorder());
    bool busy = false;
    for (int64_t next_tick = 0;;) {
        struct epoll_event events[32];
        const int count =
            epoll_wait(mscc_service.events, events, MSCC_COUNT(events), busy ? 0 : TICK / MSCC_MS);
        const int64_t now = mscc_now();
        mscc_lock();
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr) mscc_link_attend(events[i].data.ptr);
        }
        const bool ticks = now >= next_tick;
        if (ticks) {
            next_tick = now + TICK;
            __atomic_fetch_add(&mscc_own_flight_recorder()->beats, 1, __ATOMIC_RELAXED);
            mscc_links_tick(now);
        }
        busy = mscc_links_settle();
        if (ticks) mscc_handlers.on_tick();
        if (count > 0) mscc_announce_news();
        mscc_unlock();
    }
    return NULL;
}

/* A child must not keep its parent's sockets open: they would make a dead rank look alive. */
static void forget_in_child(void) {
    if (mscc_service.running) {
        close(mscc_service.listener);
        close(mscc_service.events);
    }
    if (mscc_service.address.endpoint.port != 0) close(mscc_service.net_listener);
    mscc_socket_close_all();
    if (mscc_service.recorder) close(mscc_service.flight_recorder_file);
    mscc_links_on_fork();
    memset(&mscc_service, 0, sizeof mscc_service);
    pthread_cond_init(&news, NULL);
    mscc_handlers.on_fork();
    mscc_unlock();
}

static void watch_forks(void) {
    pthread_atfork(mscc_lock, mscc_unlock, forget_in_child);
}

static mscc_status start_thread(void) {
    mscc_service.events = epoll_create1(EPOLL_CLOEXEC);
    if (mscc_service.events < 0) return mscc_fail_errno("watch for peers");
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    pthread_t thread;
    const mscc_status status =
        epoll_ctl(mscc_service.events, EPOLL_CTL_ADD, mscc_service.listener, &event)
            ? mscc_fail_errno("watch for peers")
            : mscc_thread_start(&thread, "mscc-service", serve, NULL);
    if (status == MSCC_OK) {
        pthread_detach(thread);
    } else {
        close(mscc_service.events);
    }
    return status;
}

static mscc_status start(void) {
    if (!mscc_service.recorder) {
        mscc_segment page;
        MSCC_TRY(mscc_shm.create(0, sizeof(mscc_flight_recorder), &page,
                                 &mscc_service.flight_recorder_file));
        mscc_service.recorder = (mscc_flight_recorder *)page.base;
    }
    MSCC_TRY(mscc_random(&mscc_service.address, offsetof(mscc_address, endpoint)));
    mscc_service.address.process |= 1;
    mscc_service.address.node = mscc_socket_node();
    MSCC_TRY(mscc_socket_listen(mscc_service.address.process, &mscc_service.listener));
    const mscc_status status = start_thread();
    mscc_service.running = status == MSCC_OK;
    if (!mscc_service.running) close(mscc_service.listener);
    return status;
}

mscc_flight_recorder *mscc_own_flight_recorder(void) {
    return atomic_load_explicit(&mscc_service.recorder, memory_order_acquire);
}

mscc_status mscc_service_start(mscc_address *address) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (!mscc_service.running) MSCC_TRY(start());
    *address = mscc_service.address;
    return MSCC_OK;
}

uint64_t mscc_own_process(void) {
    return mscc_service.address.process;
}

/* Rank 0 takes a connection from every rank, and an all-to-all makes two to each. */
static void allow_most_descriptors(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

static mscc_status listen_net(const mscc_net_interface *found) {
    mscc_address own;
    MSCC_TRY(mscc_service_start(&own));
    if (own.endpoint.port != 0) return MSCC_OK;
    allow_most_descriptors();
    mscc_service.net_interface = *found;
    MSCC_TRY(mscc_tcp_listen(&mscc_service.net_interface, &mscc_service.net_listener));
    /* Accept only once the HELLO has arrived, so that a burst of peers is not taken for a flood. */
    const int seconds = MSCC_HELLO_WITHIN / MSCC_MS / 1000;
    setsockopt(mscc_service.net_listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    if (epoll_ctl(mscc_service.events, EPOLL_CTL_ADD, mscc_service.net_listener, &event) != 0) {
        mscc_set_errno_error("watch for peers");
        close(mscc_service.net_listener);
        return MSCC_ERR_SYSTEM;
    }
    mscc_service.address.endpoint = mscc_service.net_interface.own;
    return MSCC_OK;
}

void mscc_service_listen_net(const char *rendezvous_host, const char *interface) {
    mscc_net_interface found;
    mscc_lock();
    const bool listens = mscc_service.address.endpoint.port != 0;
    mscc_unlock();
    if (listens) return;
    mscc_status status = mscc_net_interface_find_on(interface, rendezvous_host, &found);
    mscc_lock();
    if (status == MSCC_OK) status = listen_net(&found);
    if (status != MSCC_OK) {
        if (!*mscc_service.net_failure)
            mscc_log(MSCC_LOG_WARNING, "other nodes cannot reach this one: %s", mscc_last_error());
        snprintf(mscc_service.net_failure, sizeof mscc_service.net_failure, "%s",
                 mscc_last_error());
    }
    mscc_unlock();
}

mscc_status mscc_service_check_net(void) {
    if (mscc_service.address.endpoint.port != 0) return MSCC_OK;
    return mscc_fail(MSCC_ERR_SYSTEM, "the group spans nodes, but %s",
                     *mscc_service.net_failure
                         ? mscc_service.net_failure
                         : "LOCAL_WORLD_SIZE equals WORLD_SIZE, which says otherwise");
}

const mscc_net_interface *mscc_service_net_interface(void) {
    return &mscc_service.net_interface;
}
