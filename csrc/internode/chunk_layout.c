#include "internode/chunk_layout.h"

#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"

enum {
    OVERLAPPING_CHUNKS = 4,
    LEAST_SHARE_BYTES = 128 << 10, /* less is not worth its steps */
};

static uint64_t clip(uint64_t total, uint64_t at, uint64_t most) {
    return at >= total ? 0 : MSCC_MIN_OF(total - at, most);
}

/* The user's blocks, of which there is one for each rank. */
static const mscc_range *blocks_of(const mscc_chunk_layout *layout) {
    return layout->gathers ? layout->recv : layout->send;
}

static uint64_t count_of(const mscc_chunk_layout *layout, int rank) {
    if (!layout->request->uneven) return layout->request->count;
    return blocks_of(layout)[rank].bytes / layout->user_size;
}

/* ---- Splitting into chunks ------------------------------------------------------------------- */

/* What a chunk has for each unit, if the call has `total` bytes for each. */
static uint64_t unit_bytes_for(const mscc_chunk_layout *layout, uint64_t total) {
    const mscc_net_staging_layout *staging = &layout->net_op->ops->layout;
    const uint64_t units = (uint64_t)layout->nodes->units;
    uint64_t bytes = MSCC_MAX_OF(total / OVERLAPPING_CHUNKS, LEAST_SHARE_BYTES / units);
    bytes = MSCC_MIN_OF(mscc_round_up(bytes, MSCC_LEAST_UNIT),
                        staging->unit_bytes / (layout->swaps ? 2 : 1) / MSCC_GRAIN * MSCC_GRAIN);
    if (layout->in_output) return bytes;
    const uint64_t room =
        staging->work_bytes / (layout->shares + (uint64_t)layout->nodes->rails) / units;
    return MSCC_MIN_OF(bytes, room / MSCC_GRAIN * MSCC_GRAIN);
}

void mscc_chunk_layout_init(mscc_chunk_layout *layout, mscc_internode_op *net_op,
                            const mscc_request *request) {
    const mscc_nodes *nodes = net_op->ops->nodes;
    const mscc_operation operation = request->operation;
    const bool mean = mscc_is_mean(request->reduction);
    const bool widened = request->reduction == MSCC_AVG && mscc_is_widened(request->dtype);
    const bool for_all = operation == MSCC_OP_ALL_REDUCE || operation == MSCC_OP_BROADCAST;
    const uint32_t user_size = mscc_dtype_of(request->dtype)->size;
    *layout = (mscc_chunk_layout){
        .net_op = net_op,
        .nodes = nodes,
        .request = request,
        .send = request->all_ranges,
        .recv = request->all_ranges + nodes->size,
        .reduces = mscc_operation_of(operation)->reduces,
        .gathers = operation == MSCC_OP_ALL_GATHER || operation == MSCC_OP_GATHER,
        .is_source = operation == MSCC_OP_BROADCAST && request->root == nodes->rank,
        .in_blocks = !for_all && operation != MSCC_OP_REDUCE,
        .in_output = for_all && !widened,
        .first = widened ? MSCC_WIDEN : MSCC_KEEP,
        .last = widened ? MSCC_DIVIDE_WIDE
                : mean  ? MSCC_DIVIDE
                        : MSCC_KEEP,
        .size = widened ? mscc_wide_size(request->dtype) : user_size,
        .user_size = user_size,
        .shares = 2 * (uint64_t)nodes->levels + 1};
    layout->swaps = !layout->in_blocks && nodes->level[nodes->levels - 1].count == 2;
    uint64_t longest = request->count;
    for (int rank = 0; request->uneven && rank < nodes->size; rank++) {
        longest = MSCC_MAX_OF(longest, count_of(layout, rank));
    }
    const uint64_t bytes = longest * layout->size;
    const uint64_t parts = (uint64_t)nodes->rails * (uint64_t)nodes->units;
    const uint64_t unit = unit_bytes_for(
        layout, layout->in_blocks ? bytes * (uint64_t)nodes->fullest : bytes / parts);
    layout->small = !layout->in_blocks && bytes <= MSCC_SMALL_BYTES;
    layout->piece = layout->small       ? MSCC_SMALL_BYTES
                    : layout->in_blocks ? unit / (uint64_t)nodes->fullest / 16 * 16
                                        : unit * parts;
    layout->piece /= layout->size;
    layout->chunks = MSCC_MAX_OF(mscc_divide_up(longest, layout->piece), 1u);
    layout->share_bytes = layout->small ? MSCC_SMALL_BYTES : unit * (uint64_t)nodes->units;
    layout->whole =
        net_op->ops->work + (layout->in_output ? 0 : layout->shares * layout->share_bytes);
}

