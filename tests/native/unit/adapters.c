/* Prints what the verbs net would choose on a node whose sysfs is made up.
 *
 *   adapters SYSFS port GPU LOCAL_RANK DEVICE...   the device; GPU is "host" for none
 *   adapters SYSFS gid DEVICE ADDRESS...           the index of the address */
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
    const mscc_pci_path pci = mscc_pci_path_of_gpu(sysfs, strcmp(gpu, "host") == 0 ? NULL : gpu);
    printf("%s\n", devices[mscc_choose_port(candidates, count, &pci, local_rank)]);
}

static void print_gid(const char *sysfs, const char *device, char **addresses) {
    mscc_gid_kind best = MSCC_GID_NONE;
    int chosen = -1;
    for (int index = 0; addresses[index]; index++) {
        uint8_t gid[16];
        CHECK(inet_pton(AF_INET6, addresses[index], gid) == 1);
        const mscc_gid_kind kind = mscc_roce_kind(sysfs, device, 1, index, gid);
        if (kind <= best) continue;
        best = kind;
        chosen = index;
    }
    printf("%d\n", chosen);
}

int main(int argc, char **argv) {
    CHECK(argc >= 5);
    if (strcmp(argv[2], "gid") == 0) {
        print_gid(argv[1], argv[3], argv + 4);
    } else {
        CHECK(argc >= 6);
        print_port(argv[1], argv[3], (uint32_t)number_argument(argv, 4), argv + 5);
    }
    return 0;
}
