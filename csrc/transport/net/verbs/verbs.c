#include "transport/net/verbs/verbs.h"

#include <stdlib.h>
#include <string.h>

#include "transport/net/verbs/library.h"

mscc_nic_port mscc_describe_verbs_port(const char *sysfs, const char *device, int number) {
    const char *folder = MSCC_PATH("%s/class/infiniband/%s", sysfs, device);
    const mscc_line layer =
        mscc_first_line(MSCC_PATH("%s/ports/%d/link_layer", folder, number), (mscc_line){""});
    const mscc_line rate =
        mscc_first_line(MSCC_PATH("%s/ports/%d/rate", folder, number), (mscc_line){"0"});
    mscc_nic_port port = {
        .pci = mscc_true_place(mscc_pci_path_of(sysfs, MSCC_PATH("%s/device", folder))),
        .infiniband = strstr(layer.text, "InfiniBand") != NULL,
        .gigabits = strtol(rate.text, NULL, 10)};
    mscc_say(&(mscc_text){port.name, sizeof port.name, 0}, "%s:%d", device, number);
    return port;
}

/* EFA's devices are listed there too, but they are for libfabric. */
static bool has_adapter(void) {
    return mscc_count_matches("/sys/class/infiniband/*") > mscc_count_matches(MSCC_EFA_DEVICES);
}

#ifndef MSCC_WITH_VERBS
mscc_status mscc_verbs_choose_nic(mscc_nic_hints hints, const mscc_nic **nic) {
    (void)hints, (void)nic;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "libmscc was built without <infiniband/verbs.h>; install libibverbs-dev (or "
                     "rdma-core-devel), and then torch_mscc again");
}
#endif

const mscc_net mscc_verbs = {.name = "verbs",
                             .has_adapter = has_adapter,
                             .choose_nic = mscc_verbs_choose_nic,
                             MSCC_RDMA_FUNCTIONS};
