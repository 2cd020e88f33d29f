#include "transport/net/endpoint.h"

#include <arpa/inet.h>
#include <errno.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "base/status.h"
#include "base/system.h"
#include "transport/net/address.h"

_Static_assert(sizeof(mscc_endpoint) == 20, "an endpoint has no padding");

/* The number of an interface means nothing on another machine, so a link-local address travels
 * without one, and is taken to be on our own link. */
static socklen_t address_of(const mscc_net_interface *iface, mscc_endpoint at,
                            mscc_socket_address *address) {
    memset(address, 0, sizeof *address);
    if (mscc_ip_is_v4(at)) {
        address->v4.sin_family = AF_INET;
        address->v4.sin_port = htons(at.port);
        memcpy(&address->v4.sin_addr, at.ip + MSCC_IPV4_AT, sizeof address->v4.sin_addr);
        return sizeof address->v4;
    }
    address->v6.sin6_family = AF_INET6;
    address->v6.sin6_port = htons(at.port);
    memcpy(&address->v6.sin6_addr, at.ip, sizeof at.ip);
    if (mscc_ip_is_link_local(at)) address->v6.sin6_scope_id = if_nametoindex(iface->interface);
    return sizeof address->v6;
}

static const char *ip_text(mscc_endpoint at, char text[INET6_ADDRSTRLEN]) {
    if (mscc_ip_is_v4(at)) return inet_ntop(AF_INET, at.ip + MSCC_IPV4_AT, text, INET6_ADDRSTRLEN);
    return inet_ntop(AF_INET6, at.ip, text, INET6_ADDRSTRLEN);
}

static void set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

/* Returns -1, and keeps errno. */
static int give_up(int socket) {
    const int code = errno;
    close(socket);
    errno = code;
    return -1;
}

/* Probes keep a firewall from forgetting a connection that is idle. */
static void tune(int socket) {
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 120);
}

static int new_socket(int family) {
    const int made = socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (made >= 0) tune(made);
    return made;
}

static int listen_at(const mscc_net_interface *iface, mscc_endpoint at, uint16_t *port) {
    mscc_socket_address address;
    at.port = 0;
    socklen_t length = address_of(iface, at, &address);
    const int made = new_socket(address.any.sa_family);
    if (made < 0) return -1;
    if (!mscc_ip_is_v4(at)) set_option(made, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(made, &address.any, length) != 0 || listen(made, SOMAXCONN) != 0 ||
        getsockname(made, &address.any, &length) != 0) {
        return give_up(made);
    }
    *port = mscc_endpoint_of(&address.any).port;
    return made;
}

mscc_status mscc_tcp_listen(mscc_net_interface *iface, int *listener) {
    static const mscc_endpoint anywhere = {0}, any_ipv4 = {.ip = {[10] = 0xff, [11] = 0xff}};
    int made = listen_at(iface, iface->named ? iface->own : anywhere, &iface->own.port);
    /* Kernels and sandboxes without IPv6 refuse it in several ways. */
    if (made < 0 && !iface->named && mscc_ip_is_v4(iface->own)) {
        made = listen_at(iface, any_ipv4, &iface->own.port);
    }
    if (made < 0) return mscc_fail_errno("listen for ranks of other nodes");
    *listener = made;
    return MSCC_OK;
}

/* Whether an error of accept concerns only one connection, and not the listener. */
static bool is_passing(int code) {
    return code == EINTR || code == ECONNABORTED || code == ECONNRESET || code == EPROTO ||
           code == ENETDOWN || code == ENETUNREACH || code == EHOSTDOWN || code == EHOSTUNREACH;
}

int mscc_tcp_accept(int listener, uint32_t *origin) {
    /* Without a free descriptor accept fails even if nobody is waiting, so ask first. */
    while (poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) > 0) {
        mscc_socket_address address = {0};
        socklen_t length = sizeof address;
        const int made = accept4(listener, &address.any, &length, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (made < 0 && is_passing(errno)) continue;
        if (made < 0) return -1;
        tune(made);
        char text[INET6_ADDRSTRLEN];
        *origin = (uint32_t)mscc_hash(ip_text(mscc_endpoint_of(&address.any), text));
        return made;
    }
    errno = EAGAIN;
    return -1;
}

static mscc_endpoint destination(const mscc_net_interface *iface, mscc_endpoint to,
                                 bool same_machine) {
    const mscc_endpoint host = iface->rendezvous;
    if (to.at_rendezvous && !same_machine && !mscc_ip_is_none(host) && !mscc_ip_is_loopback(host)) {
        memcpy(to.ip, host.ip, sizeof to.ip);
    }
    return to;
}

const char *mscc_endpoint_text(const mscc_net_interface *iface, mscc_endpoint to, bool same_machine,
                               char text[MSCC_ENDPOINT_TEXT]) {
    char ip[INET6_ADDRSTRLEN];
    to = destination(iface, to, same_machine);
    snprintf(text, MSCC_ENDPOINT_TEXT, mscc_ip_is_v4(to) ? "%s:%d" : "[%s]:%d", ip_text(to, ip),
             to.port);
    return text;
}

static bool bind_to_own(const mscc_net_interface *iface, int socket) {
    mscc_endpoint own = iface->own;
    own.port = 0;
    mscc_socket_address address;
    const socklen_t length = address_of(iface, own, &address);
    /* Lets connect() choose the port, so that one port can serve many peers. */
    set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    return bind(socket, &address.any, length) == 0;
}

static int begin_to_connect(const mscc_net_interface *iface, mscc_endpoint to) {
    mscc_socket_address address;
    const socklen_t length = address_of(iface, to, &address);
    const int made = new_socket(address.any.sa_family);
    if (made < 0) return -1;
    const bool binds = iface->named && mscc_ip_is_v4(iface->own) == mscc_ip_is_v4(to);
    if (binds && !bind_to_own(iface, made)) return give_up(made);
    if (connect(made, &address.any, length) == 0 || errno == EINPROGRESS || errno == EINTR) {
        return made;
    }
    return give_up(made);
}

/* EINVAL is for a socket that is bound to loopback. */
static bool is_lack_of_route(int code) {
    return code == ENETUNREACH || code == EHOSTUNREACH || code == ENETDOWN ||
           code == EADDRNOTAVAIL || code == EAFNOSUPPORT || code == EINVAL;
}

mscc_status mscc_tcp_connect(const mscc_net_interface *iface, mscc_endpoint to, bool same_machine,
                             int *connection) {
    char text[MSCC_ENDPOINT_TEXT], action[128];
    snprintf(action, sizeof action, "connect to %s from interface %s",
             mscc_endpoint_text(iface, to, same_machine, text), iface->interface);
    to = destination(iface, to, same_machine);
    if (mscc_ip_is_none(to) || (mscc_ip_is_loopback(to) && !same_machine)) {
        return mscc_fail(MSCC_ERR_SYSTEM,
                         "cannot %s: the peer is on another machine, and gave no address that "
                         "leads there; check its MASTER_ADDR and MSCC_SOCKET_IFNAME",
                         action);
    }
    const int made = begin_to_connect(iface, to);
    if (made >= 0) {
        *connection = made;
        return MSCC_OK;
    }
    const int code = errno;
    mscc_set_errno_error(action);
    if (!is_lack_of_route(code)) return code == ECONNREFUSED ? MSCC_ERR_PEER : MSCC_ERR_SYSTEM;
    return mscc_fail(MSCC_ERR_SYSTEM,
                     "%s; there is no route, so set MSCC_SOCKET_IFNAME on each node to an "
                     "interface that the others can reach",
                     mscc_last_error());
}
