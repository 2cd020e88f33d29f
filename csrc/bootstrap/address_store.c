/* The store behind an mscc_rendezvous. */
#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "transport/net/address.h"

#define ASKING "mscc-ask"
#define ANSWERING "mscc-ans"
enum { TOKEN_BYTES = 128, MOST_PENDING_ACCEPTS = 64, ANSWER_WITHIN_MS = 1000 };

typedef struct query {
    char magic[8], token[TOKEN_BYTES];
} query;

typedef struct answer {
    char magic[8];
    uint8_t refused, bytes;
    unsigned char value[sizeof(mscc_unique_id)];
} answer;

struct mscc_rendezvous {
    mscc_store store;
    const char *address;
    char interface[24], host[256], port[8];
    struct addrinfo *targets;
    query asked;
    bool was_refused, was_answered;

    int listener, wake_fd; /* rank 0's */
    answer given;          /* fixed once the thread runs */
    bool has_thread;
    pthread_t thread;
};

/* ---- The address ----------------------------------------------------------------------------- */

static bool copy_part(char *to, size_t capacity, const char *start, const char *end) {
    snprintf(to, capacity, "%.*s", (int)(end - start), start);
    return start < end && (size_t)(end - start) < capacity && !strpbrk(to, " \t\r\n[]");
}

static bool parse(mscc_rendezvous *self, const char *text) {
    text += strspn(text, " \t\r\n");
    const char *end = text + strlen(text), *last = strrchr(text, ':'), *first = strchr(text, ':');
    while (end > text && strchr(" \t\r\n", end[-1])) end--;
    if (!last || !copy_part(self->port, sizeof self->port, last + 1, end)) return false;
    const long port = strtol(self->port, NULL, 10);
    if (self->port[strspn(self->port, "0123456789")] || port < 1 || port > UINT16_MAX) return false;
    if (first != last && *text != '[') {
        self->interface[0] = '='; /* a whole name, as in MSCC_SOCKET_IFNAME */
        if (!copy_part(self->interface + 1, 16, text, first)) return false;
        text = first + 1;
    }
    const bool bracketed = *text == '[' && last[-1] == ']';
    return copy_part(self->host, sizeof self->host, text + bracketed, last - bracketed) &&
           (bracketed || !strchr(self->host, ':'));
}

static mscc_status resolve(mscc_rendezvous *self) {
    if (!parse(self, self->address)) {
        return mscc_fail(
            MSCC_ERR_ARGUMENT,
            "the address \"%.300s\" is neither host:port nor interface:host:port, with "
            "a port from 1 to 65535 and any IPv6 address in brackets",
            self->address);
    }
    mscc_net_interface unused;
    if (*self->interface) MSCC_TRY(mscc_net_interface_find_on(self->interface, NULL, &unused));
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    const int code = getaddrinfo(self->host, self->port, &hints, &self->targets);
    if (code == 0) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "cannot find the host of the address \"%.300s\": %s",
                     self->address, gai_strerror(code));
}

