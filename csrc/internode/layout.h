/* The memory of collectives over several nodes. Apart from `node_bytes`, it is the same on all
 * ranks. */
#pragma once

#include "kernels/args/pipeline.h"
#include "select/topology.h"

enum {
    MSCC_SMALL_BYTES = 16 << 10, /* a vector of at most this size is not split */
    MSCC_LEAST_PIECE = 16,       /* an element of any size */
};

typedef struct mscc_net_layout {
    uint32_t in_flight;   /* chunks */
    uint32_t share_bytes; /* the most that a rail rank has of a chunk */

    /* The staging buffer: headers, twice `in_flight` slots, and the room of plans. A slot has a
     * share, and then the terms that the levels' members send. An all-to-all takes the slots for
     * its pair buffers. */
    uint32_t slots_at, slot_bytes;
    uint32_t plans_at, plans_bytes;
    size_t bytes;
    size_t words; /* the teams', and one for the proxy */

    /* In the staging area of each rank's scratch: the slots of the node's two exchanges, and from
     * `sums_at` on a share for each chunk in flight. */
    uint32_t sums_at;
    size_t node_bytes;
} mscc_net_layout;

/* `staging_bytes` is MSCC_STAGING_BYTES, which only GPUs go by. */
mscc_net_layout mscc_lay_out_net(const mscc_nodes *nodes, mscc_engine engine, size_t staging_bytes);
