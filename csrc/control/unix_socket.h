/* Datagram connections between the processes of a node. The sockets have abstract names, so they
 * leave no file behind. None of these functions waits. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "mscc.h"

/* Equal for processes that can reach each other's sockets: same boot, same network namespace. */
uint64_t mscc_socket_node(void);

mscc_status mscc_socket_listen(uint64_t name, int *listener);

/* A connection and who made it, or -1 with errno set: to EAGAIN if nobody is waiting. */
int mscc_socket_accept(int listener, pid_t *process);

bool mscc_socket_is_from_own_user(int connection);

/* MSCC_ERR_PEER if nobody listens under `name`; MSCC_ERR_TIMEOUT if their queue is full. */
mscc_status mscc_socket_connect(uint64_t name, int *connection);

/* As send and recv, with a descriptor, or -1, beside the bytes. A datagram that does not fit is
 * reported at its full length. */
ssize_t mscc_socket_send(int connection, const void *bytes, size_t size, int descriptor);
ssize_t mscc_socket_receive(int connection, void *bytes, size_t capacity, int *descriptor);

/* A connection that the service thread does not hold itself, but that a forked child must close
 * too. These three are under the service lock. The first closes the socket if it fails. */
mscc_status mscc_socket_keep(int connection);
void mscc_socket_close(int connection);
void mscc_socket_close_all(void);