/* A connecting socket may be given the port that rank 0 is about to bind, so all allow reuse. */
static int new_socket(const struct addrinfo *target) {
    const int made = socket(target->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (made >= 0) setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return made;
}

/* ---- Rank 0 ---------------------------------------------------------------------------------- */

/* A host name often resolves to loopback on its own machine. Then listen on every interface. */
static mscc_status start_listening(mscc_rendezvous *self) {
    unsigned char unused[16];
    const bool is_name = inet_pton(AF_INET, self->host, unused) != 1 && !strchr(self->host, ':') &&
                         strcmp(self->host, "localhost") != 0;
    for (const struct addrinfo *target = self->targets; target; target = target->ai_next) {
        mscc_socket_address at = {0};
        memcpy(&at, target->ai_addr, MSCC_MIN_OF(target->ai_addrlen, sizeof at));
        bool is_private = mscc_ip_is_loopback(mscc_endpoint_of(&at.any));
        if (is_private && is_name && target->ai_family == AF_INET) {
            at.v4.sin_addr.s_addr = INADDR_ANY;
            is_private = false;
        }
        self->listener = new_socket(target);
        if (self->listener >= 0 && bind(self->listener, &at.any, target->ai_addrlen) == 0 &&
            listen(self->listener, SOMAXCONN) == 0) {
            if (!is_private && !*self->asked.token)
                mscc_log(MSCC_LOG_WARNING, "whoever reaches %s can join; give a token",
                         self->address);
            return MSCC_OK;
        }
        mscc_set_errno_error(mscc_say(MSCC_TEXT(400), "listen at %.300s", self->address));
        if (self->listener >= 0) close(self->listener);
        self->listener = -1;
    }
    return mscc_fail(MSCC_ERR_SYSTEM, "%s; it must be an address of rank 0, with a free port",
                     mscc_last_error());
}

/* False while the query is incomplete. */
static bool answer_query(const mscc_rendezvous *self, int accepted, query *got, size_t *bytes) {
    const ssize_t size = recv(accepted, (char *)got + *bytes, sizeof *got - *bytes, 0);
    if (size <= 0) return size == 0 || errno != EAGAIN;
    if ((*bytes += (size_t)size) < sizeof *got) return false;
    unsigned char difference = 0; /* constant-time comparison */
    for (size_t i = 0; i < sizeof *got; i++) {
        difference |= ((const unsigned char *)got)[i] ^ ((const unsigned char *)&self->asked)[i];
    }
    const answer refusal = {.magic = ANSWERING, .refused = 1};
    send(accepted, difference ? &refusal : &self->given, sizeof refusal, MSG_NOSIGNAL);
    return true;
}

/* Pending accepts reuse their slots round-robin, so silent connections keep nobody out. */
static void *serve(void *argument) {
    const mscc_rendezvous *self = argument;
    struct pollfd watched[2 + MOST_PENDING_ACCEPTS], *pending = watched + 2;
    query got[MOST_PENDING_ACCEPTS];
    size_t bytes[MOST_PENDING_ACCEPTS] = {0}, next = 0;
    for (size_t i = 0; i < MSCC_COUNT(watched); i++) watched[i] = (struct pollfd){-1, POLLIN, 0};
    watched[0].fd = self->wake_fd;
    watched[1].fd = self->listener;
    while (poll(watched, MSCC_COUNT(watched), -1) >= 0 && watched[0].revents == 0) {
        for (size_t i = 0; i < MOST_PENDING_ACCEPTS; i++) {
            if (!pending[i].revents || !answer_query(self, pending[i].fd, &got[i], &bytes[i]))
                continue;
            close(pending[i].fd);
            pending[i].fd = -1;
        }
        const int accepted = accept4(self->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (accepted < 0 && errno != EAGAIN) mscc_sleep(MSCC_MS);
        if (accepted < 0) continue;
        if (pending[next].fd >= 0) close(pending[next].fd);
        pending[next].fd = accepted;
        bytes[next] = 0;
        next = (next + 1) % MOST_PENDING_ACCEPTS;
    }
    for (size_t i = 0; i < MOST_PENDING_ACCEPTS; i++) {
        if (pending[i].fd >= 0) close(pending[i].fd);
    }
    return NULL;
}

static int publish(void *context, const char *key, const void *value, size_t bytes) {
    mscc_rendezvous *self = context;
    if (strcmp(key, MSCC_ROOT_ADDRESS_KEY) != 0) return 0;
    self->given = (answer){.magic = ANSWERING, .bytes = (uint8_t)bytes};
    memcpy(self->given.value, value, bytes);
    self->wake_fd = eventfd(0, EFD_CLOEXEC);
    self->has_thread = self->wake_fd >= 0 &&
                       mscc_thread_start(&self->thread, "mscc-address", serve, self) == MSCC_OK;
    return !self->has_thread;
}

/* ---- The others ------------------------------------------------------------------------------ */

static bool poll_for(int socket, short event) {
    return poll(&(struct pollfd){socket, event, 0}, 1, ANSWER_WITHIN_MS) > 0;
}

static bool ask(const mscc_rendezvous *self, const struct addrinfo *target, answer *got) {
    const int fd = new_socket(target);
    if (fd < 0) return false;
    bool works = (connect(fd, target->ai_addr, target->ai_addrlen) == 0 || errno == EINPROGRESS) &&
                 poll_for(fd, POLLOUT) &&
                 send(fd, &self->asked, sizeof self->asked, MSG_NOSIGNAL) == sizeof self->asked;
    for (ssize_t done = 0, size = 0; works && done < (ssize_t)sizeof *got; done += size) {
        size = poll_for(fd, POLLIN) ? recv(fd, (char *)got + done, sizeof *got - done, 0) : -1;
        works = size > 0;
    }
    close(fd);
    return works && memcmp(got->magic, ANSWERING, sizeof got->magic) == 0;
}

static int fetch(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    mscc_rendezvous *self = context;
    answer got;
    *bytes = 0;
    if (strcmp(key, MSCC_ROOT_ADDRESS_KEY) != 0) return 0;
    const struct addrinfo *target = self->targets;
    while (target && !ask(self, target, &got)) target = target->ai_next;
    if (!target) return 0;
    self->was_answered = true;
    self->was_refused = got.refused;
    *bytes = MSCC_MIN_OF(got.bytes, sizeof got.value);
    memcpy(value, got.value, MSCC_MIN_OF(*bytes, capacity));
    return got.refused;
}

mscc_status mscc_rendezvous_open(mscc_comm_options *options, const char **interface,
                                 mscc_rendezvous **out) {
    if (options->token && strlen(options->token) >= TOKEN_BYTES)
        return mscc_fail(MSCC_ERR_ARGUMENT, "the token has more than %d bytes", TOKEN_BYTES - 1);
    mscc_rendezvous *self = *out = malloc(sizeof *self);
    if (!self) return mscc_fail_errno("allocate a communicator");
    *self = (mscc_rendezvous){.store = {self, publish, fetch},
                              .address = options->address,
                              .asked.magic = ASKING,
                              .listener = -1,
                              .wake_fd = -1};
    snprintf(self->asked.token, TOKEN_BYTES, "%s", options->token ? options->token : "");
    MSCC_TRY(resolve(self));
    options->store = &self->store;
    if (!options->rendezvous_host) options->rendezvous_host = self->host;
    *interface = *self->interface ? self->interface : NULL;
    return options->rank == 0 ? start_listening(self) : MSCC_OK;
}

mscc_status mscc_rendezvous_close(mscc_rendezvous *self, mscc_status outcome) {
    if (!self) return outcome;
    if (self->was_refused) {
        outcome = mscc_fail(MSCC_ERR_MISMATCH, "rank 0, at %s, has another token", self->address);
    } else if (outcome == MSCC_ERR_TIMEOUT && self->listener < 0 && !self->was_answered) {
        mscc_set_error("%s; nobody answered at %s", mscc_last_error(), self->address);
    }
    if (self->has_thread) {
        eventfd_write(self->wake_fd, 1);
        pthread_join(self->thread, NULL);
    }
    if (self->wake_fd >= 0) close(self->wake_fd);
    if (self->listener >= 0) close(self->listener);
    if (self->targets) freeaddrinfo(self->targets);
    free(self);
    return outcome;
}