/* What a chunk takes of a rank's block, or of the vector. */
static uint64_t piece_of(const mscc_chunk_layout *layout, uint64_t chunk, int rank) {
    return clip(count_of(layout, rank), chunk * layout->piece, layout->piece);
}

/* One of `parts` equal parts of `length`, in whole cache lines. */
static uint64_t part_of(const mscc_chunk_layout *layout, uint64_t length, int parts) {
    return mscc_round_up(mscc_divide_up(length, (uint64_t)parts), MSCC_GRAIN / layout->size);
}

/* Where the part of `node` starts in a rail's share. One past the last node gives its length. */
static uint64_t offset_of(const mscc_chunk_layout *layout, uint64_t chunk, int rail, int node) {
    const mscc_nodes *nodes = layout->nodes;
    if (!layout->in_blocks) {
        const uint64_t length = piece_of(layout, chunk, 0);
        const uint64_t each = part_of(layout, length, nodes->rails);
        const uint64_t before = (uint64_t)mscc_unit_of_node(nodes, node);
        return clip(length, (uint64_t)rail * each,
                    MSCC_MIN_OF(each, before * part_of(layout, each, nodes->units)));
    }
    uint64_t offset = 0;
    for (int earlier = 0; earlier < node; earlier++) {
        for (int local_rank = rail; local_rank < mscc_ranks_on(nodes, earlier);
             local_rank += nodes->rails) {
            offset += piece_of(layout, chunk, mscc_rank_at(nodes, earlier, local_rank));
        }
    }
    return offset;
}

/* `count` elements of `size` bytes from `offset` on. An empty range has no address. */
static mscc_range range_of(char *base, uint64_t offset, uint64_t count, uint32_t size) {
    if (count == 0) return (mscc_range){0};
    return (mscc_range){base + offset * size, count * size};
}

static char *chunk_of(const mscc_chunk_layout *layout, uint64_t chunk, mscc_range user) {
    const uint64_t at = chunk * layout->piece * layout->user_size;
    return at < user.bytes ? user.at + at : NULL;
}

/* Splits a contiguous chunk at `base` into the rails' shares. */
static void cut_for_rails(const mscc_chunk_layout *layout, uint64_t chunk, char *base,
                          mscc_range shares[]) {
    uint64_t offset = 0;
    for (int rail = 0; rail < layout->nodes->rails; rail++) {
        const uint64_t length = offset_of(layout, chunk, rail, layout->nodes->count);
        shares[rail] = range_of(base, offset, length, layout->size);
        offset += length;
    }
}

static mscc_range share_of(const mscc_chunk_layout *layout, uint64_t chunk) {
    const mscc_nodes *nodes = layout->nodes;
    const mscc_range *user = layout->is_source ? layout->send : layout->recv;
    char *base = layout->in_output
                     ? chunk_of(layout, chunk, user[layout->request->root])
                     : layout->net_op->ops->work + chunk % layout->shares * layout->share_bytes;
    if (layout->small) return range_of(base, 0, layout->request->count, layout->size);
    if (nodes->local_rank >= nodes->rails) return (mscc_range){0};
    const uint64_t each = part_of(layout, piece_of(layout, chunk, 0), nodes->rails);
    return range_of(base, layout->in_output ? (uint64_t)nodes->local_rank * each : 0,
                    offset_of(layout, chunk, nodes->local_rank, nodes->count), layout->size);
}

mscc_range mscc_parts_of(const mscc_chunk_layout *layout, uint64_t chunk, int first, int end) {
    const mscc_range share = share_of(layout, chunk);
    if (layout->small) return share;
    const uint64_t offset = offset_of(layout, chunk, layout->nodes->local_rank, first);
    return range_of(share.at, offset,
                    offset_of(layout, chunk, layout->nodes->local_rank, end) - offset,
                    layout->size);
}

/* ---- Steps in the node ----------------------------------------------------------------------- */

static void set_all(mscc_range ranges[], mscc_range range) {
    for (int local_rank = 0; local_rank < MSCC_MAX_RANKS; local_rank++) ranges[local_rank] = range;
}

static mscc_status node_barrier(const mscc_chunk_layout *layout) {
    return mscc_step_within(layout->net_op, &(mscc_request){.operation = MSCC_OP_BARRIER});
}

