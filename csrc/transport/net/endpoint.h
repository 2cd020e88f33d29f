/* TCP addresses, the choice of this process's own, and sockets that never block. */
#pragma once

#include <stdbool.h>

#include "mscc.h"

/* It is sent as raw bytes, and has no padding. */
typedef struct mscc_endpoint {
    unsigned char ip[16]; /* IPv4 as ::ffff:a.b.c.d; all zero for none */
    uint16_t port;
    /* The owner runs on the rendezvous host and knows that only by a loopback address. Ranks of
     * other machines put their own address for that host in its place. */
    uint16_t at_rendezvous;
} mscc_endpoint;

/* How this process reaches other nodes. */
typedef struct mscc_net_interface {
    mscc_endpoint own;        /* what peers connect to; the port is 0 until mscc_tcp_listen */
    mscc_endpoint rendezvous; /* as this process resolves it, if it can */
    bool named;               /* MSCC_SOCKET_IFNAME chose it, so sockets are bound to `own` */
    char interface[16];
    int64_t megabits; /* its speed, or 0 if it does not say */
} mscc_net_interface;

/* Takes the first interface that MSCC_SOCKET_IFNAME matches; else the one that routes to
 * `rendezvous_host` (a name or an address; NULL means MASTER_ADDR); else, with no such host, that
 * of the default route, or any that is up, loopback last. May wait for a name server. */
mscc_status mscc_net_interface_find(const char *rendezvous_host, mscc_net_interface *iface);

/* The same, with `list` (from an address string) instead of MSCC_SOCKET_IFNAME. */
mscc_status mscc_net_interface_find_on(const char *list, const char *rendezvous_host,
                                       mscc_net_interface *iface);

/* Listens on a free port, and puts that in `own`. Unless `named`, on all addresses of both
 * families. */
mscc_status mscc_tcp_listen(mscc_net_interface *iface, int *listener);

/* A connection, or -1 with errno set: to EAGAIN if nobody is waiting. `*origin` is a hash of the
 * address that it came from. */
int mscc_tcp_accept(int listener, uint32_t *origin);

/* Begins to connect. A later failure shows in the first send or receive. `same_machine` says that
 * the peer's loopback is ours. MSCC_ERR_PEER if it is refused at once. */
mscc_status mscc_tcp_connect(const mscc_net_interface *iface, mscc_endpoint to, bool same_machine,
                             int *connection);

/* "10.0.0.2:4711" or "[fd00::2]:4711": where mscc_tcp_connect would go. */
enum { MSCC_ENDPOINT_TEXT = 56 };
const char *mscc_endpoint_text(const mscc_net_interface *iface, mscc_endpoint to, bool same_machine,
                               char text[MSCC_ENDPOINT_TEXT]);
