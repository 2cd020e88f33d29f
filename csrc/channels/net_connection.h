/* A user's connection over a network, which the communicator's proxy drives.
 *
 * Each direction is a ring of slots in host memory, mirrored at the other end by puts. A writer
 * fills slots; the receiver checks each against the memory that is registered there, delivers it,
 * and sends back a count. So any memory can be reached. With GPUDirect at both ends, a write from
 * GPU to GPU is one put that takes no slot. */
#pragma once

#include "channels/objects.h"

typedef struct mscc_net_connection mscc_net_connection;

/* What one end tells the other. */
typedef struct mscc_net_connection_handle {
    mscc_address service;
    mscc_conn_handle sending, receiving;
} mscc_net_connection_handle;

/* Sets the connection's `net_connection` even if it fails. */
mscc_status mscc_net_connection_open(mscc_connection *connection, mscc_net_connection_handle *own);
mscc_status mscc_net_connection_connect(mscc_net_connection *self,
                                        const mscc_net_connection_handle *theirs);

/* These three are under the connection's lock. The second stores a word, after all writes. */
mscc_status mscc_net_connection_write(mscc_net_connection *self, const mscc_memory *to,
                                      uint64_t to_offset, mscc_memory *from, uint64_t from_offset,
                                      uint64_t bytes);
mscc_status mscc_net_connection_signal(mscc_net_connection *self, const mscc_memory *states,
                                       uint32_t index, uint64_t value);
mscc_status mscc_net_connection_flush(mscc_net_connection *self);

/* Waits until no connection of the communicator reads `region` any more. */
void mscc_net_connections_release_source(mscc_comm *comm, mscc_proxy *proxy,
                                         const mscc_region *region);

/* First waits until the peer has all that was sent. Accepts NULL. */
void mscc_net_connection_close(mscc_net_connection *self);
