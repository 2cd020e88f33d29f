/* A port may be up and have an address, and still reach no other node: RoCE may not be routed, or
 * a firewall may drop it. So before `auto` relies on a net, each rank sends data to its rail peers,
 * and checks what they send. */
#pragma once

#include "internode/internode.h"

typedef struct mscc_path_verdict {
    char failure[400]; /* or "" */
    int peer;          /* that it is about, or -1 */
} mscc_path_verdict;

/* Fails only if the group has. Under the service lock, which it releases meanwhile. */
mscc_status mscc_test_paths(mscc_comm *comm, const mscc_net *net, const mscc_nic *nic,
                            mscc_path_verdict *verdict);
