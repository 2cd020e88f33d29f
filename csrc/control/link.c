/* The service thread's connections: opening and accepting them, their messages, and their loss. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "control/service_state.h"
#include "control/tcp_framing.h"
#include "control/unix_socket.h"

#define STOPPED_AFTER (400 * MSCC_MS)

/* A stranger is a connection that has yet to prove the secret. The limit for each process keeps a
 * flood from pushing out a peer that is about to prove it. */
enum { MOST_STRANGERS = 64, MOST_FROM_ONE_PROCESS = MSCC_MAX_RANKS };

typedef struct unsent {
    struct unsent *next;
    int descriptor;
    mscc_message message;
} unsent;

/* A process sends on the links that it opened, and answers on those that it accepted. Only the
 * thread closes and frees a link. */
struct mscc_link {
    mscc_link *next, *next_broken;
    int socket; /* -1 once the loss has been reported */
    int references;
    uint64_t process; /* 0 on a link that we accepted */
    int64_t accepted_at;
    pid_t accepted_from; /* over TCP, a hash of the address */
    mscc_stream *stream; /* over TCP */
    bool trusted, broken, reached;
    mscc_segment recorder;
    uint32_t beats;
    int64_t beat_at;
    unsent *first_unsent, *last_unsent;
};

static mscc_link *add_link(int socket, bool net) {
    mscc_link *link = calloc(1, sizeof *link + (net ? sizeof(mscc_stream) : 0));
    /* Edge-triggered: the thread reads until nothing is left, and hears of new room. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET, .data.ptr = link};
    if (!link || epoll_ctl(mscc_service.events, EPOLL_CTL_ADD, socket, &event) != 0) {
        mscc_set_errno_error("watch a connection");
        free(link);
        close(socket);
        return NULL;
    }
    link->socket = socket;
    link->stream = net ? (mscc_stream *)(link + 1) : NULL;
    link->next = mscc_service.links;
    mscc_service.links = link;
    mscc_service.link_count++;
    return link;
}

/* The thread then reports the loss. */
static void mark_broken(mscc_link *link) {
    if (link->broken) return;
    link->broken = true;
    link->next_broken = mscc_service.broken_links;
    mscc_service.broken_links = link;
}

static mscc_status connect_net(const mscc_address *address, int *socket) {
    return mscc_tcp_connect(&mscc_service.net_interface, address->endpoint,
                            address->node == mscc_service.address.node, socket);
}

mscc_status mscc_service_dial(const mscc_address *address, int *socket) {
    int made = -1;
    MSCC_TRY(connect_net(address, &made));
    MSCC_TRY(mscc_socket_keep(made));
    *socket = made;
    return MSCC_OK;
}

const char *mscc_service_spell(const mscc_address *address, char text[MSCC_ENDPOINT_TEXT]) {
    return mscc_endpoint_text(&mscc_service.net_interface, address->endpoint,
                              address->node == mscc_service.address.node, text);
}

static mscc_status open_link(const mscc_address *address, bool net, mscc_link **link) {
    for (mscc_link *known = mscc_service.links; known; known = known->next) {
        if (known->process != address->process || known->broken || !known->stream == net) continue;
        *link = mscc_link_retain(known);
        return MSCC_OK;
    }
    int socket = -1;
    MSCC_TRY(net ? connect_net(address, &socket) : mscc_socket_connect(address->process, &socket));
    mscc_link *made = add_link(socket, net);
    if (!made) return MSCC_ERR_SYSTEM;
    made->process = address->process;
    made->trusted = true;
    made->reached = !net;
    mscc_message hello = {.kind = MSCC_HELLO};
    memcpy(hello.hello.secret, address->secret, sizeof address->secret);
    mscc_link_send(made, &hello, -1);
    *link = mscc_link_retain(made);
    return MSCC_OK;
}

mscc_status mscc_link_open(const mscc_address *address, mscc_link **link) {
    return open_link(address, false, link);
}

mscc_status mscc_link_open_net(const mscc_address *address, mscc_link **link) {
    return open_link(address, true, link);
}

bool mscc_link_is_ours(const mscc_link *link) {
    return link->process != 0;
}

bool mscc_link_has_reached(const mscc_link *link) {
    return link->reached;
}

mscc_link *mscc_link_retain(mscc_link *link) {
    link->references++;
    return link;
}

void mscc_link_release(mscc_link *link) {
    if (link) link->references--;
}

bool mscc_link_is_retained(const mscc_link *link) {
    return link->references > 0;
}

bool mscc_link_is_lost(const mscc_link *link) {
    return link->socket < 0;
}

bool mscc_link_leads_to(const mscc_link *link, uint64_t process) {
    return link && link->process == process;
}

const mscc_flight_recorder *mscc_link_flight_recorder(const mscc_link *link) {
    return (const mscc_flight_recorder *)link->recorder.base;
}

bool mscc_link_is_stopped(const mscc_link *link) {
    return link->recorder.base && mscc_now() - link->beat_at > STOPPED_AFTER;
}

static void check_heartbeat(mscc_link *link, int64_t now) {
    const mscc_flight_recorder *recorder = mscc_link_flight_recorder(link);
    if (!recorder) return;
    const uint32_t beats = __atomic_load_n(&recorder->beats, __ATOMIC_RELAXED);
    if (beats != link->beats) link->beat_at = now;
    link->beats = beats;
    if (mscc_flight_recorder_is_orphaned(recorder)) mark_broken(link);
}

/* A link works without it: messages then say less, and a death shows when the socket closes. */
static void attach_flight_recorder(mscc_link *link, int descriptor) {
    if (descriptor < 0) return;
    if (!link->recorder.base)
        mscc_shm.attach(0, sizeof(mscc_flight_recorder), descriptor, &link->recorder);
    link->beat_at = mscc_now();
    close(descriptor);
}

/* After a send or receive that failed. */
static void note_break(mscc_link *link) {
    mark_broken(link);
    if (errno == ETIMEDOUT || errno == EHOSTUNREACH || errno == ENETUNREACH) link->reached = false;
}

/* False if the socket has no room for it yet. */
static bool try_send(mscc_link *link, const mscc_message *message, int descriptor, bool more) {
    const size_t size = mscc_message_size((mscc_kind)message->kind);
    if (link->broken) return true;
    const ssize_t sent = link->stream ? mscc_stream_send(link->socket, link->stream, message, more)
                                      : mscc_socket_send(link->socket, message, size, descriptor);
    if (sent >= 0) return true;
    if (errno == EAGAIN || errno == ENOBUFS || errno == ETOOMANYREFS) return false;
    note_break(link);
    return true;
}

static void send_or_keep(mscc_link *link, mscc_message *message, int descriptor, bool more) {
    message->version = MSCC_PROTOCOL_VERSION;
    if (!link->first_unsent && try_send(link, message, descriptor, more)) return;
    unsent *entry = malloc(sizeof *entry);
    const int copy = entry && descriptor >= 0 ? fcntl(descriptor, F_DUPFD_CLOEXEC, 0) : -1;
    if (!entry || (descriptor >= 0 && copy < 0)) {
        free(entry);
        return mark_broken(link);
    }
    *entry = (unsent){.descriptor = copy, .message = *message};
    *(link->first_unsent ? &link->last_unsent->next : &link->first_unsent) = entry;
    link->last_unsent = entry;
}

void mscc_link_send(mscc_link *link, mscc_message *message, int descriptor) {
    send_or_keep(link, message, descriptor, false);
}

void mscc_link_send_with_next(mscc_link *link, mscc_message *message) {
    send_or_keep(link, message, -1, true);
}

static void flush(mscc_link *link) {
    for (unsent *entry; (entry = link->first_unsent); free(entry)) {
        if (!try_send(link, &entry->message, entry->descriptor, false)) return;
        if (entry->descriptor >= 0) close(entry->descriptor);
        link->first_unsent = entry->next;
    }
}

static bool proves_secret(const mscc_message *message) {
    unsigned char difference =
        message->kind != MSCC_HELLO && message->kind != MSCC_CONN && message->kind != MSCC_INQUIRY;
    for (int i = 0; i < MSCC_SECRET_BYTES; i++) {
        difference |= message->hello.secret[i] ^ mscc_service.address.secret[i];
    }
    return difference == 0;
}

/* Nobody hears of the link's loss, since it was never trusted. */
static void hand_over(mscc_link *link, const mscc_message *message) {
    const int socket = link->socket;
    epoll_ctl(mscc_service.events, EPOLL_CTL_DEL, socket, NULL);
    link->socket = -1;
    if (mscc_socket_keep(socket) != MSCC_OK) return;
    (message->kind == MSCC_CONN ? mscc_handlers.on_conn : mscc_handlers.on_inquiry)(message,
                                                                                    socket);
}

/* This process's own user needs no secret. `message` holds the bytes that came. */
static bool take_local_inquiry(mscc_link *link, const mscc_message *message, ssize_t size) {
    mscc_message inquiry = {.kind = MSCC_INQUIRY};
    if (link->trusted || link->broken || link->stream || size != sizeof inquiry.inquiry.subject ||
        !mscc_socket_is_from_own_user(link->socket))
        return false;
    memcpy(inquiry.inquiry.subject, message, sizeof inquiry.inquiry.subject);
    hand_over(link, &inquiry);
    return true;
}

static void receive_all(mscc_link *link) {
    while (link->socket >= 0) {
        mscc_message message = {0};
        int descriptor = -1;
        const ssize_t size =
            link->stream ? mscc_stream_receive(link->socket, link->stream, &message)
                         : mscc_socket_receive(link->socket, &message, sizeof message, &descriptor);
        if (size < 0 && errno == EAGAIN) return;
        /* A peer that closed with unread messages resets the link; what it sent is still there. */
        if (size < 0 && (errno == EINTR || errno == ECONNRESET)) continue;
        if (size < 0) note_break(link);
        const bool sound = size > 0 && mscc_message_is_sound(&message, (size_t)size);
        if (sound && link->trusted) {
            if (message.kind == MSCC_WELCOME) {
                attach_flight_recorder(link, descriptor);
                if (message.welcome != link->process) break; /* another process has its port */
                link->reached = true;
            } else {
                mscc_handlers.on_message(link, &message, descriptor);
            }
            continue;
        }
        if (descriptor >= 0) close(descriptor);
        if (take_local_inquiry(link, &message, size)) return;
        if (!sound || link->broken || !proves_secret(&message)) break;
        if (message.kind != MSCC_HELLO) return hand_over(link, &message);
        link->trusted = link->reached = true;
        mscc_link_send(
            link, &(mscc_message){.kind = MSCC_WELCOME, .welcome = mscc_service.address.process},
            link->stream ? -1 : mscc_service.flight_recorder_file);
    }
    if (link->socket >= 0) mark_broken(link);
}

static void hang_up(mscc_link *link) {
    epoll_ctl(mscc_service.events, EPOLL_CTL_DEL, link->socket, NULL);
    close(link->socket);
    link->socket = -1;
    link->broken = true; /* and not listed: there is nothing more to report */
    flush(link);
}

/* Hangs up on strangers who have said something else, and on the oldest if there are too many. */
static void limit_strangers(pid_t newest) {
    int all = 0, same = 0;
    for (mscc_link *link = mscc_service.links; link; link = link->next) {
        if (link->trusted || link->socket < 0) continue;
        if (link->broken || (link->accepted_from == newest && ++same > MOST_FROM_ONE_PROCESS) ||
            ++all > MOST_STRANGERS) {
            hang_up(link);
        }
    }
}

/* False if nobody was waiting. */
static bool accept_one(bool net) {
    pid_t process = 0;
    const int socket = net ? mscc_tcp_accept(mscc_service.net_listener, (uint32_t *)&process)
                           : mscc_socket_accept(mscc_service.listener, &process);
    if (socket < 0) {
        if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
            mscc_service.accept_error = errno;
        return false;
    }
    mscc_link *link = add_link(socket, net);
    if (!link) return true;
    link->accepted_at = mscc_now();
    link->accepted_from = process;
    receive_all(link);
    if (!link->trusted && link->socket >= 0) limit_strangers(process);
    return true;
}

/* True if more may be waiting: a flood must not keep the thread from its other work. */
static bool accept_some(void) {
    for (int taken = 0; taken < MOST_STRANGERS; taken++) {
        mscc_service.accept_error = 0;
        const bool local = accept_one(false);
        if (!(mscc_service.address.endpoint.port != 0 && accept_one(true)) && !local) return false;
    }
    return true;
}

mscc_status mscc_service_check(void) {
    errno = mscc_service.accept_error;
    return errno == 0 ? MSCC_OK : mscc_fail_errno("accept a peer's connection");
}

void mscc_link_attend(mscc_link *link) {
    flush(link);
    receive_all(link);
}

/* Reads all that had arrived when it was called. Epoll reports links in turn, so a flood cannot
 * keep it from ending, nor from coming to any of them. */
static void attend_ready_links(void) {
    struct epoll_event events[64];
    int count = MSCC_COUNT(events);
    for (int left = mscc_service.link_count + MSCC_LISTENERS;
         left > 0 && count == MSCC_COUNT(events); left -= count) {
        count = epoll_wait(mscc_service.events, events, MSCC_COUNT(events), 0);
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr) mscc_link_attend(events[i].data.ptr);
        }
    }
}

