#include "transport/net/verbs/device_select.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"

mscc_candidate mscc_candidate_at(const char *sysfs, const char *device, int port) {
    const char *folder = MSCC_PATH("%s/class/infiniband/%s", sysfs, device);
    const mscc_line layer =
        mscc_first_line(MSCC_PATH("%s/ports/%d/link_layer", folder, port), (mscc_line){""});
    const mscc_line rate =
        mscc_first_line(MSCC_PATH("%s/ports/%d/rate", folder, port), (mscc_line){"0"});
    return (mscc_candidate){.pci = mscc_pci_path_of(sysfs, MSCC_PATH("%s/device", folder)),
                            .infiniband = strstr(layer.text, "InfiniBand") != NULL,
                            .gigabits = strtol(rate.text, NULL, 10)};
}

/* Every PCI bridge above both devices counts, and a shared NUMA node counts for less than one. */
static long nearness(const mscc_pci_path *one, const mscc_pci_path *other) {
    long shared = 0;
    for (size_t i = 0; one->path[i] && one->path[i] == other->path[i]; i++) {
        shared += one->path[i] == '/';
    }
    return 2 * shared + (one->numa_node >= 0 && one->numa_node == other->numa_node);
}

/* A node's other ports, for storage or management, often lead to another fabric, where ranks would
 * not find each other. So nearness only decides among ports of the node's best kind: InfiniBand
 * before Ethernet, and at least half as fast as the fastest. */
static long merit(const mscc_candidate *port, const mscc_candidate *best_kind,
                  const mscc_pci_path *gpu) {
    if (port->infiniband != best_kind->infiniband) return -1;
    if (2 * port->gigabits < best_kind->gigabits) return -1;
    return 2 * nearness(&port->pci, gpu) + (port->gigabits == best_kind->gigabits);
}

size_t mscc_choose_port(const mscc_candidate *candidates, size_t count, const mscc_pci_path *gpu,
                        uint32_t local_rank) {
    const mscc_candidate *kind = candidates;
    for (const mscc_candidate *port = candidates; port < candidates + count; port++) {
        const bool alike = port->infiniband == kind->infiniband;
        if (alike ? port->gigabits > kind->gigabits : port->infiniband) kind = port;
    }
    long best = merit(candidates, kind, gpu);
    size_t equals = 1;
    for (size_t i = 1; i < count; i++) {
        const long found = merit(&candidates[i], kind, gpu);
        equals = found > best ? 1 : equals + (found == best);
        best = MSCC_MAX_OF(best, found);
    }
    size_t turn = local_rank % equals, at = 0;
    while (merit(&candidates[at], kind, gpu) != best || turn-- > 0) at++;
    return at;
}

/* ibv_query_gid_ex tells the version too, but only from rdma-core 32 on. */
mscc_gid_kind mscc_roce_kind(const char *sysfs, const char *device, int port, int index,
                             const uint8_t gid[16]) {
    static const uint8_t ipv4_prefix[12] = {[10] = 0xff, 0xff};
    const bool link_local = gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
    const mscc_line type = mscc_first_line(
        MSCC_PATH("%s/class/infiniband/%s/ports/%d/gid_attrs/types/%d", sysfs, device, port, index),
        (mscc_line){""});
    if (!strstr(type.text, "v2")) return MSCC_GID_ROCE_1;
    if (memcmp(gid, ipv4_prefix, sizeof ipv4_prefix) != 0) {
        return link_local ? MSCC_GID_LINK_LOCAL_IPV6 : MSCC_GID_IPV6;
    }
    return gid[12] == 169 && gid[13] == 254 ? MSCC_GID_LINK_LOCAL_IPV4 : MSCC_GID_IPV4;
}
