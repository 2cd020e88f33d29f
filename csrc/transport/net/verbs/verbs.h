/* The verbs net, as far as it needs no libibverbs. */
#pragma once

#include "transport/net/rdma/provider.h"

/* What sysfs says of a port. `sysfs` is "/sys" outside tests. */
mscc_nic_port mscc_describe_verbs_port(const char *sysfs, const char *device, int number);

mscc_status mscc_verbs_choose_nic(mscc_nic_hints hints, const mscc_nic **nic);

extern const mscc_rdma_provider mscc_verbs_provider;
