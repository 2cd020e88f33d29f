#include "transport/net/verbs/device_select.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/text.h"

#define PATH(...) mscc_say(MSCC_TEXT(PATH_MAX), __VA_ARGS__)

typedef struct line {
    char text[32];
} line;

static line first_line(const char *path, line otherwise) {
    FILE *file = fopen(path, "re");
    if (!file) return otherwise;
    line found;
    if (!fgets(found.text, sizeof found.text, file)) found = otherwise;
    fclose(file);
    return found;
}

static mscc_pci_path pci_path_of(const char *link) {
    mscc_pci_path pci = {"", -1};
    char path[PATH_MAX];
    if (!realpath(link, path)) return pci;
    const char *devices = strstr(path, "/devices/");
    const char *root = devices ? strstr(devices, "/pci") : NULL;
    if (root) mscc_say(&(mscc_text){pci.path, sizeof pci.path, 0}, "%s/", root + 1);
    const line node = first_line(PATH("%s/numa_node", path), (line){"-1"});
    pci.numa_node = (int)strtol(node.text, NULL, 10);
    return pci;
}

mscc_pci_path mscc_pci_path_of_gpu(const char *sysfs, const char *address) {
    if (!address) return (mscc_pci_path){"", -1};
    char lower[32] = "";
    for (size_t i = 0; address[i] && i + 1 < sizeof lower; i++) {
        lower[i] = (char)tolower((unsigned char)address[i]);
    }
    return pci_path_of(PATH("%s/bus/pci/devices/%s", sysfs, lower));
}

mscc_candidate mscc_candidate_at(const char *sysfs, const char *device, int port) {
    const char *folder = PATH("%s/class/infiniband/%s", sysfs, device);
    const line layer = first_line(PATH("%s/ports/%d/link_layer", folder, port), (line){""});
    const line rate = first_line(PATH("%s/ports/%d/rate", folder, port), (line){"0"});
    return (mscc_candidate){.pci = pci_path_of(PATH("%s/device", folder)),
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
    const line type = first_line(
        PATH("%s/class/infiniband/%s/ports/%d/gid_attrs/types/%d", sysfs, device, port, index),
        (line){""});
    if (!strstr(type.text, "v2")) return MSCC_GID_ROCE_1;
    if (memcmp(gid, ipv4_prefix, sizeof ipv4_prefix) != 0) {
        return link_local ? MSCC_GID_LINK_LOCAL_IPV6 : MSCC_GID_IPV6;
    }
    return gid[12] == 169 && gid[13] == 254 ? MSCC_GID_LINK_LOCAL_IPV4 : MSCC_GID_IPV4;
}