/* The root's local rank, or -1 if it is on another node. */
static int local_root(const mscc_chunk_layout *layout) {
    const mscc_nodes *nodes = layout->nodes;
    const int root = layout->request->root;
    return nodes->node_of[root] == nodes->node ? mscc_local_rank_of(nodes, root) : -1;
}

static bool has_ranks_off_rails(const mscc_nodes *nodes) {
    return mscc_ranks_on(nodes, nodes->node) > nodes->rails;
}

static mscc_status convert(const mscc_chunk_layout *layout, mscc_conversion conversion, char *to,
                           const char *from, uint64_t count) {
    mscc_repacking step;
    if (conversion == MSCC_KEEP && to == from) return MSCC_OK;
    mscc_repacking_begin(layout->net_op, layout->request->dtype, conversion, &step);
    MSCC_TRY(mscc_repacking_add(layout->net_op, &step, to, from, count));
    return mscc_step_repack(layout->net_op, &step);
}

/* Copies a chunk from the user's blocks to `whole`, or back. */
static mscc_status sort_blocks(const mscc_chunk_layout *layout, uint64_t chunk) {
    const mscc_nodes *nodes = layout->nodes;
    const bool back = layout->gathers;
    mscc_repacking step;
    mscc_repacking_begin(layout->net_op, layout->request->dtype, layout->first, &step);
    char *at = layout->whole;
    for (int rail = 0; rail < nodes->rails; rail++) {
        for (int node = 0; node < nodes->count; node++) {
            for (int local_rank = rail; local_rank < mscc_ranks_on(nodes, node);
                 local_rank += nodes->rails) {
                const int rank = mscc_rank_at(nodes, node, local_rank);
                const uint64_t count = piece_of(layout, chunk, rank);
                char *user = chunk_of(layout, chunk, blocks_of(layout)[rank]);
                MSCC_TRY(mscc_repacking_add(layout->net_op, &step, back ? user : at,
                                            back ? at : user, count));
                at += count * layout->size;
            }
        }
    }
    return mscc_step_repack(layout->net_op, &step);
}

/* Moves each rank's own piece, which for this rank lies at `own`, to or from its rail rank. */
static mscc_status move_own_pieces(const mscc_chunk_layout *layout, uint64_t chunk, char *own) {
    const mscc_nodes *nodes = layout->nodes;
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    mscc_range *of_ranks = layout->gathers ? step.send : step.recv;
    mscc_range *of_rails = layout->gathers ? step.recv : step.send;
    of_ranks[nodes->local_rank % nodes->rails] =
        range_of(own, 0, piece_of(layout, chunk, nodes->rank), layout->size);
    if (nodes->local_rank < nodes->rails) {
        char *parts = mscc_parts_of(layout, chunk, nodes->node, nodes->node + 1).at;
        uint64_t offset = 0;
        for (int local_rank = nodes->local_rank; local_rank < mscc_ranks_on(nodes, nodes->node);
             local_rank += nodes->rails) {
            const uint64_t count =
                piece_of(layout, chunk, mscc_rank_at(nodes, nodes->node, local_rank));
            of_rails[local_rank] = range_of(parts, offset, count, layout->size);
            offset += count;
        }
    }
    return mscc_step_within(layout->net_op, &step);
}

static mscc_status broadcast_in_node(const mscc_chunk_layout *layout, int root, char *from) {
    const mscc_range share = share_of(layout, 0);
    mscc_request step = {.operation = MSCC_OP_BROADCAST, .root = root};
    if (layout->nodes->local_rank == root)
        set_all(step.send, range_of(from, 0, layout->request->count, layout->size));
    step.recv[root] = share;
    return mscc_step_within(layout->net_op, &step);
}

static mscc_status reduce_in_node(const mscc_chunk_layout *layout, uint64_t chunk, char *source) {
    const mscc_request *request = layout->request;
    mscc_request step = {
        .operation = layout->small ? MSCC_OP_ALL_REDUCE : MSCC_OP_REDUCE_SCATTER,
        .reduction = mscc_is_mean(request->reduction) ? MSCC_SUM : request->reduction,
        .factor = request->factor,
        .factor_at = request->factor_at};
    if (layout->small) {
        set_all(step.send, range_of(source, 0, request->count, layout->size));
    } else {
        cut_for_rails(layout, chunk, source, step.send);
    }
    set_all(step.recv, share_of(layout, chunk));
    return mscc_step_within(layout->net_op, &step);
}

