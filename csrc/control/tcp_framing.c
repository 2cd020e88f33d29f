#include "control/tcp_framing.h"

#include <string.h>
#include <sys/socket.h>

ssize_t mscc_stream_send(int connection, mscc_stream *stream, const mscc_message *message,
                         bool more) {
    const size_t size = mscc_message_size((mscc_kind)message->kind);
    while (stream->sent < size) {
        const ssize_t sent =
            send(connection, (const char *)message + stream->sent, size - stream->sent,
                 MSG_NOSIGNAL | (more ? MSG_MORE : 0) | MSG_DONTWAIT);
        if (sent < 0) return -1;
        stream->sent += (size_t)sent;
    }
    stream->sent = 0;
    return (ssize_t)size;
}

static size_t expected_of(const mscc_stream *stream) {
    const mscc_message *header = &stream->partial;
    const size_t header_bytes = offsetof(mscc_message, hello);
    const bool known = stream->received >= header_bytes &&
                       header->version == MSCC_PROTOCOL_VERSION && header->kind < MSCC_KINDS;
    return known ? mscc_message_size((mscc_kind)header->kind) : header_bytes;
}

ssize_t mscc_stream_receive(int connection, mscc_stream *stream, mscc_message *message) {
    while (stream->received < expected_of(stream)) {
        const ssize_t size = recv(connection, (char *)&stream->partial + stream->received,
                                  expected_of(stream) - stream->received, MSG_DONTWAIT);
        if (size <= 0) return size;
        stream->received += (size_t)size;
    }
    const size_t size = stream->received;
    memcpy(message, &stream->partial, size);
    stream->received = 0;
    return (ssize_t)size;
}
