/* The verbs net of a build without rdma-core's header. It has no adapter, and so gets no
 * region and no connection. */
#include "transport/net/net.h"
#include "transport/net/verbs/device_select.h"
#include "transport/net/verbs/library.h"

#ifndef MSCC_WITH_VERBS
static mscc_status choose_nic(mscc_nic_hints hints, const mscc_nic **nic) {
    (void)hints, (void)nic;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "libmscc was built without <infiniband/verbs.h>; install libibverbs-dev (or "
                     "rdma-core-devel), and then torch_mscc again");
}

static void dereg_mr(mscc_region *region) {
    (void)region;
}

static void close_conn(mscc_net_conn *conn) {
    (void)conn;
}

const mscc_net mscc_verbs = {
    .name = "verbs",
    .has_adapter = mscc_has_verbs_device,
    .choose_nic = choose_nic,
    .dereg_mr = dereg_mr,
    .close = close_conn,
};
#endif
