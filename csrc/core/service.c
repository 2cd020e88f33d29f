#include "core/service.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/system.h"
#include "core/socket.h"

#define TICK (20 * MSCC_MS)
#define HELLO_WITHIN (60000 * MSCC_MS)
enum { MOST_STRANGERS = 64 };

typedef struct unsent {
    struct unsent *next;
    int descriptor;
    mscc_message message;
} unsent;

/* A process sends on the links that it opened, and answers on those that it accepted. Only the
 * thread closes and frees a link. */
struct mscc_link {
    mscc_link *next;
    int socket; /* -1 once the loss has been reported */
    int references;
    uint64_t process; /* 0 on a link that we accepted */
    int64_t accepted_at;
    bool trusted, broken;
    unsent *first_unsent, *last_unsent;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static struct {
    bool running;
    int listener, events;
    mscc_address address;
    mscc_link *links;
} service;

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

/* ---- Links ----------------------------------------------------------------------------------- */

static mscc_link *add_link(int socket) {
    mscc_link *link = calloc(1, sizeof *link);
    /* Edge-triggered: the thread reads until nothing is left, and hears when there is room again.
     */
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET, .data.ptr = link};
    if (!link || epoll_ctl(service.events, EPOLL_CTL_ADD, socket, &event) != 0) {
        mscc_set_errno_error("watch a connection");
        free(link);
        close(socket);
        return NULL;
    }
    link->socket = socket;
    link->next = service.links;
    service.links = link;
    return link;
}

mscc_status mscc_link_open(const mscc_address *address, mscc_link **link) {
    for (mscc_link *known = service.links; known; known = known->next) {
        if (known->process != address->process || known->broken) continue;
        *link = mscc_link_retain(known);
        return MSCC_OK;
    }
    int socket = -1;
    MSCC_TRY(mscc_socket_connect(address->process, &socket));
    mscc_link *made = add_link(socket);
    if (!made) return MSCC_ERR_SYSTEM;
    made->process = address->process;
    made->trusted = true;
    mscc_message hello = {.kind = MSCC_HELLO};
    memcpy(hello.hello.secret, address->secret, sizeof address->secret);
    mscc_link_send(made, &hello, -1);
    *link = mscc_link_retain(made);
    return MSCC_OK;
}

mscc_link *mscc_link_retain(mscc_link *link) {
    link->references++;
    return link;
}

void mscc_link_release(mscc_link *link) {
    if (link) link->references--;
}

bool mscc_link_is_lost(const mscc_link *link) {
    return link->socket < 0;
}

/* False if the socket has no room for it yet. */
static bool try_send(mscc_link *link, const mscc_message *message, int descriptor) {
    const size_t size = mscc_message_size((mscc_kind)message->kind);
    if (link->broken || mscc_socket_send(link->socket, message, size, descriptor) >= 0) return true;
    if (errno == EAGAIN || errno == ENOBUFS || errno == ETOOMANYREFS) return false;
    link->broken = true;
    return true;
}

void mscc_link_send(mscc_link *link, mscc_message *message, int descriptor) {
    message->version = MSCC_WIRE_VERSION;
    if (!link->first_unsent && try_send(link, message, descriptor)) return;
    unsent *entry = malloc(sizeof *entry);
    const int copy = entry && descriptor >= 0 ? fcntl(descriptor, F_DUPFD_CLOEXEC, 0) : -1;
    if (!entry || (descriptor >= 0 && copy < 0)) {
        free(entry);
        link->broken = true;
        return;
    }
    *entry = (unsent){.descriptor = copy, .message = *message};
    *(link->first_unsent ? &link->last_unsent->next : &link->first_unsent) = entry;
    link->last_unsent = entry;
}

static void flush(mscc_link *link) {
    for (unsent *entry; (entry = link->first_unsent); free(entry)) {
        if (!try_send(link, &entry->message, entry->descriptor)) return;
        if (entry->descriptor >= 0) close(entry->descriptor);
        link->first_unsent = entry->next;
    }
}

static bool proves_secret(const mscc_message *message) {
    unsigned char difference = message->kind != MSCC_HELLO;
    for (int i = 0; i < MSCC_SECRET_BYTES; i++) {
        difference |= message->hello.secret[i] ^ service.address.secret[i];
    }
    return difference == 0;
}