mscc_status mscc_chunk_layout_pack(const mscc_chunk_layout *layout, uint64_t chunk) {
    const mscc_nodes *nodes = layout->nodes;
    const mscc_request *request = layout->request;
    const bool has_input = layout->reduces || nodes->rank == request->root;
    char *source = chunk_of(layout, chunk, layout->send[request->root]);
    if (layout->gathers) return move_own_pieces(layout, chunk, source);
    if (layout->in_blocks || layout->first != MSCC_KEEP) {
        if (!layout->in_blocks) {
            MSCC_TRY(
                convert(layout, layout->first, layout->whole, source, piece_of(layout, chunk, 0)));
        } else if (has_input) {
            MSCC_TRY(sort_blocks(layout, chunk));
        }
        source = layout->whole;
    }
    if (layout->reduces) return reduce_in_node(layout, chunk, source);

    const int root = local_root(layout);
    if (root < 0) return chunk == 0 ? node_barrier(layout) : MSCC_OK;
    if (layout->small) return broadcast_in_node(layout, root, source);
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    if (has_input) cut_for_rails(layout, chunk, source, step.send);
    step.recv[root] = share_of(layout, chunk);
    return mscc_step_within(layout->net_op, &step);
}

/* Brings the rails' shares together at `target`, on all of the node's ranks or on the root. */
static mscc_status join_shares(const mscc_chunk_layout *layout, uint64_t chunk, char *target,
                               bool for_root) {
    const mscc_range share = share_of(layout, chunk);
    mscc_request step = {.operation = for_root ? MSCC_OP_ALL_TO_ALL : MSCC_OP_ALL_GATHER};
    const int root = for_root ? local_root(layout) : layout->nodes->local_rank;
    /* Ranks off the rails learn only here that all nodes have agreed. */
    if (root < 0)
        return chunk == 0 && has_ranks_off_rails(layout->nodes) ? node_barrier(layout) : MSCC_OK;
    if (for_root) {
        step.send[root] = share;
    } else {
        set_all(step.send, share);
    }
    if (root == layout->nodes->local_rank) cut_for_rails(layout, chunk, target, step.recv);
    return mscc_step_within(layout->net_op, &step);
}

/* The end of a broadcast in its root's node, where a small one has reached all ranks already. */
static mscc_status unpack_beside_root(const mscc_chunk_layout *layout, uint64_t chunk,
                                      char *output) {
    const char *input = chunk_of(layout, chunk, layout->send[layout->request->root]);
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    if (!layout->small) {
        const mscc_nodes *nodes = layout->nodes;
        for (int local_rank = 0; local_rank < mscc_ranks_on(nodes, nodes->node); local_rank++) {
            if (local_rank != local_root(layout)) step.send[local_rank] = share_of(layout, chunk);
        }
        if (!layout->is_source) cut_for_rails(layout, chunk, output, step.recv);
    }
    if (!layout->small || has_ranks_off_rails(layout->nodes))
        MSCC_TRY(mscc_step_within(layout->net_op, &step));
    if (!layout->is_source) return MSCC_OK;
    return convert(layout, MSCC_KEEP, output, input, piece_of(layout, chunk, 0));
}

mscc_status mscc_chunk_layout_unpack(const mscc_chunk_layout *layout, uint64_t chunk) {
    const mscc_nodes *nodes = layout->nodes;
    const mscc_request *request = layout->request;
    const bool for_root =
        mscc_operation_of(request->operation)->rooted && (layout->reduces || layout->gathers);
    char *output = chunk_of(layout, chunk, layout->recv[request->root]);
    if (request->operation == MSCC_OP_BROADCAST && local_root(layout) >= 0)
        return unpack_beside_root(layout, chunk, output);
    char *result = layout->gathers || layout->last == MSCC_DIVIDE_WIDE ? layout->whole : output;
    if (layout->small) {
        result = share_of(layout, 0).at;
        if (has_ranks_off_rails(nodes)) MSCC_TRY(broadcast_in_node(layout, 0, result));
    } else if (layout->in_blocks && !layout->gathers) {
        MSCC_TRY(move_own_pieces(layout, chunk, result));
    } else {
        MSCC_TRY(join_shares(layout, chunk, result, for_root));
    }
    if (for_root && nodes->rank != request->root) return MSCC_OK;
    if (layout->gathers) return sort_blocks(layout, chunk);
    return convert(layout, layout->last, output, result, piece_of(layout, chunk, nodes->rank));
}
