/* What the parts of the libfabric net share. */
#pragma once

#include "transport/net/libfabric/library.h"
#include "transport/net/rdma/provider.h"

#ifdef MSCC_WITH_LIBFABRIC
/* A port is one of libfabric's domains. */
typedef struct mscc_fi_port {
    mscc_nic_port common; /* first, so that each converts to the other */
    struct fi_info *info;
} mscc_fi_port;

extern const mscc_rdma_provider mscc_libfabric_provider;
#endif
