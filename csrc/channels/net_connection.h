/* A connection over a network. Each direction is a ring of slots in host memory, of which a wire
 * keeps a copy at the other end. A writer fills slots; a thread of the receiver checks each against
 * the memory that is registered there, delivers it, and sends back a count. So any memory can be
 * reached, and a peer can write to nothing else. */
#pragma once

#include "channels/objects.h"

typedef struct mscc_pipe mscc_pipe;

/* What one end tells the other. */
typedef struct mscc_pipe_card {
    mscc_address service;
    mscc_wire_card sending, receiving;
} mscc_pipe_card;

/* Sets the connection's `pipe` even if it fails. */
mscc_status mscc_pipe_open(mscc_connection *connection, mscc_pipe_card *own);
mscc_status mscc_pipe_connect(mscc_pipe *pipe, const mscc_pipe_card *theirs);

/* These three are under the connection's lock. The second stores a word, after all writes. */
mscc_status mscc_pipe_write(mscc_pipe *pipe, const mscc_memory *to, uint64_t to_offset,
                            const mscc_memory *from, uint64_t from_offset, uint64_t bytes);
mscc_status mscc_pipe_signal(mscc_pipe *pipe, const mscc_memory *cells, uint32_t index,
                             uint64_t value);
mscc_status mscc_pipe_flush(mscc_pipe *pipe);

/* First waits until the peer has all that was sent. Accepts NULL. */
void mscc_pipe_close(mscc_pipe *pipe);
