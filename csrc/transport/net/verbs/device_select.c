#include "transport/net/verbs/device_select.h"

#include <arpa/inet.h>
#include <glob.h>
#include <stdio.h>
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

bool mscc_has_verbs_device(void) {
    glob_t devices;
    const bool found = glob("/sys/class/infiniband/*", 0, NULL, &devices) == 0;
    globfree(&devices);
    return found;
}

static bool is_nvidia_gpu(const char *folder) {
    const mscc_line vendor = mscc_first_line(MSCC_PATH("%s/vendor", folder), (mscc_line){""});
    const mscc_line class = mscc_first_line(MSCC_PATH("%s/class", folder), (mscc_line){""});
    return strtol(vendor.text, NULL, 16) == 0x10de && strtol(class.text, NULL, 16) >> 16 == 3;
}

uint32_t mscc_turn_of(const char *sysfs, const char *gpu, uint32_t otherwise) {
    if (!gpu) return otherwise;
    glob_t devices;
    uint32_t turn = otherwise, before = 0;
    const bool found = glob(MSCC_PATH("%s/bus/pci/devices/*", sysfs), 0, NULL, &devices) == 0;
    for (size_t i = 0; found && i < devices.gl_pathc; i++) {
        if (strcasecmp(strrchr(devices.gl_pathv[i], '/') + 1, gpu) == 0) turn = before;
        before += is_nvidia_gpu(devices.gl_pathv[i]);
    }
    globfree(&devices);
    return turn;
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
                        uint32_t turn) {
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
    size_t skipped = turn % equals, at = 0;
    while (merit(&candidates[at], kind, gpu) != best || skipped-- > 0) at++;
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

bool mscc_parse_gid_range(const char *text, mscc_gid_preference *preference) {
    char address[INET6_ADDRSTRLEN], length[4], more;
    if (sscanf(text, " %45[^/ ] / %3[0-9] %c", address, length, &more) != 2) return false;
    uint8_t prefix[16] = {[10] = 0xff, 0xff};
    const bool is_ipv4 = inet_pton(AF_INET, address, prefix + 12) == 1;
    const long bits = strtol(length, NULL, 10) + (is_ipv4 ? 96 : 0);
    if (bits > 128 || (!is_ipv4 && inet_pton(AF_INET6, address, prefix) != 1)) return false;
    memcpy(preference->prefix, prefix, sizeof prefix);
    preference->prefix_bits = (int)bits;
    return true;
}

int mscc_roce_merit(mscc_gid_kind kind, const uint8_t gid[16],
                    const mscc_gid_preference *preference) {
    enum { IN_FAMILY = MSCC_GID_IPV4 + 1, IN_RANGE = 2 * IN_FAMILY };
    bool in_range = kind != MSCC_GID_ROCE_1 && preference->prefix_bits > 0;
    for (int bit = 0; bit < preference->prefix_bits; bit++)
        in_range &= !((gid[bit / 8] ^ preference->prefix[bit / 8]) & 0x80 >> bit % 8);
    return (int)kind + IN_RANGE * in_range +
           IN_FAMILY * (preference->ipv6 && kind == MSCC_GID_IPV6);
}
