/* All-to-all over several nodes. Only the two ranks of a pair know its size, so each pair exchanges
 * directly. Pairs share a few staging buffers: in turn t, rank r exchanges with rank t - r. A round
 * has as many turns as there are staging buffers, and a barrier ends it. The barrier shows that all
 * buffers are empty again, and that all pairs have agreed. */
#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"
#include "internode/hierarchical.h"

static mscc_range piece_of(mscc_range range, uint64_t at, uint64_t most) {
    if (at >= range.bytes) return (mscc_range){0};
    return (mscc_range){range.at + at, MSCC_MIN_OF(range.bytes - at, most)};
}

/* The round's exchange number `message`. False if no pair has that many. */
static bool describe(const mscc_internode_op *net_op, const mscc_request *request, int first_turn,
                     uint64_t message, mscc_exchange *exchange) {
    const mscc_nodes *nodes = net_op->step_ops->nodes;
    const mscc_net_staging_layout *layout = &net_op->step_ops->layout;
    const uint64_t most = layout->pairs.slot_bytes - MSCC_SLOT_HEADER, at = message * most;
    const uint32_t size = mscc_dtype_of(request->dtype)->size;
    mscc_exchange_begin(net_op, layout->pairs, 1, 0, exchange);
    exchange->restarts = message == 0;
    for (int buffer = 0; buffer < layout->pair_net_buffers && first_turn + buffer < nodes->size;
         buffer++) {
        const int peer = (first_turn + buffer + nodes->size - nodes->rank) % nodes->size;
        const mscc_range send = request->all_ranges[peer];
        const mscc_range recv = request->all_ranges[nodes->size + peer];
        if (nodes->node_of[peer] == nodes->node) continue;
        if (message != 0 && at >= MSCC_MAX_OF(send.bytes, recv.bytes)) continue;
        const int member = exchange->call.world++;
        const mscc_range out = piece_of(send, at, most), in = piece_of(recv, at, most);
        mscc_exchange_add(exchange, member, peer, layout->pairs, nodes->net_buffers, buffer,
                          buffer);
        exchange->partner[member].says = send.bytes / size;
        exchange->partner[member].expects = recv.bytes / size;
        exchange->call.route[member] = (mscc_route){
            .send = out.at, .send_bytes = out.bytes, .recv = in.at, .recv_bytes = in.bytes};
    }
    return exchange->call.world > 1;
}

static mscc_status run_within(mscc_internode_op *net_op, const mscc_request *request) {
    const mscc_nodes *nodes = net_op->step_ops->nodes;
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    for (int local_rank = 0; local_rank < mscc_ranks_on(nodes, nodes->node); local_rank++) {
        const int peer = mscc_rank_at(nodes, nodes->node, local_rank);
        step.send[local_rank] = request->all_ranges[peer];
        step.recv[local_rank] = request->all_ranges[nodes->size + peer];
    }
    return mscc_step_within(net_op, &step);
}

/* Each message is posted before the one ahead of it is taken. While the very first ones travel, a
 * barrier compares the ranks' signatures, and the pairs within the node exchange their data. */
static mscc_status run_round(mscc_internode_op *net_op, const mscc_request *request,
                             int first_turn) {
    mscc_exchange exchanges[2];
    bool open = describe(net_op, request, first_turn, 0, &exchanges[0]);
    if (open) MSCC_TRY(mscc_step_between(net_op, &exchanges[0], true, false));
    if (first_turn == 0) MSCC_TRY(mscc_run_barrier(net_op));
    if (first_turn == 0) MSCC_TRY(run_within(net_op, request));
    for (uint64_t next = 1; open; next++) {
        open = describe(net_op, request, first_turn, next, &exchanges[next % 2]);
        if (open) MSCC_TRY(mscc_step_between(net_op, &exchanges[next % 2], true, false));
        MSCC_TRY(mscc_step_between(net_op, &exchanges[(next - 1) % 2], false, true));
    }
    return mscc_run_barrier(net_op);
}

mscc_status mscc_run_all_to_all(mscc_internode_op *net_op, const mscc_request *request) {
    const mscc_step_ops *step_ops = net_op->step_ops;
    for (int turn = 0; turn < step_ops->nodes->size; turn += step_ops->layout.pair_net_buffers) {
        MSCC_TRY(run_round(net_op, request, turn));
    }
    return MSCC_OK;
}
