#include "internode/hierarchical.h"

#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"
#include "internode/chunk_layout.h"

typedef struct stage {
    int level;
    bool up;
    bool runs_ahead; /* it shares no staging buffer, so posts a chunk before it takes the last */
} stage;

static void send(mscc_exchange *exchange, int member, mscc_range range) {
    exchange->call.route[member].send = range.at;
    exchange->call.route[member].send_bytes = range.bytes;
}

static void receive(mscc_exchange *exchange, int member, mscc_range range) {
    exchange->call.route[member].recv = range.at;
    exchange->call.route[member].recv_bytes = range.bytes;
}

/* The part that `member` owns after going down. At the fold level (span 0), member 0 owns all. */
static mscc_range part_of(const mscc_chunk_layout *layout, uint64_t chunk, const mscc_level *level,
                          int member) {
    const mscc_nodes *nodes = layout->nodes;
    if (level->span == 0)
        return member == 0 ? mscc_parts_of(layout, chunk, 0, nodes->count) : (mscc_range){0};
    const bool whole = layout->swaps && level->span == 1;
    const int unit = level->first_unit + (whole ? 0 : member * level->span);
    return mscc_parts_of(layout, chunk, mscc_node_of_unit(nodes, unit),
                         mscc_node_of_unit(nodes, unit + (whole ? level->count : level->span)));
}

/* The member that the root's data has reached, or -1. */
static int holder_of(const mscc_chunk_layout *layout, const mscc_level *level) {
    const mscc_nodes *nodes = layout->nodes;
    const int node = nodes->node_of[layout->request->root], unit = mscc_unit_of_node(nodes, node);
    if (level->span == 0) return unit == nodes->unit ? node - mscc_node_of_unit(nodes, unit) : -1;
    return unit % level->span == nodes->unit % level->span ? unit / level->span % level->count : -1;
}

/* Moves the folded node's own blocks, from `sender` to the other member. */
static void move_folded(const mscc_chunk_layout *layout, uint64_t chunk, int sender,
                        mscc_exchange *exchange) {
    const int folded = mscc_node_of_unit(layout->nodes, layout->nodes->unit) + 1;
    const mscc_range parts = mscc_parts_of(layout, chunk, folded, folded + 1);
    (exchange->call.rank == sender ? send : receive)(exchange, 1 - exchange->call.rank, parts);
}

static void route_down(const mscc_chunk_layout *layout, uint64_t chunk, const mscc_level *level,
                       mscc_exchange *exchange) {
    if (layout->gathers) {
        if (level->span == 0) move_folded(layout, chunk, 1, exchange);
        return;
    }
    const int source = layout->reduces ? level->own : holder_of(layout, level);
    for (int member = 0; member < level->count && source == level->own; member++) {
        send(exchange, member, part_of(layout, chunk, level, member));
    }
    if (layout->reduces) exchange->call.pattern = MSCC_REDUCE;
    if (layout->reduces || (source >= 0 && source != level->own))
        receive(exchange, source, part_of(layout, chunk, level, level->own));
}

static void route_up(const mscc_chunk_layout *layout, uint64_t chunk, const mscc_level *level,
                     mscc_exchange *exchange) {
    if (layout->in_blocks && !layout->gathers) return move_folded(layout, chunk, 0, exchange);
    const mscc_range own = part_of(layout, chunk, level, level->own);
    for (int member = 0; member < level->count; member++) {
        if (member == level->own) continue;
        send(exchange, member, own);
        if (!layout->is_source) receive(exchange, member, part_of(layout, chunk, level, member));
    }
}

static mscc_status run_stage(const mscc_chunk_layout *layout, stage now, uint64_t chunk, bool posts,
                             bool takes) {
    const mscc_level *level = &layout->nodes->level[now.level];
    const bool only_agrees = layout->gathers && !now.up && level->span != 0;
    if (level->own < 0 || (only_agrees && chunk != 0)) return MSCC_OK;
    mscc_exchange exchange;
    mscc_exchange_begin_level(layout->net_op, now.level, &exchange);
    (now.up ? route_up : route_down)(layout, chunk, level, &exchange);
    return mscc_step_between(layout->net_op, &exchange, posts, takes);
}

/* All ranks go through the same stages, with or without a part in them, so that their steps in the
 * node and at each staging buffer come in the same order. */
static int list_stages(const mscc_chunk_layout *layout, stage stages[]) {
    const mscc_nodes *nodes = layout->nodes;
    int count = nodes->levels - layout->gathers;
    for (int level = nodes->levels; level-- > 0;) {
        const int span = nodes->level[level].span;
        const bool complete = layout->small || (layout->swaps && span == 1);
        const bool returns = span == 0 || layout->gathers || (!layout->in_blocks && !complete);
        if (returns) stages[count++] = (stage){level, true, span != 0 && layout->gathers};
        if (level < nodes->levels - layout->gathers)
            stages[level] = (stage){level, false, !returns};
    }
    return count;
}

/* Takes chunk `chunk - 1` out of a stage, and posts `chunk`. Either may not exist. Stages
 * alternate, so a staging buffer always has a message in flight. */
