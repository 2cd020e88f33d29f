/* Messages on a TCP connection. They have no length prefix: the header gives the size. */
#pragma once

#include <sys/types.h>

#include "control/message.h"

typedef struct mscc_stream {
    size_t sent, received; /* of the message that is under way in each direction */
    mscc_message partial;
} mscc_stream;

/* As mscc_socket_send. After EAGAIN a part may have gone, so the same message must come next.
 * With `more`, TCP waits for the following one. */
ssize_t mscc_stream_send(int connection, mscc_stream *stream, const mscc_message *message,
                         bool more);

/* As mscc_socket_receive. It reads no byte beyond the message, and none behind a header that is not
 * one of ours, which it reports as a message of that size. */
ssize_t mscc_stream_receive(int connection, mscc_stream *stream, mscc_message *message);
