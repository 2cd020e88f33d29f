#include "internode/hierarchical.h"

#include "base/dtypes.h"
#include "base/status.h"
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
    const mscc_nodes *nodes = net_op->step_ops->nodes;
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

mscc_status mscc_run_over_nodes(const mscc_step_ops *step_ops, const mscc_request *request) {
    const mscc_operation operation = request->operation;
    const bool exact_mean = request->reduction == MSCC_AVG;
    const bool scales = mscc_is_mean(request->reduction) || request->reduction == MSCC_PREMUL_SUM;
    const bool spares = operation == MSCC_OP_BROADCAST && request->root == step_ops->nodes->rank;
    const uint64_t count = request->uneven && operation != MSCC_OP_ALL_TO_ALL
                               ? checksum_of(request, step_ops->nodes->size)
                               : request->count;
    mscc_internode_op net_op = {
        .step_ops = step_ops,
        .signature = {count | (uint64_t)request->root << MSCC_NET_ROOT_AT,
                      mscc_pack_kind(operation, request->dtype, request->reduction, 0,
                                     request->uneven)},
        .dtype = exact_mean ? mscc_wide_dtype(request->dtype) : request->dtype,
        .reduction = scales ? MSCC_SUM : request->reduction,
        .nan = spares ? 0 : mscc_dtype_of(request->dtype)->nan};
    if (operation == MSCC_OP_BARRIER) return mscc_run_barrier(&net_op);
    if (operation == MSCC_OP_ALL_TO_ALL) return mscc_run_all_to_all(&net_op, request);
    return run_pipeline(&net_op, request);
}