static mscc_status advance_stage(const mscc_chunk_layout *layout, stage now, uint64_t chunk) {
    const bool posts = chunk < layout->chunks, takes = chunk - 1 < layout->chunks;
    if (layout->chunks == 1) return posts ? run_stage(layout, now, chunk, true, true) : MSCC_OK;
    if (posts && now.runs_ahead) MSCC_TRY(run_stage(layout, now, chunk, true, false));
    if (takes) MSCC_TRY(run_stage(layout, now, chunk - 1, false, true));
    if (posts && !now.runs_ahead) MSCC_TRY(run_stage(layout, now, chunk, true, false));
    return MSCC_OK;
}

static mscc_status run_pipeline(mscc_internode_op *net_op, const mscc_request *request) {
    mscc_chunk_layout layout;
    stage stages[2 * MSCC_MOST_LEVELS];
    mscc_chunk_layout_init(&layout, net_op, request);
    const uint64_t count = (uint64_t)list_stages(&layout, stages);
    for (uint64_t tick = 0; tick < layout.chunks + count; tick++) {
        if (tick < layout.chunks) MSCC_TRY(mscc_chunk_layout_pack(&layout, tick));
        for (uint64_t i = 0; i < count && i <= tick; i++)
            MSCC_TRY(advance_stage(&layout, stages[i], tick - i));
        if (tick >= count) MSCC_TRY(mscc_chunk_layout_unpack(&layout, tick - count));
    }
    return MSCC_OK;
}

mscc_status mscc_run_barrier(mscc_internode_op *net_op) {
    const mscc_nodes *nodes = net_op->ops->nodes;
    const bool folds = nodes->level[0].span == 0;
    MSCC_TRY(mscc_step_within(net_op, &(mscc_request){.operation = MSCC_OP_BARRIER}));
    for (int i = 0; i < nodes->levels + folds; i++) {
        mscc_exchange exchange;
        if (nodes->level[i % nodes->levels].own < 0) continue;
        mscc_exchange_begin_level(net_op, i % nodes->levels, &exchange);
        MSCC_TRY(mscc_step_between(net_op, &exchange, true, true));
    }
    if (mscc_ranks_on(nodes, nodes->node) == nodes->rails) return MSCC_OK;
    return mscc_step_within(net_op, &(mscc_request){.operation = MSCC_OP_BARRIER});
}

static mscc_range piece_of(mscc_range range, uint64_t at, uint64_t most) {
    if (at >= range.bytes) return (mscc_range){0};
    return (mscc_range){range.at + at, MSCC_MIN_OF(range.bytes - at, most)};
}

/* The round's exchange number `message`. False if no pair has that many. */
static bool describe(const mscc_internode_op *net_op, const mscc_request *request, int first_turn,
                     uint64_t message, mscc_exchange *exchange) {
    const mscc_nodes *nodes = net_op->ops->nodes;
    const mscc_net_staging_layout *layout = &net_op->ops->layout;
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
    const mscc_nodes *nodes = net_op->ops->nodes;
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

/* All-to-all over several nodes. Only the two ranks of a pair know its size, so each pair exchanges
 * directly. Pairs share a few staging buffers: in turn t, rank r exchanges with rank t - r. A round
 * has as many turns as there are staging buffers, and a barrier ends it. The barrier shows that all
 * buffers are empty again, and that all pairs have agreed. */
static mscc_status run_all_to_all(mscc_internode_op *net_op, const mscc_request *request) {
    const mscc_step_ops *ops = net_op->ops;
    for (int turn = 0; turn < ops->nodes->size; turn += ops->layout.pair_net_buffers) {
        MSCC_TRY(run_round(net_op, request, turn));
    }
    return MSCC_OK;
}

/* Where blocks differ in size, all ranks know all sizes, and compare a checksum of them. */
static uint64_t checksum_of(const mscc_request *request, int size) {
    const mscc_range *blocks =
        request->all_ranges + (request->operation == MSCC_OP_ALL_GATHER ? size : 0);
    uint64_t sum = 0;
    for (int rank = 0; rank < size; rank++) {
        sum = (sum ^ sum >> 29 ^ blocks[rank].bytes) * 0x9e3779b97f4a7c15 + 1;
    }
    return sum >> (64 - MSCC_NET_ROOT_AT);
}

mscc_status mscc_run_over_nodes(const mscc_step_ops *ops, const mscc_request *request) {
    const mscc_operation operation = request->operation;
    const bool exact_mean = request->reduction == MSCC_AVG;
    const bool scales = mscc_is_mean(request->reduction) || request->reduction == MSCC_PREMUL_SUM;
    const uint64_t count = request->uneven && operation != MSCC_OP_ALL_TO_ALL
                               ? checksum_of(request, ops->nodes->size)
                               : request->count;
    mscc_internode_op net_op = {
        .ops = ops,
        .signature = {count | (uint64_t)request->root << MSCC_NET_ROOT_AT,
                      mscc_pack_kind(operation, request->dtype, request->reduction, 0,
                                     request->uneven)},
        .dtype = exact_mean ? mscc_wide_dtype(request->dtype) : request->dtype,
        .reduction = scales ? MSCC_SUM : request->reduction,
        .nan = request->spares_output ? 0 : mscc_dtype_of(request->dtype)->nan};
    if (request->fused.kind != 0) net_op.signature = request->fused;
    if (operation == MSCC_OP_BARRIER) return mscc_run_barrier(&net_op);
    if (operation == MSCC_OP_ALL_TO_ALL) return run_all_to_all(&net_op, request);
    return run_pipeline(&net_op, request);
}