static void receive_all(mscc_link *link) {
    while (link->socket >= 0) {
        mscc_message message = {0};
        int descriptor = -1;
        const ssize_t size =
            mscc_socket_receive(link->socket, &message, sizeof message, &descriptor);
        if (size < 0 && errno == EAGAIN) return;
        /* A peer that closed with unread messages resets the link; what it sent is still there. */
        if (size < 0 && (errno == EINTR || errno == ECONNRESET)) continue;
        const bool sound = size > 0 && mscc_message_is_sound(&message, (size_t)size);
        if (sound && link->trusted) {
            mscc_on_message(link, &message, descriptor);
            continue;
        }
        if (descriptor >= 0) close(descriptor);
        if (!sound || link->broken || !proves_secret(&message)) break;
        link->trusted = true;
    }
    link->broken = true;
}

static void accept_all(void) {
    for (int socket; (socket = accept4(service.listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        mscc_link *link = add_link(socket);
        if (!link) continue;
        link->accepted_at = mscc_now();
        receive_all(link);
        if (link->broken && !link->trusted) return; /* tidy up before taking more of them */
    }
}

/* A process that has gone may have sent last words on another link, or on one not yet accepted. */
static void report_losses(void) {
    for (mscc_link *link = service.links; link; link = link->next) {
        if (!link->broken || link->socket < 0) continue;
        if (link->trusted) {
            accept_all();
            for (mscc_link *other = service.links; other; other = other->next) receive_all(other);
        }
        epoll_ctl(service.events, EPOLL_CTL_DEL, link->socket, NULL);
        close(link->socket);
        link->socket = -1;
        flush(link);
        if (link->trusted) mscc_on_lost_link(link);
    }
}

/* Ends the links that nobody uses, and those of strangers who stay silent or come in crowds. */
static void prune(int64_t now) {
    int strangers = 0;
    for (mscc_link **at = &service.links, *link; (link = *at);) {
        if (link->socket < 0 && link->references == 0) {
            *at = link->next;
            free(link);
            continue;
        }
        link->broken |=
            link->trusted ? link->process != 0 && link->references == 0 && !link->first_unsent
                          : ++strangers > MOST_STRANGERS || now - link->accepted_at > HELLO_WITHIN;
        at = &link->next;
    }
}

/* ---- The thread ------------------------------------------------------------------------------ */

static void *serve(void *unused) {
    (void)unused;
    for (int64_t next_tick = 0;;) {
        struct epoll_event events[32];
        const int count = epoll_wait(service.events, events, MSCC_COUNT(events), TICK / MSCC_MS);
        const int64_t now = mscc_now();
        mscc_lock();
        for (int i = 0; i < count; i++) {
            mscc_link *link = events[i].data.ptr;
            if (!link) continue;
            flush(link);
            receive_all(link);
        }
        accept_all();
        report_losses();
        if (now >= next_tick) {
            next_tick = now + TICK;
            for (mscc_link *link = service.links; link; link = link->next) flush(link);
            prune(now);
            mscc_on_tick();
        }
        if (count > 0) mscc_announce_news();
        mscc_unlock();
    }
    return NULL;
}

/* A child must not keep its parent's sockets open: they would make a dead rank look alive. */
static void forget_in_child(void) {
    if (service.running) {
        close(service.listener);
        close(service.events);
    }
    for (mscc_link *link = service.links; link; link = link->next) {
        if (link->socket >= 0) close(link->socket);
    }
    memset(&service, 0, sizeof service);
    pthread_cond_init(&news, NULL);
    mscc_on_fork();
    mscc_unlock();
}

static void watch_forks(void) {
    pthread_atfork(mscc_lock, mscc_unlock, forget_in_child);
}

static mscc_status start(void) {
    MSCC_TRY(mscc_random(&service.address, sizeof service.address));
    service.address.process |= 1;
    service.address.node = mscc_socket_node();
    MSCC_TRY(mscc_socket_listen(service.address.process, &service.listener));
    service.events = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    pthread_t thread;
    const mscc_status status = service.events >= 0 && epoll_ctl(service.events, EPOLL_CTL_ADD,
                                                                service.listener, &event) == 0
                                   ? mscc_thread_start(&thread, "mscc-service", serve, NULL)
                                   : mscc_fail_errno("watch for peers");
    if (status != MSCC_OK) {
        close(service.listener);
        if (service.events >= 0) close(service.events);
        return status;
    }
    pthread_detach(thread);
    service.running = true;
    return MSCC_OK;
}

mscc_status mscc_service_start(mscc_address *address) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (!service.running) MSCC_TRY(start());
    *address = service.address;
    return MSCC_OK;
}
