/* Which port, and which of its addresses, a rank should use. Nothing here needs libibverbs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/pci.h"

typedef struct mscc_candidate {
    mscc_pci_path pci;
    bool infiniband;
    long gigabits; /* per second, or 0 if it does not say */
} mscc_candidate;

/* `sysfs` is "/sys" outside tests. */
mscc_candidate mscc_candidate_at(const char *sysfs, const char *device, int port);

/* The position of the best of at least one candidate. */
size_t mscc_choose_port(const mscc_candidate *candidates, size_t count, const mscc_pci_path *gpu,
                        uint32_t local_rank);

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

/* The kind of `gid`, which fills entry `index` of an Ethernet port. */
mscc_gid_kind mscc_roce_kind(const char *sysfs, const char *device, int port, int index,
                             const uint8_t gid[16]);
