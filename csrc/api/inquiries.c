/* Each inquiry gets a thread, so that a slow reader cannot hold up the service thread. */
#include "api/inquiries.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "comm/report.h"
#include "control/unix_socket.h"
#include "engine/engine.h"

enum { MOST_AT_ONCE = 8, PACKET_BYTES = 32 << 10, READER_TAKES_MS = 5000 };

typedef struct inquiry {
    int socket;
    void (*say)(mscc_text *text);
} inquiry;

static int being_answered; /* under the service lock */
static atomic_bool is_copying;

/* The caller frees the text, which is NULL without memory. */
static mscc_text compose(void (*say)(mscc_text *text)) {
    mscc_text text = {.length = PACKET_BYTES};
    do {
        free(text.at);
        text = (mscc_text){malloc(2 * text.length), 2 * text.length, 0};
        mscc_lock();
        if (text.at) say(&text);
        mscc_unlock();
    } while (text.length >= text.capacity);
    return text;
}

static void send_all(int socket, const char *at, const char *end) {
    while (at < end && poll(&(struct pollfd){socket, POLLOUT, 0}, 1, READER_TAKES_MS) > 0) {
        const size_t bytes = MSCC_MIN_OF((size_t)(end - at), (size_t)PACKET_BYTES);
        const ssize_t sent = send(socket, at, bytes, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0 && errno != EAGAIN) return;
        if (sent > 0) at += sent;
    }
}

/* A CUDA call may block for as long as the job hangs. So the answer has the GPUs' tallies as they
 * were, and only the next one has what is copied here. */
static void *answer(void *argument) {
    inquiry *self = argument;
    const mscc_text text = compose(self->say);
    if (text.at) send_all(self->socket, text.at, text.at + text.length);
    free(text.at);
    mscc_lock();
    mscc_socket_close(self->socket);
    being_answered--;
    mscc_unlock();
    free(self);
    if (atomic_exchange(&is_copying, true)) return NULL;
    mscc_cuda_copy_tallies(false);
    is_copying = false;
    return NULL;
}

void mscc_on_inquiry(const mscc_message *message, int socket) {
    const char *subject = message->inquiry.subject;
    const size_t size = sizeof message->inquiry.subject;
    const inquiry asked = {socket, strncmp(subject, "report", size) == 0    ? mscc_say_report
                                   : strncmp(subject, "members", size) == 0 ? mscc_say_members
                                                                            : NULL};
    inquiry *self = asked.say && being_answered < MOST_AT_ONCE ? malloc(sizeof *self) : NULL;
    pthread_t thread;
    if (self) *self = asked;
    if (self && mscc_thread_start(&thread, "mscc-status", answer, self) == MSCC_OK) {
        pthread_detach(thread);
        being_answered++;
    } else {
        free(self);
        mscc_socket_close(socket);
    }
}

void mscc_inquiries_on_fork(void) {
    being_answered = 0;
    is_copying = false;
}

size_t mscc_process_report(char *buffer, size_t capacity) {
    mscc_text text = {.capacity = buffer ? capacity : 0};
    text.at = buffer;
    mscc_cuda_copy_tallies(true);
    mscc_lock();
    mscc_say_report(&text);
    mscc_unlock();
    return text.length;
}
