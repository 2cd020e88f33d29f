/* Trying an RDMA net with data before relying on it: a known pattern goes over connections of its
 * own, through a completion queue of its own. */
#pragma once

#include "transport/mem/transport.h"
#include "transport/net/net.h"

/* A put for each path of a connection, and each of several packets. */
enum { MSCC_TRIAL_PUTS = 8, MSCC_TRIAL_BYTES = MSCC_TRIAL_PUTS * (8 << 10) };

/* Its region has the pattern, and then slots to receive it in, each with a word. */
typedef struct mscc_trial {
    const mscc_net *net;
    mscc_cq cq;
    mscc_segment segment;
    mscc_region region;
} mscc_trial;

/* Both directions between two ends. They are zeroed at first. */
typedef struct mscc_trial_pair {
    mscc_net_conn out, in;
    mscc_conn_handle out_handle, in_handle;
    mscc_put puts[MSCC_TRIAL_PUTS];
} mscc_trial_pair;

/* Closing comes after that of its pairs, and is due even after a failure. */
mscc_status mscc_trial_open(mscc_trial *trial, const mscc_net *net, const mscc_nic *nic,
                            uint32_t slots);
void mscc_trial_close(mscc_trial *trial);

/* `from` and `to` are the trial's region, or others of its completion queue. */
mscc_status mscc_trial_open_pair(const mscc_trial *trial, const mscc_region *from,
                                 const mscc_region *to, mscc_trial_pair *pair);
void mscc_trial_close_pair(const mscc_trial *trial, mscc_trial_pair *pair);

/* Queues the pattern, which lies at offset `from`, for a slot at the other end. */
void mscc_trial_send(mscc_trial_pair *pair, uint64_t from, uint32_t slot);

/* Reads completions. If there are none, it waits up to `milliseconds` for some. */
void mscc_trial_poll(mscc_trial *trial, int milliseconds);

/* Done once the pair's puts have finished and `slot` has the pattern. Fails at `deadline`. */
mscc_status mscc_trial_advance(const mscc_trial *trial, mscc_trial_pair *pair, uint32_t slot,
                               int64_t deadline, bool *is_done);

/* Copies GPU memory to the host, without the adapter. */
typedef mscc_status (*mscc_gpu_reader)(const void *context, void *to, const void *from,
                                       size_t bytes);

/* An IOMMU or PCIe ACS may let an adapter register a GPU's memory, and then send its writes
 * elsewhere. So the adapter writes to `on_gpu`, which is unregistered and holds twice
 * MSCC_TRIAL_BYTES, `read` checks that, and the adapter reads it back. */
mscc_status mscc_test_gpudirect(const mscc_net *net, const mscc_nic *nic, mscc_region on_gpu,
                                mscc_gpu_reader read, const void *context);
