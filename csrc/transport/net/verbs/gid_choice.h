/* Which of a port's addresses a rank should use. Nothing here needs libibverbs. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* In rising order of preference on Ethernet. Both ends of a connection need the same protocol. */
typedef enum mscc_gid_kind {
    MSCC_GID_NONE,
    MSCC_GID_INFINIBAND,
    MSCC_GID_ROCE_1,
    MSCC_GID_LINK_LOCAL_IPV6,
    MSCC_GID_LINK_LOCAL_IPV4,
    MSCC_GID_IPV6,
    MSCC_GID_IPV4,
} mscc_gid_kind;

/* The kind of `gid`, which fills entry `index` of an Ethernet port. `sysfs` is "/sys" outside
 * tests. */
mscc_gid_kind mscc_roce_kind(const char *sysfs, const char *device, int port, int index,
                             const uint8_t gid[16]);

typedef struct mscc_gid_preference {
    bool ipv6;
    uint8_t prefix[16]; /* of a range, as a GID */
    int prefix_bits;    /* 0 without one */
} mscc_gid_preference;

/* Sets the prefix from text such as "10.1.0.0/16" or "2001:db8::/32". */
bool mscc_parse_gid_range(const char *text, mscc_gid_preference *preference);

/* Higher for the better GID of a RoCE port, and above 0. */
int mscc_roce_merit(mscc_gid_kind kind, const uint8_t gid[16],
                    const mscc_gid_preference *preference);