/* A process that has gone may have left messages on another link, or on one not yet accepted, so
 * those come first. A link that breaks meanwhile is reported next time. */
bool mscc_links_settle(void) {
    mscc_link *broken = mscc_service.broken_links;
    mscc_service.broken_links = NULL;
    if (broken) attend_ready_links();
    const bool more = accept_some();
    for (mscc_link *link = broken; link; link = link->next_broken) {
        if (link->socket < 0) continue;
        if (link->trusted) receive_all(link);
        hang_up(link);
        if (link->trusted) mscc_handlers.on_lost_link(link);
    }
    return more || mscc_service.broken_links;
}

/* One that nobody uses, or that of a stranger who stays silent. */
static bool is_useless(const mscc_link *link, int64_t now) {
    return link->trusted
               ? mscc_link_is_ours(link) && !mscc_link_is_retained(link) && !link->first_unsent
               : now - link->accepted_at > MSCC_HELLO_WITHIN;
}

void mscc_links_tick(int64_t now) {
    const bool may_free = !mscc_service.broken_links; /* whose list may hold a closed link */
    for (mscc_link **at = &mscc_service.links, *link; (link = *at);) {
        if (may_free && link->socket < 0 && link->references == 0) {
            *at = link->next;
            mscc_service.link_count--;
            mscc_shm.release(&link->recorder);
            free(link);
            continue;
        }
        flush(link);
        check_heartbeat(link, now);
        if (link->socket >= 0 && is_useless(link, now)) mark_broken(link);
        at = &link->next;
    }
}

void mscc_links_on_fork(void) {
    for (mscc_link *link = mscc_service.links; link; link = link->next) {
        if (link->socket >= 0) close(link->socket);
    }
}
