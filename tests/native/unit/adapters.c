/* Prints what the verbs net would choose on a node whose sysfs is made up.
 *
 *   adapters SYSFS port GPU LOCAL_RANK DEVICE...   the devices, joined by +; GPU is "host" for none
 *   adapters SYSFS direct GPU COHERENT DEVICE      "yes", or why GPUDirect is not tried
 *   adapters SYSFS gid DEVICE LIKED ADDRESS...     the address's index; LIKED is 4, 6 or a range */
#include <arpa/inet.h>
#include <string.h>

#include "check.h"
#include "transport/net/verbs/gid_choice.h"
#include "transport/net/verbs/verbs.h"

static mscc_settings settings;

static void print_ports(const char *sysfs, const char *gpu, uint32_t local_rank, char **devices) {
    static mscc_nic_port ports[32];
    const mscc_nic_port *usable[32], *chosen[MSCC_MOST_PORTS];
    size_t count = 0;
    for (; count < 32 && devices[count]; count++) {
        ports[count] = mscc_describe_verbs_port(sysfs, devices[count], 1);
        usable[count] = &ports[count];
    }
    const mscc_nic_hints hints = {.gpu = strcmp(gpu, "host") == 0 ? NULL : gpu,
                                  .local_rank = local_rank,
                                  .settings = &settings};
    uint32_t taken = 0;
    OK(mscc_choose_ports(sysfs, hints, usable, count, chosen, &taken));
    for (uint32_t i = 0; i < taken; i++) printf("%s%s", i ? "+" : "", devices[chosen[i] - ports]);
}

static void print_gpudirect(const char *sysfs, const char *gpu, bool is_coherent,
                            const char *device) {
    const mscc_nic_port port = mscc_describe_verbs_port(sysfs, device, 1);
    const mscc_nic nic = {.port_count = 1, .ports = {&port}};
    const mscc_pci_path pci = mscc_pci_path_at(sysfs, gpu);
    const mscc_status status = mscc_check_gpudirect_distance(&nic, &pci, is_coherent, &settings);
    puts(status == MSCC_OK ? "yes" : mscc_last_error());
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
    CHECK(argc >= 6);
    OK(mscc_settings_read(NULL, &settings));
    if (strcmp(argv[2], "gid") == 0) {
        print_gid(argv[1], argv[3], argv[4], argv + 5);
    } else if (strcmp(argv[2], "direct") == 0) {
        print_gpudirect(argv[1], argv[3], number_argument(argv, 4) != 0, argv[5]);
    } else {
        print_ports(argv[1], argv[3], (uint32_t)number_argument(argv, 4), argv + 5);
    }
    return 0;
}
