/* Prints what the verbs net would choose on a node whose sysfs is made up.
 *
 *   adapters SYSFS port GPU LOCAL_RANK DEVICE...   the device; GPU is "host" for none
 *   adapters SYSFS gid DEVICE LIKED ADDRESS...     the index of the address; LIKED is 4, 6 or a
 * range */
#include <arpa/inet.h>
#include <string.h>

#include "check.h"
#include "transport/net/verbs/device_select.h"

static void print_port(const char *sysfs, const char *gpu, uint32_t local_rank, char **devices) {
    mscc_candidate candidates[16];
    size_t count = 0;
    for (; count < 16 && devices[count]; count++) {
        candidates[count] = mscc_candidate_at(sysfs, devices[count], 1);
    }
    if (strcmp(gpu, "host") == 0) gpu = NULL;
    const mscc_pci_path pci = mscc_pci_path_of_gpu(sysfs, gpu);
    printf(
        "%s\n",
        devices[mscc_choose_port(candidates, count, &pci, mscc_turn_of(sysfs, gpu, local_rank))]);
}

static void print_gid(const char *sysfs, const char *device, const char *liked, char **addresses) {
    mscc_gid_preference preference = {.ipv6 = strcmp(liked, "6") == 0};
    if (strlen(liked) > 1 && !mscc_parse_gid_range(liked, &preference)) return (void)puts("bad");
    int best = 0, chosen = -1;
    for (int index = 0; addresses[index]; index++) {
        uint8_t gid[16];
        CHECK(inet_pton(AF_INET6, addresses[index], gid) == 1);
        const mscc_gid_kind kind = mscc_roce_kind(sysfs, device, 1, index, gid);
        const int merit = mscc_roce_merit(kind, gid, &preference);
        if (merit <= best) continue;
        best = merit;
        chosen = index;
    }
    printf("%d\n", chosen);
}

int main(int argc, char **argv) {
    CHECK(argc >= 5);
    if (strcmp(argv[2], "gid") == 0) {
        print_gid(argv[1], argv[3], argv[4], argv + 5);
    } else {
        CHECK(argc >= 6);
        print_port(argv[1], argv[3], (uint32_t)number_argument(argv, 4), argv + 5);
    }
    return 0;
}
