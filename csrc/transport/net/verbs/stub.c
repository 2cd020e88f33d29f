/* The verbs net of a build without rdma-core's header. It has no adapter, and so gets no wire. */
#include "transport/net/net.h"
#include "transport/net/verbs/library.h"

#ifndef MSCC_WITH_VERBS
static mscc_status refuse(void) {
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "libmscc was built without <infiniband/verbs.h>; install libibverbs-dev (or "
                     "rdma-core-devel), and then torch_mscc again");
}

static mscc_status choose_nic(mscc_nic_wish wish, const mscc_nic **nic) {
    (void)wish, (void)nic;
    return refuse();
}

static mscc_status enrol(mscc_region *region) {
    (void)region;
    return refuse();
}

static void withdraw(mscc_region *region) {
    (void)region;
}

static void close_wire(mscc_wire *wire) {
    (void)wire;
}

const mscc_net mscc_verbs = {
    .name = "verbs",
    .choose_nic = choose_nic,
    .enrol = enrol,
    .withdraw = withdraw,
    .close = close_wire,
};
#endif
