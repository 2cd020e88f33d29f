#include "transport/net/verbs/gid_choice.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/pci.h"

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
