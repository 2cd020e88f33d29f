/* Conversions between endpoints and the kernel's socket addresses. */
#pragma once

#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>

#include "transport/net/endpoint.h"

typedef union mscc_socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} mscc_socket_address;

enum { MSCC_IPV4_AT = 12 }; /* where an endpoint's `ip` holds an IPv4 address */

static inline bool mscc_ip_equal(mscc_endpoint first, mscc_endpoint second) {
    return memcmp(first.ip, second.ip, sizeof first.ip) == 0;
}

static inline bool mscc_ip_is_none(mscc_endpoint at) {
    return mscc_ip_equal(at, (mscc_endpoint){0});
}

static inline bool mscc_ip_is_v4(mscc_endpoint at) {
    static const unsigned char prefix[MSCC_IPV4_AT] = {[10] = 0xff, [11] = 0xff};
    return memcmp(at.ip, prefix, sizeof prefix) == 0;
}

static inline bool mscc_ip_is_loopback(mscc_endpoint at) {
    if (mscc_ip_is_v4(at)) return at.ip[MSCC_IPV4_AT] == 127;
    return mscc_ip_equal(at, (mscc_endpoint){.ip[15] = 1});
}

static inline bool mscc_ip_is_link_local(mscc_endpoint at) {
    if (mscc_ip_is_v4(at)) return at.ip[MSCC_IPV4_AT] == 169 && at.ip[MSCC_IPV4_AT + 1] == 254;
    return at.ip[0] == 0xfe && (at.ip[1] & 0xc0) == 0x80;
}

/* All zero for NULL, and for families other than IPv4 and IPv6. */
static inline mscc_endpoint mscc_endpoint_of(const struct sockaddr *address) {
    mscc_endpoint at = {0};
    mscc_socket_address copy;
    if (address && address->sa_family == AF_INET) {
        memcpy(&copy.v4, address, sizeof copy.v4);
        at.ip[10] = at.ip[11] = 0xff;
        memcpy(at.ip + MSCC_IPV4_AT, &copy.v4.sin_addr, sizeof copy.v4.sin_addr);
        at.port = ntohs(copy.v4.sin_port);
    } else if (address && address->sa_family == AF_INET6) {
        memcpy(&copy.v6, address, sizeof copy.v6);
        memcpy(at.ip, &copy.v6.sin6_addr, sizeof at.ip);
        at.port = ntohs(copy.v6.sin6_port);
    }
    return at;
}
