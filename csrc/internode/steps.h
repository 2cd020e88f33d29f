/* A collective over several nodes is a sequence of steps of three kinds: a collective of the node's
 * ranks, an exchange with peers on other nodes, and a repacking. This is what an engine supplies
 * for them, and how their descriptions are put together. */
#pragma once

#include "kernels/args/internode.h"
#include "select/tiling.h"
#include "select/topology.h"

enum {
    MSCC_SMALL_BYTES = 16 << 10, /* every slot of a level holds that much */
    MSCC_LEAST_UNIT = 512,       /* an element of any size for each rank of the fullest unit */
    MSCC_PAIR_NET_BUFFERS = 8,
};

/* The scratch, which is the same on all ranks. Each level has its staging buffers. All-to-all has a
 * few more, which serve each pair in turn. */
typedef struct mscc_net_staging_layout {
    uint32_t unit_bytes; /* what the slots hold for each unit that they serve */
    struct mscc_net_staging_row {
        uint32_t at, slot_bytes;
    } level[MSCC_MOST_LEVELS], pairs, plans; /* the last is one slot, which a plan divides */
    int pair_net_buffers;
    size_t slots_bytes, work_bytes;
} mscc_net_staging_layout;

mscc_net_staging_layout mscc_lay_out_net_buffers(const mscc_nodes *nodes, mscc_engine engine);

typedef struct mscc_step_ops {
    const mscc_nodes *nodes;
    mscc_net_staging_layout layout;
    uint32_t most_teams;
    mscc_state *node_state;
    mscc_net_staging_state *state;
    mscc_status_block *status_block;
    mscc_proxy_port port;
    char *slots, *work;
    uint64_t *words, *waited;

    /* Each runs or enqueues one step. */
    void *engine;
    mscc_status (*within)(void *engine, const mscc_request *request);
    mscc_status (*between)(void *engine, mscc_exchange *exchange);
    mscc_status (*repack)(void *engine, mscc_repacking *repacking);
} mscc_step_ops;

/* What all steps of one collective share. */
typedef struct mscc_internode_op {
    const mscc_step_ops *ops;
    mscc_signature signature;
    mscc_dtype dtype; /* and reduction: of what travels */
    mscc_reduction reduction;
    uint8_t nan; /* the byte that fills outputs after a failure */
    bool headers_sent;
} mscc_internode_op;

/* Runs `request` on this node, under the signature of `net_op`. The caller sets only the operation,
 * its ranges and its own arguments (root, reduction). */
mscc_status mscc_step_within(mscc_internode_op *net_op, mscc_request *request);

/* An exchange of `count` members that carries nothing yet, and has no partner. */
void mscc_exchange_begin(const mscc_internode_op *net_op, struct mscc_net_staging_row row,
                         int count, int own, mscc_exchange *exchange);

/* The same with a level's members. */
void mscc_exchange_begin_level(const mscc_internode_op *net_op, int level, mscc_exchange *exchange);

/* Makes `rank` a member, connecting our staging buffer `buffer` with its `their_buffer`. Both count
 * from `first`, the first staging buffer of `row`. */
void mscc_exchange_add(mscc_exchange *exchange, int member, int rank,
                       struct mscc_net_staging_row row, int first, int buffer, int their_buffer);

mscc_status mscc_step_between(const mscc_internode_op *net_op, mscc_exchange *exchange, bool posts,
                              bool takes);

/* Repackings are collected, so that ranges at regular distances make one stretch. `dtype` is the
 * user's. Adding runs a repacking that is full. */
void mscc_repacking_begin(const mscc_internode_op *net_op, mscc_dtype dtype,
                          mscc_conversion conversion, mscc_repacking *repacking);
mscc_status mscc_repacking_add(const mscc_internode_op *net_op, mscc_repacking *repacking, char *to,
                               const char *from, uint64_t count);
mscc_status mscc_step_repack(const mscc_internode_op *net_op, mscc_repacking *repacking);

/* What a mean of `dtype` is summed in, and the bytes that an element then takes. */
mscc_dtype mscc_wide_dtype(mscc_dtype dtype);
uint32_t mscc_wide_size(mscc_dtype dtype);
bool mscc_is_widened(mscc_dtype dtype);
